"""Posterior draws of a field, summarised in memory that does not grow with their number."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..runtime.validation import check_size
from ..storage.schema import register_type
from ..storage.serialization import ChunkedTensor

MAX_STORED_VALUES = 2**25
BIN_COUNT = 64
REFINEMENT_COUNT = 3


@register_type("FieldDraws", "count first mean std lowest highest samples")
class FieldDraws:
    """Draws with their statistics. Few are stored; many are regenerated for each pass.

    Args:
        make_chunks: Yields the same ``(k, *shape)`` chunks each time it is called.
        max_stored_values: Draws with more values than this, in total, are not stored.

    Attributes:
        mean, std, lowest, highest: Over all draws, entry by entry, on the CPU.
        first: The first few draws, on the CPU.
    """

    _cached_quantiles: tuple[tuple[float, ...], Tensor] | None = None

    def __init__(
        self,
        make_chunks: Callable[[], Iterator[Tensor]],
        max_stored_values: int = MAX_STORED_VALUES,
    ) -> None:
        self.count = 0
        stored_chunks: list[Tensor] | None = []
        for chunk in make_chunks():
            if self.count == 0:
                # Sums are taken about the first draw, to avoid cancellation at a large offset.
                origin = lowest = highest = chunk[0]
                self.first = chunk[:8].to("cpu", copy=True)
                total, squares = torch.zeros(
                    2, *origin.shape, dtype=torch.float64, device=origin.device
                )
            deviation = (chunk - origin).double()
            total += deviation.sum(0)
            squares += deviation.square_().sum(0)
            lowest = lowest.minimum(chunk.amin(0))
            highest = highest.maximum(chunk.amax(0))
            self.count += len(chunk)
            if stored_chunks is not None and self.count * origin.numel() <= max_stored_values:
                stored_chunks.append(chunk.cpu())
            else:
                stored_chunks = None
        variance = (squares - total.square() / self.count).clamp(min=0) / max(self.count - 1, 1)
        self.mean = (origin + total / self.count).to("cpu", origin.dtype)
        self.std = variance.sqrt().to("cpu", origin.dtype)
        self.lowest = lowest.cpu()
        self.highest = highest.cpu()
        self._source = make_chunks if stored_chunks is None else torch.cat(stored_chunks)

    def to_parts(self) -> dict[str, Any]:
        parts = {name: part for name, part in vars(self).items() if not name.startswith("_")}
        return parts | {
            "samples": ChunkedTensor(
                (self.count, *self.mean.shape), self.mean.dtype, self.iterate_chunks
            )
        }

    @classmethod
    def from_parts(cls, parts: dict[str, Any]) -> FieldDraws:
        """More than `MAX_STORED_VALUES` values stay in the file, and are read in chunks."""
        draws = cls.__new__(cls)
        (shape, _, make_chunks) = parts.pop("samples")
        vars(draws).update(parts, _source=make_chunks, _latest=None)
        statistics = draws.mean, draws.std, draws.lowest, draws.highest, draws.first[0]
        if type(draws.count) is not int or any(
            (draws.count, *statistic.shape) != shape for statistic in statistics
        ):
            raise ValueError(f"The draws have shape {shape}, which their statistics do not match.")
        if math.prod(shape) <= MAX_STORED_VALUES:
            draws.stack_all()
        return draws

    def iterate_chunks(self) -> Iterator[Tensor]:
        """All draws in ``(k, *shape)`` chunks, on the CPU."""
        if isinstance(self._source, Tensor):
            return iter((self._source,))
        return (chunk.cpu() for chunk in self._source())

    def stack_all(self) -> Tensor:
        """All draws as one ``(n, *shape)`` tensor, which is then stored."""
        if not isinstance(self._source, Tensor):
            check_size((self.count, *self.mean.shape), "The draws")
            self._source = self.select_draws(torch.arange(self.count))
        return self._source

    def select_draws(self, indices: Tensor) -> Tensor:
        """The ``(len(indices), *shape)`` draws at `indices`."""
        result = self.mean.new_empty(len(indices), *self.mean.shape)
        start = 0
        for chunk in self.iterate_chunks():
            is_in_chunk = (indices >= start) & (indices < start + len(chunk))
            result[is_in_chunk] = chunk[indices[is_in_chunk] - start]
            start += len(chunk)
        return result

    def compute_quantiles(self, levels: tuple[float, ...]) -> Tensor:
        """``(len(levels), *shape)``: exact for stored draws, else to 4e-6 of each entry's range."""
        if not isinstance(self._source, Tensor):
            # Each of a report and its exports asks for the same interval, at three passes each.
            if self._cached_quantiles is None or self._cached_quantiles[0] != levels:
                self._cached_quantiles = levels, self._compute_streamed_quantiles(levels)
            return self._cached_quantiles[1].clone()
        return torch.from_numpy(np.quantile(self._source.numpy(), levels, axis=0)).to(
            self.mean.dtype
        )

    def _compute_streamed_quantiles(self, levels: tuple[float, ...]) -> Tensor:
        """Each pass histograms the bin that held the quantile in the pass before."""
        start = self.lowest.double().flatten().expand(len(levels), -1)
        width = (self.highest.double() - self.lowest).flatten()
        rank = (torch.tensor(levels, dtype=torch.float64) * (self.count - 1)).round()[:, None, None]
        for _ in range(REFINEMENT_COUNT):
            width = width / BIN_COUNT
            # Bin 0 counts what lies below the bracket, and the last bin what lies above it.
            counts = torch.zeros(len(levels), BIN_COUNT + 2, len(width), dtype=torch.int32)
            for chunk in self.iterate_chunks():
                position = ((chunk.flatten(1) - start[:, None]) / width).nan_to_num_(0.0)
                index = position.add_(1).clamp_(0, BIN_COUNT + 1).long()
                counts.scatter_add_(1, index, counts.new_ones(()).expand_as(index))
            bins_below = (counts.cumsum_(1) <= rank).sum(1)
            start = start + (bins_below - 1).clamp(0, BIN_COUNT - 1) * width
        return (start + width / 2).reshape(len(levels), *self.mean.shape).to(self.mean.dtype)
