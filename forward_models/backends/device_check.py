"""Verification of a model's device implementations against its CPU implementation."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .device_cache import is_tracing
from .triton_support import require_eager_execution

# The CPU computes this many distinct rows, which the device's batch repeats in a mixed order.
REFERENCE_ROW_COUNT = 2
# The device's rounding error may be this many times the sample of the CPU's rounding error.
_ROUNDING_SAFETY_FACTOR = 100


def sample_test_rows(shape: Sequence[int], dtype: torch.dtype = torch.float64) -> Tensor:
    """``(REFERENCE_ROW_COUNT, *shape)`` values in [-1, 1), the same in every call.

    Both signs occur, so that a wrong weight is not hidden in a large sum.
    """
    values = np.random.default_rng(0).uniform(-1, 1, (REFERENCE_ROW_COUNT, *shape))
    return torch.from_numpy(values).to(dtype)


@dataclass
class DeviceCheck[Implementation]:
    """A test case on which a device implementation must reproduce `cpu_implementation`.

    Attributes:
        subject: What is computed, for messages.
        compute: ``compute(implementation, *inputs)`` returns batches, such as the value and the
            gradient, in units in which their magnitudes are comparable.
        inputs: CPU tensors of `REFERENCE_ROW_COUNT` rows.
        tolerance: The error allowed, relative to the largest entry in the same row of a result.
        row_count: The batch size on the device. The default fills a block of four rows, which
            the solver's kernels process together, and starts another.
    """

    subject: str
    cpu_implementation: Implementation
    compute: Callable[..., Sequence[Tensor]]
    inputs: Sequence[Tensor]
    tolerance: float = 1e-8
    row_count: int = 5

    def select_implementation(
        self, device: torch.device, candidates: Mapping[str, Callable[[], Implementation]]
    ) -> Implementation:
        """The first of the `candidates` that passes on `device`, or else the CPU implementation.

        `candidates` maps a description to a constructor, in order of preference. Each rejection
        is a warning. The caller caches the result with `DeviceCache.get_or_build`, which also
        suspends inference mode and ``torch.func`` transforms.
        """
        descriptions = list(candidates)
        if device.type == "meta" or is_tracing():  # These tensors have no values to compare.
            return candidates[descriptions[0]]()
        require_eager_execution(self.subject, device)
        for description, fallback in zip(descriptions, [*descriptions[1:], None], strict=True):
            try:
                implementation = candidates[description]()
                failure = self._find_mismatch(implementation, device)
            except Exception as error:
                # Triton's compiler has its own exception types. The last candidate is plain torch,
                # whose exceptions are the caller's to handle, as is an out-of-memory error.
                if fallback is None or isinstance(error, torch.OutOfMemoryError):
                    raise
                failure = f"{type(error).__name__}: {error}"
            if failure is None:
                return implementation
            warnings.warn(
                f"Device verification failed for {self.subject} on {device} with {description} "
                f"({failure}). Falling back to {fallback or 'the CPU'}, which is slower.",
                RuntimeWarning,
                stacklevel=2,
            )
        return self.cpu_implementation

    def _find_mismatch(self, implementation: Implementation, device: torch.device) -> str | None:
        """A description of the first result that differs from the CPU's, or None."""
        if not any(np.isfinite(expected).any() for expected in self._cpu_results):
            return "the CPU cannot solve the test input, so there is no reference"
        # The Thue-Morse sequence has no period, so rows that are exchanged or shifted differ.
        row_indices = [index.bit_count() % REFERENCE_ROW_COUNT for index in range(self.row_count)]
        device_inputs = [values[row_indices].to(device) for values in self.inputs]
        results = self._compute_rows(implementation, device_inputs)
        for index, (actual, expected) in enumerate(zip(results, self._cpu_results, strict=True)):
            errors = _compute_row_errors(actual, expected[row_indices])
            limits = self.tolerance * _compute_row_maxima(expected)[row_indices]
            if (errors > limits).any():
                limits += _ROUNDING_SAFETY_FACTOR * self._rounding_errors[index][row_indices]
            if (errors > limits).any():
                row = np.argmax(errors - limits)
                return (
                    f"the {'gradient' if index else 'value'} differs from the CPU's by "
                    f"{errors[row]:.3g}, and the limit is {limits[row]:.3g}"
                )
        return None

    def _compute_rows(
        self, implementation: Implementation, inputs: Sequence[Tensor]
    ) -> list[np.ndarray]:
        results = self.compute(implementation, *inputs)
        return [result.detach().cpu().flatten(1).numpy() for result in results]

    @cached_property
    def _cpu_results(self) -> list[np.ndarray]:
        return self._compute_rows(self.cpu_implementation, self.inputs)

    @cached_property
    def _rounding_errors(self) -> list[np.ndarray]:
        """For each result and row, its change on the CPU when the inputs' last bits change.

        In an ill-conditioned problem, or a gradient that cancels to zero, this exceeds `tolerance`
        although both implementations are correct.
        """
        epsilon = torch.finfo(self.inputs[0].dtype).eps
        inputs = [values * (1 + 2 * epsilon) for values in self.inputs]
        results = self._compute_rows(self.cpu_implementation, inputs)
        floor = epsilon * _compute_row_maxima(self._cpu_results[0])
        return [
            floor + np.nan_to_num(_compute_row_errors(perturbed, expected), posinf=0)
            for perturbed, expected in zip(results, self._cpu_results, strict=True)
        ]


def _compute_row_maxima(rows: np.ndarray) -> np.ndarray:
    return np.abs(rows).max(axis=1, where=np.isfinite(rows), initial=0)


def _compute_row_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Each row's largest difference; infinite if different entries are finite."""
    has_same_failures = (np.isfinite(actual) == np.isfinite(expected)).all(axis=1)
    with np.errstate(invalid="ignore"):
        return np.where(has_same_failures, _compute_row_maxima(actual - expected), np.inf)
