"""A density's normalizing constant from existing draws, by bridge sampling."""

import math

import torch

from ..runtime.chunking import subsample_evenly
from .base import LogDensity
from .chains import Chains, Evidence
from .laplace import Gaussian
from .mixture import LaplaceMixture

# All of these are heuristic.

#: The most draws from the posterior, and from the proposal.
MAX_DRAW_COUNT = 1024
MAX_ITERATIONS = 50
#: In nats, on the update of the fixed-point iteration.
TOLERANCE = 1e-4
#: The smallest sum of bridge weights, in either sample, that gives an estimate.
MIN_OVERLAP = 10


async def estimate_bridge_evidence(
    density: LogDensity,
    chains: Chains,
    proposal: Gaussian | LaplaceMixture,
    ess: float,
    rng: torch.Generator,
) -> Evidence | None:
    """The optimal bridge of Meng and Wong (1996), or None if `proposal` has too little overlap.

    Args:
        proposal: Close to `density`, and not fitted to the draws in `chains`.
        ess: The effective sample size of `chains`.
    """
    positions, log_densities = (
        subsample_evenly(tensor.flatten(0, 1), MAX_DRAW_COUNT).to(rng.device)
        for tensor in (chains.values, chains.log_density)
    )
    proposed = await density.evaluate(proposal.sample(len(positions), rng))
    posterior_log_ratios = proposal.compute_log_weights(positions, log_densities)
    proposal_log_ratios = proposal.compute_log_weights(proposed.position, proposed.log_density)
    log_integral = posterior_log_ratios.median()
    for _ in range(MAX_ITERATIONS):
        proposal_weights = (proposal_log_ratios - log_integral).sigmoid()
        posterior_weights = (log_integral - posterior_log_ratios).sigmoid()
        update = (proposal_weights.mean() / posterior_weights.mean()).log()
        log_integral = log_integral + update / 2
        if not update.abs() > TOLERANCE:
            break
    if not min(proposal_weights.sum(), posterior_weights.sum()) > MIN_OVERLAP:
        return None
    variance = proposal_weights.var() / proposal_weights.mean().square() / len(positions)
    variance += (
        posterior_weights.var() / posterior_weights.mean().square() / min(ess, len(positions))
    )
    return Evidence(float(log_integral), math.sqrt(variance))
