import itertools
import os
import signal

import numpy as np
import pytest
import torch

import forward_models as fm
import ganinverse as gi
from ganinverse.storage import checkpoint_file
from ganinverse.storage.checkpoint import Checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SHAPE = (9, 10)
FIELDS = gi.fields.inclusions(80, SHAPE, seed=0)
PROBLEM = gi.InverseProblem(fm.BackwardHeat(SHAPE, diffusivity=0.1), gi.GaussianNoise(std=0.3))
Y = PROBLEM.simulate(FIELDS[0], seed=0)
PRIOR = gi.GaussianPrior(np.zeros(3), 1.0)


def compute_quadratic(x):
    return x.square() + 0.3 * x


def make_sampling_call(model, y, prior=PRIOR, std=0.3, **options):
    problem = gi.InverseProblem(model, gi.GaussianNoise(std=std))
    return lambda **keywords: gi.sample_posterior(problem, prior, y, **options, **keywords)


def make_trained_prior_call(**options):
    prior = gi.train_prior(FIELDS, steps=2, width=2, latent_dim=3, seed=0)
    return lambda **keywords: gi.sample_posterior(PROBLEM, prior, Y, budget=3000, **keywords)


RUNS = {
    "prior": lambda: lambda **keywords: gi.train_prior(FIELDS, steps=12, width=4, **keywords),
    "variational prior": lambda: (
        lambda **keywords: gi.train_prior(
            FIELDS, steps=12, width=4, objective="variational", **keywords
        )
    ),
    "sampler": lambda: (
        lambda **keywords: gi.train_amortized(
            FIELDS, problem=PROBLEM, steps=24, width=8, **keywords
        )
    ),
    "surrogate": lambda: (
        lambda **keywords: gi.train_surrogate(
            FIELDS[:, 4, :2], FIELDS[:, 5, 3:6], steps=12, **keywords
        )
    ),
    "discrepancy": lambda: (
        lambda **keywords: (
            gi.train_discrepancy(
                FIELDS, coarse=torch.sqrt, fine=PROBLEM.model, steps=12, **keywords
            ).surrogate
        )
    ),
    "near Gaussian": lambda: make_sampling_call(torch.sinh, np.zeros(3), budget=4000),
    "HMC": lambda: make_sampling_call(compute_quadratic, np.ones(3), tempering=False, budget=5000),
    "tempering": lambda: make_sampling_call(
        compute_quadratic, np.ones(3), tempering=True, budget=9000
    ),
    "no gradient": lambda: make_sampling_call(
        lambda x: np.sin(x.numpy()), np.zeros(3), budget=30_000
    ),
    "two measurements": lambda: make_sampling_call(torch.sinh, np.eye(2, 3), draws=10, warmup=10),
    "generator error": make_trained_prior_call,
    "calibration": lambda: (
        lambda **keywords: gi.calibrate(
            PRIOR,
            gi.InverseProblem(torch.sinh, PROBLEM.noise),
            np.eye(4, 3),
            budget=600,
            **keywords,
        )
    ),
}


def extract_tensors(result):
    if isinstance(result, list):
        return [tensor for item in result for tensor in extract_tensors(item)]
    if isinstance(result, gi.Posterior):
        return [result.samples, result.map, torch.tensor(result.settings["gradients"])]
    if isinstance(result, gi.Calibration):
        return [result.coverage_curve, torch.tensor(result.crps, dtype=torch.float64)]
    return [*result.state_dict().values(), torch.tensor(list(result.record.scores.values()))]


def send_sigint_at_entries(monkeypatch, entry_numbers):
    """Send SIGINT after the saved entries with these numbers. Returns the entries' counter."""
    save_entry = Checkpoint.save_entry
    counter = itertools.count(1)

    def save_and_count(self, name, value):
        save_entry(self, name, value)
        if next(counter) in entry_numbers:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(Checkpoint, "save_entry", save_and_count)
    return counter


@pytest.mark.parametrize(
    ("name", "has_checkpoint"),
    [(name, True) for name in RUNS]
    + [
        (name, False)
        for name in ("prior", "sampler", "discrepancy", "near Gaussian", "calibration")
    ],
)
def test_an_interrupted_run_ends_as_an_uninterrupted_one(
    name, has_checkpoint, tmp_path, monkeypatch
):
    run = RUNS[name]()
    monkeypatch.setattr(Checkpoint, "is_due", True)
    monkeypatch.setattr(checkpoint_file.CheckpointFile, "write_periodically", lambda self: None)
    monkeypatch.setenv("GANINVERSE_RECOVERY_DIR", str(tmp_path / "recovery"))
    with monkeypatch.context() as patch:
        counter = send_sigint_at_entries(patch, ())
        expected = extract_tensors(
            run(seed=3, checkpoint=tmp_path / "uninterrupted" if has_checkpoint else None)
        )
    entry_count = next(counter)
    interrupt_count = 0
    counter = send_sigint_at_entries(
        monkeypatch, {entry_count * numerator // 20 for numerator in (3, 8, 13, 18)}
    )
    while True:
        try:
            result = run(
                seed=None if interrupt_count and has_checkpoint else 3,
                checkpoint=tmp_path / "interrupted" if has_checkpoint else None,
            )
            break
        except KeyboardInterrupt:
            interrupt_count += 1
    assert interrupt_count >= 3
    assert next(counter) <= entry_count + 3 * interrupt_count, "work was done twice"
    assert all(map(torch.equal, extract_tensors(result), expected, strict=True))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert not list((tmp_path / "recovery").glob("*"))


@pytest.mark.parametrize("name", ["prior", "variational prior", "HMC"])
def test_a_checkpoint_changes_no_result_and_a_finished_one_repeats_it(name, tmp_path):
    run = RUNS[name]()
    expected = extract_tensors(run(seed=0))
    for _ in range(2):
        repeated = extract_tensors(run(seed=0, checkpoint=tmp_path / "checkpoint"))
        assert all(map(torch.equal, repeated, expected, strict=True))


def test_a_checkpoint_of_another_run_is_refused_and_not_modified(tmp_path):
    path = tmp_path / "checkpoint"
    options = {"draws": 5, "warmup": 5}
    make_sampling_call(lambda x: x, np.zeros(3), **options)(seed=0, checkpoint=path)
    content = path.read_bytes()
    for cause, run, seed in (
        ("y", make_sampling_call(lambda x: x, np.ones(3), **options), 0),
        ("seed", make_sampling_call(lambda x: x, np.zeros(3), **options), 1),
        ("problem", make_sampling_call(lambda x: x, np.zeros(3), std=0.2, **options), 0),
        ("model", make_sampling_call(lambda x: 2 * x, np.zeros(3), **options), 0),
        ("settings", make_sampling_call(lambda x: x, np.zeros(3), draws=6), 0),
        ("fields", RUNS["prior"](), 0),
    ):
        with pytest.raises(ValueError, match=f"differed in its {cause}"):
            run(seed=seed, checkpoint=path)
    assert path.read_bytes() == content
    with pytest.raises(FileExistsError, match="holds a GaussianPrior"):
        RUNS["prior"]()(checkpoint=PRIOR.save(tmp_path / "prior"))


def test_elapsed_time_counts_after_a_resume(tmp_path):
    first = gi.train_prior(
        FIELDS, minutes=0.02, width=2, seed=0, checkpoint=tmp_path / "checkpoint"
    )
    repeated = gi.train_prior(
        FIELDS, minutes=0.02, width=2, seed=0, checkpoint=tmp_path / "checkpoint"
    )
    assert repeated.record.steps == first.record.steps
    assert torch.equal(repeated.sample(2, seed=0), first.sample(2, seed=0))


def test_a_users_own_noise_and_prior_are_identified_by_their_outputs(tmp_path):
    class CustomNoise(gi.GaussianNoise):
        pass

    class CustomPrior(gi.GaussianPrior):
        pass

    def run_sampler(std):
        problem = gi.InverseProblem(torch.sinh, CustomNoise(std=std))
        prior = CustomPrior(np.zeros(2), 4.0)
        gi.sample_posterior(
            problem, prior, [0, 0], draws=4, warmup=4, checkpoint=tmp_path / "checkpoint"
        )

    run_sampler(0.01)
    with pytest.raises(ValueError, match="noise"):
        run_sampler(0.011)
