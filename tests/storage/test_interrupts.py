"""Signals and simulator outages, with and without a named checkpoint."""

import contextlib
import math
import os
import signal
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch

import ganinverse as gi
from ganinverse import mcmc
from ganinverse.storage import checkpoint_file
from ganinverse.training.trainer import Trainer

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FIELDS = np.random.default_rng(0).normal(size=(100, 3))
PRIOR = gi.GaussianPrior(np.zeros(3), 1.0)


class Simulator:
    """Returns NaN in the calls of `outage`, and sends SIGINT in call `interrupt_index`."""

    def __init__(self, outage=(), interrupt_index=None, gain=1.0):
        self.outage = outage
        self.interrupt_index = interrupt_index
        self.gain = gain
        self.call_count = self.row_count = 0

    def __call__(self, fields):
        self.call_count += 1
        self.row_count += len(fields)
        if self.call_count == self.interrupt_index:
            signal.raise_signal(signal.SIGINT)
        return fields.sinh() * (math.nan if self.call_count in self.outage else self.gain)


def make_problem(simulator):
    return gi.InverseProblem(simulator, gi.GaussianNoise(std=0.3))


def sample(simulator, y=(0.1, 0.2, 0.3), **options):
    options = {"draws": 30, "warmup": 20, "chains": 4, "kernel": "hmc", "seed": 0} | options
    return gi.sample_posterior(make_problem(simulator), PRIOR, y, **options)


def train_sampler(simulator, **options):
    problem = make_problem(simulator)
    return gi.train_amortized(FIELDS, problem=problem, steps=2, width=2, seed=0, **options)


@pytest.fixture(autouse=True)
def recovery_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("GANINVERSE_RECOVERY_DIR", str(tmp_path / "recovery"))
    return tmp_path / "recovery"


@pytest.mark.parametrize("y", [np.ones(3), np.eye(3)], ids=["single", "batched"])
def test_ctrl_c_without_a_checkpoint_stops_and_the_same_call_resumes(y, recovery_directory):
    expected = sample(uninterrupted := Simulator(), y)
    assert not recovery_directory.exists()
    with pytest.raises(KeyboardInterrupt) as caught:
        sample(Simulator(interrupt_index=uninterrupted.call_count * 3 // 4), y)
    (path,) = recovery_directory.iterdir()
    assert str(path) in caught.value.__notes__[0]
    with pytest.warns(RuntimeWarning, match="Resuming"):
        actual = sample(resumed := Simulator(), y)
    assert resumed.row_count < uninterrupted.row_count / 2
    for result, reference in zip(np.ravel(actual), np.ravel(expected), strict=True):
        assert torch.allclose(result.samples, reference.samples)
    assert not path.exists()


def test_an_interrupted_call_of_the_plain_sampler_resumes():
    def run_sampler(simulator):
        def compute_log_density(x):
            return -simulator(x).square().sum(1)

        return mcmc.sample(compute_log_density, FIELDS[:4], draws=30, warmup=20, seed=0)

    expected = run_sampler(uninterrupted := Simulator())
    with pytest.raises(KeyboardInterrupt):
        run_sampler(Simulator(interrupt_index=uninterrupted.call_count * 3 // 4))
    actual = run_sampler(resumed := Simulator())
    assert resumed.call_count < uninterrupted.call_count / 2
    assert torch.equal(actual.values, expected.values)


@pytest.mark.parametrize(("run", "interrupt_index"), [(sample, 60), (train_sampler, 4)])
def test_an_automatic_checkpoint_of_other_model_code_is_not_used(run, interrupt_index):
    run(reference := Simulator(gain=2.0))
    with pytest.raises(KeyboardInterrupt):
        run(Simulator(interrupt_index=interrupt_index))
    with pytest.warns(RuntimeWarning, match="Restarting"):
        run(changed := Simulator(gain=2.0))
    assert changed.row_count >= reference.row_count


def test_a_noise_without_a_sample_method_needs_no_probe():
    class LikelihoodOnlyNoise(gi.GaussianNoise):
        def sample(self, prediction, rng):
            raise NotImplementedError

    problem = gi.InverseProblem(torch.sinh, LikelihoodOnlyNoise(std=0.3))
    posterior = gi.sample_posterior(problem, PRIOR, np.ones(3), draws=4, warmup=4, chains=2)
    assert posterior.draws.count == 8


def test_a_damaged_automatic_checkpoint_is_ignored(recovery_directory):
    with pytest.raises(KeyboardInterrupt):
        sample(Simulator(interrupt_index=60))
    next(recovery_directory.iterdir()).write_bytes(b"damaged")
    assert torch.equal(sample(Simulator()).samples, sample(Simulator()).samples)


def test_ctrl_c_still_stops_the_call_if_the_cache_is_not_writable(recovery_directory):
    recovery_directory.touch()
    with pytest.raises(KeyboardInterrupt) as caught:
        sample(Simulator(interrupt_index=60))
    assert "not saved" in caught.value.__notes__[0]


def test_a_users_sigterm_handler_runs_after_the_checkpoint_is_written(tmp_path):
    path = tmp_path / "checkpoint"
    simulator = Simulator()

    def solve_fields(fields):
        if simulator.call_count == 60:
            signal.raise_signal(signal.SIGTERM)
        return simulator(fields)

    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(path.exists()))
    try:
        with pytest.raises(SystemExit) as caught:
            sample(solve_fields, checkpoint=path)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert caught.value.code is True


SIGTERM_SCRIPT = """
import signal, numpy, ganinverse as gi
from ganinverse.storage import checkpoint_file
from ganinverse.training.trainer import Trainer

checkpoint_file.SECONDS = 1e9
step, calls = Trainer.step, []

def step_and_terminate(*arguments):
    calls.append(None)
    if len(calls) == 5:
        signal.raise_signal(signal.SIGTERM)
    return step(*arguments)

Trainer.step = step_and_terminate
gi.train_prior(numpy.load("fields.npy"), steps=8, width=1, seed=0, checkpoint="checkpoint")
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="Windows does not deliver SIGTERM")
def test_sigterm_writes_the_checkpoint_and_ends_the_process(tmp_path):
    np.save(tmp_path / "fields.npy", FIELDS)
    process = subprocess.run([sys.executable, "-c", SIGTERM_SCRIPT], cwd=tmp_path)
    assert process.returncode == -signal.SIGTERM
    with mock.patch.object(Trainer, "step", autospec=True, side_effect=Trainer.step) as step:
        gi.train_prior(FIELDS, steps=8, width=1, seed=0, checkpoint=tmp_path / "checkpoint")
    assert step.call_count == 3


@pytest.mark.parametrize("first_failure", [1, 2, 3, 5])
def test_an_outage_in_the_examples_solves_does_not_stay_in_the_checkpoint(first_failure, tmp_path):
    """From the probe on, from the first batch on, and with too few or enough pairs left."""
    expected = train_sampler(Simulator())
    with contextlib.suppress(ValueError):
        train_sampler(Simulator(outage=range(first_failure, 9)), checkpoint=tmp_path / "checkpoint")
    actual = train_sampler(Simulator(), checkpoint=tmp_path / "checkpoint")
    assert actual.record.warnings == expected.record.warnings
    assert all(map(torch.equal, actual.parameters(), expected.parameters(), strict=True))


def test_examples_that_always_fail_do_not_restart_the_training(tmp_path):
    def solve_fields(fields):
        return simulator(fields).masked_fill(fields[:, :1] > 0.5, math.nan)

    simulator = Simulator()
    train_sampler(solve_fields, checkpoint=tmp_path / "checkpoint")
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr("ganinverse.training.trainer.Trainer.step")
        assert train_sampler(solve_fields, checkpoint=tmp_path / "checkpoint").record.steps == 2


def test_an_outage_during_a_resume_does_not_modify_the_checkpoint(tmp_path):
    train_sampler(Simulator(), checkpoint=(path := tmp_path / "checkpoint"))
    content = path.read_bytes()
    with pytest.raises(ValueError, match="only NaN"):
        train_sampler(Simulator(outage=range(10**9)), checkpoint=path)
    assert path.read_bytes() == content


@pytest.mark.parametrize("is_interrupted", [False, True])
@pytest.mark.parametrize("fraction", [0.0, 0.02, 0.2, 0.5, 0.8])
def test_an_outage_in_sampling_does_not_stay_in_the_checkpoint(
    fraction, is_interrupted, tmp_path, monkeypatch
):
    monkeypatch.setattr(checkpoint_file, "SECONDS", 0.0)
    monkeypatch.setattr(checkpoint_file, "PAUSE", 5)
    expected = sample(healthy := Simulator())
    start = int(fraction * healthy.call_count)
    failing = Simulator(range(start, 10**9), start + 12 if is_interrupted else None)
    with contextlib.suppress(ValueError, KeyboardInterrupt):
        sample(failing, checkpoint=tmp_path / "checkpoint")
    actual = sample(Simulator(), checkpoint=tmp_path / "checkpoint")
    assert torch.equal(actual.samples, expected.samples)


def test_an_outage_in_calibration_does_not_stay_in_the_checkpoint(tmp_path):
    def run_calibration(simulator, name):
        problem = make_problem(simulator)
        return gi.calibrate(
            PRIOR, problem, FIELDS[:4], budget=600, seed=0, checkpoint=tmp_path / name
        )

    expected = run_calibration(healthy := Simulator(), "reference")
    with contextlib.suppress(ValueError):
        run_calibration(Simulator(range(healthy.call_count * 9 // 10, 10**9)), "checkpoint")
    assert run_calibration(Simulator(), "checkpoint").crps == expected.crps


def test_only_automatic_checkpoints_expire(recovery_directory):
    with pytest.raises(KeyboardInterrupt):
        sample(Simulator(interrupt_index=60))
    (expired_path,) = recovery_directory.iterdir()
    user_path = PRIOR.save(recovery_directory / f"sample_posterior-{'0a' * 16}.safetensors")
    for path in expired_path, user_path:
        os.utime(path, (0, 0))
    with pytest.raises(KeyboardInterrupt):
        sample(Simulator(interrupt_index=60), seed=1)
    assert user_path.exists() and not expired_path.exists()


def test_a_model_change_that_is_small_beside_an_offset_restarts():
    def sample_kelvin(simulator):
        problem = gi.InverseProblem(lambda x: 293 + simulator(x), gi.GaussianNoise(std=0.003))
        options = {"draws": 30, "warmup": 20, "chains": 4, "kernel": "hmc", "seed": 0}
        return gi.sample_posterior(problem, PRIOR, np.full(3, 293.01), **options)

    with pytest.raises(KeyboardInterrupt):
        sample_kelvin(Simulator(interrupt_index=60, gain=0.01))
    with pytest.warns(RuntimeWarning, match="Restarting"):
        sample_kelvin(Simulator(gain=0.02))
