"""The command `simulate`: a noisy measurement of a known field."""

import io
from pathlib import Path

import numpy as np

from ..reading import is_picture
from ..runtime.distributed import write_on_rank_zero
from ..runtime.files import write_atomically
from .build import PipelineConfig
from .schema import MeasurementSection


def write_simulated_measurement(
    config: PipelineConfig, field_path: Path, output_path: Path, *, overwrite: bool
) -> None:
    """Write it as .npy or .csv, in the stored units of [measurement]."""
    examples = config.examples
    if is_picture(field_path) and not (examples.is_from_images or examples.origin):
        raise ValueError(
            f"{field_path} is an image, so state the origin of all fields in [examples]."
        )
    field = examples.read_field(field_path)
    measurement = config.problem.simulate(field, seed=config.seed, device=config.device)
    settings = config.root.get_table("measurement").parse_values(MeasurementSection)
    values = (measurement.double().numpy() - settings.offset) / settings.scale
    points = config.problem.model_info.layout.sensors
    extension = output_path.suffix.lower()
    content = io.BytesIO()
    if extension == ".npy":
        np.save(content, values)
    elif extension != ".csv" or values.ndim > 2:
        raise ValueError(
            f"--out must end in .npy, or in .csv for up to 2 axes, but is {output_path}."
        )
    elif points is not None and values.shape == (len(points),):
        np.savetxt(content, np.c_[points, values], "%.17g", ",", header="x,y,value", comments="")
    else:
        np.savetxt(content, values, "%.17g", ",")
    write_on_rank_zero(write_atomically)(output_path, content.getvalue(), overwrite=overwrite)
