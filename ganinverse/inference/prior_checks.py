"""Checks of the prior: prior-data conflict, and the Bayes factor against the baseline."""

import math

import torch
from scipy import special
from torch import Tensor

from ..checks.residuals import SIGNIFICANCE_LEVEL
from ..mcmc.chains import Evidence
from ..mcmc.laplace import fit_laplace
from ..mcmc.lbfgs import run_lbfgs
from .initialization import InferenceContext
from .log_density import LatentPosterior

#: The number of importance samples for an evidence estimate. Heuristic.
IMPORTANCE_SAMPLE_COUNT = 64
#: The limit on rank * latent_dim of the baseline's curvature. More would take longer than sampling.
MAX_CURVATURE_VALUES = 2**23


def check_prior_data_conflict(latents: Tensor) -> tuple[str, ...]:
    """A failure message if ``(n, d)`` posterior `latents` lie in the tail of N(0, I).

    If the prior is correct, a posterior draw is marginally standard normal. Its norm is tested, and
    so is its largest entry, which detects a conflict in one direction among many.
    """
    latent_dim = latents.shape[1]
    norm_p_value = special.chdtrc(latent_dim, float(latents.square().sum(1).median()))
    entry_p_value = 2 * latent_dim * special.ndtr(-float(latents.abs().amax(1).median()))
    if min(norm_p_value, entry_p_value) >= SIGNIFICANCE_LEVEL / 2:
        return ()
    return (
        "The prior cannot explain this measurement: the fields that fit it lie far out in the "
        "prior's tail. Check the units, or use examples or a prior that resemble the field.",
    )


async def estimate_baseline_evidence(
    context: InferenceContext, measurement: Tensor, deadline: float, rng: torch.Generator
) -> float | None:
    """log p(y) under a trained prior's baseline, by importance sampling, which is biased low.

    It is exact for a linear model whose rank is within that of the estimated curvature. It is None
    without a trained prior or without a gradient.
    """
    if context.trained_prior is None or not context.differentiable:
        return None
    baseline = context.trained_prior.baseline
    device = context.device
    density = LatentPosterior(context.problem, baseline, measurement.to(device))
    target = density.create_log_density()
    origin = torch.zeros(1, baseline.latent_dim, dtype=torch.float64, device=device)
    mode = (
        await run_lbfgs(density.create_log_density(level=0.0), origin, 60, 1e-2, deadline)
    ).position
    rank = MAX_CURVATURE_VALUES // baseline.latent_dim
    gaussian = await fit_laplace(target, density.to_position(mode)[0], rng, deadline, max_rank=rank)
    _, log_weights = await gaussian.sample_with_weights(target, IMPORTANCE_SAMPLE_COUNT, rng)
    return density.compute_log_evidence(
        float(log_weights.logsumexp(0)) - math.log(IMPORTANCE_SAMPLE_COUNT)
    )


def check_bayes_factor(
    evidence: Evidence | None, baseline_log_evidence: float | None
) -> tuple[str, ...]:
    """A failure message if the Bayes factor of the baseline over the trained prior is too large.

    If the trained prior is correct, the factor exceeds k with a probability of at most 1 / k.
    """
    if evidence is None or baseline_log_evidence is None:
        return ()
    log_bayes_factor = baseline_log_evidence - evidence.log
    if log_bayes_factor < 2 * evidence.error - math.log(SIGNIFICANCE_LEVEL):
        return ()
    return (
        "The learned prior loses to a Gaussian fitted to the same examples, by "
        f"{log_bayes_factor:.0f} in log evidence. Train longer or on examples more like this "
        "field, or use prior.baseline.",
    )
