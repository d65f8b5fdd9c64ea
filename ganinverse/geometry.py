"""The shape of a field, and the coordinates of it and its readings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from .storage.schema import register_type


@dataclass(frozen=True)
class FieldSpec:
    """What the axes of a field mean. Code asks this, and does not test an array's rank.

    Attributes:
        spatial_shape: ``()`` for a vector, whose entries have no neighbours; else the grid's sizes.
        channel_count: The values at each grid point. A vector of d entries has d channels.
        has_channel_axis: Whether the user's arrays have an axis for the channels.
    """

    spatial_shape: tuple[int, ...]
    channel_count: int = 1
    has_channel_axis: bool = False

    @classmethod
    def from_shape(cls, shape: Sequence[int]) -> FieldSpec:
        """For one field of this shape: ``(d,)`` is a vector, and more axes are a grid."""
        if len(shape) == 1:
            return cls((), shape[0], has_channel_axis=True)
        return cls(tuple(shape))

    @classmethod
    def from_batch(cls, fields: Tensor) -> FieldSpec:
        """For ``(n, *shape)`` fields."""
        return cls.from_shape(fields.shape[1:])

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one field in the user's arrays."""
        return (self.channel_count,) * self.has_channel_axis + self.spatial_shape

    @property
    def value_count(self) -> int:
        return math.prod(self.shape)

    @property
    def spatial_dims(self) -> int:
        return len(self.spatial_shape)

    @property
    def is_grid(self) -> bool:
        return self.spatial_dims > 0

    @property
    def is_image(self) -> bool:
        """Whether the field is drawn as a map: one channel on two axes that are longer than 1."""
        return self.channel_count == 1 and sum(size > 1 for size in self.spatial_shape) == 2

    def to_channels_first(self, fields: Tensor) -> Tensor:
        """``(n, *shape)`` as ``(n, channel_count, *spatial_shape)``."""
        return fields if self.has_channel_axis else fields[:, None]

    def to_user_shape(self, fields: Tensor) -> Tensor:
        """The inverse of `to_channels_first`."""
        return fields if self.has_channel_axis else fields[:, 0]


@register_type("Layout", "origin extent sensors mask gridded_output cell_centred")
@dataclass(frozen=True)
class Layout:
    """The geometry that a forward model states through attributes of the same names.

    `inspect_model` reads them.

    Attributes:
        origin: Whether row 0 of a field is at the bottom or at the top.
        extent: ``(left, right, bottom, top)`` of the domain.
        sensors: ``(m, 2)`` positions of the readings, as (x, y).
        mask: Which entries of a full measurement are read.
        gridded_output: Whether a full measurement covers the same domain as the field.
        cell_centred: Whether the field's entries are blocks that fill the extent, and not nodes.
    """

    origin: Literal["lower", "upper"] = "lower"
    extent: tuple[float, float, float, float] | None = None
    sensors: Tensor | None = None
    mask: Tensor | None = None
    gridded_output: bool = False
    cell_centred: bool = False
