"""Read the examples and the measurement that a config names."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..reading import is_picture, is_sensor_table, read_array, read_sensors
from ..reading.arrays import read_array_with_metadata, reorder_rows
from ..reading.base import Metadata, PixelEncoding
from ..reading.directories import FieldStack, read_field_stack
from ..runtime.validation import as_examples, as_finite, as_tensor, find_first_index
from . import schema
from .config import Section
from .outliers import find_range_outlier
from .schema import get_keys

MIN_EXAMPLE_COUNT = 10


class UnitConversion(NamedTuple):
    """physical value = offset + scale * stored value."""

    scale: float
    offset: float

    def to_physical(self, values: Tensor) -> Tensor:
        return values if self == (1, 0) else torch.mul(values, self.scale).add_(self.offset)


@dataclass(frozen=True)
class Examples:
    """The example fields, in physical units.

    Attributes:
        origin: As the config states it, or None.
        is_from_images: Whether they were read from image files, whose row 0 is the top.
        metadata: What their files declare.
    """

    fields: Tensor
    origin: str | None
    is_from_images: bool
    units: UnitConversion
    metadata: Metadata

    @property
    def effective_origin(self) -> str | None:
        """The origin of `fields`, as the config states or as their files declare or imply."""
        return self.origin or self.metadata.origin or ("upper" if self.is_from_images else None)

    def convert_row_order(self, values: Tensor, file_origin: str | None, path: Path) -> Tensor:
        """`values` in the row order of the examples, given the origin that `path` declares."""
        if file_origin == "upper" and self.effective_origin is None:
            raise ValueError(
                f"{path} declares that its row 0 is the top, but the examples declare no origin. "
                'In [examples], add origin = "upper" if their row 0 is the top too, or origin = '
                '"lower" if it lies at y = 0.'
            )
        return _convert_tensor_origin(values, file_origin, self.effective_origin)

    def read_field(self, path: Path) -> Tensor:
        """One field, from a file with the units and the orientation of the examples."""
        array, metadata = read_array_with_metadata(path)
        _check_encoding(path, metadata.encoding, self.metadata.encoding)
        field = self.convert_row_order(as_finite(array, str(path)), metadata.origin, path)
        shape = tuple(self.fields.shape[1:])
        if field.shape not in (shape, (1, *shape)):
            raise ValueError(
                f"{path} has shape {tuple(field.shape)}, but the examples have shape {shape}."
            )
        return self.units.to_physical(field.reshape(shape))


@dataclass(frozen=True)
class MeasurementFile:
    """Readings in physical units.

    Attributes:
        points: ``(m, 2)`` positions, if the file is a sensor table.
        origin: The origin that the file declares, if it is a grid.
    """

    path: Path
    values: Tensor
    points: np.ndarray | None
    origin: str | None


def read_examples(section: Section) -> Examples:
    settings = section.parse_values(schema.ExamplesSection)
    with section.prefix_errors():
        units = _validate_units(settings.scale, settings.offset)
        options = section.select_values(get_keys(schema.FieldFileKeys))
        stack = read_field_stack(section.resolve_path(settings.path), **options)
        fields = as_examples(stack.values, MIN_EXAMPLE_COUNT, "the examples", finite=False)
        if (is_missing := ~fields.isfinite()).any():
            first_entry = stack.describe_entry(find_first_index(is_missing))
            raise ValueError(
                f"the examples must be finite, but {int(is_missing.sum())} values are missing, "
                f"NaN or infinite, the first at {first_entry}. Fill or crop them, or remove those "
                "examples."
            )
        if (physical_range := settings.values) is not None:
            is_range = len(physical_range) == 2 and physical_range[0] != physical_range[1]
            if not is_range or section.select_values(("scale", "offset")):
                raise ValueError("values takes two different numbers, and no scale or offset.")
            units = _fit_units(fields, physical_range, stack)
        fields = _convert_tensor_origin(fields, stack.metadata.origin, settings.origin)
        fields = as_finite(units.to_physical(fields), "the examples")
    is_from_images = is_picture(next(iter(stack.field_counts)))
    return Examples(fields, settings.origin, is_from_images, units, stack.metadata)


def read_measurement_file(section: Section, *, is_required: bool) -> MeasurementFile | None:
    """None if the file does not exist and is not required."""
    settings = section.parse_values(schema.MeasurementSection)
    exists = settings.path is not None and section.resolve_path(settings.path).exists()
    if not (exists or is_required):
        return None
    path = section.resolve_path(section.require_value("path", str))
    points = None
    metadata = Metadata()
    with section.prefix_errors():
        units = _validate_units(settings.scale, settings.offset)
        is_table = settings.table
        if is_table is None:
            options = section.select_values(get_keys(schema.TextFormatKeys))
            is_table = is_sensor_table(path, **options)
        if is_table:
            options = section.select_values(get_keys(schema.SensorFileKeys))
            points, values = read_sensors(path, **options)
        else:
            options = section.select_values(get_keys(schema.ArrayFileKeys))
            values, metadata = read_array_with_metadata(path, **options)
        if metadata.has_channels:
            raise ValueError(
                f"{path} has an axis of channels, which are different quantities and not "
                "different measurements. Save one channel, or label the axis as time."
            )
        readings = units.to_physical(as_tensor(values, str(path)))
    return MeasurementFile(path, readings, points, metadata.origin)


def read_points(path: Path) -> np.ndarray:
    """``(m, 2)`` sensor positions, from a table with or without a column of readings."""
    return read_array(path, columns="x, y" if is_sensor_table(path) else None)


def _validate_units(scale: float, offset: float) -> UnitConversion:
    if scale == 0:
        raise ValueError("scale must not be zero.")
    return UnitConversion(scale, offset)


def _fit_units(fields: Tensor, physical_range: list[float], stack: FieldStack) -> UnitConversion:
    """The conversion that maps the minimum and the maximum of `fields` to `physical_range`."""
    if outlier := find_range_outlier(fields):
        raise ValueError(
            f"values maps the lowest and the highest number in the files, but "
            f"{stack.describe_entry(outlier.entry_index)} is {fields[outlier.entry_index]:g}, far "
            f"from the {outlier.low:g} to {outlier.high:g} of nearly all others. Repair it, or "
            "give scale and offset in place of values."
        )
    minimum, maximum = map(float, fields.aminmax())
    scale = (physical_range[1] - physical_range[0]) / (maximum - minimum)
    return UnitConversion(scale, physical_range[0] - scale * minimum)


def _check_encoding(
    path: Path, encoding: PixelEncoding | None, expected: PixelEncoding | None
) -> None:
    if encoding is None or expected is None:
        return
    # Floating-point samples can hold the numbers of any bit depth.
    has_floats = "float" in encoding.sample_type or "float" in expected.sample_type
    if encoding.photometric != expected.photometric or (encoding != expected and not has_floats):
        raise ValueError(
            f"{path} is {encoding}, but the examples are {expected}, so its numbers may be on "
            "another scale. Save it like an example."
        )


def _convert_tensor_origin(values: Tensor, origin: str | None, target_origin: str | None) -> Tensor:
    return as_tensor(reorder_rows(values.numpy(), origin, target_origin), "the grid")
