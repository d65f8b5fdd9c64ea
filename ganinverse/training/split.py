"""Split examples into a training set and a validation set that holds no copy of it."""

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from .overlap import Overlap, find_overlap

#: The number of contiguous runs that form the validation set.
RUN_COUNT = 10
MAX_VALIDATION_COUNT = 1000
#: Examples with at most `SMALL_EXAMPLE_SIZE` values are cheap to score, so more are held out.
SMALL_EXAMPLE_SIZE = 64
MAX_SMALL_VALIDATION_COUNT = 4000
GROWTH_ROUNDS = 16
#: A training example is dropped if the validation set has more than the first fraction of its keys,
#: or if the examples that overlap that set have more than the second. Chance matches give less.
MAX_SHARED_FRACTION = 0.1
MAX_INDIRECT_FRACTION = 0.4
#: The fraction of the examples that stays in the training set however much they overlap.
MIN_TRAINING_FRACTION = 0.35

#: ``(n,)`` masks of the validation set, and of all examples that training must not use.
type _Masks = tuple[np.ndarray, np.ndarray]


def split_examples(
    examples: Tensor, max_validation_count: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return the training indices and the validation indices of ``(n, *shape)`` examples.

    A tenth of the examples is held out, in `RUN_COUNT` evenly spaced runs. The spacing covers every
    class of a sorted list. The runs keep adjacent slices of a volume together, and the correlated
    examples on either side of a run belong to neither set.

    Examples that overlap at a shift, in any order, are held out by region or by group instead.
    """
    if not max_validation_count:
        is_small = examples[0].numel() <= SMALL_EXAMPLE_SIZE
        max_validation_count = MAX_SMALL_VALIDATION_COUNT if is_small else MAX_VALIDATION_COUNT
    validation_count = min(max(len(examples) // 10, 2), max_validation_count)
    overlap = find_overlap(examples)
    masks = _split_overlapping(overlap, validation_count) if overlap else None
    is_validation, is_excluded = masks or _split_runs(examples, validation_count)
    training, validation = np.flatnonzero(~is_excluded), np.flatnonzero(is_validation)
    return torch.from_numpy(training), torch.from_numpy(validation)


def _split_runs(examples: Tensor, validation_count: int) -> _Masks:
    example_count = len(examples)
    run_count = min(RUN_COUNT, validation_count)
    length = validation_count // run_count
    margin = _estimate_correlation_lag(examples, max_lag=example_count // (5 * run_count))
    is_validation, is_excluded = np.zeros((2, example_count), dtype=bool)
    for run in range(run_count):
        start = (2 * run + 1) * example_count // (2 * run_count) - length // 2
        is_validation[start : start + length] = True
        is_excluded[max(start - margin, 0) : start + length + margin] = True
    return is_validation, is_excluded


def _split_overlapping(overlap: Overlap, validation_count: int) -> _Masks | None:
    """None for independent draws that coincide by chance, as those from a finite set do."""
    incidence = overlap.incidence
    example_count = incidence.shape[0]
    graph = sparse.block_array([[None, incidence], [incidence.T, None]])
    labels = connected_components(graph, directed=False)[1][:example_count]
    group_sizes = np.bincount(labels)
    # Augmentation gives nearly every example a copy, and chance only a minority.
    if not overlap.has_crops and (group_sizes[labels] > 1).mean() < 2 / 3:
        return None
    has_small_groups = group_sizes.max() <= validation_count // 2
    has_contiguous_groups = has_small_groups and (labels[1:] == labels[:-1]).mean() > 0.5
    if overlap.has_crops and not has_contiguous_groups and _is_spatially_ordered(incidence):
        # Adjacent slices of a volume are similar without being copies; only the order shows that.
        distances = np.minimum(np.arange(example_count), np.arange(example_count)[::-1])
        is_validation = distances < validation_count // 2
        is_near = distances < validation_count // 2 + example_count // 20
        return is_validation, is_near | _find_overlapping(incidence, is_validation)
    if has_small_groups:
        return _split_groups(labels, validation_count)
    if not overlap.has_crops:
        return None
    # Two regions represent the image better, but one has fewer neighbors to drop.
    for seeds in ((0, example_count - 1), (0,)):
        is_validation = _expand_regions(incidence, seeds, validation_count)
        is_excluded = _find_overlapping(incidence, is_validation)
        if is_excluded.mean() <= 1 / 3:
            break
    return is_validation, is_excluded


def _is_spatially_ordered(incidence: sparse.csr_array) -> bool:
    """Whether the examples with one key are close in the list, for a quarter of the shared keys."""
    by_key = incidence.tocsc().sorted_indices()
    spans = by_key.indices[by_key.indptr[1:] - 1] - by_key.indices[by_key.indptr[:-1]]
    return bool(np.quantile(spans[spans > 0], 0.25) < incidence.shape[0] / 20)


def _split_groups(labels: np.ndarray, validation_count: int) -> _Masks:
    """Hold out whole groups, evenly spread over the list."""
    sizes = np.bincount(labels)
    order = np.argsort((np.arange(len(sizes)) + 1) * (5**0.5 - 1) / 2 % 1)
    is_validation = np.isin(labels, order[sizes[order].cumsum() <= validation_count])
    return is_validation, is_validation


def _expand_regions(
    incidence: sparse.csr_array, seeds: tuple[int, ...], validation_count: int
) -> np.ndarray:
    """From each seed, repeatedly add the examples that its region covers most."""
    is_validation = np.zeros(incidence.shape[0], dtype=bool)
    for seed in seeds:
        is_member = np.arange(len(is_validation)) == seed
        for size in np.linspace(1, validation_count // len(seeds), GROWTH_ROUNDS).astype(int):
            fractions = _compute_shared_fractions(incidence, is_member)
            fractions[is_member | is_validation] = -1
            is_member[np.argsort(-fractions, kind="stable")[: size - is_member.sum()]] = True
        is_validation |= is_member
    return is_validation


def _find_overlapping(incidence: sparse.csr_array, is_validation: np.ndarray) -> np.ndarray:
    """The validation set and the examples that share content with it."""
    fractions = _compute_shared_fractions(incidence, is_validation)
    # An overlap that is narrower than a block shares no key. The examples that are mostly covered
    # by the overlapping ones are dropped as a proxy for it.
    is_overlapping = is_validation | (fractions > MAX_SHARED_FRACTION)
    indirect_fractions = _compute_shared_fractions(incidence, is_overlapping)
    proximity = np.maximum(
        fractions / MAX_SHARED_FRACTION, indirect_fractions / MAX_INDIRECT_FRACTION
    )
    return is_validation | (proximity > max(1, np.quantile(proximity, MIN_TRAINING_FRACTION)))


def _compute_shared_fractions(incidence: sparse.csr_array, is_member: np.ndarray) -> np.ndarray:
    """For each example, the fraction of its keys that a member has, shrunk where keys are few."""
    key_counts = incidence.sum(1)
    return incidence @ (incidence.T @ is_member > 0) / (key_counts + key_counts.mean() / 4)


def _estimate_correlation_lag(examples: Tensor, max_lag: int) -> int:
    """The lag up to which examples have under half the mean squared distance of distant ones."""
    half_count = len(examples) // 2
    indices = torch.linspace(0, half_count - 1, min(256, half_count)).long()

    def compute_squared_distance(lag: int) -> Tensor:
        return (examples[indices + lag] - examples[indices]).double().square().mean()

    threshold = 0.5 * compute_squared_distance(half_count)
    lag = 1
    while lag <= max_lag and compute_squared_distance(lag) < threshold:
        lag *= 2
    return min(lag - 1, max_lag)
