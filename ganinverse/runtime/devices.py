"""Selection of the device, and of the floating-point precision on it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .distributed import get_process_group
from .precision import use_ieee_float32
from .torch_modes import InferenceTensorAdapter, suspend_caller_modes

type Device = torch.device | str | None

_COPIES = WeakIdKeyDictionary()
#: What a function raises for the wrong dtype or device; NumPy raises the second.
_MISMATCH_ERRORS = (RuntimeError, TypeError)


def resolve_device(device: Device) -> torch.device:
    """The named device, or by default the GPU if there is one. Each rank gets its own GPU."""
    group = get_process_group()  # Under torchrun, joining it picks this rank's GPU.
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        requested = torch.device(device)
        if requested.type == "cuda" and group.size > 1:
            requested = _select_rank_gpu(requested, group.rank)
        resolved = torch.empty(0, device=requested).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device={device!r} cannot be used: {error}. Try device='cpu'.") from error
    try:
        torch.empty(0, dtype=torch.float64, device=resolved)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"device={device!r} does not support float64, in which ganinverse computes log "
            "densities, linear fits and statistics. Pass device='cpu'."
        ) from error
    return resolved


def _select_rank_gpu(requested: torch.device, rank: int) -> torch.device:
    """A script for one process calls its GPU cuda:0, so that name stands for the rank's own."""
    assigned_index = torch.cuda.current_device()
    if requested.index not in (None, 0, assigned_index):
        raise ValueError(
            f"device='{requested}' is not the GPU of rank {rank}, which is cuda:{assigned_index}. "
            "Pass device='cuda', and select the GPUs with CUDA_VISIBLE_DEVICES."
        )
    return torch.device("cuda", assigned_index)


def get_device_name(device: torch.device) -> str:
    """The device's name, with "cuda" for the current GPU, so that all ranks agree."""
    is_current = device.type == "cuda" and device.index == torch.cuda.current_device()
    return "cuda" if is_current else str(device)


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 runs in hardware. Where it is emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return (
        device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and torch.cpu._is_avx512_bf16_supported()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def get_cached_copy(constant: Tensor, reference_tensor: Tensor) -> Tensor:
    """``constant.to(reference_tensor)``, cached, since each copy to a GPU synchronizes the host.

    The result is never an inference tensor, which autograd could not save.
    """
    key = reference_tensor.device, reference_tensor.dtype
    if (constant.device, constant.dtype) == key and not constant.is_inference():
        return constant
    copies = _COPIES.setdefault(constant, {})
    if key not in copies:
        with suspend_caller_modes():
            copies[key] = constant.to(reference_tensor, copy=True)
    return copies[key]


@contextmanager
def disable_reduced_precision() -> Iterator[None]:
    """Disable TF32 and autocast, whose rounding would bias a Metropolis acceptance test.

    It includes `suspend_caller_modes` and `use_deterministic_cudnn`.
    """
    with suspend_caller_modes(), use_ieee_float32(), use_deterministic_cudnn():
        yield


@contextmanager
def use_deterministic_cudnn() -> Iterator[None]:
    """Make convolutions on a GPU bitwise reproducible."""
    cudnn = torch.backends.cudnn
    with _set_flags([(cudnn, "deterministic", True), (cudnn, "benchmark", False)]):
        yield


@contextmanager
def _set_flags(flags: list[tuple[Any, str, Any]]) -> Iterator[None]:
    previous_flags = [(owner, name, getattr(owner, name)) for owner, name, _ in flags]
    try:
        for flag in flags:
            setattr(*flag)
        yield
    finally:
        for flag in previous_flags:
            setattr(*flag)


class DeviceAdapter:
    """A user's function, called in a dtype and on a device that it accepts.

    A closure over a float32 matrix on the CPU declares neither its dtype nor its device, so
    the first call tries the input's, then the other precision, then both on the CPU and any GPU.
    Results return to the input's device. If every combination fails, the first error is raised.
    """

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function = InferenceTensorAdapter(function)
        self.accepted: dict[tuple[torch.device, torch.dtype], tuple[torch.device, torch.dtype]] = {}

    def __call__(self, values: Tensor) -> Tensor:
        signature = (values.device, values.dtype)
        errors = []
        if signature in self.accepted:
            try:
                return self._call_function(values, *self.accepted[signature])
            except torch.OutOfMemoryError:
                raise
            except (
                _MISMATCH_ERRORS
            ) as error:  # The function may have been moved or converted since.
                errors.append(error)
        other_dtype = torch.float32 if values.dtype == torch.float64 else torch.float64
        for device in dict.fromkeys((values.device, torch.device("cpu"), resolve_device(None))):
            for dtype in (values.dtype, other_dtype):
                try:
                    result = self._call_function(values, device, dtype)
                except torch.OutOfMemoryError:
                    raise
                except _MISMATCH_ERRORS as error:
                    errors.append(error)
                else:
                    self.accepted[signature] = (device, dtype)
                    return result
        raise errors[0]

    def _call_function(self, values: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        # A copy, since a function that writes to its argument would move the caller's state.
        result = self.function(values.to(device, dtype, copy=True))
        return torch.as_tensor(result, device=values.device)


@contextmanager
def use_evaluation_mode(function: object) -> Iterator[None]:
    """Switch off a module's dropout and batch statistics, and restore its modes on exit."""
    modules = function.modules() if isinstance(function, nn.Module) else ()
    training = [module for module in modules if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
