import struct
import zlib

import h5py
import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps
from scipy.io import savemat

from ganinverse.reading import is_picture, read_array
from ganinverse.runtime import validation

STACK = np.random.default_rng(0).integers(0, 2**16, (5, 6, 7)).astype(np.uint16)
GRAY = (STACK[0] >> 8).astype(np.uint8)


def assert_identical(actual, expected):
    assert_array_equal(actual, expected, strict=True)


def save_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def save_matlab_73(path, arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        for key, array in {**arrays, "#refs#/a": STACK, "title": STACK[0]}.items():
            file[key] = array.T
            file[key].attrs["MATLAB_class"] = np.bytes_("char" if key == "title" else "uint16")


def save_pages(path, stack):
    first, *rest = map(Image.fromarray, stack)
    first.save(path, save_all=True, append_images=rest, compression="tiff_lzw")


def append_pages(path, stack):
    for page in stack:
        tifffile.imwrite(path, page, append=True)


WRITERS = {
    "a.npy": np.save,
    "big.npy": lambda path, a: np.save(path, np.asfortranarray(a.astype(">u2"))),
    "a.npz": lambda path, a: np.savez_compressed(path, a=a, title="text"),
    "big.h5": lambda path, a: save_hdf5(path, {"g/a": a.astype(">u2"), "title": "text"}),
    "a.mat": lambda path, a: savemat(path, {"title": "text", "a": a}),
    "73.mat": lambda path, a: save_matlab_73(path, {"a": a}),
    "big.tif": lambda path, a: tifffile.imwrite(path, a, byteorder=">"),
    "imagej.tif": lambda path, a: tifffile.imwrite(path, a, imagej=True),
    "lzw.tiff": save_pages,
    "appended.tif": append_pages,
}


@pytest.mark.parametrize("name", WRITERS)
def test_values_type_and_orientation_are_preserved(tmp_path, name):
    WRITERS[name](tmp_path / name, STACK)
    assert_identical(read_array((tmp_path / name).rename(tmp_path / name.upper())), STACK)


@pytest.mark.parametrize("name", WRITERS)
def test_a_truncated_file_never_gives_other_values(tmp_path, name):
    WRITERS[name](path := tmp_path / name, STACK)
    content = path.read_bytes()
    for end in range(0, len(content), len(content) // 40):
        path.write_bytes(content[:end])
        try:
            assert_identical(read_array(path), STACK)
        except ValueError as error:
            assert name in str(error)


@pytest.mark.parametrize("name", WRITERS)
def test_the_size_limit(tmp_path, monkeypatch, name):
    WRITERS[name](tmp_path / name, STACK)
    monkeypatch.setattr(validation, "MAX_ARRAY_SIZE", STACK.size - 1)
    with pytest.raises(ValueError, match=f"{name}.*limit"):
        read_array(tmp_path / name)


def test_huge_arrays_are_rejected_from_their_headers(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
        np.lib.format.write_array_header_1_0(file, header)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", (10**6, 10**6), float, chunks=(8, 8))
    (tmp_path / "a.png").write_bytes(encode_png(10**6, 10**6, 8, b""))
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="limit"):
            read_array(path)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.h5", "a.mat", "a.png", "a.tif", "a.xlsx"])
def test_missing_files_and_wrong_kinds(tmp_path, name):
    with pytest.raises(FileNotFoundError):
        read_array(tmp_path / name)
    (tmp_path / name).write_text("1,2,3\n" * 50)
    with pytest.raises(ValueError, match=name):
        read_array(tmp_path / name)


def test_key_selects_an_array(tmp_path):
    arrays = {"s/a": STACK, "b": STACK[0]}
    np.savez(tmp_path / "a.npz", **arrays)
    save_hdf5(tmp_path / "a.h5", arrays)
    save_matlab_73(tmp_path / "73.mat", arrays)
    savemat(tmp_path / "a.mat", {"s": {"a": STACK, "title": "text"}, "b": STACK[0]})
    for path in tmp_path.iterdir():
        assert_identical(read_array(path, key="s/a"), STACK)
        for key in (None, "c"):
            with pytest.raises(ValueError, match=r"key=.*'s/a' \(5, 6, 7\)"):
                read_array(path, key=key)


def test_only_real_numbers_in_the_file_itself_are_read(tmp_path):
    save_hdf5(other := tmp_path / "other.h5", {"a": STACK})
    save_hdf5(tmp_path / "link.h5", {"a": h5py.ExternalLink(str(other), "a")})
    with h5py.File(tmp_path / "raw.h5", "w") as file:
        file.create_dataset("a", (4,), "u1", external=[(str(other), 0, 4)])
    np.savez(tmp_path / "pickle.npz", a=np.array([{}]))
    savemat(tmp_path / "complex.mat", {"a": STACK * 1j})
    savemat(tmp_path / "cell.mat", {"a": np.array([STACK, GRAY], object)})
    for path in set(tmp_path.iterdir()) - {other}:
        with pytest.raises(ValueError, match=path.name):
            read_array(path, key="a")


def encode_png(width, height, bits, rows):
    def encode_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIB4x", width, height, bits)
    chunks = map(encode_chunk, [header, b"IDAT" + zlib.compress(rows), b"IEND"])
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def test_png_depths(tmp_path):
    path = tmp_path / "a.PNG"
    for image in (STACK[0], np.dstack([STACK[0]] * 3)):
        path.write_bytes(imagecodecs.png_encode(image))
        assert_identical(read_array(path), STACK[0])
    path.write_bytes(encode_png(2, 1, 4, b"\0\x3f"))
    assert read_array(path).tolist() == [[3, 15]]
    assert is_picture(path) and not is_picture("a.npy")


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_gray_in_any_mode_reads_as_gray(tmp_path, name):
    path = tmp_path / name
    reversed_palette = Image.fromarray(255 - GRAY)
    reversed_palette.putpalette(np.arange(255, -1, -1).repeat(3).tolist())
    for image in [
        *map(Image.fromarray(GRAY).convert, ["L", "LA", "RGB", "RGBA"]),
        reversed_palette,
    ]:
        image.save(path)
        assert_identical(read_array(path), GRAY)
    for channels, message in ([GRAY, GRAY, ~GRAY], "colour"), ([GRAY, GRAY], "transparent"):
        Image.fromarray(np.dstack(channels)).save(path)
        with pytest.raises(ValueError, match=message):
            read_array(path)


def test_tiff_floats_and_short_stacks(tmp_path):
    values = np.where(STACK[:3] < 9000, np.nan, STACK[:3] / 7).astype(np.float32)
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb", planarconfig="separate")
    assert_identical(read_array(tmp_path / "a.tif"), values)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_row_0_of_a_tiff_is_the_top(tmp_path, orientation):
    tifffile.imwrite(tmp_path / "a.tif", GRAY, extratags=[(274, "H", 1, orientation)])
    displayed_image = Image.fromarray(GRAY)
    displayed_image.getexif()[274] = orientation
    assert_identical(
        read_array(tmp_path / "a.tif"), np.asarray(ImageOps.exif_transpose(displayed_image))
    )
