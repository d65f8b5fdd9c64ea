"""Isolation from the autocast and inference modes that a caller has entered."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

AUTOCAST_DEVICE_TYPES = ("cpu", "cuda", "xpu")


@contextmanager
def suspend_caller_modes() -> Iterator[None]:
    """Leave the caller's `torch.autocast` and `torch.inference_mode`. Decorates each entry point.

    Gradient recording stays as it is: code that differentiates enables it locally.
    """
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            is_grad_enabled = torch.is_grad_enabled()
            stack.enter_context(torch.inference_mode(False))  # This also enables gradients.
            stack.enter_context(torch.set_grad_enabled(is_grad_enabled))
        for device_type in filter(torch.is_autocast_enabled, AUTOCAST_DEVICE_TYPES):
            torch.set_autocast_enabled(device_type, False)
            stack.callback(torch.set_autocast_enabled, device_type, True)
        # torch drops its cached casts of weights only when the outermost autocast block exits.
        # Inside any other, even a disabled one, training would never see its own updates.
        torch.autocast_increment_nesting()
        for _ in range(torch.autocast_decrement_nesting()):
            torch.autocast_decrement_nesting()
            stack.callback(torch.autocast_increment_nesting)
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(True)
        yield


class InferenceTensorAdapter:
    """Makes a function differentiable although it holds tensors created under `inference_mode`.

    Autograd refuses to save such tensors, and those in a closure cannot be listed. After the first
    refusal, each torch operation of the function receives normal tensors in their place.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function
        self.has_inference_tensors = False

    def __call__(self, *arguments: Tensor) -> Tensor:
        if not self.has_inference_tensors:
            try:
                return self.function(*arguments)
            except RuntimeError as error:
                # torch has no exception type for this.
                if "inference tensor" not in str(error).lower():
                    raise
                self.has_inference_tensors = True
        with _NormalTensorMode():
            return self.function(*arguments)


class _NormalTensorMode(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        arguments, keywords = tree_map_only(Tensor, _as_normal_tensor, (arguments, keywords or {}))
        return function(*arguments, **keywords)


def _as_normal_tensor(tensor: Tensor) -> Tensor:
    """A dense tensor keeps its storage, so a large matrix is not copied for each operation."""
    if not tensor.is_inference():
        return tensor
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        return tensor.detach().clone()
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return alias.set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )
