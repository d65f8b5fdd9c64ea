"""Build and validate every object that a config describes, before any long computation."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..calibration.thresholds import MIN_CASE_COUNT
from ..geometry import FieldSpec
from ..problem.inverse_problem import InverseProblem, as_measurements
from ..reading import is_picture
from ..runtime.devices import resolve_device
from ..runtime.validation import validate_integer
from ..training.split import split_examples
from . import schema
from .config import Section, describe_unknown_name, read_toml
from .inputs import Examples, MeasurementFile, read_examples, read_measurement_file
from .models import CT_MODELS, FILE_KEYS, build_model, build_noise
from .routes import ROUTES, Options, Route
from .user_model import read_module_sources

EXPORT_EXTENSIONS = {"netcdf": "nc", "vtk": "vtu"}
#: At most one example in this many is held out for calibration.
EXAMPLES_PER_HELD_OUT_FIELD = 10


@dataclass(frozen=True)
class PipelineConfig:
    """A validated config, with its input files read.

    Attributes:
        root: The file's tables, as written.
        problem_inputs: For fingerprints: changes with the model, the noise and a user's code.
        measurements: ``(n, *output_shape)``; n is 0 if the file is absent and not required.
        mesh_model: The model, if a field's entries are the nodes of its mesh.
        train_options, sample_options, calibrate_options: The keywords of those stages.
        run_calibrates: Whether the command `run` includes calibration.
    """

    root: Section
    route: Route[Any]
    seed: int
    device: str
    output_path: Path
    examples: Examples
    training_fields: Tensor
    held_out_fields: Tensor
    problem: InverseProblem
    problem_inputs: Any
    measurements: Tensor
    truth: Tensor | None
    mesh_model: Any
    train_options: Options
    sample_options: Options
    calibrate_options: Options
    run_calibrates: bool
    report: schema.ReportSection


def load_config(path: Path, command: str = "run") -> PipelineConfig:
    """Read the config at `path` and its input files. `command` decides which are required."""
    root = read_toml(path)
    top_level = root.parse_values(schema.ProblemFile)
    route = ROUTES[top_level.route]
    train_section = root.get_table("train")
    sample_section = root.get_table("sample")
    calibrate_section = root.get_table("calibrate")
    report_section = root.get_table("report")
    train_section.parse_values(route.train_schema)
    sample_section.parse_values(route.sample_schema)
    calibration = _parse_calibrate_section(calibrate_section)
    report = _parse_report_section(report_section)
    with root.prefix_errors():
        seed = validate_integer(top_level.seed, "seed", minimum=0)
        device = str(resolve_device(top_level.device))

    measurement_file = read_measurement_file(
        root.get_table("measurement"), is_required=_is_measurement_required(root, command, route)
    )
    examples = read_examples(root.get_table("examples"))
    _check_origin(root, examples, measurement_file)
    problem = _build_problem(root, examples, measurement_file)
    model_section = root.get_table("model")
    with model_section.prefix_errors():
        reference_outputs = problem.solve(examples.fields[:2], torch.device("cpu"))
    measurements = reference_outputs[:0]
    if measurement_file is not None:
        with root.get_table("measurement").prefix_errors():
            output_shape = tuple(reference_outputs.shape[1:])
            measurements = _prepare_measurements(measurement_file, examples, problem, output_shape)

    is_grid = FieldSpec.from_batch(examples.fields).is_grid
    mesh_model = problem.model if not is_grid and problem.model_info.has_mesh else None
    truth = None
    with report_section.prefix_errors():
        if report.truth is not None:
            truth = examples.read_field(report_section.resolve_path(report.truth))
            if len(measurements) > 1:
                raise ValueError(f"truth is one field, for {len(measurements)} measurements.")
        if "vtk" in report.exports and not is_grid and mesh_model is None:
            raise ValueError("the export vtk needs fields on a grid or a mesh.")
    with calibrate_section.prefix_errors():
        training_fields, held_out_fields = _split_fields(examples.fields, calibration.fields)

    # Training validates its own options as it starts. Those of sampling would fail only after it.
    with sample_section.prefix_errors():
        sample_options = {**sample_section.values, "device": device}
        route.validate_sample_options(
            sample_options, train_section.values, problem, examples.fields, measurements
        )
    with train_section.prefix_errors():
        train_options = route.resolve_train_options(train_section.values, measurements)
    calibrate_options = calibrate_section.select_values(schema.get_keys(schema.CalibrateKeys)) | {
        key: sample_options[key] for key in schema.CALIBRATE_SAMPLE_KEYS if key in sample_options
    }
    run_calibrates = calibration.always
    if run_calibrates is None:
        run_calibrates = route.calibrates_by_default and len(held_out_fields) > 0

    return PipelineConfig(
        root=root,
        route=route,
        seed=seed,
        device=device,
        output_path=root.resolve_path(top_level.out),
        examples=examples,
        training_fields=training_fields,
        held_out_fields=held_out_fields,
        problem=problem,
        problem_inputs=(
            problem,
            model_section.values,
            read_module_sources(model_section),
            _quantize_outputs(reference_outputs),
            problem.model_info.layout,
        ),
        measurements=measurements,
        truth=truth,
        mesh_model=mesh_model,
        train_options=train_options,
        sample_options=sample_section.values,
        calibrate_options=calibrate_options,
        run_calibrates=run_calibrates,
        report=report,
    )


def _parse_calibrate_section(section: Section) -> schema.CalibrateSection:
    calibration = section.parse_values(schema.CalibrateSection)
    with section.prefix_errors():
        validate_integer(calibration.fields, "fields", minimum=0)
        if calibration.draws is not None:
            validate_integer(calibration.draws, "draws", minimum=2)
    return calibration


def _parse_report_section(section: Section) -> schema.ReportSection:
    report = section.parse_values(schema.ReportSection)
    for name in report.exports:
        if name not in EXPORT_EXTENSIONS:
            raise section.create_error(describe_unknown_name("export", name, EXPORT_EXTENSIONS))
    return report


def _is_measurement_required(root: Section, command: str, route: Route[Any]) -> bool:
    if command not in ("simulate", "train", "calibrate"):
        return True
    # The file may be a sensor table, whose positions are part of the model.
    has_path = "path" in root.get_table("measurement").values
    has_model_sensors = "sensors" in root.get_table("model").values
    uses_model = command == "calibrate" or (command == "train" and route.trains_on_problem)
    return has_path and not has_model_sensors and uses_model


def _check_origin(
    root: Section, examples: Examples, measurement_file: MeasurementFile | None
) -> None:
    """Require `origin` wherever an image's row order would otherwise be ambiguous."""
    if examples.origin or examples.metadata.origin == "upper":
        return
    model_section = root.get_table("model")
    file_names = (
        root.get_table("measurement").values.get("path"),
        root.get_table("report").values.get("truth"),
        *model_section.select_values(FILE_KEYS).values(),
    )
    has_images = examples.is_from_images or any(
        isinstance(name, str) and is_picture(name) for name in file_names
    )
    has_sensor_table = measurement_file is not None and measurement_file.points is not None
    has_coordinates = has_sensor_table or model_section.select_values(
        ("sensors", "boundaries", "mesh")
    )
    if has_images and (has_coordinates or not examples.is_from_images):
        raise root.get_table("examples").create_error(
            "an image's row index increases downward, while y increases upward. Add "
            'origin = "upper" if row 0 of every file is the top, as when images are upright, or '
            'origin = "lower" if it lies at y = 0.'
        )


def _build_problem(
    root: Section, examples: Examples, measurement_file: MeasurementFile | None
) -> InverseProblem:
    points = measurement_file.points if measurement_file else None
    model = build_model(root.get_table("model"), examples, points)
    noise_section = root.get_table("noise")
    noise = build_noise(noise_section, examples if _has_spatial_rows(model) else None)
    with noise_section.prefix_errors():
        problem = InverseProblem(model, noise)
    if (
        problem.model_info.requires_positive_input
        and (minimum := float(examples.fields.min())) <= 0
    ):
        raise root.get_table("examples").create_error(
            f"their minimum is {minimum:g}, but the model needs a positive conductivity. Give "
            "their physical range, as in values = [1.0, 10.0]."
        )
    return problem


def _has_spatial_rows(model: object) -> bool:
    """False for a sinogram, whose rows are angles whatever origin its file declares."""
    return not isinstance(model, CT_MODELS)


def _prepare_measurements(
    file: MeasurementFile,
    examples: Examples,
    problem: InverseProblem,
    output_shape: tuple[int, ...],
) -> Tensor:
    """The file's values as ``(n, *output_shape)``, in the row order of the `examples`."""
    values = file.values
    if _has_spatial_rows(problem.model):
        values = examples.convert_row_order(values, file.origin, file.path)
    if values.shape[1:] == (3,) and output_shape not in (values.shape, (3,)):
        raise ValueError(
            f"it has 3 columns, but the model's output has shape {output_shape}. If they are x, y "
            "and value, name them in a header, or add table = true."
        )
    measurements, _ = as_measurements(values, output_shape)
    problem.nominal_noise.check_measurement(measurements)
    return measurements


def _quantize_outputs(outputs: Tensor) -> tuple[Tensor, str]:
    """`outputs` to 1e-4 of their maximum, since the thread count can change the last digits."""
    max_magnitude = float(outputs.abs().max()) or 1.0
    return (1e4 * outputs / max_magnitude).round(), f"{max_magnitude:.4e}"


def _split_fields(fields: Tensor, max_held_out_count: int) -> tuple[Tensor, Tensor]:
    """The fields for training, and those for calibration, which may be none."""
    if min(max_held_out_count, len(fields) // EXAMPLES_PER_HELD_OUT_FIELD) < MIN_CASE_COUNT:
        return fields, fields[:0]
    training_indices, held_out_indices = split_examples(fields, max_held_out_count)
    return fields[training_indices], fields[held_out_indices]
