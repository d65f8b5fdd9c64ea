"""A monotone transform that shortens the tails of readings before standardization, and its fit."""

import torch
from torch import Tensor, nn

from ..runtime.chunking import split_chunks
from ..storage.schema import register_type
from .thresholds import EXTREME_TAIL_RATIO, HEAVY_TAIL_RATIO

#: `invert_warp` clamps the argument of sinh to this, so that squared results fit in float32.
MAX_SINH_ARGUMENT = 30.0
#: The normal scores at which a reading's quantiles are taken. The middle one gives the median.
NORMAL_SCORES = torch.linspace(-2.5, 2.5, 21, dtype=torch.float64)
#: Indices of the scores -0.75 and 0.75.
INNER_RANGE = (7, 13)
#: Indices of the scores -1.25 and 1.25.
OUTER_RANGE = (5, 15)


@register_type("ReadingWarp", "is_warped location scale gain")
class ReadingWarp(nn.Module):
    """t = gain asinh((y - location) / scale): linear near `location`, logarithmic in both tails.

    All arguments have shape ``(m,)``, and methods take ``(n, m)`` batches.

    Args:
        is_warped: The mask of the transformed readings. The others pass unchanged.
        gain: Gives t the slope 1 at the reading's median, so that t has the reading's unit.
    """

    is_warped: Tensor
    location: Tensor
    scale: Tensor
    gain: Tensor

    def __init__(self, is_warped: Tensor, location: Tensor, scale: Tensor, gain: Tensor) -> None:
        super().__init__()
        buffers = {"is_warped": is_warped, "location": location, "scale": scale, "gain": gain}
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, readings: Tensor) -> Tensor:
        warped = self.gain * ((readings - self.location) / self.scale).asinh()
        return torch.where(self.is_warped, warped, readings)

    def invert_warp(self, warped: Tensor) -> Tensor:
        argument = (warped / self.gain).clamp(-MAX_SINH_ARGUMENT, MAX_SINH_ARGUMENT)
        return torch.where(self.is_warped, self.location + self.scale * argument.sinh(), warped)


def fit_warp(readings: Tensor) -> tuple[ReadingWarp, Tensor] | None:
    """The warp of ``(n, m)`` readings and a mask of the extreme tails, or None if none is heavy.

    A heavy-tailed reading gets the location and scale with the straightest normal quantile plot.
    """
    scores = NORMAL_SCORES.to(readings.device)
    ranks = (torch.special.ndtr(scores) * (len(readings) - 1)).round().long()
    statistics = [
        torch.cat([chunk.sort().values[:, ranks].double(), chunk.double().std(1, keepdim=True)], 1)
        for chunk in split_chunks(readings.T, len(readings))
    ]
    quantiles, std = torch.cat(statistics).tensor_split([len(scores)], dim=1)

    def has_std_above(ratio: float, low: int, high: int) -> Tensor:
        implied_std = (quantiles[:, high] - quantiles[:, low]) / (scores[high] - scores[low])
        return std[:, 0] > ratio * implied_std

    # A reading that is constant up to a few outliers has no scale to fit.
    is_heavy = has_std_above(HEAVY_TAIL_RATIO, *INNER_RANGE) & (quantiles[:, -1] > quantiles[:, 0])
    if not is_heavy.any():
        return None
    location, scale = torch.zeros_like(std[:, 0]), torch.ones_like(std[:, 0])
    fits = [
        _fit_quantiles(chunk, scores)
        for chunk in split_chunks(quantiles[is_heavy], len(scores) ** 3)
    ]
    location[is_heavy], scale[is_heavy] = torch.cat(fits).unbind(1)
    gain = scale.hypot(quantiles[:, len(scores) // 2] - location)
    warp = ReadingWarp(is_heavy, *(values.to(readings.dtype) for values in (location, scale, gain)))
    return warp, is_heavy & has_std_above(EXTREME_TAIL_RATIO, *OUTER_RANGE)


def _fit_quantiles(quantiles: Tensor, scores: Tensor) -> Tensor:
    """``(k, 2)`` locations and scales for ``(k, len(scores))`` quantiles.

    Candidate locations are the quantiles, and candidate scales their distances from the location.
    So the search has no unit, and the scale of counts is at least one count.
    """
    offsets = quantiles[:, None, :] - quantiles[:, :, None]
    scales = offsets.abs()
    warped = (offsets[:, :, None, :] / scales[..., None]).asinh()
    warped = warped - warped.mean(3, keepdim=True)
    correlations = (warped @ scores / warped.norm(dim=3)).masked_fill(scales == 0, -1.0)
    best_index = correlations.flatten(1).argmax(1, keepdim=True)
    location = quantiles.gather(1, best_index // len(scores))
    return torch.cat([location, scales.flatten(1).gather(1, best_index)], dim=1)
