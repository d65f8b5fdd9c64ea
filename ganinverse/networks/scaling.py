"""Conversion between physical units and the standardized values that networks operate on."""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from ..geometry import FieldSpec
from ..runtime.chunking import get_chunk_size
from ..storage.schema import register_type

#: The softplus parameter of the soft clamp at the bounds, in inverse standard deviations.
SHARPNESS = 3.0
#: The moments are estimated from a subsample of about this many values.
MOMENT_SAMPLE_VALUES = 2**22
#: A positive channel is log-transformed if the ratio of its bounds exceeds `MIN_LOG_RANGE`, and the
#: transform raises its absolute skewness by at most `SKEWNESS_TOLERANCE`.
MIN_LOG_RANGE = 3
SKEWNESS_TOLERANCE = 0.1


@register_type(
    "FieldScaling", "low high logarithmic constant reference", centre="center", spread="std"
)
class FieldScaling(nn.Module):
    """Standardizes each channel as ``(t(x) - center) / std``, where t is the identity or log.

    A grid has one channel for all pixels. Each entry of a vector is a channel, since the entries'
    units may differ. The logarithm suits positive values with a wide range: without it, an error of
    1% of the range would double a conductivity of 1 in a field that also has 100.

    Args:
        examples: ``(n, *shape)`` fields in physical units.
        open_tails: Extend a vector entry's bound where the examples are sparse near it, since a new
            field is then likely to exceed it. No bound crosses zero.

    Attributes:
        low, high: ``(channel_count,)`` bounds in physical units.
        logarithmic: ``(channel_count,)``, whether t is the logarithm.
        center, std: ``(channel_count,)`` mean and standard deviation of t(x).
        constant: A mask of the entries that are equal in all examples.
        reference: The first example, which supplies the values of those entries.
    """

    low: Tensor
    high: Tensor
    logarithmic: Tensor
    center: Tensor
    std: Tensor
    constant: Tensor
    reference: Tensor

    def __init__(self, examples: Tensor, *, open_tails: bool = False) -> None:
        super().__init__()
        field_spec = FieldSpec.from_batch(examples)
        channels = _to_channel_columns(examples, field_spec)
        low, high = channels.amin(0), channels.amax(0)
        subsample = examples[:: 1 + examples.numel() // MOMENT_SAMPLE_VALUES].double()
        # The extremes keep the std above zero when the subsample misses a rare value.
        values = torch.cat([_to_channel_columns(subsample, field_spec), low[None], high[None]])
        has_wide_range = (low > 0) & (high > MIN_LOG_RANGE * low)
        max_skewness = _compute_absolute_skewness(values) + SKEWNESS_TOLERANCE
        logarithmic = has_wide_range & (_compute_absolute_skewness(values.log()) <= max_skewness)
        values = torch.where(logarithmic, values.log(), values)
        if open_tails and not field_spec.is_grid:
            low, high = _estimate_lower_bound(examples), -_estimate_lower_bound(-examples)
        buffers = {
            "low": low,
            "high": high,
            "logarithmic": logarithmic,
            "center": values.mean(0).to(examples.dtype),
            "std": torch.where(high > low, values.std(0), 1.0).to(examples.dtype),
            "constant": examples.amin(0) == examples.amax(0),
            "reference": examples[0].clone(),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    @property
    def field_spec(self) -> FieldSpec:
        return FieldSpec.from_shape(self.reference.shape)

    def standardize_fields(self, fields: Tensor) -> Tensor:
        return (torch.where(self.logarithmic, fields.log(), fields) - self.center) / self.std

    def standardize_examples(self, examples: Tensor) -> Tensor:
        """The result is float32 on this module's device. Chunks avoid a second copy there."""
        result = torch.empty(examples.shape, dtype=torch.float32, device=self.low.device)
        chunk_size = get_chunk_size(examples[0].numel(), result.device)
        for chunk, target in zip(examples.split(chunk_size), result.split(chunk_size), strict=True):
            target.copy_(self.standardize_fields(chunk.to(result.device)))
        return result

    def get_bounds(self) -> Tensor:
        """``(2, *shape)``, each entry's lower and upper bound in physical units, on the CPU."""
        shape = self.reference.shape
        return torch.stack([self.low.expand(shape), self.high.expand(shape)]).cpu()

    def get_standardized_bounds(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        low, high = self.standardize_fields(torch.stack([self.low, self.high])).to(dtype)
        return low, high

    def apply_bounds(self, outputs: Tensor, sharpness: Tensor | float = SHARPNESS) -> Tensor:
        """Softly clamp a network's `outputs` x to the standardized bounds.

        With s = `sharpness`, the result is ``low + (softplus(s (x - low)) - softplus(s (x - high)))
        / s``. Unlike a sigmoid it is linear between the bounds, and unlike a clamp it has a
        continuous derivative, without which HMC needs small steps.
        """
        low, high = self.get_standardized_bounds(outputs.dtype)
        above_low, above_high = (softplus(sharpness * (outputs - bound)) for bound in (low, high))
        clamped = low + (above_low - above_high) / sharpness
        reference = self.standardize_fields(self.reference).to(outputs.dtype)
        return torch.where(self.constant, reference, clamped)

    def restore_units(self, standardized: Tensor, *, bounded: bool = True) -> Tensor:
        """Convert to physical units, in the examples' dtype.

        Args:
            bounded: Clamp exactly to ``[low, high]``. Otherwise only a positive channel is clamped
                from below, at ``low / 10``, and a logarithmic one from above, at ``1.2 * high``.
        """
        values = torch.addcmul(self.center, standardized.to(self.center.dtype), self.std)
        values = torch.where(self.logarithmic, (values * self.logarithmic).exp(), values)
        if bounded:
            values = values.clamp(self.low, self.high)
        else:
            floor = torch.where(self.low > 0, self.low / 10, -torch.inf)
            values = values.clamp(floor, torch.where(self.logarithmic, 1.2 * self.high, torch.inf))
        return torch.where(self.constant, self.reference, values)

    def add_offsets(self, fields: Tensor, standardized_offsets: Tensor) -> Tensor:
        """`fields` in physical units, plus offsets that may take them past the bounds.

        A strict sign that all examples have is preserved.
        """
        offsets = (self.std * standardized_offsets).to(fields.dtype)
        factors = (offsets * self.logarithmic).exp()
        values = torch.where(self.logarithmic, fields * factors, fields + offsets)
        return values.clamp(
            torch.where(self.low > 0, self.low / 10, -torch.inf),
            torch.where(self.high < 0, self.high / 10, torch.inf),
        )


def _to_channel_columns(fields: Tensor, field_spec: FieldSpec) -> Tensor:
    """``(n, *shape)`` fields as a matrix with one column for each channel."""
    return field_spec.to_channels_first(fields).movedim(1, -1).reshape(-1, field_spec.channel_count)


def _estimate_lower_bound(examples: Tensor) -> Tensor:
    """Each column's minimum, lowered where the tail has under a third of the mean density."""
    tail_count = min(10, len(examples) // 4)
    low = examples.amin(0)
    tail_width = examples.kthvalue(tail_count + 1, dim=0).values - low
    is_sparse = tail_width > 3 * tail_count / len(examples) * (examples.amax(0) - low)
    bound = low - 3 * tail_width * is_sparse
    return torch.where(low >= 0, bound.maximum(low / 10), bound)


def _compute_absolute_skewness(columns: Tensor) -> Tensor:
    return ((columns - columns.mean(0)) / columns.std(0)).pow(3).mean(0).abs()
