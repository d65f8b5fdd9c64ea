"""Interpolation of a pixel field onto an unstructured mesh."""

import numpy as np
from scipy import sparse

from ..arrays import as_finite_array
from ..base import Origin
from ..interpolation import Extent, build_bilinear_weights
from ..sparse.system import MAX_NODES, FloatArray
from ..validation import validate_grid_shape


def build_pixel_overlay(
    shape: tuple[int, int],
    extent: Extent | None,
    origin: Origin,
    vertices: FloatArray,
    nodes: FloatArray,
) -> tuple[tuple[int, int], Extent, sparse.csr_array]:
    """The validated `shape` and `extent`, and the ``(nodes, H * W)`` interpolation matrix.

    The extent defaults to the bounding box of the mesh's `vertices`.
    """
    shape = validate_grid_shape(shape, limit=MAX_NODES)
    if extent is None:
        bounds = np.c_[vertices.min(axis=0), vertices.max(axis=0)].ravel()
    else:
        bounds = as_finite_array(extent, "extent")
    if bounds.shape != (4,) or bounds[0] >= bounds[1] or bounds[2] >= bounds[3]:
        raise ValueError(
            "extent must be (left, right, bottom, top) with left < right and bottom < top but "
            f"got {bounds.tolist()}. To put row 0 at the top, pass origin='upper'."
        )
    extent = tuple(bounds.tolist())
    weights = build_bilinear_weights(shape, nodes, extent=extent, origin=origin, name="mesh node")
    return shape, extent, weights


def reject_extent(extent: Extent | None) -> None:
    """Raise ValueError if `extent` is given. Call it when there is no pixel field to position."""
    if extent is not None:
        raise ValueError("extent positions a pixel field, so it needs shape=(rows, columns) too.")
