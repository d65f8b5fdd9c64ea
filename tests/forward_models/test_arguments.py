"""No model argument silently loses its gradient or its mask."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import forward_models as fm

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit.script"
)  # torch's own, in forward mode.
SHAPE = (3, 4)
GRID_VALUES = np.linspace(1, 2, 12).reshape(SHAPE)
SENSORS = np.array([[0.2, 0.3], [0.6, 0.7]])
POINTS = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0.5, 0.5]])
TRIANGLES = [[0, 1, 4], [1, 2, 4], [2, 3, 4], [3, 4, 0]]
FAN_BEAM_OPTIONS = {"detectors": 9, "pixel_size": 1.0, "detector_size": 2.0, "center_offset": 0.5}
FAN_BEAM_OPTIONS |= {"source_origin": 20.0, "source_detector": 40.0, "angles_deg": [0.0, 90.0]}
HEAT_MODEL = fm.BackwardHeat(SHAPE, diffusivity=0.2)


def list_cases(build, *positional, **keywords):
    """A case for each keyword: a valid value, and a function that builds the model from it."""
    return {
        f"{build.__name__}-{name}": (
            value,
            lambda value, name=name: build(*positional, **keywords | {name: value}),
        )
        for name, value in keywords.items()
        if not isinstance(value, int)
    }


def build_mesh_model(points):
    return fm.MeshConduction((points, TRIANGLES))


def build_from_functions(source, flux):
    boundaries = {"left": fm.Flux(lambda x, y: flux)}
    return fm.HeatConduction(SHAPE, source=[1.0, lambda x, y: source], boundaries=boundaries)


class CustomConduction(fm.HeatConduction):
    pass


CASES = {
    **list_cases(fm.HeatConduction, SHAPE, source=GRID_VALUES, sensors=SENSORS, length=(1.0, 2.0)),
    **list_cases(CustomConduction, SHAPE, source=2.0, length=1.0),
    **list_cases(build_from_functions, source=GRID_VALUES, flux=1.0),
    **list_cases(build_mesh_model, points=POINTS),
    **list_cases(
        fm.MeshConduction,
        (POINTS, TRIANGLES),
        SHAPE,
        source=np.ones((2, 5)),
        sensors=SENSORS,
        extent=(0, 1, 0, 1),
    ),
    **list_cases(fm.FixedTemperature, value=1.0),
    **list_cases(fm.Flux, value=1.0),
    **list_cases(fm.Convective, coefficient=1.0, ambient=2.0),
    **list_cases(fm.BackwardHeat, SHAPE, diffusivity=0.2, time=1.0, length=2.0),
    **list_cases(fm.TransientHeat, SHAPE, diffusivity=GRID_VALUES, time=1.0, length=(1.0, 2.0)),
    **list_cases(fm.Burgers, 9, viscosity=0.5, times=[0.0, 1.0], domain=(0.0, 1.0)),
    **list_cases(fm.Radon, SHAPE, angles_deg=[0.0, 90.0], center_offset=0.5),
    **list_cases(fm.FanBeam, SHAPE, **FAN_BEAM_OPTIONS),
    **list_cases(fm.Masked, HEAT_MODEL, mask=np.ones(SHAPE)),
    **list_cases(fm.Sensors, HEAT_MODEL, points=SENSORS, extent=(0, 1, 0, 1)),
}


@pytest.mark.parametrize("name", CASES)
def test_argument_that_requires_a_gradient_raises(name):
    value, build = CASES[name]
    tensor = torch.tensor(value, dtype=torch.float64)
    build(tensor)
    message = r"requires a gradient.*detach"
    with forward_ad.dual_level(), pytest.raises(ValueError, match=message):
        build(forward_ad.make_dual(tensor, torch.ones_like(tensor)))
    tensor.requires_grad_()
    for argument in (tensor, list(tensor) if tensor.ndim else 2 * tensor / 2):
        with pytest.raises(ValueError, match=message):
            build(argument)
    with torch.no_grad():
        build(tensor)


@pytest.mark.parametrize("name", CASES)
def test_argument_with_a_masked_entry_raises(name):
    value, build = CASES[name]
    array = np.ma.array(value, dtype=float, mask=False)
    build(array)
    array.mask = np.arange(array.size).reshape(array.shape) == array.size - 1
    nested = [array] if name.endswith("source") else list(array) if array.ndim else np.ma.masked
    for argument in (array, nested):
        with pytest.raises(ValueError, match="masked entries"):
            build(argument)


def test_netcdf_variable_keeps_its_mask(tmp_path):
    netcdf = pytest.importorskip("netCDF4")
    with netcdf.Dataset(tmp_path / "source.nc", "w") as dataset:
        for dimension, size in zip("yx", SHAPE, strict=True):
            dataset.createDimension(dimension, size)
        variable = dataset.createVariable("source", "f8", ("y", "x"), fill_value=9999)
        variable[:] = np.ma.masked_equal(GRID_VALUES, GRID_VALUES[1, 1])
        with pytest.raises(ValueError, match="source has masked entries"):
            fm.HeatConduction(SHAPE, source=variable)
        assert fm.HeatConduction(SHAPE)([variable]).isnan().all()


@pytest.mark.parametrize("container", [np.ma.stack, list])
def test_masked_field_is_a_failed_row(container):
    model = fm.HeatConduction(SHAPE)
    readings = model(
        container([np.ma.masked_equal(GRID_VALUES, GRID_VALUES[1, 1]), np.ma.array(GRID_VALUES)])
    )
    assert readings[0].isnan().all()
    assert torch.equal(readings[1], model(GRID_VALUES[None])[0])


def test_masked_readings_are_nan():
    measurement = np.ma.masked_equal(np.arange(12).reshape(SHAPE), 5)
    expected = np.where(np.arange(12) == 5, np.nan, np.arange(12))
    np.testing.assert_array_equal(
        fm.Masked(HEAT_MODEL, np.ones(SHAPE)).select(measurement), expected
    )
    scanner = fm.Radon((2, 2), angles_deg=[0, 60, 120], detectors=4)
    assert scanner.fbp(measurement).isnan().all()
    simulator = fm.NumpyModel(lambda field: measurement, input_shape=(1,), output_shape=SHAPE)
    assert simulator(torch.ones(1, 1)).isnan().all()


def test_lists_take_the_dtype_that_torch_gives_them():
    assert HEAT_MODEL([GRID_VALUES.tolist()]).dtype == torch.float32
    assert HEAT_MODEL([GRID_VALUES]).dtype == torch.float64
