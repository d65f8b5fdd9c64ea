"""The kernels of the device solver in plain torch, for any device that has float64.

`triton_kernels` has the same functions. All values are float64 and contiguous. Vectors have the
shape ``(rows, cases, nodes + 1)`` and matrix entries ``(rows, entries + 1)``. The last element is
zero, and is what the padding index -1 of a `Level` reads. `child_updates` is the result of the same
function for the previous level, in a layout private to the module. The first level has no children
and ignores it.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...backends.sparse_product import gather_sums as gather_sums
from .symbolic import Level


def compute_pair_products(rows: Tensor, columns: Tensor, u: Tensor, z: Tensor) -> Tensor:
    """For each entry (i, j) of (rows, columns), the sum over cases of z[i] u[j] + z[j] u[i]."""
    return (z[..., rows] * u[..., columns]).addcmul_(z[..., columns], u[..., rows]).sum(1)


def eliminate_pivots(level: Level, values: Tensor, child_updates: Tensor) -> tuple[Tensor, Tensor]:
    """The panels and the update matrices of the fronts [[A, B], [B', C]] of `level`.

    With A = L L' and W = inv(L) B, the panel is [inv(L), W] and the update is C - W' W. Storing
    inv(L) turns each later triangular solve into a product. If A is not positive definite, both
    results contain NaN.
    """
    pivot_count = level.pivot_count
    fronts = pad(values[:, level.entries], (0, 0, 0, level.border_size))
    for child, index in zip(level.children.unbind(1), level.child_indices.unbind(1), strict=True):
        fronts += child_updates[:, child[:, None, None], index[:, :, None], index[:, None, :]]
    padding_diagonal = torch.diag_embed(level.nodes[:, :pivot_count] < 0)
    pivot_block = fronts[..., :pivot_count, :pivot_count] + padding_diagonal
    lower, error_codes = torch.linalg.cholesky_ex(pivot_block)
    identity = torch.eye(pivot_count, dtype=values.dtype, device=values.device)
    inverse = torch.linalg.solve_triangular(lower, identity.expand_as(lower), upper=False)
    # An infinite pivot passes the factorization, and would give a solution of zero.
    is_valid = (error_codes == 0) & (lower.diagonal(0, -2, -1).sum(-1) < math.inf)
    inverse = torch.where(is_valid[..., None, None], inverse, math.nan)
    coupling = inverse @ fronts[..., :pivot_count, pivot_count:]
    updates = fronts[..., pivot_count:, pivot_count:] - coupling.mT @ coupling
    return torch.cat([inverse, coupling], -1), pad(updates, (0, 1, 0, 1))


def solve_forward(
    level: Level, panels: Tensor, loads: Tensor, intermediate: Tensor, child_updates: Tensor
) -> Tensor:
    """Set ``intermediate = inv(L) loads`` at the pivots, and return the updates of the borders."""
    pivot_count = level.pivot_count
    pivots = level.nodes[:, :pivot_count]
    front_loads = pad(loads[..., pivots], (0, level.border_size))
    for child, index in zip(level.children.unbind(1), level.child_indices.unbind(1), strict=True):
        front_loads += child_updates[..., child[:, None], index]
    pivot_values = _multiply_vectors(panels[..., :pivot_count], front_loads[..., :pivot_count])
    intermediate[..., pivots] = pivot_values
    border_terms = _multiply_vectors(panels[..., pivot_count:].mT, pivot_values)
    return pad(front_loads[..., pivot_count:] - border_terms, (0, 1))


def solve_backward(level: Level, panels: Tensor, intermediate: Tensor, solution: Tensor) -> None:
    """Set ``solution = inv(L)' (intermediate - W solution[border])`` at the pivots."""
    pivot_count = level.pivot_count
    pivots = level.nodes[:, :pivot_count]
    border = level.nodes[:, pivot_count:]
    border_terms = _multiply_vectors(panels[..., pivot_count:], solution[..., border])
    residual = intermediate[..., pivots] - border_terms
    solution[..., pivots] = _multiply_vectors(panels[..., :pivot_count].mT, residual)


def _multiply_vectors(matrices: Tensor, vectors: Tensor) -> Tensor:
    """``(rows, fronts, m, n)`` `matrices` times ``(rows, cases, fronts, n)`` `vectors`."""
    return (vectors.transpose(1, 2) @ matrices.mT).transpose(1, 2)
