"""Find the defective pixel that would set the range of a whole stack of examples."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.validation import find_first_index

#: At each end of the range, this fraction of all values, or one per field, may be outliers...
OUTLIER_FRACTION = 1e-3
#: ...but no more than this fraction, which one per field exceeds for short vectors.
MAX_OUTLIER_FRACTION = 0.02
#: A gap in the values that is smaller than this fraction of the remaining range is harmless.
MIN_GAP_FRACTION = 0.1
#: The gaps in a heavy tail are comparable to the width of the tail before them; a defect's is not.
MIN_GAP_TO_TAIL_RATIO = 5


class RangeOutlier(NamedTuple):
    """The index of the most extreme outlier, and the range of nearly all other values."""

    entry_index: tuple[int, ...]
    low: float
    high: float


def find_range_outlier(fields: Tensor) -> RangeOutlier | None:
    """The lowest or highest of ``(n, ...)`` fields' values, if a gap isolates a few at that end.

    A rare second phase is no outlier, since the remaining values then have no range.
    """
    values = fields.flatten()
    max_outlier_count = max(len(fields), OUTLIER_FRACTION * len(values))
    max_outlier_count = max(1, int(min(max_outlier_count, MAX_OUTLIER_FRACTION * len(values))))
    # Each tail starts at its extreme, and has `max_outlier_count` values beyond the last
    # possible outlier.
    tails = [
        values.topk(2 * max_outlier_count + 1, largest=largest).values.double()
        for largest in (False, True)
    ]
    low, high = (float(tail[max_outlier_count]) for tail in tails)
    for tail, opposite_end in zip(tails, (high, low), strict=True):
        inner_values = tail[1 : max_outlier_count + 1]
        gaps = (tail[:max_outlier_count] - inner_values).abs()
        remaining_ranges = (inner_values - opposite_end).abs()
        tail_widths = (inner_values - tail[max_outlier_count + 1 :]).abs()
        min_gaps = torch.maximum(
            MIN_GAP_FRACTION * remaining_ranges, MIN_GAP_TO_TAIL_RATIO * tail_widths
        )
        if ((gaps > min_gaps) & (remaining_ranges > 0)).any():
            return RangeOutlier(find_first_index(fields == tail[0]), low, high)
    return None
