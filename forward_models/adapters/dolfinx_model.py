"""A user's own FEniCSx problem as a forward model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import sparse
from torch import Tensor

from ..autodiff.adjoint import solve_with_adjoint
from ..base import ForwardModel, Origin
from ..fem.mesh import require_single_process
from ..fem.pixel_overlay import build_pixel_overlay, reject_extent
from ..interpolation import Extent, as_points
from ..validation import validate_integer, validate_origin, validate_positive


class DolfinxModel(ForwardModel):
    """Field k to the solution u of F(u, k; v) = 0 for all v, differentiable by the adjoint.

    F may be linear or nonlinear in u. Every row is solved by damped Newton iteration from the
    values that `solution` has initially; one that does not converge is returned as NaN. The user's
    functions are never written to.

    Args:
        residual: The UFL form F, with one test function from the space of `solution`.
        solution: The ``dolfinx.fem.Function`` u in F.
        field: The ``dolfinx.fem.Function`` k in F.
        bcs: Dirichlet conditions on u. Their values are read once, at construction.
        shape: If given, the input is k on this ``(H, W)`` grid, interpolated bilinearly onto a
            scalar Lagrange or DG space. Otherwise it is ``field.x.array``.
        sensors: ``(m, 2)`` positions (x, y). If given, the output is ``(m, *value_shape)``.
            Otherwise it is ``solution.x.array``.
        positive: Whether k must be positive; other rows are then returned as NaN.
        extent: ``(left, right, bottom, top)`` of the grid's outermost points; by default the
            mesh's bounding box.
        origin: Whether row 0 of the grid is at the bottom or at the top.
        tolerance: The size of a Newton step, relative to u, at which to stop.
        max_iterations: The number of Newton steps after which a row has failed.
    """

    def __init__(
        self,
        residual: Any,
        solution: Any,
        field: Any,
        *,
        bcs: Sequence[Any] = (),
        shape: tuple[int, int] | None = None,
        sensors: ArrayLike | Tensor | None = None,
        positive: bool = False,
        extent: Extent | None = None,
        origin: Origin = "lower",
        tolerance: float = 1e-8,
        max_iterations: int = 50,
    ) -> None:
        super().__init__()
        try:
            from .dolfinx_solver import DolfinxSolver, Residual, build_evaluation_matrix
        except ImportError as error:
            raise ImportError(
                f"DolfinxModel needs dolfinx, which could not be imported ({error}). It is on "
                "conda-forge, not PyPI: in the ganinverse source directory, run `micromamba create "
                "-f environment.yml`, then `pip install --no-deps .` in that environment."
            ) from error
        _validate_problem(residual, solution, field, bcs)
        tolerance = validate_positive(tolerance, "tolerance")
        max_iterations = validate_integer(max_iterations, "max_iterations", limit=10_000)
        self.positive = bool(positive)
        self.origin = validate_origin(origin)
        space = solution.function_space
        mesh = solution.function_space.mesh
        is_planar = mesh.geometry.dim == mesh.topology.dim == 2
        if not is_planar and (shape is not None or sensors is not None):
            raise ValueError(
                f"shape and sensors need a plane mesh but this one is in {mesh.geometry.dim}D. "
                "Leave them out, to work with degrees of freedom."
            )

        if shape is None:
            reject_extent(extent)
            self.input_shape = field.x.array.shape
            interpolation = sparse.eye_array(len(field.x.array), format="csr")
        else:
            self.input_shape, self.extent, interpolation = build_pixel_overlay(
                shape,
                extent,
                self.origin,
                mesh.geometry.x[:, :2],
                _get_dof_coordinates(field.function_space),
            )
        if sensors is None:
            self.output_shape = solution.x.array.shape
            observation = sparse.eye_array(len(solution.x.array), format="csr")
        else:
            if space.ufl_element().is_mixed:
                raise ValueError(
                    "dolfinx cannot evaluate a mixed function at sensors. Leave sensors out, and "
                    "select from the degrees of freedom with Masked."
                )
            positions = as_points(sensors)
            self.sensors = torch.from_numpy(positions)
            self.output_shape = (len(positions), *space.value_shape)
            observation = build_evaluation_matrix(space, positions)
        equations = Residual(residual, solution, field, bcs)
        if not equations.is_free.any():
            raise ValueError("bcs fix every degree of freedom, so there is nothing to solve.")
        self._solver = DolfinxSolver(
            equations,
            interpolation,
            observation,
            self.output_shape,
            positive=self.positive,
            tolerance=tolerance,
            max_iterations=max_iterations,
        )

    def evaluate(self, fields: Tensor) -> Tensor:
        return solve_with_adjoint(self._solver, fields)


def _validate_problem(residual: Any, solution: Any, field: Any, bcs: Sequence[Any]) -> None:
    import ufl
    from dolfinx import fem

    if not isinstance(residual, ufl.Form) or len(residual.arguments()) != 1:
        raise ValueError(
            "residual must be a UFL form with a test function and no trial function. "
            "For the linear problem a == L, pass ufl.action(a, solution) - L."
        )
    for name, function in {"solution": solution, "field": field}.items():
        if not isinstance(function, fem.Function) or function not in residual.coefficients():
            raise ValueError(
                f"{name} must be a dolfinx.fem.Function that appears in the residual, but this "
                f"{type(function).__name__} is not. Pass the object that the form was written with."
            )
        if function.x.array.dtype != np.float64:
            raise ValueError(f"{name} must be a float64 function but is {function.x.array.dtype}.")
    space = solution.function_space
    require_single_process(space.mesh)
    if solution is field or residual.arguments()[0].ufl_function_space() != space:
        raise ValueError(
            "solution must be a function other than field, from the space of the residual's test "
            "function. The order of the arguments is (residual, solution, field)."
        )
    if not isinstance(bcs, Sequence) or not all(
        isinstance(bc, fem.DirichletBC)
        and space._cpp_object.contains(bc._cpp_object.function_space)
        for bc in bcs
    ):
        raise ValueError("bcs must be a list of dolfinx.fem.dirichletbc on the space of solution.")


def _get_dof_coordinates(space: Any) -> Any:
    """The ``(dofs, 2)`` coordinates of the degrees of freedom of a scalar nodal `space`."""
    if space.value_shape or not space.element.interpolation_ident:
        raise ValueError(
            f"With shape, field must be in a scalar Lagrange or DG space but is in "
            f"{space.ufl_element()}. Leave shape out, to pass its degrees of freedom."
        )
    return space.tabulate_dof_coordinates()[:, :2]
