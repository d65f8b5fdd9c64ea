"""The MNIST digits of LeCun, Cortes and Burges (CC BY-SA 3.0)."""

import gzip
import os
import struct
import zlib
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ..runtime.ranges import validate_pair
from ..runtime.validation import validate_choice
from .batch import MAX_VALUES, make_numpy_rng, validate_batch_shape

MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist/"
FILES = {
    "train": (
        "train-images-idx3-ubyte.gz",
        "sha256:440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    ),
    "test": (
        "t10k-images-idx3-ubyte.gz",
        "sha256:8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    ),
}
_HEADER = struct.Struct(">4I")
_UINT8_IMAGES_MAGIC_NUMBER = 0x803


def mnist(
    n: int | None = None,
    shape: tuple[int, int] = (28, 28),
    *,
    path: str | os.PathLike[str] | None = None,
    split: Literal["train", "test"] = "train",
    values: tuple[float, float] = (0.0, 1.0),
    mirror: str = MIRROR,
    cache: str | os.PathLike[str] | None = None,
    seed: int | None = None,
) -> Tensor:
    """Handwritten digits, as ``(n, H, W)`` with row 0 at the top.

    Args:
        n: The number of images to sample without replacement. ``None`` gives all, in the file's
            order.
        shape: Digits are resized if this differs from the file's.
        path: A local IDX file of images, gzipped or not. Without it, the official file for
            ``split`` is downloaded once from ``mirror``, verified, and stored in ``cache``.
        values: The field's values for the background and for full intensity.
        cache: The download directory; by default the user's cache directory.
    """
    validate_batch_shape(0 if n is None else n, shape)
    background, foreground = validate_pair(values, "values")
    rng = make_numpy_rng(seed)
    images = _read_idx(Path(path).expanduser() if path else _download_images(split, mirror, cache))
    if n is not None:
        if n > len(images):
            raise ValueError(f"The file holds {len(images):,} images but n is {n:,}. Lower n.")
        images = images[rng.permutation(len(images))[:n]]
    batch_shape = validate_batch_shape(len(images), shape)
    fields = torch.from_numpy(images.astype(np.float32)).div_(255)
    if fields.shape != batch_shape:
        fields = torch.nn.functional.interpolate(
            fields[:, None], batch_shape[1:], mode="bilinear", antialias=True
        )[:, 0].clamp_(0, 1)
    return fields.mul_(foreground - background).add_(background)


def _download_images(split: str, mirror: str, cache: str | os.PathLike[str] | None) -> Path:
    import pooch  # It loads an HTTP client, which no other generator needs.

    validate_choice(split, "split", tuple(FILES))
    name, checksum = FILES[split]
    url = f"{mirror.rstrip('/')}/{name}"
    cache_directory = pooch.os_cache("ganinverse") if cache is None else cache
    try:
        return Path(pooch.retrieve(url, checksum, fname=name, path=cache_directory))
    except OSError as error:
        raise OSError(
            f"Could not download {url}: {error}. Download {name} manually and pass it as path=."
        ) from error


def _read_idx(path: Path) -> np.ndarray:
    """The ``(n, rows, columns)`` bytes of an IDX image file."""
    with path.open("rb") as file:
        is_gzipped = file.read(2) == b"\x1f\x8b"
    try:
        with gzip.open(path) if is_gzipped else path.open("rb") as stream:
            magic_number, image_count, row_count, column_count = _HEADER.unpack(
                stream.read(_HEADER.size)
            )
            pixel_count = image_count * row_count * column_count
            if magic_number != _UINT8_IMAGES_MAGIC_NUMBER or not 0 < pixel_count <= MAX_VALUES:
                raise ValueError(
                    f"its header reads {(magic_number, image_count, row_count, column_count)}"
                )
            # Reading one extra byte detects trailing data, and makes gzip verify its checksum.
            pixels = stream.read(pixel_count + 1)
            if len(pixels) != pixel_count:
                raise ValueError(
                    f"it does not hold the {image_count:,} images that its header states"
                )
    except (ValueError, EOFError, struct.error, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(
            f"{path} is not a whole IDX file of images: {error}. "
            f"Pass a file such as {FILES['train'][0]}, not the labels."
        ) from error
    return np.frombuffer(pixels, np.uint8).reshape(image_count, row_count, column_count)
