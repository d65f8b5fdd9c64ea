"""Selection of the solver and of its kernels for a device."""

from collections.abc import Callable
from types import ModuleType

import numpy as np
import torch
from torch.torch_version import TorchVersion

from ..backends.device_cache import is_tracing
from ..backends.triton_support import list_candidates, load_triton_kernels
from .gpu import torch_kernels
from .gpu.batching import to_index_tensor
from .gpu.symbolic import Level


def should_use_cpu_solver(device: torch.device) -> bool:
    """Whether tensors on `device` are solved by the CPU kernels. Apple's GPUs have no float64."""
    return device.type in ("cpu", "mps")


def list_solver_candidates[Solver](
    device: torch.device, build: Callable[[ModuleType], Solver]
) -> dict[str, Callable[[], Solver]]:
    """``build(kernels)`` for each kernel module that can run on `device`, fastest first."""
    return list_candidates(select_kernels(device), torch_kernels, build)


def select_kernels(device: torch.device) -> ModuleType:
    """`triton_kernels` if they can run on `device`, and otherwise `torch_kernels`."""
    if device.type != "cuda" or torch.version.hip or is_tracing():
        return torch_kernels
    return load_triton_kernels(_import_triton_kernels, device, "the sparse solver") or torch_kernels


def _import_triton_kernels(device: torch.device) -> ModuleType | None:
    import triton

    # Older compilers and GPUs cannot multiply float64 tiles, and may abort the process.
    if TorchVersion(triton.__version__) < "3.6" or torch.cuda.get_device_capability(device)[0] < 8:
        return None
    from .gpu import triton_kernels

    check_kernels(triton_kernels, device)
    return triton_kernels


def check_kernels(kernels: ModuleType, device: torch.device) -> None:
    """Raise unless `kernels` give -1/3, in float64, as the Schur complement of [[3, 1], [1, 0]]."""
    level = Level(
        pivot_count=1,
        border_size=1,
        sizes=to_index_tensor(np.array([[1, 1]]), device),
        nodes=to_index_tensor(np.array([[0, 1]]), device),
        entries=to_index_tensor(np.array([[[0, 1]]]), device),
        children=to_index_tensor(np.empty((1, 0), int), device),
        child_indices=to_index_tensor(np.empty((1, 0, 2), int), device),
    )
    values = torch.tensor([[3.0, 1.0, 0.0]], dtype=torch.float64, device=device)
    _, updates = kernels.eliminate_pivots(level, values, values.new_empty(0, 0, 0))
    schur_complement = updates.flatten()[0].item()
    if not abs(schur_complement + 1 / 3) < 1e-14:
        raise ArithmeticError(f"a test elimination gave {schur_complement!r} instead of -1/3")
