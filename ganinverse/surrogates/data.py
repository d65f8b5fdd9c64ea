"""Validate and clean the training pairs of a surrogate."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..runtime.chunking import map_rows
from ..runtime.messages import warn_caller
from ..runtime.validation import Array, as_rows, describe_dropped_pairs, find_finite_rows
from .surrogate import Surrogate, append_low_fidelity_means, as_columns

MIN_PAIR_COUNT = 16
MAX_COLUMN_COUNT = 2**16
#: A value is extreme if it lies outside its column's 2% to 98% range by this many such ranges.
EXTREME_RANGE_FACTOR = 100


class SurrogateData(NamedTuple):
    """The finite, distinct training pairs, in physical units.

    Attributes:
        inputs: ``(n, dx)``: the columns of `inputs`, then those of the arrays in `lower`, then the
            means of `low_fidelity_surrogates`.
        outputs: ``(n, dy)``.
        column_counts: The column count of `inputs`, and of each array in `lower`.
    """

    inputs: Tensor
    outputs: Tensor
    column_counts: tuple[int, ...]
    low_fidelity_surrogates: list[Surrogate]
    warnings: list[str]


def prepare_pairs(
    inputs: Array, outputs: Array, lower: Sequence[Array | Surrogate]
) -> SurrogateData:
    """Check the arguments of `train_surrogate`, and warn of dropped pairs and extreme values."""
    if not isinstance(lower, list | tuple):
        raise ValueError("lower must be a list, with one entry for each lower fidelity.")
    surrogates = [copy.deepcopy(entry) for entry in lower if isinstance(entry, Surrogate)]
    blocks = as_columns(inputs, [entry for entry in lower if not isinstance(entry, Surrogate)])
    column_counts = tuple(block.shape[1] for block in blocks)
    inputs = torch.cat(blocks, dim=1)
    outputs = as_rows(outputs, "outputs")
    if any(surrogate.widths != column_counts[:1] for surrogate in surrogates):
        raise ValueError(
            f"A surrogate in lower must take the same {column_counts[0]} inputs, and no outputs of "
            "lower fidelities of its own."
        )
    if len(outputs) != len(inputs):
        raise ValueError(f"inputs has {len(inputs)} rows, but outputs has {len(outputs)}.")
    column_count = max(inputs.shape[1], outputs.shape[1])
    if column_count > MAX_COLUMN_COUNT:
        raise ValueError(
            f"A row of inputs or outputs has {column_count:,} entries, past the limit of "
            f"{MAX_COLUMN_COUNT:,}."
        )

    is_finite = find_finite_rows(inputs) & find_finite_rows(outputs)
    warnings = describe_dropped_pairs(int(is_finite.sum()), len(inputs))
    inputs, outputs = _drop_duplicates(inputs[is_finite], outputs[is_finite])
    if len(inputs) < MIN_PAIR_COUNT:
        message = f"At least {MIN_PAIR_COUNT} different pairs are needed, not {len(inputs)}."
        raise ValueError(" ".join([message, *warnings]))
    warnings += _describe_extreme_values(inputs, "inputs")
    warnings += _describe_extreme_values(outputs, "outputs")
    for message in warnings:
        warn_caller(message)
    if torch.equal(*outputs.aminmax(dim=0)):
        raise ValueError("All outputs are identical, so there is nothing to learn.")
    inputs = map_rows(partial(append_low_fidelity_means, guides=surrogates), inputs, 512)
    return SurrogateData(inputs, outputs, column_counts, surrogates, warnings)


def _drop_duplicates(inputs: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Keep each input once if all its repeats have equal outputs, as a deterministic system's do.

    Duplicates carry no information, and would make the leave-one-out residuals too small.
    """
    _, first_indices, group_indices = np.unique(
        inputs.numpy(), axis=0, return_index=True, return_inverse=True
    )
    has_repeats = len(first_indices) < len(inputs)
    if has_repeats and torch.equal(outputs, outputs[first_indices[group_indices.ravel()]]):
        indices = np.sort(first_indices)
        return inputs[indices], outputs[indices]
    return inputs, outputs


def _describe_extreme_values(table: Tensor, name: str) -> list[str]:
    """A warning for the first column, if any, that seems to hold a sentinel such as -9999."""
    sorted_table = table.sort(0).values.double()
    minimum, maximum = sorted_table[0], sorted_table[-1]
    tail_count = 1 + len(table) // 50
    low, high = sorted_table[tail_count], sorted_table[-1 - tail_count]
    margin = EXTREME_RANGE_FACTOR * (high - low)
    has_extreme_value = ((minimum < low - margin) | (maximum > high + margin)) & (high > low)
    return [
        f"Column {column} of {name} spans {minimum[column]:g} to {maximum[column]:g}, far "
        "beyond most of its values. If those extremes mark missing values, replace them by NaN."
        for column in has_extreme_value.nonzero()[:1, 0].tolist()
    ]
