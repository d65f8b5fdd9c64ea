"""Detection of measurements outside the network's training distribution."""

import torch
from torch import Tensor, nn

from ..posterior.diagnostics import Check
from ..runtime.chunking import subsample_evenly
from ..storage.schema import register_type
from .conditioner import Condition
from .linear_estimator import LinearEstimator
from .thresholds import (
    DISTANCE_NEIGHBOR_COUNT,
    MAX_REFERENCE_COUNT,
    RECONSTRUCTION_NEIGHBOR_COUNT,
    RECONSTRUCTION_RIDGE,
    RECONSTRUCTION_SIGNIFICANCE_LEVEL,
    TAIL_LIMIT_MARGIN,
    TAIL_RETURN_PERIOD,
)


@register_type("Novelty", "weights limits validation_factor", known="training_components")
class OutOfDistributionDetector(nn.Module):
    """Compares a measurement's principal components and their residual with the training data's.

    With enough components, it also reconstructs the linear estimate of the field from those of the
    nearest examples. That detects a new combination of in-distribution features.

    Args:
        training_embeddings: ``(n, embedding_size)``, whose components are stored as the neighbours.
        validation_condition: The condition of the in-distribution validation pairs. It sets the
            limits.

    Attributes:
        weights: ``(rank,)``, the signal's fraction of each component's variance.
        training_components: ``(n, rank)``, multiplied by `weights`.
        limits: ``(2,)``, of the nearest-neighbour distance and of the RMS residual.
        validation_factor: The median reconstruction error of validation examples over that of
            training examples, which may overlap each other. It is at least 1.
    """

    weights: Tensor
    training_components: Tensor
    limits: Tensor
    validation_factor = 1.0
    transient_fields = ("_reconstruction",)
    _reconstruction: _EstimateReconstruction | None = None

    def __init__(
        self,
        estimator: LinearEstimator,
        training_embeddings: Tensor,
        validation_condition: Condition,
    ) -> None:
        super().__init__()
        # Components that are mostly noise would only add noise to the distances.
        self.register_buffer("weights", 1 / (1 + estimator.shrinkage))
        self.register_buffer(
            "training_components", training_embeddings[:, : estimator.rank] * self.weights
        )
        self.register_buffer(
            "limits", estimate_upper_limit(self._compute_statistics(validation_condition))
        )
        if reconstruction := self._get_reconstruction(estimator):
            validation_error = reconstruction.compute_errors(
                validation_condition.embedding
            ).median()
            self.validation_factor = max(1.0, float(validation_error / reconstruction.median_error))

    def check_conditions(self, condition: Condition, estimator: LinearEstimator) -> list[Check]:
        """For each measurement, a check of the largest ratio of a statistic to its limit."""
        ratios = (self._compute_statistics(condition) / self.limits.clamp(min=1e-30)).amax(1).cpu()
        if reconstruction := self._get_reconstruction(estimator):
            limit = reconstruction.max_error * self.validation_factor
            ratios = ratios.maximum(reconstruction.compute_errors(condition.embedding) / limit)
        return [
            Check(
                "Distance from the training data, over its limit",
                ratio,
                1.0,
                f"The measurement lies outside the training distribution, at {ratio:.3g} times "
                "the limit on its distance, where the network's error bars are untested. Check its "
                "units, orientation and noise level, or train on fields like this one.",
            )
            for ratio in ratios.tolist()
        ]

    def _get_reconstruction(self, estimator: LinearEstimator) -> _EstimateReconstruction | None:
        """None if the neighbours would span the whole space, or be a quarter of the examples."""
        max_neighbor_count = min(*estimator.weights.shape, len(self.training_components) // 4)
        if max_neighbor_count > RECONSTRUCTION_NEIGHBOR_COUNT and self._reconstruction is None:
            components = self.training_components / self.weights
            self._reconstruction = _EstimateReconstruction(
                estimator, subsample_evenly(components, MAX_REFERENCE_COUNT)
            )
        return self._reconstruction

    def _compute_statistics(self, condition: Condition) -> Tensor:
        """``(n, 2)``: the mean distance to the nearest neighbours, and the RMS residual."""
        components = condition.embedding[:, : len(self.weights)] * self.weights
        distances = torch.cdist(components, self.training_components)
        nearest_distances = distances.topk(DISTANCE_NEIGHBOR_COUNT, largest=False).values
        return torch.stack([nearest_distances.mean(1), condition.log_residual_rms.exp()], dim=1)


class _EstimateReconstruction:
    """Reconstructs linear estimates of the field from those of training examples, on the CPU.

    Args:
        components: ``(n, rank)``, the training examples' whitened principal components.
    """

    def __init__(self, estimator: LinearEstimator, components: Tensor) -> None:
        # With this factor, the distance between two rows is that between their linear estimates.
        gram = (estimator.weights @ estimator.weights.T).cpu().double()
        eigenvalues, eigenvectors = torch.linalg.eigh(gram)
        self.factor = eigenvectors * eigenvalues.clamp(min=0).sqrt()
        self.references = components.cpu().double() @ self.factor
        # The floor is for noise-free duplicates, which reconstruct each other exactly.
        min_error = 1e-3 * self.references.std(0).norm()
        errors = compute_reconstruction_errors(self.references).clamp(min=min_error)
        self.median_error = float(errors.median())
        self.max_error = float(errors.quantile(1 - RECONSTRUCTION_SIGNIFICANCE_LEVEL))

    def __deepcopy__(self, memo: object) -> _EstimateReconstruction:
        return self  # It is immutable, and independent of the sampler's device.

    def compute_errors(self, embeddings: Tensor) -> Tensor:
        points = embeddings[:, : len(self.factor)].cpu().double() @ self.factor
        return compute_reconstruction_errors(self.references, points)


def compute_reconstruction_errors(references: Tensor, points: Tensor | None = None) -> Tensor:
    """The error of each point as an affine combination of its nearest references.

    This is the residual of locally linear embedding: an estimate of the distance from a curved
    manifold, such as that of the fields with one disc.

    Args:
        references: ``(n, d)``, with n above `RECONSTRUCTION_NEIGHBOR_COUNT`.
        points: ``(m, d)``. By default the references, each of which is then left out in turn.
    """
    skip_count = int(points is None)
    points = references if points is None else points
    distances = torch.cdist(points, references)
    indices = distances.topk(RECONSTRUCTION_NEIGHBOR_COUNT + skip_count, largest=False).indices
    neighbors = references[indices[:, skip_count:]]
    centers = neighbors.mean(1, keepdim=True)
    neighbors = neighbors - centers
    offsets = points[:, None] - centers
    gram = neighbors @ neighbors.mT
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += RECONSTRUCTION_RIDGE * diagonal.mean(1, keepdim=True) + 1e-20
    weights = torch.linalg.solve_ex(gram, neighbors @ offsets.mT).result
    return (offsets - weights.mT @ neighbors).flatten(1).norm(dim=1)


def estimate_upper_limit(values: Tensor) -> Tensor:
    """For each column of `values`, the quantile at about 1 - 1 / `TAIL_RETURN_PERIOD`.

    An exponential tail is fitted to the largest tenth of the values. The extrapolation is longer
    if the tail has few values, to allow for the error of that fit.
    """
    tail_count = max(len(values) // 10, min(5, len(values) - 1))
    largest = values.topk(tail_count + 1, dim=0).values
    threshold = largest[-1]
    mean_excess = (largest[:-1] - threshold).mean(0)
    log_tail_ratio = torch.tensor(TAIL_RETURN_PERIOD * tail_count / len(values)).log()
    excess_multiple = log_tail_ratio * (1 + 4 / tail_count)
    return TAIL_LIMIT_MARGIN * (threshold + excess_multiple.to(values) * mean_excess)
