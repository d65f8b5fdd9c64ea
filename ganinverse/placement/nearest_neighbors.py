"""The posterior of a few readings by importance weighting, and their selection for that posterior.

If the prior has few degrees of freedom, this detects what a linear estimate cannot: a reading that
discriminates between fields for which the other readings are equal.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .thresholds import DRAW_COUNT, MAX_CANDIDATE_COUNT, MIN_Z_SCORE, NEIGHBOR_COUNT, TRIAL_COUNT


@dataclass(frozen=True)
class NearestNeighborPosterior:
    """Simulated pairs, whose readings have independent Gaussian noise of unit variance.

    Attributes:
        components: ``(n, k)``, the fields' coordinates along orthonormal directions.
        signals: ``(n, candidates)``, their noise-free readings.
        trial_measurements: The first rows of `signals`, with noise.
    """

    components: Tensor
    signals: Tensor
    trial_measurements: Tensor

    def estimate_means(self, fields: Tensor, measurements: Tensor, selected: list[int]) -> Tensor:
        """``(m, d)`` posterior means of the ``(n, d)`` simulated `fields`.

        Args:
            measurements: ``(m, candidates)``, of which only the `selected` columns are used.
        """
        chunks = (
            _find_neighbors(self._compute_distances(chunk, selected))
            for chunk in measurements.split(TRIAL_COUNT)
        )
        indices, weights = zip(*chunks, strict=True)
        return _average_rows(fields, torch.cat(indices), torch.cat(weights))

    def refine_selection(
        self, selected: list[int], sweep_count: int, rng: torch.Generator
    ) -> list[int]:
        """Replace each of `selected` in turn by the candidate with the highest gain.

        Returns `selected` itself unless the reduction of the error is statistically significant.
        """
        refined = selected
        for _ in range(sweep_count * len(selected)):
            replaced, *retained = refined
            permutation = torch.randperm(self.signals.shape[1], generator=rng)
            random_candidates = permutation[:MAX_CANDIDATE_COUNT].tolist()
            candidates = sorted({replaced, *random_candidates} - set(retained))
            best_index = int(self._estimate_gains(retained, candidates, rng).argmax())
            refined = [*retained, candidates[best_index]]
        gains = self._compute_squared_errors(selected) - self._compute_squared_errors(refined)
        is_significant = gains.mean() > MIN_Z_SCORE * gains.std() / len(gains) ** 0.5
        return refined if is_significant else selected

    def _compute_squared_errors(self, selected: list[int]) -> Tensor:
        """The squared error of the posterior mean, for each trial measurement."""
        means = _average_rows(self.components, *self._find_trial_neighbors(selected))
        return (means - self.components[: len(means)]).square().sum(1)

    def _estimate_gains(
        self, selected: list[int], candidates: list[int], rng: torch.Generator
    ) -> Tensor:
        """Each candidate's variance reduction, by linear regression in each trial's posterior."""
        indices, weights = self._find_trial_neighbors(selected)
        choices = torch.multinomial(weights, DRAW_COUNT, replacement=True, generator=rng)
        signals = self.signals[:, candidates]
        gains = self.signals.new_zeros(len(candidates))
        for draw_indices in indices.gather(1, choices).split(32):
            x = _center_draws(self.components[draw_indices])
            y = _center_draws(signals[draw_indices])
            gains += (((x @ x.mT @ y) * y).sum(1) / (y.square().sum(1) + DRAW_COUNT - 1)).sum(0)
        return gains

    def _find_trial_neighbors(self, selected: list[int]) -> tuple[Tensor, Tensor]:
        """Each trial measurement's own field is excluded."""
        distances = self._compute_distances(self.trial_measurements, selected)
        return _find_neighbors(distances.fill_diagonal_(torch.inf))

    def _compute_distances(self, measurements: Tensor, selected: list[int]) -> Tensor:
        return torch.cdist(measurements[:, selected].double(), self.signals[:, selected].double())


def _find_neighbors(distances: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the indices of the smallest distances, and their normalized likelihoods."""
    neighbor_count = min(NEIGHBOR_COUNT, distances.shape[1] - 1)
    nearest_distances, indices = distances.topk(neighbor_count, largest=False, sorted=False)
    return indices, (-nearest_distances.square() / 2).softmax(1)


def _average_rows(table: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Row i of the result is the sum over j of weights[i, j] table[indices[i, j]]."""
    return torch.nn.functional.embedding_bag(
        indices, table, per_sample_weights=weights.to(table), mode="sum"
    )


def _center_draws(draws: Tensor) -> Tensor:
    return draws - draws.mean(1, keepdim=True)
