"""NetCDF, Esri and GSLIB grids, and their orientation."""

import numpy as np
import pytest
import xarray as xr
from numpy import nan
from numpy.testing import assert_array_equal

from ganinverse.reading import read_array, read_fields, read_origin, read_sensors

GRID = np.array([[4.0, 8, 6], [7, 5, 9]])
ESRI_HEADER = "ncols 3\nnrows 2\nxllcorner 0\nyllcorner 0\ncellsize 1\n"
GSLIB_VALUES = "4\n8\n6\n7\n5\n9\n"


def write_text(path, text):
    path.write_bytes(text.encode())
    return path


def make_data_array(y_name="y", x_name="x"):
    coordinates = {"time": [0, 1], y_name: [10, 20], x_name: [1, 2, 3]}
    return xr.DataArray([GRID, GRID + 1], coordinates, name="k")


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_CLASSIC", "NETCDF3_64BIT"])
@pytest.mark.parametrize("dimensions", [("time", "y", "x"), ("x", "y", "time"), ("y", "time", "x")])
@pytest.mark.parametrize(("y_step", "x_step", "origin"), [(1, -1, "lower"), (-1, 1, "upper")])
def test_netcdf_is_oriented_by_coordinates(tmp_path, format, dimensions, y_step, x_step, origin):
    array = make_data_array()
    stored = array[:, ::y_step, ::x_step].transpose(*dimensions)
    stored.to_netcdf(path := tmp_path / "a.nc", format=format)
    assert_array_equal(read_fields(path), array.values[:, ::y_step])
    assert read_origin(path) == origin


@pytest.mark.parametrize(
    ("y_name", "x_name", "y_attributes", "x_attributes"),
    [
        ("Latitude", "lon", {}, {}),
        ("j", "i", {"axis": "Y"}, {"axis": "X"}),
        ("j", "i", {"units": "degrees_north"}, {"standard_name": "longitude"}),
    ],
)
def test_netcdf_axes_are_identified(tmp_path, y_name, x_name, y_attributes, x_attributes):
    array = make_data_array(y_name, x_name)[0]
    array[y_name].attrs, array[x_name].attrs = y_attributes, x_attributes
    array.T.to_netcdf(tmp_path / "a.nc", group="model")
    assert_array_equal(read_fields(tmp_path / "a.nc"), [GRID])


def test_netcdf_key_is_needed_only_between_data_variables(tmp_path):
    dataset = make_data_array().to_dataset().assign(crs=0, x_bounds=(("x", "end"), GRID.T))
    dataset.x.attrs["bounds"] = "x_bounds"
    dataset.to_netcdf(tmp_path / "a.nc", unlimited_dims=["time"])
    assert_array_equal(read_array(tmp_path / "a.nc")[0], GRID)
    assert read_array(tmp_path / "a.nc", key="y").tolist() == [10, 20]
    dataset.assign(porosity=dataset.k).to_netcdf(tmp_path / "b.nc")
    with pytest.raises(ValueError, match=r"key=.*'porosity'"):
        read_array(tmp_path / "b.nc")


def test_netcdf_files_take_row_order_of_first(tmp_path):
    array = make_data_array()
    array[0, ::-1].to_netcdf(tmp_path / "1.nc")
    array[1].to_netcdf(tmp_path / "2.nc")
    assert_array_equal(read_fields(tmp_path), array.values[:, ::-1])
    array[1].drop_vars("y").to_netcdf(tmp_path / "3.nc")
    with pytest.raises(ValueError, match=r"3\.nc declares the direction of y"):
        read_fields(tmp_path)


def test_netcdf_rejects_unsorted_coordinate_and_stack_axis(tmp_path):
    make_data_array()[..., [1, 2, 0]].to_netcdf(tmp_path / "unsorted.nc")
    with pytest.raises(ValueError, match="'x' neither increases nor decreases"):
        read_array(tmp_path / "unsorted.nc")
    make_data_array().transpose("y", "x", "time").to_netcdf(tmp_path / "a.nc")
    with pytest.raises(ValueError, match="Leave out stack_axis"):
        read_fields(tmp_path / "a.nc", stack_axis=-1)


@pytest.mark.parametrize("name", ["a.asc", "a.TXT"])
@pytest.mark.parametrize(
    "text",
    [
        ESRI_HEADER + "NODATA_value -9999\n4 -9999 6\n7 5 9\n",
        ESRI_HEADER + "4 -9999 6\n7 5 9",
        ESRI_HEADER.upper() + "nodata_value\t0\r\n\r\n4 0 6 7\r\n5 9 \r\n",
        "Site 3\n" + ESRI_HEADER + "NODATA_value -3,4028235e+38\n4,0 -3,402823e+38 6\n7 5 9,0\n",
    ],
)
def test_esri_grid(tmp_path, name, text):
    path = write_text(tmp_path / name, text)
    assert_array_equal(read_fields(path), [[[4, nan, 6], [7, 5, 9]]])
    assert read_origin(path) == "upper"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("4 8 6\n7 5\n", "5 values"),
        ("4 8 6 1\n7 5 9 1\n", "8 values"),
        ("4 8\n6 7\n5 9\n", "nrows=2.*3 lines"),
        ("4 x 6\n7 5 9\n", "line 6"),
    ],
)
def test_invalid_esri_grid_is_rejected(tmp_path, body, message):
    with pytest.raises(ValueError, match=message):
        read_array(write_text(tmp_path / "a.asc", ESRI_HEADER + body))


@pytest.mark.parametrize(("byte_order", "dtype"), [("LSBFIRST", "<f4"), ("MSBFIRST", ">f4")])
def test_esri_float_grid(tmp_path, byte_order, dtype):
    GRID.astype(dtype).tofile(tmp_path / "a.flt")
    with pytest.raises(ValueError, match=r"a\.hdr"):
        read_array(tmp_path / "a.flt")
    write_text(tmp_path / "a.hdr", f"{ESRI_HEADER}NODATA_value 8\nbyteorder {byte_order}\n")
    assert_array_equal(read_fields(tmp_path), [[[4, nan, 6], [7, 5, 9]]])


@pytest.mark.parametrize("name", ["a.gslib", "a.SGEMS", "a.dat", "sgsim.out"])
@pytest.mark.parametrize(
    "header",
    [
        "3 2 1\n1\nfacies\n",
        "3 2 1 0.0 0.0 0.0 1.0 1.0 1.0\r\n1\r\nfacies code\r\n",
        "grid 2 (3x2x1)\n1\nfacies\n",
        "SGSIM Realizations\n1 3 2 1 0.5 0.5 0.5 1.0 1.0 1.0 1\nvalue\n",
        "3 1 2\n1\nvertical section\n",
    ],
)
def test_gslib_grid(tmp_path, name, header):
    path = write_text(tmp_path / name, header + GSLIB_VALUES + "\n")
    assert_array_equal(read_array(path), GRID, strict=True)
    assert_array_equal(read_fields(path), [GRID])
    assert read_origin(path) == "lower"


def test_gslib_variables_realizations_and_missing_values(tmp_path):
    text = "2 2 1\n2\nfacies\nk\n" + "".join(f"0 {k}\n" for k in [1, 2, 3, -9966699, 5, 6, 7, 8])
    path = write_text(tmp_path / "a.gslib", text)
    with pytest.raises(ValueError, match=r"key=.*'facies'.*'k'"):
        read_fields(path)
    assert_array_equal(read_fields(path, key="k"), [[[1, 2], [3, nan]], [[5, 6], [7, 8]]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("3 2 1\n1\nk\n" + GSLIB_VALUES[:-2], "3 x 2 x 1 cells, but it has 5 rows"),
        ("Title\n1 3 2 1 0 0 0 1 1 1 2\nk\n" + GSLIB_VALUES, "2 grid"),
        ("3 2 1\n1\nk\n" + GSLIB_VALUES.replace("7", "x"), "line 7"),
        (GSLIB_VALUES, "Expected GSLIB text"),
    ],
)
def test_invalid_gslib_grid_is_rejected(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read_array(write_text(tmp_path / "a.gslib", text))


def test_gslib_point_data_is_a_sensor_table(tmp_path):
    path = write_text(tmp_path / "a.dat", "Wells\n3\nY\nX\nhead (m)\n0.2 0.1 5\n0.4 0.3 -1e21\n")
    points, values = read_sensors(path)
    assert points.tolist() == [[0.1, 0.2], [0.3, 0.4]]
    assert_array_equal(values, [5, nan])


def test_plain_files_declare_no_origin(tmp_path):
    np.save(tmp_path / "a.npy", GRID)
    assert read_origin(tmp_path / "a.npy") is None
    assert read_origin(write_text(tmp_path / "a.csv", "1,234\n")) is None


def test_job_log_beside_fields_is_skipped(tmp_path):
    np.save(tmp_path / "a.npy", GRID)
    write_text(tmp_path / "slurm-1.out", "done\n")
    assert_array_equal(read_fields(tmp_path), [GRID])
