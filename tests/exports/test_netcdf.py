import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

import forward_models as fm
from ganinverse.exports import write_netcdf
from ganinverse.posterior.draws import FieldDraws
from ganinverse.problem.model_info import inspect_model

xr = pytest.importorskip("xarray")


def write_and_load(posterior, directory, engine="h5netcdf", **options):
    return xr.load_dataset(write_netcdf(posterior, directory / "p.nc", **options), engine=engine)


@pytest.mark.parametrize("engine", ["h5netcdf", "netcdf4"])
def test_both_libraries_read_what_the_posterior_holds(mcmc_posterior, tmp_path, engine):
    pytest.importorskip({"netcdf4": "netCDF4"}.get(engine, engine))
    posterior = replace(
        mcmc_posterior, settings={"held-out error": 0.5, "seed": 2**70, "model": "é<b>"}
    )
    data = write_and_load(posterior, tmp_path, engine, level=0.5, labels={"field": "k, µW/(m K)"})
    fit = mcmc_posterior.diagnostics.fit
    (lower, upper) = mcmc_posterior.interval(0.5)
    expected = {
        "mean": mcmc_posterior.mean,
        "std": mcmc_posterior.std,
        "lower": lower,
        "upper": upper,
    }
    expected |= {
        "map": mcmc_posterior.map,
        "draws": mcmc_posterior.samples,
        "measurement": mcmc_posterior.measurement,
    }
    expected |= {"predicted": fit.predicted, "residual": fit.residual}
    assert set(data.data_vars) == set(expected)
    for name, values in expected.items():
        np.testing.assert_array_equal(data[name], values)
    assert data["chain"].values.tolist() == [0] * 8 + [1] * 8 + [2] * 8
    assert data["std"].long_name == "k, µW/(m K): posterior standard deviation"
    assert (data.verdict, data.trusted) == (mcmc_posterior.diagnostics.verdict, 0)
    assert (data.setting_held_out_error, data.setting_model) == (0.5, "é<b>")
    assert int(data.setting_seed) == 2**70


@pytest.mark.parametrize(
    ("model", "x", "y"),
    [
        (lambda: fm.HeatConduction((3, 5), length=(2.0, 0.6)), 1.5, 0.0),
        (lambda: fm.HeatConduction((3, 5), length=(2.0, 0.6), origin="upper"), 1.5, 0.6),
        (lambda: fm.HeatConduction((7, 6), length=(2.0, 0.6), coefficient_shape=(3, 5)), 1.4, 0.1),
        (lambda: fm.Radon((3, 5), angles_deg=[0, 90]), 1.0, 1.0),
    ],
)
def test_an_inclusion_in_row_zero_has_the_model_coordinates(make_posterior, tmp_path, model, x, y):
    field = np.zeros((3, 5))
    field[0, 3] = 1
    data = write_and_load(
        make_posterior(field, inspect_model(model()).layout), tmp_path, labels={"length": "m"}
    )
    assert data["mean"].sel(x=x, y=y) > 0.9
    assert data["x"].units == "m"


def test_readings_have_coordinates_and_missing_readings_stay_nan(make_posterior, tmp_path):
    model = fm.HeatConduction((3, 3), sensors=[[0.25, 0.5], [0.75, 0.125]])
    posterior = make_posterior(
        np.ones((3, 3)), inspect_model(model).layout, torch.tensor([1.0, torch.nan])
    )
    data = write_and_load(posterior, tmp_path)
    missing_reading = data["measurement"][1]
    assert (missing_reading.isnull(), missing_reading.sensor_x, missing_reading.sensor_y) == (
        True,
        0.75,
        0.125,
    )
    assert data.missing_readings == 1

    block_layout = inspect_model(
        fm.HeatConduction((3, 5), coefficient_shape=(2, 2), origin="upper")
    ).layout
    data = write_and_load(
        make_posterior(np.ones((2, 2)), block_layout, torch.ones(3, 5)), tmp_path, overwrite=True
    )
    assert data["measurement"].reading_y.values.tolist() == [1, 0.5, 0]


@pytest.mark.parametrize(
    ("draws", "draw_indices"), [(3, [0, 5, 11]), (1, [0]), (99, list(range(12)))]
)
def test_draws_are_thinned_across_chunks(make_posterior, tmp_path, draws, draw_indices):
    posterior = make_posterior([1, 2, 3])
    data = write_and_load(posterior, tmp_path, draws=draws)
    assert data["draw"].values.tolist() == draw_indices
    np.testing.assert_array_equal(data["draws"], posterior.samples[draw_indices])


def test_draws_can_be_omitted(make_posterior, tmp_path):
    assert "draws" not in write_and_load(make_posterior([1, 2, 3]), tmp_path, draws=0)
    with pytest.raises(ValueError, match="at least 0"):
        write_netcdf(make_posterior([1, 2, 3]), tmp_path / "q.nc", draws=-1)


def test_draws_are_never_all_in_memory(make_posterior, tmp_path):
    chunk_references = []
    max_live_count = 0

    def make_chunks():
        nonlocal max_live_count
        for index in range(20):
            max_live_count = max(
                max_live_count, sum(reference() is not None for reference in chunk_references)
            )
            chunk_references.append(weakref.ref(chunk := np.full((2, 3), float(index))))
            yield torch.from_numpy(chunk)

    draws = FieldDraws(make_chunks, max_stored_values=0)
    draws.stack_all = draws.select_draws = None
    data = write_and_load(replace(make_posterior([1, 2, 3]), draws=draws), tmp_path)
    assert data["draws"][-1, 0] == 19
    assert max_live_count <= 4
