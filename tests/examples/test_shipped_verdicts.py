"""The shipped samplers trust in-distribution fields, and flag those that they get wrong."""

import importlib
from pathlib import Path

import pytest
import torch

import ganinverse as gi

pytestmark = pytest.mark.slow


@pytest.fixture
def verdicts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("verdicts")


@pytest.fixture
def experiments(verdicts, reference_data):
    return verdicts.get_experiments(reference_data / "mnist" / "t10k-images-idx3-ubyte.gz")


def count_trusted(posteriors):
    return sum(posterior.diagnostics.trusted for posterior in posteriors)


@pytest.mark.parametrize(
    ("name", "case_count"),
    [("inclusions", 60), ("ct-1", 20), ("digits-heat-0.3", 100), ("rectangles-amortized", 100)],
)
def test_in_distribution_fields_are_trusted(verdicts, experiments, name, case_count):
    _, measurements = verdicts.simulate_cases(experiments[name], case_count)
    posteriors = verdicts.sample_posteriors(experiments[name], measurements)
    assert count_trusted(posteriors) >= 0.95 * case_count


def test_the_microstructure_sampler_is_not_trusted(verdicts, experiments):
    experiment = experiments["microstructure"]
    for _, (_, measurements) in verdicts.simulate_unusual("microstructure", experiment, 3):
        posteriors = verdicts.sample_posteriors(experiment, measurements, refine=False)
        assert count_trusted(posteriors) == 0
    _, measurements = verdicts.simulate_cases(experiment, 3)
    for posterior in verdicts.sample_posteriors(experiment, measurements):
        assert posterior.diagnostics.fit.misfit < 1.15
        assert any(
            "part of the data unused" in text for text in posterior.diagnostics.failed_checks
        )


@pytest.mark.parametrize(
    "generator_options", [{"conductivity": 50.0}, {"conductivity": 0.5}, {"background": 0.9}]
)
def test_intervals_extend_past_a_bound_that_the_truth_exceeds(
    verdicts, experiments, generator_options, tmp_path
):
    experiment = experiments["inclusions"]
    fields, measurements = verdicts.simulate_cases(
        experiment, 4, radius=0.2, margin=0.2, **generator_options
    )
    posteriors = verdicts.sample_posteriors(experiment, measurements)
    assert count_trusted(posteriors) == 0
    for field, posterior in zip(fields, posteriors, strict=True):
        low, high = posterior.interval(0.9)
        is_covered = (low <= field) & (field <= high)
        assert is_covered[(field < 1) | (field > 10)].double().mean() > 0.8
    loaded = gi.load(posterior.save(tmp_path / "posterior"))
    assert torch.equal(torch.stack(loaded.interval(0.9)), torch.stack([low, high]))
    assert 'class="failed"' in gi.write_report(loaded, tmp_path / "report.html").read_text()


def test_two_separate_discs_are_not_trusted(verdicts, experiments):
    experiment = experiments["inclusions"]
    y, x = torch.meshgrid(*[torch.linspace(0, 1, 64)] * 2, indexing="ij")
    centers = [(0.3, 0.3, 0.7, 0.7), (0.25, 0.5, 0.75, 0.5), (0.7, 0.25, 0.7, 0.75)]
    fields = torch.stack(
        [
            1 + 4.0 * ((x - x0).hypot(y - y0).minimum((x - x1).hypot(y - y1)) < 0.15)
            for x0, y0, x1, y1 in centers
        ]
    )
    measurements = experiment.problem.simulate(fields, seed=0)
    assert count_trusted(verdicts.sample_posteriors(experiment, measurements)) == 0


def test_a_lesion_is_located(verdicts, experiments):
    (_, measurements), centers = verdicts.simulate_lesions(experiments["ct-10"], 4)
    posteriors = verdicts.sample_posteriors(experiments["ct-10"], measurements)
    assert verdicts.count_located(posteriors, centers) == 4 and count_trusted(posteriors) == 0
