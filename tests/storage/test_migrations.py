"""Files of format 1 get the verdict that their stored figures call for."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import ganinverse as gi
from ganinverse.storage import archive

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
VERSION_1 = Path(__file__).parent / "version-1"


@pytest.fixture
def save_as_format_1(tmp_path, monkeypatch):
    def save_object(saved_object):
        with monkeypatch.context() as patch:
            patch.setattr(archive, "FORMAT_VERSION", 1)
            return saved_object.save(tmp_path / "file")

    return save_object


@pytest.mark.parametrize(("misfit", "is_trusted"), [(1.1, True), (6.2, False)])
def test_a_stored_misfit_is_held_to_the_limit(save_as_format_1, misfit, is_trusted):
    posterior = gi.load(VERSION_1 / "posterior.safetensors")
    fit = replace(posterior.diagnostics.fit, misfit=misfit, acceptable=True, warnings=())
    accepted = replace(posterior, diagnostics=type(posterior.diagnostics)(fit=fit))
    loaded = gi.load(save_as_format_1(accepted))
    assert loaded.diagnostics.trusted == is_trusted
    assert [check.value for check in loaded.diagnostics.checks] == [misfit]
    assert torch.equal(loaded.samples, posterior.samples)


def test_training_that_stopped_on_nan_is_recognized(save_as_format_1):
    sampler = gi.load(VERSION_1 / "vector-sampler.safetensors")
    assert not sampler.record.diverged
    sampler.record.warnings.append("Training stopped at step 4, where a loss was not finite.")
    posterior = gi.load(save_as_format_1(sampler)).sample(torch.ones(3), seed=0)
    assert any("diverged" in text for text in posterior.diagnostics.failed_checks)
