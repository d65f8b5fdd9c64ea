"""Sources and boundary conditions as load vectors, for any mesh with straight boundary edges."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ..arrays import as_finite_array
from ..fem.nodal import assemble_edge_mass, evaluate_at_nodes
from ..sparse.system import FloatArray, IndexArray
from .boundaries import Boundary, Convective, FixedTemperature, Flux

MAX_LOAD_CASES = 1024


class BoundaryRegion(NamedTuple):
    """``(edges, 2)`` node pairs with one condition. `name` identifies them in error messages."""

    name: str
    edges: IndexArray
    condition: Boundary


class _LoadTerm(NamedTuple):
    """``(nodes,)`` or ``(cases, nodes)`` temperatures if `is_dirichlet`, otherwise heat inputs."""

    name: str
    values: FloatArray
    is_dirichlet: bool


def assemble_loads(
    points: FloatArray,
    node_shape: tuple[int, ...],
    mass: sparse.csr_array,
    source: Any,
    boundaries: Sequence[BoundaryRegion],
) -> tuple[sparse.csr_array, NDArray[np.bool_], FloatArray]:
    """Assemble the terms of a `LinearProblem` that do not depend on the conductivity.

    Returns:
        The ``(nodes, nodes)`` convection matrix, the ``(nodes,)`` mask of fixed nodes, and the
        loads: ``(cases, nodes)`` if any value lists load cases, otherwise ``(nodes,)``. The load
        of a fixed node is its temperature.
    """
    node_count = len(points)
    if _is_nested_nodal_list(source, node_shape):
        source = as_finite_array(source, "source")
    source_values = _evaluate_load_cases(source, points, node_shape, "source")
    terms = [_LoadTerm("source", (mass @ source_values.T).T, is_dirichlet=False)]
    convection = sparse.csr_array((node_count, node_count))
    dirichlet_counts = np.zeros(node_count)
    for name, edges, condition in boundaries:
        if not isinstance(condition, FixedTemperature | Flux | Convective):
            raise ValueError(
                f"The boundary {name} must be a FixedTemperature, a Flux or a Convective but got "
                f"{condition!r:.80}. For a temperature of 1, pass FixedTemperature(1.0)."
            )
        nodes = np.unique(edges)
        boundary_value = condition.ambient if isinstance(condition, Convective) else condition.value
        nodal_values = _evaluate_load_cases(
            boundary_value, points[nodes], nodes.shape, f"The value on the boundary {name}"
        )
        is_dirichlet = isinstance(condition, FixedTemperature)
        if is_dirichlet:
            dirichlet_counts[nodes] += 1
            load_matrix = sparse.eye_array(node_count, format="csr")
        else:
            load_matrix = assemble_edge_mass(points, edges)
        if isinstance(condition, Convective):
            load_matrix = condition.coefficient * load_matrix
            convection = convection + load_matrix
        load = (load_matrix[:, nodes] @ nodal_values.T).T
        terms.append(_LoadTerm(f"boundary {name}", load, is_dirichlet))

    case_counts = {term.name: len(term.values) for term in terms if term.values.ndim == 2}
    if len(set(case_counts.values())) > 1:
        raise ValueError(
            f"Every list must give the same number of load cases, but they give {case_counts}. "
            "A value that is not in a list applies to all cases."
        )
    is_fixed = dirichlet_counts > 0
    _require_unique_solution(points, mass, is_fixed, convection)
    heat_input = sum(term.values for term in terms if not term.is_dirichlet)
    temperature_sum = sum(term.values for term in terms if term.is_dirichlet)
    mean_temperature = temperature_sum / np.maximum(dirichlet_counts, 1)
    return convection, is_fixed, np.where(is_fixed, mean_temperature, heat_input)


def _evaluate_load_cases(
    value: Any, points: FloatArray, shape: tuple[int, ...], name: str
) -> FloatArray:
    """``(nodes,)`` values, or ``(cases, nodes)`` if `value` is a list or a stack of load cases."""
    if not isinstance(value, list | tuple) and getattr(value, "ndim", 0) != len(shape) + 1:
        return evaluate_at_nodes(value, points, shape, name)
    if not 1 <= len(value) <= MAX_LOAD_CASES:
        raise ValueError(
            f"{name} lists {len(value):,} load cases, but 1 to {MAX_LOAD_CASES:,} are allowed."
        )
    return np.stack([evaluate_at_nodes(case, points, shape, name) for case in value])


def _is_nested_nodal_list(value: Any, shape: tuple[int, ...]) -> bool:
    """Whether `value` is one array of nodal values as nested lists, and not a list of cases."""
    for _ in shape:
        if not isinstance(value, list | tuple) or not value:
            return False
        item_count = len(value)
        value = value[0]
    return np.isscalar(value) and (len(shape) > 1 or item_count == shape[0])


def _require_unique_solution(
    points: FloatArray,
    adjacency: sparse.csr_array,
    is_fixed: NDArray[np.bool_],
    convection: sparse.csr_array,
) -> None:
    """Raise unless some node is free and each component has a Dirichlet or Robin boundary."""
    if is_fixed.all():
        raise ValueError(
            "Every node has a fixed temperature, so there is nothing to solve. Use a finer mesh."
        )
    component_count, labels = connected_components(adjacency, directed=False)
    is_constrained = np.bincount(labels, is_fixed | (convection.diagonal() > 0))[labels] > 0
    if not is_constrained.all():
        x, y = points[np.argmin(is_constrained)]
        region = (
            "the domain" if component_count == 1 else f"the piece of the mesh at ({x:g}, {y:g})"
        )
        raise ValueError(
            f"With only Flux boundaries on {region}, the problem is singular: any constant can be "
            "added to the temperature. Make a part of its boundary FixedTemperature or Convective."
        )
