"""Build the forward model and the noise model from their config sections."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import forward_models as fm

from ..geometry import FieldSpec
from ..problem.noise import GaussianNoise, Noise, PoissonNoise, StudentTNoise, UnknownLevel
from ..reading.arrays import read_array_with_metadata
from ..runtime.validation import as_tensor
from . import schema
from .config import Section, describe_unknown_name
from .inputs import Examples, read_points
from .user_model import build_user_model


class BuiltinModel(NamedTuple):
    """A model class, its config schema, and whether it takes `origin` and `sensors` arguments."""

    model_class: Callable[..., fm.ForwardModel]
    section_schema: type[schema.ModelSection]
    takes_origin: bool = True
    takes_sensors: bool = False


MODELS = {
    "HeatConduction": BuiltinModel(
        fm.HeatConduction, schema.HeatConductionSection, takes_sensors=True
    ),
    "MeshConduction": BuiltinModel(
        fm.MeshConduction, schema.MeshConductionSection, takes_sensors=True
    ),
    "BackwardHeat": BuiltinModel(fm.BackwardHeat, schema.BackwardHeatSection),
    "TransientHeat": BuiltinModel(fm.TransientHeat, schema.TransientHeatSection),
    "Radon": BuiltinModel(fm.Radon, schema.RadonSection, takes_origin=False),
    "FanBeam": BuiltinModel(fm.FanBeam, schema.FanBeamSection, takes_origin=False),
}
NOISE_MODELS: dict[str, tuple[Callable[..., Noise], type[schema.NoiseSection]]] = {
    "GaussianNoise": (GaussianNoise, schema.GaussianNoiseSection),
    "StudentTNoise": (StudentTNoise, schema.StudentTNoiseSection),
    "PoissonNoise": (PoissonNoise, schema.PoissonNoiseSection),
}
#: The computed tomography models.
CT_MODELS = (fm.Radon, fm.FanBeam)
#: The keys for which a string value is the path of an array file.
FILE_KEYS = ("source", "diffusivity", "angles_deg", "std", "covariance", "scale", "photons")
SIDES = ("left", "right", "bottom", "top")


def build_model(section: Section, examples: Examples, points: np.ndarray | None) -> fm.ForwardModel:
    """Build the forward model from the [model] `section`.

    `points` are the sensor positions if the measurement is a sensor table, and otherwise None.
    """
    if "name" not in section.values:  # Report a misspelled "name" as an unknown key.
        all_keys = (
            key for model in MODELS.values() for key in schema.get_keys(model.section_schema)
        )
        section.check_keys(dict.fromkeys(all_keys))
    name = section.require_value("name", str)
    origin = examples.effective_origin
    if ":" in name:
        hint = " Keyword arguments of the function belong in [model.arguments]."
        user_settings = section.parse_values(schema.UserModelSection, hint)
        points = _resolve_sensors(section, user_settings.sensors, points)
        fields = examples.fields[:2]
        return build_user_model(section, user_settings, fields, origin or "lower", points)
    if name not in MODELS:
        valid_names = (*MODELS, "module:function")
        raise section.create_error(describe_unknown_name("model", name, valid_names))

    builtin = MODELS[name]
    settings = section.parse_values(builtin.section_schema)
    points = _resolve_sensors(section, settings.sensors, points)
    field_spec = FieldSpec.from_batch(examples.fields)
    with section.prefix_errors():
        arguments = _read_arguments(section, schema.PIPELINE_MODEL_KEYS, examples)
        arguments["shape"] = field_spec.shape if field_spec.is_grid else None
        if "nodes" in section.values:
            arguments["shape"] = tuple(section.values["nodes"])
            arguments["coefficient_shape"] = field_spec.shape
        for key, convert_value in _CONVERTERS.items():
            if key in arguments:
                arguments[key] = convert_value(section, key, arguments[key])
        if builtin.takes_origin:
            arguments["origin"] = origin or "lower"
        elif origin == "lower":
            raise ValueError(f'{name} takes row 0 as the top. Set origin = "upper" in [examples].')
        if builtin.takes_sensors:
            return builtin.model_class(**arguments, sensors=points)
        model = builtin.model_class(**arguments)
        return model if points is None else fm.Sensors(model, points)


def build_noise(section: Section, examples: Examples | None) -> Noise | UnknownLevel:
    """Build the noise model from the [noise] `section`.

    Gridded files are converted to the row order of `examples`, unless that is None.
    """
    name = schema.NoiseSection().name
    if "name" in section.values:
        name = section.require_value("name", str)
    if name not in NOISE_MODELS:
        raise section.create_error(describe_unknown_name("name", name, NOISE_MODELS))
    noise_class, section_schema = NOISE_MODELS[name]
    settings = section.parse_values(section_schema)
    is_level_unknown = settings.within is not None if settings.unknown is None else settings.unknown
    with section.prefix_errors():
        arguments = _read_arguments(section, schema.get_keys(schema.NoiseSection), examples)
        noise = noise_class(**arguments)
        if is_level_unknown:
            return UnknownLevel(noise, **section.select_values(("within",)))  # type: ignore[arg-type]
        return noise


def _resolve_sensors(
    section: Section, sensors: list[Any] | str | None, table_points: np.ndarray | None
) -> np.ndarray | None:
    """The positions in `sensors`, by default `table_points`. If both are set, they must match."""
    if sensors is None:
        return table_points
    with section.prefix_errors():
        points = read_points(section.resolve_path(sensors)) if isinstance(sensors, str) else sensors
        if table_points is not None and not (
            np.shape(points) == table_points.shape and np.allclose(points, table_points)
        ):
            raise ValueError("sensors differ from the measurement's table. Remove the sensors key.")
        return np.asarray(points, dtype=float)


def _read_arguments(
    section: Section, excluded_keys: Collection[str], examples: Examples | None
) -> dict[str, Any]:
    """The values of `section` without `excluded_keys`, with the files of `FILE_KEYS` loaded."""
    arguments = section.exclude_values(excluded_keys)
    for key, value in arguments.items():
        if key in FILE_KEYS and isinstance(value, str):
            path = section.resolve_path(value)
            if not path.exists():
                raise ValueError(
                    f"{key} is a string, so it names a file, but {value!r} does not exist."
                )
            arguments[key], metadata = read_array_with_metadata(path)
            if examples and metadata.origin:
                grid = as_tensor(arguments[key], key)
                arguments[key] = examples.convert_row_order(grid, metadata.origin, path).numpy()
    return arguments


def _convert_angles(section: Section, key: str, value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    angles = section.get_table(key).parse_values(schema.AngleRange)
    return angles.start + angles.step * np.arange(angles.count)


def _convert_boundaries(section: Section, key: str, value: dict[str, Any]) -> Any:
    """One condition for the whole boundary, or a condition for each side or mesh tag."""
    table = section.get_table(key)
    if not any(isinstance(item, dict) or name in SIDES for name, item in value.items()):
        return _build_boundary(table)
    if "mesh" not in section.values:
        table.check_keys(SIDES)
    return {
        int(tag) if tag.isdigit() else tag: _build_boundary(table.get_table(tag)) for tag in value
    }


def _convert_path(section: Section, key: str, value: str) -> Path:
    return section.resolve_path(value)


def _build_boundary(table: Section) -> Any:
    ambient: Any = table.parse_values(schema.BoundaryCondition).ambient
    match sorted(table.values):
        case ["temperature"]:
            return fm.FixedTemperature(table.values["temperature"])
        case ["flux"]:
            return fm.Flux(table.values["flux"])
        case ["convective"] | ["ambient", "convective"]:
            return fm.Convective(table.values["convective"], ambient)
    raise table.create_error("give one of temperature, flux, or convective with ambient.")


_CONVERTERS: dict[str, Callable[[Section, str, Any], Any]] = {
    "angles_deg": _convert_angles,
    "boundaries": _convert_boundaries,
    "elsewhere": _convert_boundaries,
    "mesh": _convert_path,
}
