"""The orientation and the units of the files that a config names."""

import numpy as np
import pytest
import tifffile
import torch
import xarray as xr

import forward_models as fm
import ganinverse as gi
from ganinverse.pipeline.build import load_config
from ganinverse.pipeline.outliers import find_range_outlier

#: Row 0 lies at y = 0.
FIELDS = np.random.default_rng(0).uniform(1, 10, (12, 5, 6))
POINTS = np.array([[0.3, 0.2], [0.3, 0.8], [0.7, 0.6]])


def write_esri(path, field):
    header = f"ncols {field.shape[1]}\nnrows {len(field)}\nxllcorner 0\nyllcorner 0\ncellsize 1"
    np.savetxt(path, field[::-1], header=header, comments="")


def write_gslib(path, field):
    np.savetxt(path, field.ravel(), header=f"{field.shape[1]} {len(field)} 1\n1\nk", comments="")


def make_data_array(field):
    return xr.DataArray(field, {"y": range(len(field)), "x": range(field.shape[1])}, name="k")


WRITERS = {
    "asc": write_esri,
    "gslib": write_gslib,
    "up.nc": lambda path, field: make_data_array(field).to_netcdf(path),
    "down.nc": lambda path, field: make_data_array(field)[::-1, ::-1].T.to_netcdf(path),
    "tif": lambda path, field: tifffile.imwrite(
        path, field[::-1], extratags=[(33550, "d", 3, (1, 1, 0), True)]
    ),
}


def write_examples(directory, fields, suffix, write_field):
    (directory / "fields").mkdir()
    for index, field in enumerate(fields):
        write_field(directory / f"fields/{index}.{suffix}", field)


def load_test_config(
    directory, examples="", measurement="sensors.csv", model="", noise="0.1", report=""
):
    np.savetxt(directory / "sensors.csv", np.c_[POINTS, [1, 2, 3]], header="x y T")
    model = model if "name" in model else f'name = "HeatConduction"\n{model}'
    (directory / "problem.toml").write_text(
        f'route = "amortized"\n[examples]\npath = "fields"\n{examples}\n'
        f'[measurement]\npath = "{measurement}"\n[model]\n{model}\n[noise]\nstd = {noise}\n'
        f"[report]\n{report}\n"
    )
    return load_config(directory / "problem.toml")


@pytest.mark.parametrize("origin", ["", 'origin = "upper"', 'origin = "lower"'])
@pytest.mark.parametrize("suffix", WRITERS)
def test_sensors_see_declared_orientation(tmp_path, suffix, origin):
    write_examples(tmp_path, FIELDS, suffix, WRITERS[suffix])
    write_esri(tmp_path / "truth.asc", FIELDS[0])
    write_gslib(tmp_path / "source.gslib", FIELDS[1])
    config = load_test_config(
        tmp_path, origin, model='source = "source.gslib"', report='truth = "truth.asc"'
    )
    expected = fm.HeatConduction((5, 6), source=FIELDS[1], sensors=POINTS)(torch.tensor(FIELDS))
    torch.testing.assert_close(config.problem.predict(config.examples.fields), expected)
    assert torch.equal(config.truth, config.examples.fields[0])


@pytest.mark.parametrize(("origin", "row_step"), [("lower", 1), ("upper", -1)])
def test_measurement_and_noise_take_row_order_of_examples(tmp_path, origin, row_step):
    write_examples(tmp_path, FIELDS, "npy", np.save)
    write_esri(tmp_path / "y.asc", FIELDS[0])
    with pytest.raises(ValueError, match=r"y\.asc declares.*origin ="):
        load_test_config(tmp_path, measurement="y.asc")
    config = load_test_config(tmp_path, f'origin = "{origin}"', "y.asc", noise='"y.asc"')
    np.testing.assert_allclose(config.measurements[0], FIELDS[0, ::row_step])
    noise = gi.GaussianNoise(std=FIELDS[0, ::row_step])
    expected = gi.InverseProblem(config.problem.model, noise).simulate(FIELDS[1], seed=0)
    assert torch.equal(config.problem.simulate(FIELDS[1], seed=0), expected)


def test_sinogram_is_never_flipped(tmp_path):
    write_examples(tmp_path, FIELDS, "asc", write_esri)
    sinogram = fm.Radon((5, 6), angles_deg=[0, 30, 90])(torch.tensor(FIELDS[:1]))[0].numpy()
    write_gslib(tmp_path / "y.gslib", sinogram)
    scanner = 'name = "Radon"\nangles_deg = [0, 30, 90]'
    config = load_test_config(tmp_path, measurement="y.gslib", model=scanner)
    np.testing.assert_allclose(config.measurements[0], sinogram)


def test_missing_value_in_examples_names_file_and_pixel(tmp_path):
    fields = FIELDS.copy()
    fields[7, -1, 2] = -9999
    write_examples(tmp_path, fields, "asc", write_esri)
    with pytest.raises(ValueError, match=r"pixel \(0, 2\) of .*7\.asc"):
        load_test_config(tmp_path)


def make_scans(noise_level):
    is_inclusion = gi.fields.inclusions(20, (16, 16), conductivity=10, seed=0).numpy() > 5
    noise = np.random.default_rng(0).integers(0, noise_level + 1, is_inclusion.shape)
    return (1000 + 3000 * is_inclusion + noise).astype(np.uint16)


@pytest.mark.parametrize("noise_level", [0, 95])
@pytest.mark.parametrize(("scan_indices", "value"), [(7, 65535), (7, 0), (slice(7, None), 6000)])
def test_defective_pixel_does_not_set_values_range(tmp_path, noise_level, scan_indices, value):
    scans = make_scans(noise_level)
    scans[scan_indices, 3, 4] = value
    write_examples(tmp_path, scans, "tif", tifffile.imwrite)
    with pytest.raises(ValueError, match=rf"pixel \(3, 4\) of .*7\.tif is {value},"):
        load_test_config(tmp_path, 'origin = "upper"\nvalues = [1, 10]')


@pytest.mark.parametrize("seed", range(5))
def test_rare_phase_and_heavy_tail_are_not_outliers(seed):
    normal = torch.randn((100, 16, 16), generator=torch.Generator().manual_seed(seed))
    inclusions = gi.fields.inclusions(100, (16, 16), seed=seed)
    for fields in normal, (1.5 * normal).exp(), (normal > 3.5).float(), inclusions:
        assert find_range_outlier(fields) is None


@pytest.mark.parametrize(
    ("dtype", "photometric"), [(np.uint8, "minisblack"), (np.uint16, "miniswhite")]
)
def test_truth_must_have_encoding_of_examples(tmp_path, dtype, photometric):
    write_examples(tmp_path, FIELDS.astype(np.uint16), "tif", tifffile.imwrite)
    tifffile.imwrite(tmp_path / "truth.tif", FIELDS[0].astype(dtype), photometric=photometric)
    with pytest.raises(ValueError, match="examples are 16-bit MinIsBlack"):
        load_test_config(tmp_path, 'origin = "upper"', report='truth = "truth.tif"')


def test_channels_are_not_measurements(tmp_path):
    channels = FIELDS[:2].astype(np.float32)
    tifffile.imwrite(tmp_path / "y.tif", channels, imagej=True, metadata={"axes": "CYX"})
    with pytest.raises(ValueError, match=r"\[measurement\].*channels"):
        load_test_config(tmp_path, measurement="y.tif")
