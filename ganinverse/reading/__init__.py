"""Read users' files: arrays, directories of fields and sensor tables."""

from .arrays import is_picture, read_array, read_origin
from .directories import field_files, read_fields
from .sensors import SensorTable, is_sensor_table, read_sensors

__all__ = [
    "SensorTable",
    "field_files",
    "is_picture",
    "is_sensor_table",
    "read_array",
    "read_fields",
    "read_origin",
    "read_sensors",
]
