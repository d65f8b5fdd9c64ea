"""Automatic differentiation of a linear map that is computed outside torch."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Map = Callable[[Tensor], Tensor]


class _LinearMap(torch.autograd.Function):
    @staticmethod
    def forward(values: Tensor, apply: Map, adjoint: Map) -> Tensor:
        return apply(values)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, Map, Map], output: Tensor) -> None:
        _, context.apply_map, context.adjoint_map = inputs

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        return apply_linear_map(cotangent, context.adjoint_map, context.apply_map), None, None

    @staticmethod
    def jvp(context: Any, tangent: Tensor, *_: None) -> Tensor:
        return apply_linear_map(tangent, context.apply_map, context.adjoint_map)

    @staticmethod
    def vmap(
        info: Any, axes: tuple[int, None, None], values: Tensor, apply: Map, adjoint: Map
    ) -> tuple[Tensor, int]:
        # Rows are independent, so the mapped axis is merged into the batch axis.
        values = values.movedim(axes[0], 0)
        return apply_linear_map(values.flatten(0, 1), apply, adjoint).unflatten(
            0, values.shape[:2]
        ), 0


# Cache the signature: torch inspects it on every call, which takes as long as a small map.
vars(_LinearMap.forward)["__signature__"] = inspect.signature(_LinearMap.forward)


def apply_linear_map(values: Tensor, apply: Map, adjoint: Map) -> Tensor:
    """``apply(values)``, differentiable to any order and under ``torch.func``.

    Both maps take a batch along the first axis, treat its rows independently and return a new
    tensor of the same dtype and device. They must satisfy <apply(x), y> = <x, adjoint(y)>.
    """
    return _LinearMap.apply(values, apply, adjoint)
