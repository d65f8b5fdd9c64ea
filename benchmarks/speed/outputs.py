"""Saving, loading, the report and the exports of an amortized posterior.

Peers write the same arrays, and flush them to the disk as ganinverse does.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

import ganinverse as gi

from . import meshes
from .problems import load_trained_sampler, simulate_measurements
from .trial import Run, Trial, get_or_create_file, get_scratch_path


def _write_posterior(path: Path, draw_count: int) -> None:
    load_trained_sampler().sample(simulate_measurements(1)[0], draws=draw_count, seed=0).save(path)


def _get_posterior_path(draw_count: int) -> Path:
    return get_or_create_file(_write_posterior, f"posterior-{draw_count}.safetensors", draw_count)


def _make_flushing_run(write: Callable[[Path], object], name: str) -> Run:
    """A run that calls `write` on the scratch file `name`, and flushes it to the disk."""

    def write_and_flush() -> None:
        write(path := get_scratch_path(name))
        with path.open("rb+") as file:
            os.fsync(file.fileno())

    return write_and_flush


def _compute_statistics(posterior: gi.Posterior) -> dict[str, np.ndarray]:
    lower, upper = np.quantile(posterior.samples.numpy(), [0.05, 0.95], axis=0)
    mean, std = posterior.mean.numpy(), posterior.std.numpy()
    return {"mean": mean, "std": std, "lower": lower, "upper": upper}


def _make_write_run(write: Callable, posterior: gi.Posterior, name: str) -> Run:
    return partial(write, posterior, get_scratch_path(name), overwrite=True)


def prepare_save(draw_count: int) -> Trial:
    posterior = gi.load(path := _get_posterior_path(draw_count))

    def build_peer(write: Callable) -> Run:
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        return _make_flushing_run(partial(write, tensors), "peer.saved")

    peers = {
        "safetensors": partial(build_peer, save_file),
        "`torch.save`": partial(build_peer, torch.save),
    }
    return Trial(_make_write_run(gi.Posterior.save, posterior, "saved.safetensors"), peers)


def prepare_load(draw_count: int) -> Trial:
    """safetensors only maps a file, so it is not a comparable reader."""
    path = _get_posterior_path(draw_count)

    def build_torch_peer() -> Run:
        torch.save(load_file(path), copy_path := get_scratch_path("peer.pt"))
        return lambda: torch.load(copy_path, weights_only=True)["draws.samples"]

    return Trial(lambda: gi.load(path).samples, {"`torch.load`": build_torch_peer}, 0.0)


def prepare_sampler_round_trip(_: int) -> Trial:
    sampler = load_trained_sampler()
    path = get_scratch_path("saved-sampler.safetensors")
    return Trial(lambda: gi.load(sampler.save(path, overwrite=True)))


def prepare_report(draw_count: int) -> Trial:
    return Trial(
        _make_write_run(gi.write_report, gi.load(_get_posterior_path(draw_count)), "report.html")
    )


def prepare_summary(draw_count: int) -> Trial:
    return Trial(
        _make_write_run(gi.write_summary, gi.load(_get_posterior_path(draw_count)), "summary.json")
    )


def prepare_netcdf(draw_count: int) -> Trial:
    posterior = gi.load(_get_posterior_path(draw_count))

    def build_xarray_peer() -> Run:
        import xarray

        def write_dataset(path: Path) -> None:
            statistics = _compute_statistics(posterior) | {
                "measurement": posterior.measurement.numpy()
            }
            variables = {name: (("y", "x"), values) for name, values in statistics.items()}
            variables["draws"] = (("draw", "y", "x"), posterior.samples.numpy())
            xarray.Dataset(variables).to_netcdf(path)

        return _make_flushing_run(write_dataset, "peer.nc")

    return Trial(
        _make_write_run(gi.write_netcdf, posterior, "posterior.nc"), {"xarray": build_xarray_peer}
    )


def prepare_vtk(draw_count: int) -> Trial:
    posterior = gi.load(_get_posterior_path(draw_count))

    def build_meshio_peer() -> Run:
        import meshio

        mesh = meshes.make_grid(posterior.mean.numel())
        points = np.pad(mesh.points, ((0, 0), (0, 1)))
        cells = {"quad": mesh.cells[:, [0, 1, 3, 2]]}

        def write_mesh(path: Path) -> None:
            statistics = {
                name: values.ravel() for name, values in _compute_statistics(posterior).items()
            }
            meshio.Mesh(points, cells, point_data=statistics).write(path)

        return _make_flushing_run(write_mesh, "peer.vtu")

    return Trial(
        _make_write_run(gi.write_vtk, posterior, "posterior.vtu"), {"meshio": build_meshio_peer}
    )
