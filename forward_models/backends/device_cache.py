"""Caches of constant tensors and solvers, which are built on the CPU and copied once per device."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def is_tracing() -> bool:
    """Whether new tensors are fake tensors, which have no data and are invalid after the trace."""
    # Dynamo cannot trace `active_fake_mode`, and treats real tensors as constants.
    return not torch.compiler.is_dynamo_compiling() and torch._guards.active_fake_mode() is not None


class DeviceCache:
    """A cache of tensors, or of solvers that hold tensors, for each device that requests them.

    Nothing is evicted, because a captured CUDA graph holds the addresses. A deep copy or a pickle
    starts empty, so that it can be loaded on a machine without the device.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def get_or_build[Value](
        self, key: Hashable, build: Callable[..., Value], *arguments: Any
    ) -> Value:
        """The cached ``build(*arguments)`` for `key`. Nothing is cached during a trace."""
        if is_tracing():
            return build(*arguments)
        if key not in self._entries:
            # The result outlives this call, so it must not be an inference or functorch tensor.
            with torch.inference_mode(False), torch._C._DisableFuncTorch():
                # Never overwrite: another thread may have captured a graph with its entry.
                self._entries.setdefault(key, build(*arguments))
        return self._entries[key]

    def get_tensor(
        self, name: Hashable, build: Callable[[], Tensor | np.ndarray], reference_tensor: Tensor
    ) -> Tensor:
        """The cached ``build()`` on the device of `reference_tensor`; floats take its dtype."""
        key = name, reference_tensor.device, reference_tensor.dtype
        return self.get_or_build(key, _build_on_device, build, reference_tensor)


def _build_on_device(build: Callable[[], Tensor | np.ndarray], reference_tensor: Tensor) -> Tensor:
    values = torch.as_tensor(build(), device="cpu")
    dtype = reference_tensor.dtype if values.is_floating_point() else values.dtype
    # The blocking copy comes last, so that the tensor is ready for every stream.
    return values.to(dtype).contiguous().to(reference_tensor.device)


class DeviceConstant(nn.Module):
    """A constant tensor that follows the input's device. Casting the model does not round it."""

    def __init__(self, values: Tensor | np.ndarray) -> None:
        super().__init__()
        self._values = torch.as_tensor(values).detach().cpu()
        self._cache = DeviceCache()

    def forward(self, reference_tensor: Tensor) -> Tensor:
        """The values on the device of `reference_tensor`; floats also take its dtype."""
        return self._cache.get_tensor(None, lambda: self._values, reference_tensor)
