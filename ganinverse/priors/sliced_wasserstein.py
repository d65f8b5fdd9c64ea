"""The sliced Wasserstein distance, which is the validation metric of a prior's generator."""

import torch
from torch import Tensor
from torch.nn.functional import conv2d, normalize

from ..geometry import FieldSpec

DIRECTION_COUNT = 128
#: Large fields get fewer directions, so that all directions hold at most this many values.
MAX_DIRECTION_VALUES = 2**25
FILTER_SIZES = (3, 7)
FILTERS_PER_SIZE = 16
#: The convolutions' stride leaves about this many responses of each filter.
RESPONSES_PER_FILTER = 2**15
QUANTILE_COUNT = 256


class SlicedWassersteinDistance:
    """The mean 1-Wasserstein distance from `reference_fields` over fixed random projections.

    Projections of whole fields measure large-scale features. On a grid, random convolution filters
    also measure edges and texture, which those projections average out.

    Args:
        reference_fields: ``(n, *shape)``, standardized.
    """

    def __init__(self, reference_fields: Tensor, rng: torch.Generator) -> None:
        def sample_unit_vectors(*shape: int) -> Tensor:
            values = reference_fields.new_empty(shape).normal_(generator=rng)
            return normalize(values.flatten(1), dim=1).reshape(shape)

        self.field_spec = FieldSpec.from_batch(reference_fields)
        value_count = self.field_spec.value_count
        direction_count = min(DIRECTION_COUNT, MAX_DIRECTION_VALUES // value_count)
        self.directions = sample_unit_vectors(direction_count, value_count)
        self.filter_banks = []
        for filter_size in FILTER_SIZES if self.field_spec.is_grid else ():
            filter_shape = [min(filter_size, size) for size in self.field_spec.spatial_shape]
            self.filter_banks.append(
                sample_unit_vectors(FILTERS_PER_SIZE, self.field_spec.channel_count, *filter_shape)
            )
        self.reference_quantiles = self._compute_quantiles(reference_fields)

    def __call__(self, fields: Tensor) -> float:
        pairs = zip(self._compute_quantiles(fields), self.reference_quantiles, strict=True)
        distances = [(quantiles - reference).abs().mean() for quantiles, reference in pairs]
        return float(torch.stack(distances).mean())

    def _compute_quantiles(self, fields: Tensor) -> list[Tensor]:
        """``(projections, QUANTILE_COUNT)`` for the directions, and for each filter bank."""
        projections = [self.directions @ fields.flatten(1).T]
        stride = max(1, int((fields.numel() / RESPONSES_PER_FILTER) ** 0.5)) | 1
        for filters in self.filter_banks:
            responses = conv2d(self.field_spec.to_channels_first(fields), filters, stride=stride)
            projections.append(responses.transpose(0, 1).flatten(1))
        levels = (torch.arange(QUANTILE_COUNT, device=fields.device) + 0.5) / QUANTILE_COUNT
        return [
            values.sort().values[:, (levels * values.shape[1]).long()] for values in projections
        ]
