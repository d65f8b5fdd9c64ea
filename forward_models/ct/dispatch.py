"""Selection and verification of the CT backend for a tensor."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Protocol

import torch
from torch import Tensor

from ..backends.device_cache import DeviceCache
from ..backends.device_check import REFERENCE_ROW_COUNT, DeviceCheck, sample_test_rows
from ..backends.triton_support import list_candidates, load_triton_kernels
from . import torch_backend
from .tables import RayTables
from .tuning import TILE_CONFIGS

_FLOAT32_TOLERANCE = 1e-4
# A pixel's position on the detector is rounded in proportion to the length of the longest axis.
_ROUNDING_ERRORS_PER_BIN = 8


class Backend(Protocol):
    """A module with the functions of `torch_backend`, for float32 or float64 and n >= 1."""

    def __hash__(self) -> int: ...

    def project_images(
        self, images: Tensor, rays: RayTables, output_shape: tuple[int, int]
    ) -> Tensor: ...

    def backproject_sinograms(
        self,
        sinograms: Tensor,
        view_coefficients: Tensor,
        tap_count: int,
        rays: RayTables | None,
        output_shape: tuple[int, int],
    ) -> Tensor: ...


def get_preferred_backend(batch: Tensor) -> Backend | None:
    """The fastest backend for the device of `batch`, or None for the compiled CPU kernels."""
    if batch.is_cpu:
        return None
    # A subclass, such as a fake tensor, may have no storage for a kernel to read. A parameter has
    # storage, and is a plain tensor once detached.
    has_cuda_storage = batch.is_cuda and type(batch.detach()) is Tensor
    return _get_cuda_backend(batch.device) if has_cuda_storage else torch_backend


class VerifiedBackends:
    """For one operator of one scan, the backends that have reproduced the CPU's results.

    Args:
        subject: The operator's name, for messages.
        input_shapes: The shape of one row of each input of `compute` in `select_backend`.
    """

    def __init__(self, subject: str, input_shapes: Sequence[tuple[int, int]]) -> None:
        self._subject = subject
        self._input_shapes = input_shapes
        self._backends = DeviceCache()

    def select_backend(
        self, batch: Tensor, compute: Callable[..., Sequence[Tensor]]
    ) -> Backend | None:
        """As `get_preferred_backend`, after each kernel has been verified once with `compute`.

        ``compute(backend, *inputs)`` is that of `DeviceCheck`, with None for the CPU's backend.
        """
        preferred = get_preferred_backend(batch)
        if preferred is None or len(batch) == 0:
            return preferred
        row_count = REFERENCE_ROW_COUNT
        if preferred is not torch_backend:
            # Each tile configuration is a separate kernel, and is verified at its minimum size.
            row_count = max(row_count, *(size for size in TILE_CONFIGS if size <= len(batch)))
        key = preferred, batch.device, torch.promote_types(batch.dtype, torch.float32), row_count
        return self._backends.get_or_build(key, self._verify_backend, *key, compute)

    def _verify_backend(
        self,
        preferred: Backend,
        device: torch.device,
        dtype: torch.dtype,
        row_count: int,
        compute: Callable[..., Sequence[Tensor]],
    ) -> Backend | None:
        tolerance = DeviceCheck.tolerance
        if dtype == torch.float32:
            bin_count = max(map(max, self._input_shapes))
            position_error = _ROUNDING_ERRORS_PER_BIN * bin_count * torch.finfo(dtype).eps
            tolerance = _FLOAT32_TOLERANCE + position_error
        inputs = [sample_test_rows(shape, dtype) for shape in self._input_shapes]
        check = DeviceCheck[Backend | None](
            self._subject, None, compute, inputs, tolerance, row_count
        )
        candidates = list_candidates(preferred, torch_backend, lambda backend: backend)
        return check.select_implementation(device, candidates)


def _get_cuda_backend(device: torch.device) -> Backend:
    return load_triton_kernels(_import_triton_backend, device, "CT") or torch_backend


def _import_triton_backend(device: torch.device) -> ModuleType:
    from . import triton_backend

    triton_backend.check_launch(device)
    return triton_backend
