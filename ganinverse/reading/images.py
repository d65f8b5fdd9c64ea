"""PNG images, and the conversions that all images share."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from .base import (
    MAX_DEFLATE_RATIO,
    ContentError,
    Contents,
    LazyArray,
    Metadata,
    PixelEncoding,
    check_declared_size,
)

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
ORIENTATION_TAG = 274


@contextmanager
def open_png(path: Path) -> Iterator[Contents]:
    # Pillow would cut 16-bit grey that is stored as RGB, or with alpha, to 8 bits.
    from imagecodecs import png_decode

    chunks = _read_chunks(path)
    width, height, bits, colour = struct.unpack_from(">IIBB", chunks[b"IHDR"])
    if b"acTL" in chunks:
        raise ContentError("Expected one image, but this is an animation. Save a TIFF stack.")
    orientation = _parse_orientation(chunks[b"eXIf"]) if b"eXIf" in chunks else 1
    is_low_depth = bits < 8 and colour == 0

    def load() -> np.ndarray:
        check_declared_size(width * height * bits // 8, MAX_DEFLATE_RATIO * path.stat().st_size)
        image = convert_to_gray(np.atleast_3d(png_decode(path.read_bytes())))
        # libpng stretches grey of 1, 2 and 4 bits to 0..255.
        image = image // (255 // (2**bits - 1)) if is_low_depth else image
        return apply_orientation(image, orientation)

    encoding = PixelEncoding(f"{bits if is_low_depth else max(bits, 8)}-bit")
    shape = get_oriented_shape((height, width), orientation)
    yield {"": LazyArray(shape, load, Metadata(is_grid=True, encoding=encoding))}


def _read_chunks(path: Path) -> dict[bytes, bytes]:
    """The chunks that describe the image, by type."""
    chunks: dict[bytes, bytes] = {}
    file_size = path.stat().st_size
    with path.open("rb") as file:
        if file.read(len(PNG_SIGNATURE)) != PNG_SIGNATURE:
            raise ValueError("it does not begin as a PNG does")
        while b"IEND" not in chunks:
            length, chunk_type = struct.unpack(">I4s", file.read(8))
            end_offset = file.tell() + length + 4  # A CRC follows the data.
            check_declared_size(end_offset, file_size)
            if chunk_type in (b"IHDR", b"acTL", b"eXIf", b"IEND"):
                chunks[chunk_type] = file.read(length)
            file.seek(end_offset)
    return chunks


def _parse_orientation(exif_data: bytes) -> int:
    from PIL.Image import Exif

    exif = Exif()
    exif.load(exif_data)
    return int(exif.get(ORIENTATION_TAG, 1))


def get_oriented_shape(shape: tuple[int, ...], orientation: int) -> tuple[int, ...]:
    """The shape after `apply_orientation`."""
    return (*shape[:-2], shape[-1], shape[-2]) if orientation > 4 else shape


def apply_orientation(image: np.ndarray, orientation: int) -> np.ndarray:
    """The image with row 0 at the top, given its TIFF or Exif orientation, 1 to 8."""
    image = image.swapaxes(-1, -2) if orientation > 4 else image
    image = image[..., ::-1] if orientation in (2, 3, 6, 7) else image
    return image[..., ::-1, :] if orientation in (3, 4, 7, 8) else image


def convert_to_gray(image: np.ndarray) -> np.ndarray:
    """Drop the last axis, of grey or RGB and perhaps alpha, if nothing is lost by that."""
    alpha = image.shape[-1] in (2, 4)
    grey, *others = np.moveaxis(image[..., :-1] if alpha else image, -1, 0)
    if not all(np.array_equal(grey, other, equal_nan=True) for other in others):
        raise ContentError(
            "Expected a grey image, but this one is in colour. Export the values themselves, "
            "without a colour map, or save one channel as a greyscale image."
        )
    if (
        alpha
        and (image[..., -1] != (np.iinfo(grey.dtype).max if grey.dtype.kind in "iu" else 1)).any()
    ):
        raise ContentError(
            "Expected an opaque image, but this one has transparent pixels. Save it without "
            "alpha; to mark missing values, use NaN in a floating-point TIFF."
        )
    return grey
