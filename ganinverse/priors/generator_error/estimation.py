"""Estimate the generator error from the residuals of held-out examples."""

from collections.abc import Callable
from functools import partial

import torch
from scipy.optimize import nnls
from torch import Tensor, nn
from torch.nn.functional import pad

from ...geometry import FieldSpec
from ...linalg.low_rank import LowRankCovariance
from ...linalg.pca import compute_principal_directions
from ...networks.scaling import FieldScaling
from ...networks.texture import TextureGenerator
from ...runtime.budget import Budget
from ...runtime.chunking import get_capacity_factor, split_chunks, subsample_evenly
from ...runtime.rng import sample_normal_like
from ..trained import generate_displaced_fields
from . import constants
from .displacement import Displacement
from .inflation import fit_inflation
from .model import GeneratorError, compute_scale_features
from .projection import encode_examples, find_nearest_latents, project_examples


def estimate_generator_error(
    generator: nn.Module,
    scaling: FieldScaling,
    latent_dim: int,
    held_out: Tensor,
    components: Tensor,
    variance: Tensor,
    budget: Budget,
    rng: torch.Generator,
) -> GeneratorError:
    """Fit a displacement, the scale and covariance of the remaining residuals, and their inflation.

    Args:
        held_out: ``(n, *shape)`` standardized examples on which `generator` was not trained.
        components: ``(k, d)``, the standardized examples' principal directions times their std.
        variance: ``shape``, of each entry over the standardized examples.
    """
    capacity = get_capacity_factor(rng.device) * constants.MAX_PROJECTED_VALUES // variance.numel()
    examples = subsample_evenly(held_out, max(16, capacity))
    field_spec = FieldSpec.from_batch(examples)
    generate_displaced = partial(generate_displaced_fields, generator, scaling)

    generate = partial(generate_displaced, Displacement(field_spec.shape, 0.0))
    timeout = constants.INITIAL_PROJECTION_TIME_FRACTION * budget.get_remaining_seconds()
    if isinstance(generator, TextureGenerator):
        # Its latent already moves each edge locally, so it needs no displacement.
        zeros = examples.new_zeros(len(examples), latent_dim)
        starts = encode_examples(generator, scaling, zeros, examples, timeout)[:, None]
        relative_rmse = None
        pixels = 0.0
    else:
        starts = find_nearest_latents(generate, latent_dim, examples, rng)
        # This projection gives two scalars, for which a third of the examples suffices.
        subset = slice(None, None, 3 if field_spec.spatial_dims == 2 and len(examples) > 48 else 1)
        targets = examples[subset]
        latents, fields = project_examples(generate, starts[subset], targets, timeout)
        starts[subset, 0] = latents
        relative_rmse = _compute_relative_rmse(targets - fields, variance)
        pixels = _estimate_displacement_std(generate_displaced, latents, fields, targets, rng)
    displacement = Displacement(field_spec.shape, pixels).to(examples.device)

    generate = partial(generate_displaced, displacement)
    timeout = constants.FINAL_PROJECTION_TIME_FRACTION * budget.get_remaining_seconds()
    starts = pad(starts, (0, displacement.size))
    latents, fields = project_examples(generate, starts, examples, timeout)
    residuals = examples - fields
    features = compute_scale_features(fields, variance)
    weights = _fit_scale_weights(features, residuals)
    scaled_residuals = (residuals / (features @ weights).sqrt()).nan_to_num(0.0, 0.0, 0.0)
    mean, covariance = _fit_gaussian(scaled_residuals, rng)
    saturation = _measure_saturation(examples, fields, scaling)
    if relative_rmse is None:
        relative_rmse = _compute_relative_rmse(residuals, variance)

    def build_error(inflation: float) -> GeneratorError:
        return GeneratorError(
            Displacement(field_spec.shape, inflation * pixels).to(examples.device),
            share=relative_rmse,
            variance=variance,
            weights=weights,
            mean=mean,
            factor=inflation * covariance.factor,
            independent_std=inflation * covariance.independent_std,
            global_factor=components[:0].clone(),
            saturation=saturation,
        )

    timeout = constants.FINAL_PROJECTION_TIME_FRACTION * budget.get_remaining_seconds()
    return build_error(
        fit_inflation(build_error(1.0), generate, latents, examples, components, timeout, rng)
    )


def _fit_gaussian(residuals: Tensor, rng: torch.Generator) -> tuple[Tensor, LowRankCovariance]:
    """The mean and covariance of ``(n, *shape)`` `residuals` that have unit scale."""
    is_planar = FieldSpec.from_batch(residuals).spatial_dims == 2
    fit_rows, validation_rows = (
        (_augment_with_shifts(split, rng) if is_planar else split).flatten(1)
        for split in (residuals[::2], residuals[1::2])
    )
    rows = torch.cat([fit_rows, validation_rows])
    inverse_t_squared = (rows.var(0) / len(residuals) / rows.mean(0).square()).nan_to_num(1.0)
    mean = rows.mean(0) * (1 - constants.MEAN_SHRINKAGE_THRESHOLD * inverse_t_squared).clamp(min=0)
    rank = min(constants.MAX_RANK, len(fit_rows) // 3 + 1, len(mean))
    directions = compute_principal_directions(fit_rows - mean, rank, rng)
    prior_count = constants.VARIANCE_PRIOR_COUNT
    shrinkage = prior_count / (prior_count + len(validation_rows))
    return mean, LowRankCovariance.from_directions(
        directions, validation_rows - mean, shrinkage=shrinkage
    )


def _compute_relative_rmse(residuals: Tensor, variance: Tensor) -> float:
    return float((residuals.square().mean() / variance.mean()).sqrt())


@torch.no_grad()
def _estimate_displacement_std(
    generate: Callable[[Displacement, Tensor], Tensor],
    latents: Tensor,
    fields: Tensor,
    examples: Tensor,
    rng: torch.Generator,
) -> float:
    """The displacement std, in pixels, that changes the median field by as much as its residual.

    It is found by fixed-point iteration. `fields` are those of `latents` without a displacement.
    """
    pixels = 0.25
    residual_norms = (examples - fields).flatten(1).norm(dim=1)
    for _ in range(3):
        displacement = Displacement(examples.shape[1:], pixels).to(examples.device)
        if not displacement.size:
            return 0.0
        coefficients = sample_normal_like(latents.new_empty(len(latents), displacement.size), rng)
        chunks = split_chunks(torch.cat([latents, coefficients], dim=1), examples[0].numel())
        changes = torch.cat([generate(displacement, chunk) for chunk in chunks]) - fields
        ratios = residual_norms / changes.flatten(1).norm(dim=1)
        pixels = displacement.pixels * float(ratios.nanmedian())
    return pixels


def _measure_saturation(examples: Tensor, fields: Tensor, scaling: FieldScaling) -> Tensor:
    """`GeneratorError.saturation`, from `examples` and their nearest generated `fields`."""
    low, high = scaling.get_standardized_bounds(examples.dtype)
    fractions = []
    for bound in (low, high):
        is_near_bound = (fields - bound).abs() < constants.NEAR_BOUND_FRACTION * (high - low)
        is_near_bound &= ~scaling.constant
        is_on_bound = (examples - bound).abs() < constants.ON_BOUND_FRACTION * (high - low)
        fractions.append((is_near_bound & is_on_bound).sum() / (is_near_bound.sum() + 1))
    return torch.stack(fractions).to(examples)


def _fit_scale_weights(features: Tensor, residuals: Tensor) -> Tensor:
    """w >= 0 with `features` @ w = Var(`residuals`), by iteratively reweighted least squares."""
    design = features.flatten(0, -2).double().cpu()
    squared_residuals = residuals.flatten().double().cpu().square()
    min_variance = 1e-3 * float(squared_residuals.mean()) + 1e-12
    variances = torch.ones_like(squared_residuals)
    for _ in range(3):
        # The normal equations keep the solver's work independent of the number of pixels.
        weighted_design = design / variances[:, None]
        ridge = 1e-9 * torch.eye(design.shape[1]) * weighted_design.square().sum()
        cholesky_factor = torch.linalg.cholesky(weighted_design.T @ weighted_design + ridge)
        right_side = weighted_design.T @ (squared_residuals / variances)[:, None]
        target = torch.linalg.solve_triangular(cholesky_factor, right_side, upper=False)
        weights = torch.from_numpy(nnls(cholesky_factor.T.numpy(), target[:, 0].numpy())[0])
        weights[0] += min_variance
        variances = design @ weights + min_variance
    return weights.to(residuals)


def _augment_with_shifts(residuals: Tensor, rng: torch.Generator) -> Tensor:
    """Append cyclic shifts of ``(n, H, W)`` scaled `residuals`, by up to a quarter of each side.

    Scaled residuals are approximately stationary, so the shifts compensate for a small n.
    """
    target_count = max(4 * constants.MAX_RANK, 2 * len(residuals))
    capacity = max(2**22 // residuals[0].numel(), 64)
    copy_count = min(target_count, capacity) // len(residuals)
    max_shift = torch.tensor(residuals.shape[1:], device=residuals.device) / 4
    uniform = torch.rand(copy_count, 2, generator=rng, device=residuals.device)
    shifts = ((2 * uniform - 1) * max_shift).round().long()
    return torch.cat([residuals, *(residuals.roll(shift, (1, 2)) for shift in shifts.tolist())])
