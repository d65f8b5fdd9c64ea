"""Select the sensors or views that most reduce the expected posterior variance.

Fields x and readings y are simulated jointly. Among estimates that are linear in the selected
readings S, the best has the error variance tr Cxx - tr CxS (CSS + N)^-1 CSx. The expected posterior
variance equals that for a Gaussian prior and a linear model, and is below it otherwise. If
importance weighting of the simulated fields gives a better estimate, the selection is then refined
for that estimate.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import cholesky, solve_triangular

from ..linalg.pca import compute_principal_directions
from ..priors import Prior
from ..problem.inverse_problem import InverseProblem
from ..problem.noise import GaussianNoise, LowRankGaussianNoise, Noise
from ..runtime.chunking import subsample_evenly
from ..runtime.devices import Device, disable_reduced_precision, resolve_device
from ..runtime.rng import make_rng, sample_seed
from ..runtime.validation import Array, as_examples, check_size, validate_integer
from .nearest_neighbors import NearestNeighborPosterior
from .thresholds import (
    DEFAULT_FIELD_COUNT,
    EXCHANGE_SWEEP_COUNT,
    MAX_COMPONENT_COUNT,
    MAX_ERROR_RATIO,
    MAX_READING_COUNT,
    MAX_REFINED_COUNT,
    MIN_FIELDS_PER_READING,
    TRIAL_COUNT,
    VALIDATION_STRIDE,
)


@dataclass(frozen=True)
class Placement:
    """What `place_sensors` returns.

    Attributes:
        chosen: ``(count,)`` indices of the selected candidates, ascending.
        rms_error: The error of their readings' estimate, on a tenth of the fields left out of
            the search. The posterior mean's expected error is no larger.
        prior_rms_error: The RMS error without any reading.
    """

    chosen: Tensor
    rms_error: float
    prior_rms_error: float


@disable_reduced_precision()
@torch.no_grad()
def place_sensors(
    problem: InverseProblem,
    prior: Prior | Array,
    count: int,
    *,
    axis: int | None = None,
    draws: int | None = None,
    seed: int | None = None,
    device: Device = None,
) -> Placement:
    """Select `count` of a model's readings, greedily and then by exchanges. Needs no gradient.

    Args:
        problem: Its model gives the readings of all candidates.
        prior: A prior, or ``(n, *shape)`` example fields.
        axis: A candidate is all readings at one index of this axis of the output: 0 for the views
            of a sinogram, -1 for sensors under several load cases. By default it is one reading,
            indexed in row-major order.
        draws: The number of simulated fields; by default 4,000, or more for many readings.
    """
    if not isinstance(problem, InverseProblem):
        raise ValueError(f"problem must be an InverseProblem, not {problem!r:.80}.")
    count = validate_integer(count, "count")
    device = resolve_device(device)
    rng = make_rng(seed, "place sensors")
    examples = None if isinstance(prior, Prior) else as_examples(prior, minimum=10)

    def simulate_pairs(field_count: int) -> tuple[Tensor, Tensor]:
        fields = (
            prior.sample(field_count, seed=sample_seed(rng))
            if examples is None
            else subsample_evenly(examples, field_count)
        )
        model_inputs = fields.reshape(len(fields), *(problem.input_shape or fields.shape[1:]))
        return fields.flatten(1).double(), problem.solve(model_inputs, device).double()

    _, first_prediction = simulate_pairs(1)
    reading_indices = _group_readings(tuple(first_prediction.shape[1:]), axis, count)
    selected_reading_count = count * reading_indices.shape[1]
    min_field_count = MIN_FIELDS_PER_READING * selected_reading_count
    if draws is None:
        field_count = max(DEFAULT_FIELD_COUNT, 2 * min_field_count)
    else:
        field_count = validate_integer(draws, "draws", minimum=10)
    check_size((field_count, reading_indices.numel()), "The simulated readings")
    fields, predictions = simulate_pairs(field_count)
    if len(fields) < min_field_count:
        raise ValueError(
            f"Choosing {selected_reading_count:,} readings takes at least {min_field_count:,} "
            f"fields, but there are {len(fields):,}. Give more, or a prior such as "
            "GaussianPrior.fit(fields)."
        )
    return _select_candidates(
        fields, predictions, problem.nominal_noise, reading_indices, count, device, rng
    )


def _select_candidates(
    fields: Tensor,
    predictions: Tensor,
    noise: Noise,
    reading_indices: Tensor,
    count: int,
    device: torch.device,
    rng: torch.Generator,
) -> Placement:
    """Select `count` rows of `reading_indices`, given ``(n, d)`` fields and their predictions."""
    is_training = torch.arange(len(fields)) % VALIDATION_STRIDE > 0
    signals = noise.linearise(noise.expected(predictions)).flatten(1)
    measurements = noise.linearise(noise.sample(predictions, rng)).flatten(1)
    noise_factor, noise_variances = _decompose_noise_covariance(noise, measurements - signals)
    mean_signal = signals[is_training].mean(0)
    signals = signals - mean_signal
    measurements = measurements - mean_signal
    fields = fields - fields[is_training].mean(0)
    training_fields = fields[is_training]
    validation_fields = fields[~is_training]

    # Products of these two factors are sample covariances.
    field_factor = training_fields / math.sqrt(len(training_fields))
    signal_factor = signals[is_training] / math.sqrt(len(training_fields))
    directions = compute_principal_directions(
        field_factor, min(MAX_COMPONENT_COUNT, *field_factor.shape), rng
    )
    design = _LinearDesign(
        torch.cat([signal_factor, noise_factor]).to(device),
        noise_variances.to(device),
        ((field_factor @ directions).T @ signal_factor).to(device),
        reading_indices.to(device),
    )
    selected = sorted(design.select_candidates(count))
    columns = reading_indices[selected].flatten()
    weights = torch.cholesky_solve(
        measurements[~is_training][:, columns].T, design.factorize_covariance(selected).cpu()
    )
    estimates = (signal_factor[:, columns] @ weights).T @ field_factor
    rms_error = _compute_rms(estimates - validation_fields)

    has_independent_scalar_readings = reading_indices.shape[1] == 1 and not len(noise_factor)
    if has_independent_scalar_readings and 1 < count <= MAX_REFINED_COUNT:
        noise_stds = design.variances.cpu().sqrt()
        whitened = (measurements / noise_stds).float()
        posterior = NearestNeighborPosterior(
            (training_fields @ directions).float(),
            (signals[is_training] / noise_stds).float(),
            whitened[is_training][:TRIAL_COUNT],
        )

        def compute_neighbor_error(candidates: list[int]) -> float:
            means = posterior.estimate_means(training_fields, whitened[~is_training], candidates)
            return _compute_rms(means - validation_fields)

        if (neighbor_error := compute_neighbor_error(selected)) < MAX_ERROR_RATIO * rms_error:
            refined = sorted(posterior.refine_selection(selected, EXCHANGE_SWEEP_COUNT, rng))
            rms_error, selected = min(
                (min(rms_error, neighbor_error), selected),
                (compute_neighbor_error(refined), refined),
            )
    return Placement(torch.tensor(selected), rms_error, _compute_rms(validation_fields))


def _compute_rms(values: Tensor) -> float:
    return math.sqrt(values.square().mean())


class _LinearDesign:
    """Bayesian A-optimal design from the second moments of fields and readings.

    Args:
        factor, variances: The readings' covariance is ``factor' factor + diag(variances)``.
        cross_covariance: ``(k, readings)``, of the fields' components with the readings.
        reading_indices: ``(candidates, group_size)``, the readings of each candidate.
    """

    def __init__(
        self, factor: Tensor, variances: Tensor, cross_covariance: Tensor, reading_indices: Tensor
    ) -> None:
        self.factor = factor
        self.cross_covariance = cross_covariance
        self.reading_indices = reading_indices
        # The jitter keeps the covariance positive definite for constant or noise-free readings.
        factor_variances = factor.square().sum(0)
        jitter = 1e-10 * torch.where(factor_variances + variances > 0, factor_variances, 1.0)
        self.variances = variances + jitter
        self.diagonal_blocks = (
            _compute_gram_blocks(factor, reading_indices)
            + self.variances[reading_indices].diag_embed()
        )
        self._cached_rows: dict[int, Tensor] = {}

    def select_candidates(self, count: int) -> list[int]:
        """Greedy selection, followed by exchange sweeps until one changes nothing."""
        selected: list[int] = []
        while len(selected) < count:
            selected.append(int(self.compute_gains(selected).argmax()))
        for _ in range(EXCHANGE_SWEEP_COUNT):
            previous = set(selected)
            for _ in range(count):
                selected = [*selected[1:], int(self.compute_gains(selected[1:]).argmax())]
            if set(selected) == previous:
                break
        return selected

    def compute_gains(self, selected: list[int]) -> Tensor:
        """``(candidates,)``: the variance reduction from adding each candidate to `selected`."""
        cross_covariance = self.cross_covariance
        blocks = self.diagonal_blocks
        if selected:
            # Condition on the selected readings, by Schur complements.
            cholesky_factor = self.factorize_covariance(selected)
            columns = self.reading_indices[selected].flatten()
            whitened_rows = solve_triangular(
                cholesky_factor, self._get_covariance_rows(selected), upper=False
            )
            whitened_cross = solve_triangular(
                cholesky_factor, cross_covariance[:, columns].T, upper=False
            )
            cross_covariance = cross_covariance - whitened_cross.T @ whitened_rows
            blocks = blocks - _compute_gram_blocks(whitened_rows, self.reading_indices)
        whitened = solve_triangular(
            cholesky(blocks), cross_covariance.T[self.reading_indices], upper=False
        )
        gains = whitened.square().sum((1, 2))
        gains[selected] = -math.inf
        return gains

    def factorize_covariance(self, selected: list[int]) -> Tensor:
        """The Cholesky factor of the covariance of the `selected` candidates' readings."""
        columns = self.reading_indices[selected].flatten()
        covariance = self._get_covariance_rows(selected)[:, columns]
        return cholesky(covariance + self.variances[columns].diag())

    def _get_covariance_rows(self, selected: list[int]) -> Tensor:
        """The rows of ``factor' factor`` for `selected`. Those of the last call are reused."""
        self._cached_rows = {
            candidate: self._cached_rows[candidate]
            if candidate in self._cached_rows
            else self.factor[:, self.reading_indices[candidate]].T @ self.factor
            for candidate in selected
        }
        return torch.cat(list(self._cached_rows.values()))


def _compute_gram_blocks(factor: Tensor, reading_indices: Tensor) -> Tensor:
    """``(candidates, group_size, group_size)``: the diagonal blocks of ``factor' factor``."""
    columns = factor.T[reading_indices]
    return columns @ columns.mT


def _group_readings(output_shape: tuple[int, ...], axis: int | None, count: int) -> Tensor:
    """``(candidates, group_size)``: the row-major indices of each candidate's readings."""
    if axis is not None and axis not in range(-len(output_shape), len(output_shape)):
        raise ValueError(f"axis is {axis!r}, but the model's output has shape {output_shape}.")
    indices = torch.arange(math.prod(output_shape))
    groups = (
        indices[:, None]
        if axis is None
        else indices.view(output_shape).movedim(axis, 0).reshape(output_shape[axis], -1)
    )
    candidate_count, group_size = groups.shape
    if count > candidate_count:
        raise ValueError(f"count is {count}, but the model has only {candidate_count} candidates.")
    if count * group_size > MAX_READING_COUNT:
        raise ValueError(
            f"{count} candidates have {count * group_size:,} readings, past the limit of "
            f"{MAX_READING_COUNT:,}. Use a coarser model."
        )
    return groups


def _decompose_noise_covariance(noise: Noise, noise_draws: Tensor) -> tuple[Tensor, Tensor]:
    """F and v, with covariance F' F + diag(v). If not Gaussian, v is from ``(n, m)`` draws."""
    empty_factor = noise_draws[:0]
    if isinstance(noise, LowRankGaussianNoise):
        factor, variances = _decompose_noise_covariance(noise.noise, noise_draws)
        return torch.cat(
            [factor, noise.compute_error_factor()]
        ), variances + noise.std.flatten() ** 2
    if not isinstance(noise, GaussianNoise):
        return empty_factor, noise_draws.square().mean(0)
    if noise.correlated:
        return noise.scale.T, torch.zeros_like(noise_draws[0])
    return empty_factor, noise.scale.flatten().square().expand_as(noise_draws[0])
