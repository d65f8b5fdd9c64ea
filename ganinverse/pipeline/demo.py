"""The command `demo`: infer an inclusion from a noisy temperature field."""

from pathlib import Path

import forward_models as fm

from ..amortized.train import train_amortized
from ..calibration.run import calibrate
from ..fields import inclusions
from ..inference.latent_mcmc import sample_posterior
from ..posterior.result import Posterior
from ..priors.train import train_prior
from ..problem.inverse_problem import InverseProblem
from ..problem.noise import GaussianNoise
from ..report import write_report

GRID_SIZE = 32
REFINEMENT_FACTOR = 4
NOISE_STD = 0.018
EXAMPLE_COUNT = 20_000
HELD_OUT_COUNT = 50


def run_demo(
    report_path: Path, *, route: str, minutes: float, seed: int, device: str | None
) -> Posterior:
    """Train and sample within about `minutes`, by "mcmc" or "amortized", and write the report."""
    noise = GaussianNoise(std=NOISE_STD)
    shape = (GRID_SIZE, GRID_SIZE)
    # The measurement is simulated on a finer mesh, to avoid the inverse crime.
    fine_shape = ((GRID_SIZE - 1) * REFINEMENT_FACTOR + 1,) * 2
    (truth,) = inclusions(
        1, fine_shape, radius=(0.18, 0.24), conductivity=(4, 8), margin=0.3, seed=seed + 1
    )
    coarse_nodes = (slice(None, None, REFINEMENT_FACTOR),) * 2
    fine_problem = InverseProblem(fm.HeatConduction(fine_shape), noise)
    y = fine_problem.simulate(truth, seed=seed, device=device)[coarse_nodes]
    problem = InverseProblem(fm.HeatConduction(shape), noise)
    examples = inclusions(EXAMPLE_COUNT, shape, seed=seed)
    calibration = None
    if route == "mcmc":
        prior = train_prior(examples, minutes=0.4 * minutes, seed=seed, device=device)
        posterior = sample_posterior(
            problem, prior, y, minutes=0.6 * minutes, seed=seed, device=device
        )
    else:
        sampler = train_amortized(
            examples[HELD_OUT_COUNT:],
            problem=problem,
            minutes=0.75 * minutes,
            seed=seed,
            device=device,
        )
        posterior = sampler.sample(y, seed=seed)
        calibration = calibrate(
            sampler, problem, examples[:HELD_OUT_COUNT], seed=seed, device=device
        )
    assert isinstance(posterior, Posterior)
    title = "An inclusion, from a noisy temperature field"
    write_report(
        posterior,
        report_path,
        title=title,
        truth=truth[coarse_nodes],
        calibration=calibration,
        overwrite=True,
    )
    return posterior
