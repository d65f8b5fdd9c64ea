"""A feature that the examples lack, added to the draws of latent-space MCMC."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..checks.predictive import check_predictions
from ..checks.residuals import CHECKED_DRAWS
from ..posterior.draws import FieldDraws
from ..posterior.result import Posterior
from ..priors import AugmentedPrior
from ..refinement.departure import FieldTransform, apply_departure, has_local_failure
from ..refinement.likelihood import MeasurementLikelihood, can_refine
from ..refinement.result import CheckedDraws
from ..refinement.thresholds import UPDATE_ITERATION_COUNT
from ..runtime.chunking import map_rows, split_chunks, subsample_evenly
from ..runtime.rng import make_rng
from . import thresholds
from .initialization import InferenceContext

TIMEOUT_ADVISORY = (
    "No feature outside the examples was fitted where the local test failed, since too little time "
    "was left. Increase minutes."
)


@dataclass(frozen=True)
class _StoredDraws:
    """A `DrawSource` of ``(n, *shape)`` `fields`, which another measurement would not change."""

    context: InferenceContext
    measurement: Tensor
    fields: Tensor
    seed: int

    def condition_on(self, measurement: Tensor) -> None:
        return None

    def transform_and_check(self, transform: FieldTransform) -> CheckedDraws:
        device = self.context.device
        problem = self.context.problem
        field_size = self.fields[0].numel()
        rng = make_rng(self.seed, "departure", device)
        fields = map_rows(lambda chunk: transform(chunk, rng), self.fields, field_size, device)
        draws = FieldDraws(lambda: split_chunks(fields, field_size))
        checked_fields = subsample_evenly(fields, CHECKED_DRAWS)
        predictions = map_rows(problem.predict_reshaped, checked_fields, field_size, device)
        diagnostics = check_predictions(
            problem, self.measurement, checked_fields.to(device), predictions, scaling=None
        )
        return CheckedDraws(draws, checked_fields, diagnostics)


def add_departure(
    posterior: Posterior,
    context: InferenceContext,
    seed: int,
    *,
    keeps_all_draws: bool,
    max_evaluation_count: float,
) -> Posterior:
    """`posterior`, corrected if its chains converged but its local residual test failed.

    `context` and ``posterior.measurement`` must have no missing readings.

    Args:
        keeps_all_draws: Otherwise the chains are thinned, since each draw costs many gradients.
        max_evaluation_count: The gradients for which time is left.
    """
    diagnostics = posterior.diagnostics
    earlier = CheckedDraws(posterior.draws, posterior.draws.first, diagnostics)
    if not (
        isinstance(context.prior, AugmentedPrior)
        and diagnostics.converged
        and has_local_failure(earlier)
        and can_refine(context.problem)
    ):
        return posterior
    assert posterior.latent is not None and posterior.log_density is not None
    chain_count, draw_count = posterior.log_density.shape
    indices = torch.arange(chain_count * draw_count).view(chain_count, draw_count)
    if not keeps_all_draws:
        indices = subsample_evenly(indices, thresholds.CPU_CHAIN_COUNT)
        indices = subsample_evenly(indices.T, thresholds.MAX_DEPARTURE_DRAW_COUNT // len(indices)).T
    if indices.numel() * UPDATE_ITERATION_COUNT > max_evaluation_count:
        return replace(
            posterior, diagnostics=diagnostics.add_results(advisories=[TIMEOUT_ADVISORY])
        )
    fields = posterior.draws.select_draws(indices.flatten())
    result = apply_departure(
        replace(earlier, checked_fields=fields),
        _StoredDraws(context, posterior.measurement, fields, seed),
        context.prior.trained.scaling,
        MeasurementLikelihood(context.problem, posterior.measurement.to(context.device)),
    )
    if not result.corrections:
        return replace(posterior, diagnostics=result.diagnostics)
    chains = diagnostics.chains
    assert chains is not None
    chains = replace(chains, least_ess=min(chains.least_ess, float(indices.numel())))
    return replace(
        posterior,
        draws=result.draws,
        diagnostics=replace(result.diagnostics, chains=chains, advisories=diagnostics.advisories),
        settings=posterior.settings
        | {
            "departure": result.corrections[0],
            "draws per chain": indices.shape[1],
            "chains": len(indices),
        },
        latent=posterior.latent.flatten(0, 1)[indices],
        log_density=posterior.log_density.flatten()[indices],
        map=None,
    )
