"""Reading files that the system has cached, against readers that are given the format."""

from functools import partial
from pathlib import Path

import numpy as np
import tifffile

import ganinverse as gi

from .trial import Run, Trial, get_or_create_file


def _write_random_values(path: Path, shape: tuple[int, ...], header: str = "") -> None:
    values = np.random.default_rng(0).random(shape, dtype=np.float32)
    if path.suffix == ".npy":
        np.save(path, values)
    elif path.suffix == ".csv":
        np.savetxt(path, values, "%.8g", delimiter=",", header=header, comments="")
    else:
        path.mkdir()
        for index, field in enumerate(values):
            tifffile.imwrite(path / f"{index:06}.tif", field)


def _make_text_peers(path: Path, has_header: bool) -> dict:
    def build_pandas_peer() -> Run:
        import pandas as pd

        return lambda: pd.read_csv(path, header=0 if has_header else None, dtype=float).to_numpy()

    read_with_numpy = partial(np.loadtxt, path, delimiter=",", skiprows=int(has_header))
    return {"pandas": build_pandas_peer, "NumPy `loadtxt`": lambda: read_with_numpy}


def prepare_npy(field_count: int) -> Trial:
    path = get_or_create_file(_write_random_values, f"{field_count}.npy", (field_count, 64, 64))
    return Trial(partial(gi.read_array, path), {"NumPy": lambda: partial(np.load, path)}, 0.0)


def prepare_tiffs(field_count: int) -> Trial:
    directory = get_or_create_file(
        _write_random_values, f"{field_count}-tiffs", (field_count, 64, 64)
    )

    def read_with_tifffile() -> np.ndarray:
        return tifffile.imread(sorted(directory.glob("*.tif")))

    return Trial(partial(gi.read_fields, directory), {"tifffile": lambda: read_with_tifffile}, 0.0)


def prepare_matrix(row_count: int) -> Trial:
    path = get_or_create_file(_write_random_values, f"{row_count}-matrix.csv", (row_count, 64))
    return Trial(partial(gi.read_array, path), _make_text_peers(path, has_header=False), 1e-12)


def prepare_sensors(row_count: int) -> Trial:
    path = get_or_create_file(
        _write_random_values, f"{row_count}-sensors.csv", (row_count, 3), "x,y,value"
    )
    peers = _make_text_peers(path, has_header=True)
    return Trial(lambda: np.column_stack(gi.read_sensors(path)), peers, 1e-12)
