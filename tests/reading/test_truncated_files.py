"""A small file whose header declares 15 GiB is rejected without allocating that memory."""

import io
import struct
import tracemalloc
import zipfile
import zlib
from functools import partial

import h5py
import imagecodecs
import netCDF4
import numpy as np
import pytest
import tifffile
from scipy.io import savemat

from ganinverse.reading import read_array

#: 15 GiB of float64, which is below the limit on the number of values.
SHAPE = (480, 2048, 2048)
SIDE = 44_000
MAX_PEAK_BYTES = 2**26


def make_npy_header():
    header = io.BytesIO()
    description = {"descr": "<f8", "fortran_order": False, "shape": SHAPE}
    np.lib.format.write_array_header_1_0(header, description)
    return header.getvalue()


def write_npz(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", make_npy_header())


def write_hdf5(path, chunks=None):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("a", SHAPE, float, chunks=chunks)
        if chunks:
            dataset[0, 0, 0] = 1


def write_netcdf(path, format):
    with netCDF4.Dataset(path, "w", format=format) as file:
        for name, size in zip("tyx", (SHAPE[0], 7, 9) if "3" in format else SHAPE, strict=True):
            file.createDimension(name, size)
        file.createVariable("a", float, ("t", "y", "x"))
    if "3" in format:
        content = path.read_bytes()[:1000]
        for size in 7, 9:
            content = content.replace(struct.pack(">I", size), struct.pack(">I", SHAPE[1]), 1)
        path.write_bytes(content)


def write_tiff(path, compression):
    tifffile.imwrite(path, np.ones((8, 8)), compression=compression, metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        for name in "ImageWidth", "ImageLength", "RowsPerStrip":
            file.pages[0].tags[name].overwrite(SIDE)


def write_png(path):
    content = bytearray(imagecodecs.png_encode(np.ones((8, 8, 4), np.uint16)))
    content[16:24] = struct.pack(">II", SIDE, SIDE)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)


def write_matlab(path, format):
    savemat(path, {"a": np.ones((7, 9))}, format=format)
    path.write_bytes(
        path.read_bytes().replace(*(struct.pack("<ii", *s) for s in [(7, 9), [SIDE] * 2]))
    )


WRITERS = {
    "a.npy": lambda path: path.write_bytes(make_npy_header()),
    "a.npz": write_npz,
    "contiguous.h5": write_hdf5,
    "chunked.h5": partial(write_hdf5, chunks=(1, 64, 64)),
    "a.nc": partial(write_netcdf, format="NETCDF4"),
    "classic.nc": partial(write_netcdf, format="NETCDF3_64BIT_OFFSET"),
    "raw.tif": partial(write_tiff, compression=None),
    "deflate.tif": partial(write_tiff, compression="zlib"),
    "a.png": write_png,
    "4.mat": partial(write_matlab, format="4"),
    "5.mat": partial(write_matlab, format="5"),
    "a.asc": lambda path: path.write_text(f"ncols {SIDE}\nnrows {SIDE}\n1 2 3\n"),
    "a.gslib": lambda path: path.write_text("2048 2048 480\n1\nk\n1\n2\n"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", WRITERS)
def test_declared_size_is_not_allocated(tmp_path, name):
    WRITERS[name](tmp_path / name)
    tracemalloc.start()
    try:
        with pytest.raises(
            ValueError, match=rf"{name}.*(truncated|never written|declares|cut short)"
        ):
            read_array(tmp_path / name)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < MAX_PEAK_BYTES
