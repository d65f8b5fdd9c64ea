"""Selection between Triton kernels and their plain torch implementation."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from types import ModuleType

import torch

TORCH_OPERATIONS = "torch operations"


@cache
def load_triton_kernels(
    load: Callable[[torch.device], ModuleType | None], device: torch.device, subject: str
) -> ModuleType | None:
    """The module that ``load(device)`` imports and tests, or None if Triton cannot run there."""
    if find_spec("triton") is None:
        return None
    try:
        return load(device)
    except Exception as error:  # A missing C compiler or an old driver can raise any type.
        # A failure during graph capture must not be cached, since later calls may succeed.
        require_eager_execution(subject, device)
        warnings.warn(
            f"Triton cannot run on {device}, so {subject} uses slower torch operations: {error}",
            stacklevel=2,
        )
        return None


def require_eager_execution(subject: str, device: torch.device) -> None:
    """Raise if a CUDA graph is being captured, since a first call synchronizes with `device`."""
    if _is_capturing():
        raise RuntimeError(
            f"The first call of {subject} on {device} cannot be captured in a CUDA graph. Make "
            "one call with the same batch size and dtype, with its gradient, before the capture."
        )


def list_candidates[Kernels, Implementation](
    preferred_kernels: Kernels, torch_kernels: Kernels, build: Callable[[Kernels], Implementation]
) -> dict[str, Callable[[], Implementation]]:
    """The candidates of `DeviceCheck.select_implementation`: Triton if preferred, then torch."""
    kernel_modules = (
        {} if preferred_kernels is torch_kernels else {"Triton kernels": preferred_kernels}
    )
    kernel_modules[TORCH_OPERATIONS] = torch_kernels
    return {description: partial(build, kernels) for description, kernels in kernel_modules.items()}


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
