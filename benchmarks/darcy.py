"""Two-phase Darcy flow: amortized inference against tempered pCN on the true Gaussian latent.

    python benchmarks/darcy.py --reference darcy.safetensors [--train MINUTES]

A rebuild of a problem of PosteriorBench (arXiv:2609.20794), so its figures are not official scores.
-div(a grad u) = 1 on the unit square with u = 0 on the edge, at 128x128 nodes. The coefficient a is
12 where a Gaussian field is non-negative and 3 elsewhere. That field's cosine amplitudes are
1 / (pi^2 (k1^2 + k2^2) + 9), without a constant mode. 128 random nodes are read with noise 1.5e-3.

The reference is tempered SMC with pCN moves under a 33x33 model, with importance weights for the
128x128 one. Independent populations give its Monte Carlo error. It is saved to --reference.
"""

import argparse
import math
import statistics
import time
import warnings
from itertools import pairwise
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import avg_pool2d

import forward_models as fm
import ganinverse as gi

SIDE = 128
SENSOR_COUNT = 128
NOISE_STD = 1.5e-3
EXAMPLE_COUNT = 12_000
POPULATION_COUNT = 4
#: The likelihood's exponent at stage k is (k / STAGE_COUNT)^3.
STAGE_COUNT = 12
MOVES_PER_STAGE = 6
#: At the full likelihood, the particles are solved on the fine grid after each block of moves.
BLOCK_COUNT = 4
MOVES_PER_BLOCK = 60
TARGET_ACCEPTANCE = 0.3
#: The coarse model's cells, and its latent's cosine modes, along each axis.
COARSE_SIDE = 32


def compute_amplitudes(latents: Tensor) -> Tensor:
    wavenumbers = torch.arange(latents.shape[-1]).to(latents)
    amplitudes = 1 / (math.pi**2 * (wavenumbers[:, None] ** 2 + wavenumbers**2) + 9)
    amplitudes[0, 0] = 0
    return amplitudes


def decode_fields(latents: Tensor, side: int = SIDE) -> Tensor:
    """``(n, side, side)`` coefficients, from the standard normal `latents` of the lowest modes."""
    wavenumbers = torch.arange(latents.shape[-1]).to(latents)
    basis = (math.pi * wavenumbers[:, None] * (torch.arange(side).to(latents) + 0.5) / side).cos()
    basis[1:] *= math.sqrt(2)
    return torch.where(basis.T @ (compute_amplitudes(latents) * latents) @ basis >= 0, 12.0, 3.0)


def sample_fields(field_count: int, seed: int) -> Tensor:
    rng = torch.Generator().manual_seed(seed)
    return decode_fields(torch.randn(field_count, SIDE, SIDE, generator=rng))


def make_problem() -> gi.InverseProblem:
    indices = torch.randperm(SIDE**2, generator=torch.Generator().manual_seed(0))[:SENSOR_COUNT]
    sensors = torch.stack([indices % SIDE, indices // SIDE], dim=1) / (SIDE - 1)
    model = fm.HeatConduction((SIDE, SIDE), source=1.0, sensors=sensors)
    return gi.InverseProblem(model, gi.GaussianNoise(std=NOISE_STD))


@torch.no_grad()
def sample_population(
    problem: gi.InverseProblem, y: Tensor, particle_count: int, rng: torch.Generator
) -> Tensor:
    """The posterior mean map of one SMC population. It shares no sampling code with the package."""
    coarse_options = {"shape": (COARSE_SIDE + 1,) * 2, "coefficient_shape": (COARSE_SIDE,) * 2}
    coarse_model = fm.HeatConduction(**problem.model.arguments | coarse_options)

    def compute_log_likelihood(predictions: Tensor) -> Tensor:
        return -((predictions - y) / NOISE_STD).square().sum(1) / 2

    def evaluate_coarse_model(latents: Tensor) -> Tensor:
        geometric_means = avg_pool2d(decode_fields(latents, 2 * COARSE_SIDE).log(), 2).exp()
        return compute_log_likelihood(coarse_model(geometric_means))

    def sample_latents(side: int) -> Tensor:
        return torch.randn(particle_count, side, side, generator=rng, device=rng.device)

    latents = sample_latents(COARSE_SIDE)
    log_likelihood = evaluate_coarse_model(latents)
    # The measurement constrains the lowest modes most, so they take the smallest steps.
    relative_steps = compute_amplitudes(latents).clamp(min=1e-9) ** -0.5
    step_size = 1 / float(relative_steps.min())

    def move_particles(exponent: float, move_count: int, *, adapts: bool) -> None:
        nonlocal latents, log_likelihood, step_size
        for _ in range(move_count):
            steps = (step_size * relative_steps).clamp(max=1)
            proposals = (1 - steps**2).sqrt() * latents + steps * sample_latents(COARSE_SIDE)
            proposed_log_likelihood = evaluate_coarse_model(proposals)
            uniform = torch.rand(particle_count, generator=rng, device=rng.device)
            is_accepted = uniform.log() < exponent * (proposed_log_likelihood - log_likelihood)
            latents = torch.where(is_accepted[:, None, None], proposals, latents)
            log_likelihood = torch.where(is_accepted, proposed_log_likelihood, log_likelihood)
            if adapts:
                step_size *= math.exp(is_accepted.float().mean() - TARGET_ACCEPTANCE)
                step_size = min(step_size, 1 / float(relative_steps.min()))

    for previous, exponent in pairwise((k / STAGE_COUNT) ** 3 for k in range(STAGE_COUNT + 1)):
        weights = ((exponent - previous) * log_likelihood).softmax(0)
        indices = torch.multinomial(weights, particle_count, replacement=True, generator=rng)
        latents, log_likelihood = latents[indices], log_likelihood[indices]
        move_particles(exponent, MOVES_PER_STAGE, adapts=True)
    fields = []
    log_weights = []
    for _ in range(BLOCK_COUNT):
        move_particles(1.0, MOVES_PER_BLOCK, adapts=False)
        all_modes = sample_latents(SIDE)
        all_modes[:, :COARSE_SIDE, :COARSE_SIDE] = latents
        fields.append(decode_fields(all_modes))
        log_weights.append(compute_log_likelihood(problem.model(fields[-1])) - log_likelihood)
    return torch.tensordot(torch.cat(log_weights).softmax(0), torch.cat(fields), dims=1).cpu()


def compute_reference(
    problem: gi.InverseProblem, measurements: Tensor, particle_count: int
) -> Tensor:
    """``(POPULATION_COUNT, cases, SIDE, SIDE)`` mean maps."""
    rng = torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(0)
    means = [
        sample_population(problem, y, particle_count, rng)
        for y in measurements.to(rng.device).repeat(POPULATION_COUNT, 1)
    ]
    return torch.stack(means).unflatten(0, (POPULATION_COUNT, -1))


def compute_errors(mean: Tensor, std: Tensor, reference_mean: Tensor) -> tuple[float, float]:
    """Relative L2 errors of the mean and std maps, with all cases stacked."""
    reference_std = compute_two_phase_std(reference_mean)
    return (
        float((mean - reference_mean).norm() / reference_mean.norm()),
        float((std - reference_std).norm() / reference_std.norm()),
    )


def compute_two_phase_std(mean: Tensor) -> Tensor:
    return ((mean - 3) * (12 - mean)).clamp(min=0).sqrt()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reference", type=Path, required=True)
    parser.add_argument("--cases", type=int, default=8)
    parser.add_argument("--particles", type=int, default=64, help="in each population")
    parser.add_argument("--train", type=float, default=5, metavar="MINUTES", help="0 skips it")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", gi.UntrustedWarning)
    problem = make_problem()
    if not arguments.reference.exists():
        measurements = problem.simulate(sample_fields(arguments.cases, seed=1), seed=1)
        means = compute_reference(problem, measurements, arguments.particles)
        save_file({"measurements": measurements, "means": means}, arguments.reference)
    reference = load_file(arguments.reference)
    # The difference of the two halves has twice the std of their mean.
    first, second = (half.mean(0) for half in reference["means"].chunk(2))
    mean_error, std_error = compute_errors(first, compute_two_phase_std(first), second)
    print("| Method | Mean error | Std error | Trusted | Seconds a case |\n|---|--:|--:|--:|--:|")
    print(f"| The reference itself | {mean_error / 2:.3f} | {std_error / 2:.3f} | | |", flush=True)
    if not arguments.train:
        return
    examples = sample_fields(EXAMPLE_COUNT, seed=0)
    sampler = gi.train_amortized(examples, problem=problem, minutes=arguments.train, seed=0)
    results = []
    for y in reference["measurements"]:
        start_time = time.perf_counter()
        posterior = sampler.sample(y, seed=0)
        seconds = time.perf_counter() - start_time
        results.append((posterior.mean, posterior.std, posterior.diagnostics.trusted, seconds))
    means, stds, verdicts, seconds = zip(*results, strict=True)
    mean_error, std_error = compute_errors(
        torch.stack(means), torch.stack(stds), reference["means"].mean(0)
    )
    print(
        f"| Route 2 | {mean_error:.3f} | {std_error:.3f} | {sum(verdicts)} of {len(verdicts)} "
        f"| {statistics.median(seconds):.1f} |"
    )


if __name__ == "__main__":
    main()
