"""Steady heat conduction on a rectangle."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from ..base import Origin
from ..fem.grid import (
    assemble_grid_mass,
    assemble_grid_stiffness,
    build_grid_points,
    build_grid_sides,
)
from ..interpolation import as_points, build_bilinear_weights
from ..sparse.system import MAX_NODES
from ..validation import validate_grid_shape, validate_origin, validate_side_lengths
from .boundaries import Boundary, FixedTemperature, LoadValue
from .loads import BoundaryRegion
from .steady import SteadyConduction


class HeatConduction(SteadyConduction):
    """Conductivity k to temperature u, where -div(k grad u) = source on a rectangle.

    Bilinear (Q1) elements with exact quadrature, solved in float64 whatever the input's dtype.
    Node ``[i, j]`` lies at x = j/(W-1), y = i/(H-1), times the lengths. Units need only be
    consistent, such as m, W/(m K), W/m^3 and K. A row whose conductivity is not positive and
    finite everywhere is returned as NaN.

    Args:
        shape: ``(H, W)`` nodes, with the boundary; at most 1025 x 1025 in all.
        source: A number, an ``(H, W)`` array or a function of (x, y), bilinear between the nodes.
            A list of these, or a ``(cases, H, W)`` array, gives several load cases.
        coefficient_shape: If given, the input is k on this many equal blocks ``[iy, ix]``, which
            need not line up with the cells. Otherwise it is k at the nodes.
        sensors: ``(m, 2)`` positions (x, y). If given, the output is ``(m,)`` and not ``(H, W)``.
            With load cases it has a leading axis of cases.
        length: The side of a square, or the lengths along (x, y).
        boundaries: A condition for any of "left", "right", "bottom" and "top", or one for all.
            An omitted side has a fixed temperature of zero.
        origin: With "upper", row 0 of the input, the source and the output is the top. Sensors,
            functions and the names of the sides are not affected: y always points up.

    Example:
        >>> import torch
        >>> model = HeatConduction((33, 33), sensors=[[0.5, 0.5]])
        >>> round(model(torch.ones(1, 33, 33)).item(), 3)
        0.737
    """

    def __init__(
        self,
        shape: tuple[int, int],
        *,
        source: LoadValue | ArrayLike | Tensor = 10.0,
        coefficient_shape: tuple[int, int] | None = None,
        sensors: ArrayLike | Tensor | None = None,
        length: float | tuple[float, float] = 1.0,
        boundaries: Boundary | Mapping[str, Boundary] | None = None,
        origin: Origin = "lower",
    ) -> None:
        shape = validate_grid_shape(shape, minimum=2, limit=MAX_NODES)
        if coefficient_shape is not None:
            coefficient_shape = validate_grid_shape(
                coefficient_shape, "coefficient_shape", limit=MAX_NODES
            )
        lengths = validate_side_lengths(length)
        origin = validate_origin(origin)
        extent = (0.0, lengths[0], 0.0, lengths[1])
        sides = build_grid_sides(shape, origin)
        if not isinstance(boundaries, Mapping):
            boundaries = {} if boundaries is None else dict.fromkeys(sides, boundaries)
        if unknown_names := [name for name in boundaries if name not in sides]:
            raise ValueError(
                f"boundaries may name the sides {list(sides)} but got {unknown_names}."
            )
        observation = None
        if sensors is not None:
            positions = as_points(sensors)
            weights = build_bilinear_weights(shape, positions, extent=extent, origin=origin)
            observation = (positions, weights)
        super().__init__(
            points=build_grid_points(shape, lengths, origin),
            node_shape=shape,
            cut_directions=np.eye(2),
            stiffness=assemble_grid_stiffness(shape, lengths, coefficient_shape),
            mass=assemble_grid_mass(shape, lengths),
            source=source,
            boundaries=[
                BoundaryRegion(repr(name), edges, boundaries.get(name, FixedTemperature()))
                for name, edges in sides.items()
            ],
            sensors=observation,
        )
        self.shape = shape
        self.input_shape = coefficient_shape or shape
        self.cell_centred = coefficient_shape is not None
        self.origin = origin
        self.extent = extent
        self.gridded_output = sensors is None
