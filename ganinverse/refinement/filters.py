"""The spatial correlation of a correction's prior."""

import math

import torch
from torch import Tensor
from torch.nn.functional import conv1d

from ..geometry import FieldSpec

#: A Gaussian kernel is truncated at this many of its standard deviations.
KERNEL_RADIUS = 4


class GaussianFilter:
    """A Gaussian blur over the spatial axes of ``(n, *shape)`` fields; the identity for vectors.

    Args:
        length: The kernel's standard deviation, in pixels.
        norm: 1 preserves a constant field, and 2 the variance of white noise.
    """

    def __init__(
        self, field_spec: FieldSpec, length: float, device: torch.device, *, norm: int = 2
    ) -> None:
        self.radius = math.ceil(KERNEL_RADIUS * length)
        offsets = torch.arange(-self.radius, self.radius + 1, device=device, dtype=torch.float32)
        self.kernel = (-((offsets / length) ** 2) / 2).exp()
        self.divisors = [
            self._convolve_last_axis(offsets.new_ones(1, size), self.kernel**norm) ** (1 / norm)
            for size in reversed(field_spec.spatial_shape)
        ]

    def __call__(self, fields: Tensor) -> Tensor:
        for axis, divisor in enumerate(self.divisors, start=1):
            lines = self._convolve_last_axis(fields.transpose(-axis, -1), self.kernel) / divisor
            fields = lines.transpose(-axis, -1)
        return fields

    def _convolve_last_axis(self, values: Tensor, kernel: Tensor) -> Tensor:
        # As a depthwise convolution, this is several times faster than with one channel.
        line_count = values.shape[-2]
        lines = values.reshape(-1, *values.shape[-2:])
        weights = kernel.to(values.dtype).expand(line_count, 1, -1)
        return conv1d(lines, weights, padding=self.radius, groups=line_count).view(values.shape)
