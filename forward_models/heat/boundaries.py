"""Boundary conditions for heat conduction; n is the outward normal.

A value is a number, or a function of the arrays (x, y) that is interpolated between the boundary's
nodes. A list of these gives one load case each.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..validation import validate_finite, validate_positive

Profile = float | Callable[[NDArray[np.float64], NDArray[np.float64]], ArrayLike]
LoadValue = Profile | Sequence[Profile]


def _validate_boundary_value(value: object, name: str) -> None:
    for case in value if isinstance(value, list | tuple) else [value]:
        if getattr(case, "ndim", 0):
            raise ValueError(
                f"{name} must not be an array, which is ambiguous. Pass a function of (x, y) "
                "to vary it along the boundary, or a list to give several load cases."
            )
        if not callable(case):
            validate_finite(case, name)


@dataclass(frozen=True)
class FixedTemperature:
    """u = value. A node shared by two such boundaries takes the mean of their values."""

    value: LoadValue = 0.0

    def __post_init__(self) -> None:
        _validate_boundary_value(self.value, "FixedTemperature's value")


@dataclass(frozen=True)
class Flux:
    """k du/dn = value: the heat flowing in, such as W/m^2. The default is an insulated wall."""

    value: LoadValue = 0.0

    def __post_init__(self) -> None:
        _validate_boundary_value(self.value, "Flux's value")


@dataclass(frozen=True)
class Convective:
    """k du/dn = coefficient (ambient - u), with the coefficient in units such as W/(m^2 K).

    The coefficient is part of the matrix, so it is one number for all load cases.
    """

    coefficient: float
    ambient: LoadValue = 0.0

    def __post_init__(self) -> None:
        coefficient = validate_positive(self.coefficient, "Convective's coefficient")
        object.__setattr__(self, "coefficient", coefficient)
        _validate_boundary_value(self.ambient, "Convective's ambient")


Boundary = FixedTemperature | Flux | Convective
