"""The Muon optimizer of Jordan et al. (2024)."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..runtime.devices import has_fast_bfloat16

MOMENTUM = 0.9
#: Adam updates the matrices with fewer rows or columns than this, such as an output layer's.
MIN_MATRIX_SIZE = 16
#: On a GPU, matrices are zero-padded to multiples of this shape, so that more of them are batched.
GPU_PADDING_MULTIPLES = (128, 1280)
#: The RMS of a matrix's update over the learning rate. It matches Adam's, so one rate serves both.
UPDATE_RMS = 0.2
NEWTON_SCHULZ_ITERATIONS = 4


class Muon(torch.optim.Adam):
    """Orthogonalized Nesterov momentum for weight matrices, and Adam for all other parameters.

    `torch.optim.Muon` takes no convolution kernels, and is missing from the older torch versions
    that this package supports.
    """

    def __init__(self, weights: Iterable[Tensor]) -> None:
        matrices: list[Tensor] = []
        adam_weights: list[Tensor] = []
        for weight in weights:
            is_matrix = min(len(weight), weight[0].numel()) >= MIN_MATRIX_SIZE
            (matrices if is_matrix else adam_weights).append(weight)
        super().__init__(adam_weights, betas=(MOMENTUM, 0.99), fused=True)
        device = adam_weights[0].device
        self.matrices = matrices
        self.momenta = [torch.zeros_like(weight) for weight in matrices]
        self.dtype = torch.bfloat16 if has_fast_bfloat16(device) else torch.float32
        # A GPU is faster on one batch than on many small matrices. Zero padding changes no result.
        multiples = (1, 1) if device.type == "cpu" else GPU_PADDING_MULTIPLES
        self.indices_by_shape: dict[tuple[int, ...], list[int]] = {}
        for index, weight in enumerate(matrices):
            padded_shape = tuple(
                -(-size // multiple) * multiple
                for size, multiple in zip(_as_wide_matrix(weight).shape, multiples, strict=True)
            )
            self.indices_by_shape.setdefault(padded_shape, []).append(index)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"momenta": self.momenta}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.momenta = state_dict["momenta"]

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        super().step()
        for padded_shape, indices in self.indices_by_shape.items():
            if indices := [index for index in indices if self.matrices[index].grad is not None]:
                self._update_matrices(padded_shape, indices)

    def _update_matrices(self, padded_shape: tuple[int, ...], indices: list[int]) -> None:
        weights = [self.matrices[index] for index in indices]
        momenta = [self.momenta[index] for index in indices]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        directions = torch._foreach_lerp(gradients, momenta, MOMENTUM)
        batch = weights[0].new_zeros(len(weights), *padded_shape, dtype=self.dtype)
        for padded, direction in zip(batch, map(_as_wide_matrix, directions), strict=True):
            padded[: len(direction), : direction.shape[1]] = direction
        updates = _compute_polar_factors(batch).to(weights[0].dtype) * self.param_groups[0]["lr"]
        for update, weight in zip(updates, map(_as_wide_matrix, weights), strict=True):
            row_count, column_count = weight.shape
            weight.add_(update[:row_count, :column_count], alpha=-UPDATE_RMS * column_count**0.5)


def _as_wide_matrix(weight: Tensor) -> Tensor:
    """A 2-D view with no more rows than columns, of a contiguous or channels-last `weight`."""
    matrix = (weight if weight.is_contiguous() else weight.movedim(1, -1)).view(len(weight), -1)
    return matrix.T if len(matrix) > matrix.shape[1] else matrix


def _compute_polar_factors(matrices: Tensor) -> Tensor:
    """Approximate U V^T for each wide matrix U S V^T, by quintic Newton-Schulz iterations.

    The coefficients are those of Jordan et al. (2024).
    """
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-20)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices
