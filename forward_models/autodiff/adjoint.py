"""The adjoint-method derivative rule that all PDE solvers share.

For readings O u of the solution of F(u, k) = 0, and a cotangent c of the readings, the gradient is
-(dF/dk)' z, where (dF/du)' z = O' c. A solver has already factorized dF/du, so it returns this
pullback with its readings, and the gradient costs one more pair of triangular solves.
"""

from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..sparse.system import FloatArray

PullBack = Callable[[Tensor], Tensor]


class Solver(Protocol):
    """The interface between the models and a back end."""

    def solve(self, fields: Tensor, differentiate: bool) -> tuple[Tensor, PullBack | None]:
        """Return the readings of `fields` and, if `differentiate`, the pullback.

        Readings and gradients have the dtype and device of `fields`, and the pullback may be called
        repeatedly. A row that cannot be solved is NaN. Its gradient is NaN too, unless its
        cotangent is zero, so that a caller who masks the row out gets finite gradients.
        """
        ...


def solve_with_adjoint(solver: Solver, fields: Tensor) -> Tensor:
    """Compute the readings of a batch of `fields`, differentiable once in reverse mode."""
    if fields.requires_grad and torch.is_grad_enabled():
        return _AdjointSolve.apply(fields, solver)
    if torch.autograd.forward_ad.unpack_dual(fields).tangent is not None:
        _reject_derivative()
    return solver.solve(fields, False)[0]


def compute_value_and_gradient(
    solver: Solver, fields: Tensor, cotangents: Tensor, *, field_scale: float
) -> tuple[Tensor, Tensor]:
    """The readings of ``field_scale * fields``, and their gradient with respect to `fields`."""
    readings, pull_back = solver.solve(field_scale * fields, True)
    assert pull_back is not None
    return readings, field_scale * pull_back(cotangents)


def to_rows(batch: Tensor) -> FloatArray:
    """Flatten `batch` to a contiguous float64 NumPy matrix. It may share the tensor's memory."""
    if batch.dtype not in (torch.float32, torch.float64):
        batch = batch.float()
    rows = np.ascontiguousarray(batch.cpu().numpy(force=True), dtype=np.float64)
    return rows.reshape(len(rows), batch.shape[1:].numel())


def from_rows(rows: FloatArray, shape: tuple[int, ...], reference_tensor: Tensor) -> Tensor:
    """Reshape `rows` to ``(n, *shape)``, with the dtype and device of `reference_tensor`."""
    return torch.from_numpy(rows.reshape(len(rows), *shape)).to(
        reference_tensor.device, reference_tensor.dtype
    )


def mark_failures(gradients: FloatArray, cotangents: FloatArray, failed: NDArray[np.bool_]) -> None:
    """Set the `failed` rows of `gradients` in place: to 0 if the cotangent is 0, else to NaN."""
    if failed.any():
        gradients[failed] = np.where(cotangents[failed].any(axis=1, keepdims=True), np.nan, 0.0)


def _reject_derivative() -> NoReturn:
    raise NotImplementedError(
        "A PDE solve has first derivatives in reverse mode only. For curvature, build a "
        "Gauss-Newton matrix from several backward passes, or take differences of gradients."
    )


class _AdjointSolve(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, fields: Tensor, solver: Solver) -> Tensor:
        readings, pull_back = solver.solve(fields, True)
        # As an attribute of a saved tensor, the pullback and its factors are freed with autograd's
        # buffers. On the context they would live as long as any result refers to this node.
        holder: Any = torch.empty(0)
        holder.pull_back = pull_back
        context.save_for_backward(fields, holder)
        context.solver = solver
        return readings

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        fields, holder = context.saved_tensors
        pull_back = getattr(holder, "pull_back", None)
        if pull_back is None:  # Hooks on saved tensors, as in checkpointing, drop attributes.
            _, pull_back = context.solver.solve(fields, True)
        if torch.is_grad_enabled():
            return _AdjointGradient.apply(fields, cotangent, pull_back), None
        return pull_back(cotangent), None


class _AdjointGradient(torch.autograd.Function):
    """Raises if differentiated. With ``once_differentiable``, a Hessian could silently be zero."""

    @staticmethod
    def forward(context: Any, fields: Tensor, cotangent: Tensor, pull_back: PullBack) -> Tensor:
        return pull_back(cotangent)

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> NoReturn:
        _reject_derivative()
