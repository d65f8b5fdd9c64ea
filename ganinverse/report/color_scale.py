"""The value range and colormap that several panels share."""

from dataclasses import dataclass
from typing import Any

import torch
from matplotlib import colormaps
from matplotlib.colors import LogNorm, Normalize
from torch import Tensor

#: The ratio of largest to smallest value above which a scale may be logarithmic (heuristic).
LOG_SCALE_RATIO = 300


@dataclass(frozen=True)
class ColorScale:
    """Maps ``[low, high]`` to a matplotlib `colormap`. `label` is the colorbar's text."""

    low: float
    high: float
    colormap: str = "viridis"
    is_logarithmic: bool = False
    label: str = ""

    @classmethod
    def from_range(
        cls, *tensors: Tensor, label: str, colormap: str = "viridis", allow_log: bool = False
    ) -> ColorScale:
        """The range of the finite entries of `tensors`, or [0, 1] if there are none."""
        finite_values = torch.cat([tensor[tensor.isfinite()].double() for tensor in tensors])
        if not len(finite_values):
            return cls(0.0, 1.0, colormap, label=label)
        low = float(finite_values.min())
        high = float(finite_values.max())
        is_logarithmic = allow_log and low > 0 and high > LOG_SCALE_RATIO * low
        return cls(low, high, colormap, is_logarithmic, label)

    @classmethod
    def from_zero(cls, *tensors: Tensor, label: str) -> ColorScale:
        """A sequential scale from zero to the largest finite entry of `tensors`."""
        return cls(0, cls.from_range(*tensors, label=label).high or 1, "magma", label=label)

    @classmethod
    def from_signed(cls, values: Tensor, label: str, min_limit: float = 0.0) -> ColorScale:
        """A diverging scale centered on zero that covers `values` and +-`min_limit`."""
        limit = max(cls.from_range(values.abs(), label=label).high, min_limit) or 1
        return cls(-limit, limit, "RdBu_r", label=label)

    def to_keywords(self) -> dict[str, Any]:
        """Keywords for ``imshow`` or ``scatter``. NaN is gray, since white can mean zero."""
        norm = (LogNorm if self.is_logarithmic else Normalize)(self.low, self.high)
        return {"norm": norm, "cmap": colormaps[self.colormap].with_extremes(bad="0.6")}
