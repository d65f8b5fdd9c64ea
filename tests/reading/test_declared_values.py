"""No-data values, packing, display tables and orientation that a binary file declares."""

from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import scipy.io.matlab
import tifffile
from numpy import nan
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps
from scipy.io import savemat

from ganinverse.reading import read_array, read_fields, read_origin

EXPECTED = [[4, nan, 6], [7, 5, 9]]
IMAGE = np.arange(6, dtype=np.uint8).reshape(2, 3)
PACKING = {"scale_factor": 0.5, "add_offset": 3.0}
MATLAB_STRINGS = Path(scipy.io.matlab.__file__).parent / "tests/data/testmatlabstring_7_WIN64.mat"


def make_grid(sentinel, dtype):
    return np.array([[4, sentinel, 6], [7, 5, 9]], dtype)


def make_packed_grid(sentinel):
    return np.array([[2, sentinel, 6], [8, 4, 12]], np.int16)


def write_variable(path, values, attributes):
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("k", data=values).attrs.update(attributes)
        return
    format = "NETCDF3_CLASSIC" if path.stem == "classic" else "NETCDF4"
    with netCDF4.Dataset(path, "w", format=format) as file:
        for name, size in zip("yx", values.shape, strict=True):
            file.createDimension(name, size)
        attributes = dict(attributes)
        fill_value = attributes.pop("_FillValue", None)
        variable = file.createVariable("k", values.dtype, ("y", "x"), fill_value=fill_value)
        variable.set_auto_maskandscale(False)
        variable.setncatts(attributes)
        variable[...] = values


@pytest.mark.parametrize("name", ["a.h5", "a.nc", "classic.nc"])
@pytest.mark.parametrize(
    ("values", "attributes"),
    [
        (make_packed_grid(-9999), {"_FillValue": -9999, **PACKING}),
        (make_packed_grid(100), {"valid_range": np.int16([2, 12]), **PACKING}),
        (make_packed_grid(100), {"valid_range": [4.0, 9.0], **PACKING}),
        (make_grid(-1, "i2"), {"missing_value": np.int16([-2, -1])}),
        (make_grid(-99.9, "f4"), {"missing_value": -99.9}),
        (make_grid(3, "f8"), {"valid_min": 4.0}),
        (make_grid(10, "f4"), {"valid_max": 9.0}),
        (make_grid(0, "i4"), {"NoData": "0"}),
        (make_grid(-1, "i1"), {"_FillValue": np.int8(-1), "_Unsigned": "true"}),
        (make_grid(-125, "i1") + np.int8(124), {"add_offset": -124.0, "_Unsigned": "true",
                                                "valid_range": np.int8([0, -2])}),
    ],
)  # fmt: skip
def test_cf_attributes_are_applied(tmp_path, name, values, attributes):
    write_variable(tmp_path / name, values, attributes)
    assert_array_equal(read_array(tmp_path / name), EXPECTED)


@pytest.mark.parametrize("name", ["a.nc", "classic.nc"])
def test_netcdf_default_fill_is_missing(tmp_path, name):
    write_variable(tmp_path / name, make_grid(netCDF4.default_fillvals["f4"], "f4"), {})
    assert_array_equal(read_array(tmp_path / name), EXPECTED)


def test_netcdf_default_fill_is_missing_under_hdf5_extension(tmp_path):
    write_variable(path := tmp_path / "a.nc", make_grid(netCDF4.default_fillvals["f4"], "f4"), {})
    assert_array_equal(read_array(path.rename(tmp_path / "a.h5"), key="k"), EXPECTED)


def test_netcdf_bytes_have_no_default_fill(tmp_path):
    write_variable(tmp_path / "a.nc", make_grid(255, "u1"), {})
    assert_array_equal(read_array(tmp_path / "a.nc"), make_grid(255, "u1"), strict=True)


@pytest.mark.parametrize("name", ["a.h5", "classic.nc"])
@pytest.mark.parametrize("attributes", [{"scale_factor": "half"}, {"scale_factor": 0.0}])
def test_invalid_attribute_is_named(tmp_path, name, attributes):
    write_variable(tmp_path / name, make_grid(0, "i2"), attributes)
    with pytest.raises(ValueError, match=rf"{name}: .*scale_factor"):
        read_array(tmp_path / name)


def test_unwritten_hdf5_values_are_not_data(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("zeros", (2, 3), "f4", chunks=(1, 3))[0] = 1
        file.create_dataset("sentinel", (2, 3), "f4", fillvalue=-9999)[0] = 1
        file.create_dataset("nan", (2, 3), "f4", chunks=(1, 3), fillvalue=nan)[0] = 1
    for key, message in ("zeros", "never written"), ("sentinel", "fill value -9999"):
        with pytest.raises(ValueError, match=message):
            read_array(path, key=key)
    assert_array_equal(read_array(path, key="nan"), [[1, 1, 1], [nan, nan, nan]])


def make_text_tag(code, text):
    return (code, "s", 0, text, True)


GDAL_PACKING = make_text_tag(
    42112,
    '<GDALMetadata><Item name="OFFSET" sample="0" role="offset">3</Item>'
    '<Item name="SCALE" sample="0" role="scale">0.5</Item></GDALMetadata>',
)


@pytest.mark.parametrize(
    ("values", "nodata", "tags"),
    [
        (make_grid(-9999, "f4"), "-9999", []),
        (make_grid(0, "u1"), "0", []),
        (make_grid(np.finfo("f4").min, "f4"), "-3.40282e+38", []),
        (make_packed_grid(-32768), "-32768", [GDAL_PACKING]),
    ],
)
def test_gdal_tags_are_applied(tmp_path, values, nodata, tags):
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[make_text_tag(42113, nodata), *tags])
    assert_array_equal(read_array(tmp_path / "a.tif"), EXPECTED)


def test_gdal_sidecar_is_applied(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", make_grid(-1, "i2"))
    (tmp_path / "a.tif.aux.xml").write_text(
        '<PAMDataset><PAMRasterBand band="1"><NoDataValue>-1.0E+00</NoDataValue></PAMRasterBand>'
        "</PAMDataset>"
    )
    assert_array_equal(read_fields(tmp_path), [EXPECTED])


def test_tiff_mask_page_marks_missing_values(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(make_grid(0, "u1"), metadata=None)
        file.write(make_grid(0, bool), photometric="mask", subfiletype=4, metadata=None)
    assert_array_equal(read_array(tmp_path / "a.tif"), EXPECTED)


def test_imagej_calibration_is_applied_or_rejected(tmp_path):
    path = tmp_path / "a.tif"
    values = IMAGE.astype(np.uint16) + 32766
    tifffile.imwrite(path, values, imagej=True, metadata={"cf": 0, "c0": -32768, "c1": 1})
    assert read_array(path).tolist() == [[-2, -1, 0], [1, 2, 3]]
    tifffile.imwrite(path, values, imagej=True, metadata={"cf": 4, "c0": 1, "c1": 1})
    with pytest.raises(ValueError, match="nonlinear calibration"):
        read_array(path)


@pytest.mark.parametrize(
    "options", [{"imagej": True}, {"extratags": [(33550, "d", 3, (1, 1, 0), True)]}]
)
def test_display_palette_does_not_change_values(tmp_path, options):
    colormap = np.tile(np.minimum(50 * np.arange(256), 255) * 257, (3, 1)).astype(np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", IMAGE, colormap=colormap, **options)
    assert_array_equal(read_array(tmp_path / "a.tif"), IMAGE, strict=True)


@pytest.mark.parametrize(("y_scale", "origin"), [(2, "upper"), (-2, "lower")])
def test_geotiff_declares_origin(tmp_path, y_scale, origin):
    matrix = (2, 0, 0, 0, 0, -y_scale, *[0] * 9, 1)
    for tag in (33550, "d", 3, (2, y_scale, 0), True), (34264, "d", 16, matrix, True):
        tifffile.imwrite(tmp_path / "a.tif", IMAGE, extratags=[tag])
        assert read_origin(tmp_path / "a.tif") == origin


@pytest.mark.parametrize("orientation", range(1, 9))
def test_png_exif_orientation_is_applied(tmp_path, orientation):
    image = Image.fromarray(IMAGE)
    image.getexif()[274] = orientation
    image.save(tmp_path / "a.png", exif=image.getexif())
    assert_array_equal(read_fields(tmp_path), [np.asarray(ImageOps.exif_transpose(image))])


def test_png_transparent_grey_level_is_not_data(tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "a.png", transparency=1)
    with pytest.raises(ValueError, match="transparent"):
        read_array(tmp_path / "a.png")


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_mixed_bit_depths_are_rejected(tmp_path, suffix):
    Image.fromarray(IMAGE > 2).save(tmp_path / f"1.{suffix}")
    Image.fromarray(IMAGE > 2).convert("L").save(tmp_path / f"2.{suffix}")
    with pytest.raises(ValueError, match=rf"1\.{suffix} is 1-bit.*2\.{suffix} is 8-bit"):
        read_fields(tmp_path)


def test_mixed_photometric_interpretations_are_rejected(tmp_path):
    for number, photometric in enumerate(["minisblack", "miniswhite"]):
        tifffile.imwrite(tmp_path / f"{number}.tif", IMAGE, photometric=photometric)
    with pytest.raises(ValueError, match=r"0\.tif is 8-bit MinIsBlack.*1\.tif is 8-bit MinIsWhite"):
        read_fields(tmp_path)


def test_boolean_mask_is_not_inverted(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", IMAGE > 3)
    assert_array_equal(read_fields(tmp_path), [IMAGE > 3], strict=True)


@pytest.mark.parametrize(
    "options",
    [
        {"photometric": "miniswhite"},
        {"extratags": [(274, "H", 1, 4)]},
        {"extratags": [make_text_tag(42113, "0")]},
    ],
)
def test_pages_with_different_tags_are_rejected(tmp_path, options):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(IMAGE, metadata=None)
        file.write(IMAGE, metadata=None, **options)
    with pytest.raises(ValueError, match="same tags"):
        read_array(tmp_path / "a.tif")


@pytest.mark.parametrize("kind", ["imagej", "ome"])
def test_channels_are_not_examples(tmp_path, kind):
    channels = np.stack([IMAGE, IMAGE + 1]).repeat(2, axis=2)
    tifffile.imwrite(path := tmp_path / "a.tif", channels, metadata={"axes": "CYX"}, **{kind: True})
    with pytest.raises(ValueError, match="channels"):
        read_fields(path)
    assert_array_equal(read_array(path), channels)
    assert_array_equal(read_fields(path, stack_axis=0), channels)


def test_ome_tiff_with_missing_planes_is_rejected(tmp_path):
    path = tmp_path / "a.ome.tif"
    tifffile.imwrite(path, np.ones((5, 6, 7), np.uint8), metadata={"axes": "ZYX"})
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace('SizeZ="5"', 'SizeZ="8"'))
    with pytest.raises(ValueError, match="8 planes, but 3 of them are missing"):
        read_fields(path)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_matlab_string_beside_array_is_ignored(tmp_path, is_compressed):
    values = np.random.default_rng(0).random((200, 100))
    savemat(path := tmp_path / "a.mat", {"k": values}, do_compression=is_compressed)
    path.write_bytes(path.read_bytes() + MATLAB_STRINGS.read_bytes()[128:])
    assert_array_equal(read_array(path), values)


def test_matlab_73_string_beside_array_is_ignored(tmp_path):
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        for key, values, kind in ("k", IMAGE.T, "uint8"), ("title", [[1, 2]], "string"):
            file.create_dataset(key, data=values).attrs["MATLAB_class"] = np.bytes_(kind)
    assert_array_equal(read_array(tmp_path / "a.mat"), IMAGE)


@pytest.mark.parametrize("shape", [(48, 64, 100), (64, 48, 10), (48, 64, 64)])
def test_matlab_stack_requires_stack_axis(tmp_path, shape):
    savemat(path := tmp_path / "a.mat", {"k": np.zeros(shape, np.uint8)})
    with pytest.raises(ValueError, match="stack_axis=-1"):
        read_fields(path)
    assert read_fields(path, stack_axis=-1).shape == (shape[2], *shape[:2])


def test_matlab_stack_of_many_square_fields_needs_no_stack_axis(tmp_path):
    savemat(tmp_path / "a.mat", {"k": np.zeros((20, 4, 4))})
    assert read_fields(tmp_path / "a.mat").shape == (20, 4, 4)


@pytest.mark.parametrize("name", ["nodata", "scale_factor"])
@pytest.mark.parametrize("value", ["None", "", np.bytes_("none"), h5py.Empty("f"), []])
def test_unset_attribute_declares_nothing(tmp_path, name, value):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("k", data=[0, -9999]).attrs[name] = value
    assert read_array(tmp_path / "a.h5").tolist() == [0, -9999]
