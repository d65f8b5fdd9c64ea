"""Discs and rectangles on a constant background."""

import itertools

import numpy as np
import torch
from torch import Tensor

from ..runtime.ranges import validate_interval, validate_number
from .batch import generate_in_chunks, make_numpy_rng, validate_batch_shape

_REFERENCE_NODE_COUNT = 28
# The indices of a rectangle's first and last node along either axis, on a grid of that many nodes.
_FIRST_INDICES = range(5, 12)
_LAST_INDICES = range(16, 23)


def inclusions(
    n: int,
    shape: tuple[int, int] = (64, 64),
    *,
    discs: int | tuple[int, int] = 1,
    radius: float | tuple[float, float] = (0.05, 0.3),
    conductivity: float | tuple[float, float] = (2.0, 10.0),
    background: float = 1.0,
    margin: float = 0.0,
    seed: int | None = None,
) -> Tensor:
    """Discs of random position, radius and conductivity in the unit square, as ``(n, H, W)``.

    ``field[i, j]`` is the value at x = j/(W-1), y = i/(H-1). A seed gives the same discs at
    every resolution. Where discs overlap, the later one lies on top.

    Args:
        discs: The number of discs in a field, or an inclusive range that is sampled uniformly.
        radius: One number or a uniform range, relative to the side length.
        conductivity: One number or a uniform range, for the value inside a disc.
        background: The value outside the discs.
        margin: Centres are uniform in [margin, 1 - margin] along each axis. The boundary may clip
            a disc.
    """
    batch_shape = validate_batch_shape(n, shape)
    min_count, max_count = validate_interval(discs, "discs", 0, 1000)
    if min_count % 1 or max_count % 1:
        raise ValueError(f"discs must be a whole number, or two, not {discs!r}.")
    margin = validate_number(margin, "margin", 0, 0.5)
    background = validate_number(background, "background")
    center_range = (margin, 1 - margin)
    low, high = np.transpose(
        [
            center_range,
            center_range,
            validate_interval(radius, "radius", 0),
            validate_interval(conductivity, "conductivity"),
        ]
    )
    rng = make_numpy_rng(seed)
    y = np.linspace(0, 1, batch_shape[1])[:, None]
    x = np.linspace(0, 1, batch_shape[2])

    def generate_chunk(field_count: int) -> Tensor:
        # One row of draws per field, so that a field does not depend on the chunk size.
        uniform = rng.random((field_count, 1 + 4 * int(max_count)))
        disc_counts = min_count + np.floor(uniform[:, 0, None, None] * (max_count - min_count + 1))
        parameters = low + (high - low) * uniform[:, 1:].reshape(field_count, int(max_count), 4)
        fields = np.full((field_count, *batch_shape[1:]), background)
        for index, disc in enumerate(parameters.transpose(1, 2, 0)[..., None, None]):
            x0, y0, disc_radius, value = disc
            is_inside = (x - x0) ** 2 + (y - y0) ** 2 <= disc_radius**2
            fields = np.where(is_inside & (index < disc_counts), value, fields)
        return torch.from_numpy(fields)

    return generate_in_chunks(batch_shape, generate_chunk)


def rectangles(n: int, shape: tuple[int, int] = (28, 28), *, seed: int | None = None) -> Tensor:
    """Uniform draws from `all_rectangles`, as ``(n, H, W)``."""
    batch_shape = validate_batch_shape(n, shape)
    rng = make_numpy_rng(seed)
    low, high = np.transpose(
        [(edge.start, edge.stop) for edge in (_FIRST_INDICES, _LAST_INDICES) * 2]
    )

    def generate_chunk(field_count: int) -> Tensor:
        return _render_rectangles(rng.integers(low, high, (field_count, 4)), batch_shape[1:])

    return generate_in_chunks(batch_shape, generate_chunk)


def all_rectangles(shape: tuple[int, int] = (28, 28)) -> Tensor:
    """All 2,401 fields that `rectangles` can return, as ``(2401, H, W)``.

    Each is zero except for a rectangle that rises linearly from 2 (left) to 4 (right). At 28x28 its
    first row and column are in 5..11 and its last in 16..22; other grids take the nearest nodes.
    The prior is uniform on this list, so the exact posterior is a softmax over it.
    """
    batch_shape = validate_batch_shape((len(_FIRST_INDICES) * len(_LAST_INDICES)) ** 2, shape)
    edges = itertools.product(_FIRST_INDICES, _LAST_INDICES, _FIRST_INDICES, _LAST_INDICES)

    def generate_chunk(field_count: int) -> Tensor:
        chunk_edges = np.array(list(itertools.islice(edges, field_count)))
        return _render_rectangles(chunk_edges, batch_shape[1:])

    return generate_in_chunks(batch_shape, generate_chunk)


def _render_rectangles(edges: np.ndarray, shape: tuple[int, int]) -> Tensor:
    """Rectangles from rows of (first row, last row, first column, last column)."""
    nodes = np.rint(edges * (np.repeat(shape, 2) - 1) / (_REFERENCE_NODE_COUNT - 1))
    first_row, last_row, left, right = nodes.T[..., None, None]
    row = np.arange(shape[0])[:, None]
    column = np.arange(shape[1])
    ramp = 2 + 2 * (column - left) / np.maximum(right - left, 1)
    profile = ramp * ((left <= column) & (column <= right))
    return torch.from_numpy(np.where((first_row <= row) & (row <= last_row), profile, 0.0))
