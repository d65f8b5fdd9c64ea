"""TIFF images and stacks."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..runtime.cf_conventions import mask_missing
from .base import (
    MAX_DEFLATE_RATIO,
    ContentError,
    Contents,
    LazyArray,
    Metadata,
    PixelEncoding,
    check_array_size,
    check_declared_size,
    decode_cf_values,
)
from .images import apply_orientation, convert_to_gray, get_oriented_shape
from .tiff_tags import get_orientation, get_origin, has_display_palette, read_attributes

#: Upper bounds on the compression ratio, by the value of the Compression tag: none, LZW, Deflate
#: (two codes) and PackBits.
MAX_RATIOS = {1: 1, 5: 4096, 8: MAX_DEFLATE_RATIO, 32946: MAX_DEFLATE_RATIO, 32773: 64}


@contextmanager
def open_tiff(path: Path) -> Iterator[Contents]:
    from tifffile import TiffFile

    with TiffFile(path) as file:
        # tifffile only logs a broken chain of pages, and returns those before the break.
        file.filehandle.seek(file.pages.next_page_offset or 0)
        if file.filehandle.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize):
            raise ValueError("its list of pages breaks off")
        full_size = [series for series in file.series if not series.keyframe.is_reduced]
        masks = [series for series in full_size if series.keyframe.is_mask]
        images = [series for series in full_size if series not in masks] or file.series
        if any(series.is_multifile for series in images):
            raise ContentError("Its stack is spread over several files. Export it as one TIFF.")
        arrays = [_describe_series(path, series, masks) for series in images]
        frame_count = sum(math.prod(array.shape[:-2]) for array in arrays)
        if (
            frame_count < (file.imagej_metadata or {}).get("images", 0)
            and images[0].kind != "imagej"
        ):
            raise ValueError("it has fewer pages than it announces")
        if len(arrays) == 1:
            yield {"": arrays[0]}
        elif len({array.shape[-2:] for array in arrays}) == len({s.dtype for s in images}) == 1:
            if len({array.metadata for array in arrays}) > 1:
                encodings = sorted({str(array.metadata.encoding) for array in arrays})
                raise ContentError(
                    f"Its pages ({' and '.join(encodings)}) differ in encoding, origin or channels"
                    ". Save the pages with the same tags, or as separate files."
                )
            # A stack that was written page by page comes as one series for each page.
            frame_shape = arrays[0].shape[-2:]

            def load() -> np.ndarray:
                return np.concatenate([array.load().reshape(-1, *frame_shape) for array in arrays])

            yield {"": LazyArray((frame_count, *frame_shape), load, arrays[0].metadata)}
        else:
            yield {str(number): array for number, array in enumerate(arrays, 1)}


def _describe_series(path: Path, series: Any, masks: list[Any]) -> LazyArray:
    page = series.keyframe
    attributes = read_attributes(path, page)
    sizes = [
        (axis, size)
        for axis, size in zip(series.axes, series.shape, strict=True)
        if axis != "S" or _has_planes_as_pages(series)
    ]
    metadata = Metadata(
        origin=get_origin(page) if get_orientation(page) == 1 else None,
        is_grid=True,
        has_channels=any(axis == "C" and size > 1 for axis, size in sizes),
        encoding=_get_encoding(page, attributes),
    )
    shape = get_oriented_shape(tuple(size for _, size in sizes), get_orientation(page))
    return LazyArray(shape, partial(_load_series, path, series, masks, attributes), metadata)


def _has_planes_as_pages(series: Any) -> bool:
    # tifffile.imwrite labels a stack of three or four images as colour planes.
    return series.kind == "shaped" and series.axes == "SYX"


def _get_encoding(page: Any, attributes: dict[str, Any]) -> PixelEncoding:
    bit_depth = page.bitspersample
    photometric = "MinIsWhite" if page.photometric.name == "MINISWHITE" else "MinIsBlack"
    if has_display_palette(page):
        photometric = "palette indices"
    elif page.photometric.name == "PALETTE":
        bit_depth = 8 * _get_palette(page).itemsize
    if "scale_factor" in attributes or "add_offset" in attributes:
        return PixelEncoding("packed float", photometric)
    suffix = {"i": " signed", "f": " float"}.get(page.dtype.kind, "")
    return PixelEncoding(f"{bit_depth}-bit{suffix}", photometric)


def _get_palette(page: Any) -> np.ndarray:
    # TIFF widens an 8-bit palette to 16 bits, by a factor of 256 or 257.
    high, low = np.divmod(page.colormap.T, 256)
    if not high.any() or ((low == 0) | (low == high)).all():
        return (high if high.any() else low).astype(np.uint8)
    return page.colormap.T


def _load_series(
    path: Path, series: Any, masks: list[Any], attributes: dict[str, Any]
) -> np.ndarray:
    check_array_size(series.shape)
    _check_complete(series, allow_sparse="_FillValue" in attributes)
    _check_uniform(path, series, attributes)
    image = series.asarray()
    page = series.keyframe
    if page.photometric.name == "PALETTE" and not has_display_palette(page):
        image = convert_to_gray(_get_palette(page)[image])
    elif "S" in series.axes and not _has_planes_as_pages(series):
        image = convert_to_gray(np.moveaxis(image, series.axes.index("S"), -1))
    image = decode_cf_values(image, attributes)
    for mask in masks:
        if len(masks) > 1 or mask.shape != image.shape[-mask.ndim :]:
            raise ContentError(
                "Its transparency masks do not match its images. Mark missing values with a "
                "no-data value or NaN, and save it without masks."
            )
        image = mask_missing(image, mask.asarray() == 0)
    return apply_orientation(image, get_orientation(page))


def _check_complete(series: Any, *, allow_sparse: bool) -> None:
    """Refuse missing pages, strips and tiles, which tifffile would fill with zeros."""
    keyframe = series.keyframe
    file_size = keyframe.parent.filehandle.size
    if series.dataoffset is not None:
        check_declared_size(series.dataoffset + series.nbytes, file_size)
        return
    pages = list(series)
    segment_count = math.prod(keyframe.chunked)
    if missing_count := sum(page is None for page in pages):
        raise ContentError(
            f"It declares {len(pages)} planes, but {missing_count} of them are missing, as after "
            "an interrupted acquisition. Export the planes that exist as a new stack."
        )
    for page in pages:
        segments = list(zip(page.dataoffsets, page.databytecounts, strict=False))
        written = [(offset, length) for offset, length in segments if offset and length]
        is_sparse = allow_sparse and 0 < len(written) < len(segments)
        if len(segments if is_sparse else written) < segment_count:
            raise ContentError(
                f"It is truncated: a page has {len(written)} of its {segment_count} strips or "
                "tiles. Copy or export it again."
            )
        check_declared_size(max(offset + length for offset, length in written), file_size)
        if keyframe.compression in MAX_RATIOS and not is_sparse:
            check_declared_size(
                keyframe.size * int(np.min(keyframe.bitspersample)) // 8,
                MAX_RATIOS[keyframe.compression] * sum(length for _, length in written),
            )


def _check_uniform(path: Path, series: Any, attributes: dict[str, Any]) -> None:
    """Refuse pages whose tags differ from the first's, which tifffile would apply to them all."""
    if series.kind not in ("generic", "uniform"):
        return
    keyframe = series.keyframe
    for number, frame in enumerate(series[1:], 2):
        page = frame.aspage()
        if (
            page.photometric != keyframe.photometric
            or get_orientation(page) != get_orientation(keyframe)
            or read_attributes(path, page) not in ({}, attributes)
            or not np.array_equal(page.colormap, keyframe.colormap)
        ):
            raise ContentError(
                f"Pages 1 and {number} differ in photometric interpretation, palette, orientation, "
                "no-data value or packing. Save the pages with the same tags, or as separate files."
            )
