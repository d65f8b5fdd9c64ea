"""A user's NumPy simulator as a forward model."""

import os
import subprocess
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Executor, Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..arrays import as_array
from ..base import ForwardModel, Origin
from ..interpolation import Extent
from ..validation import validate_array_shape, validate_extent, validate_origin, validate_positive

ExceptionTypes = tuple[type[Exception], ...]

SOLVER_FAILURES: ExceptionTypes = (
    ArithmeticError,
    RuntimeError,
    np.linalg.LinAlgError,
    subprocess.SubprocessError,
)
# A cluster holds a copy of the arrays for each pending call, and finite differences make many.
_MAX_PENDING_CALLS = 4096
# A warning is attributed to the first stack frame outside this package and torch.
_INTERNAL_DIRECTORIES = (
    f"{Path(__file__).parents[1]}{os.sep}",
    f"{Path(torch.__file__).parent}{os.sep}",
)


class NumpyModel(ForwardModel):
    """A simulator of one field at a time, from an ``input_shape`` to an ``output_shape`` array.

    The functions get float64 copies, which they may change. A row is returned as NaN if its field
    or its result is not finite, or if the simulator raises one of ``failures``; the first such
    exception is reported as a warning. Any other exception, or a wrong shape, is an error.

    Args:
        simulate: ``simulate(field)`` returns the readings.
        gradient: ``gradient(field, weights)`` returns the derivative of
            ``sum(weights * simulate(field))`` with respect to the field.
        finite_differences: Take that derivative by central differences instead, at the cost of two
            simulations for each entry of the field.
        step: Their step, relative to the size of the field's entries.
        executor: Runs the simulations; by default they run sequentially in this thread. The caller
            must shut it down. A process pool needs importable functions. A Dask client or its
            executor runs every call, even if another call has the same field.
        failures: The exceptions that mean "this field cannot be solved".
        positive: Whether fields must be above zero.
        origin, extent: How a field is drawn. An extent also says that a gridded output covers it.
    """

    def __init__(
        self,
        simulate: Callable[[np.ndarray], ArrayLike],
        *,
        input_shape: tuple[int, ...],
        output_shape: tuple[int, ...],
        gradient: Callable[[np.ndarray, np.ndarray], ArrayLike] | None = None,
        finite_differences: bool = False,
        step: float = 1e-5,
        executor: Executor | None = None,
        failures: ExceptionTypes = SOLVER_FAILURES,
        positive: bool = False,
        origin: Origin = "lower",
        extent: Extent | None = None,
    ) -> None:
        super().__init__()
        if not callable(simulate) or not (gradient is None or callable(gradient)):
            raise ValueError(
                f"simulate and gradient must be functions but got {simulate!r} and {gradient!r}."
            )
        if gradient is not None and finite_differences:
            raise ValueError("Got both gradient and finite_differences=True. Choose one.")
        if executor is not None and (isinstance(executor, type) or not hasattr(executor, "submit")):
            raise ValueError(
                f"executor must be an open Executor, such as ThreadPoolExecutor(4), but got "
                f"{executor!r}."
            )
        if not isinstance(failures, tuple) or not all(
            isinstance(base_type, type) and issubclass(base_type, Exception)
            for base_type in failures
        ):
            raise ValueError(f"failures must be a tuple of exception classes but got {failures!r}.")
        self.input_shape = validate_array_shape(input_shape, "input_shape")
        self.output_shape = validate_array_shape(output_shape, "output_shape")
        self.differentiable = gradient is not None or bool(finite_differences)
        self.finite_differences = bool(finite_differences)
        self.positive = bool(positive)
        self.origin = validate_origin(origin)
        if extent is not None:
            self.extent = validate_extent(extent)
            self.gridded_output = len(self.output_shape) >= 2
        self._step = validate_positive(step, "step")
        self._simulate = _CheckedFunction(simulate, "simulate", self.output_shape, failures)
        self._gradient = gradient and _CheckedFunction(
            gradient, "gradient", self.input_shape, failures
        )
        self._runner = _CallRunner(executor)

    def evaluate(self, fields: Tensor) -> Tensor:
        return _Simulation.apply(fields, self)

    def _compute_readings(self, fields: np.ndarray) -> np.ndarray:
        readings = np.full((len(fields), *self.output_shape), np.nan)
        row_indices = np.flatnonzero(_find_finite_rows(fields))
        calls = [(fields[row_index],) for row_index in row_indices]
        readings[row_indices] = self._runner.run_calls(self._simulate, calls, self.output_shape)
        return readings

    def _compute_gradients(
        self, fields: np.ndarray, weights: np.ndarray, is_solved: np.ndarray
    ) -> np.ndarray:
        gradients = np.full(fields.shape, np.nan)
        row_indices = np.flatnonzero(is_solved & _find_finite_rows(weights))
        if self._gradient is not None:
            calls = [(fields[row_index], weights[row_index]) for row_index in row_indices]
            gradients[row_indices] = self._runner.run_calls(self._gradient, calls, self.input_shape)
        else:
            entries = (
                (fields[row_index], weights[row_index], entry_index, step)
                for row_index in row_indices
                for entry_index, step in enumerate(
                    self._step * self._compute_step_scales(fields[row_index]).ravel()
                )
            )
            slopes = self._runner.run_calls(
                partial(_compute_central_difference, self._simulate), entries, ()
            )
            gradients[row_indices] = slopes.reshape(len(row_indices), *self.input_shape)
        return gradients

    def _compute_step_scales(self, field: np.ndarray) -> np.ndarray:
        """The scale of each entry's step: its magnitude, at least the mean unless `positive`."""
        magnitudes = np.abs(field)
        return np.where(
            self.positive & (magnitudes > 0),
            magnitudes,
            np.maximum(magnitudes, magnitudes.mean() or 1.0),
        )


class _Simulation(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, fields: Tensor, model: NumpyModel) -> Tensor:
        readings = model._compute_readings(_to_float64_array(fields))
        context.save_for_backward(fields)
        context.model = model
        context.is_solved = _find_finite_rows(readings)
        return torch.from_numpy(readings).to(fields)

    @staticmethod
    def backward(context: Any, weights: Tensor) -> tuple[Tensor, None]:
        if not context.model.differentiable:
            raise ValueError(
                "This NumpyModel has no gradient. Pass gradient=, or finite_differences=True if a "
                "field has few entries, or use a method that needs no gradient, such as "
                "ganinverse.train_amortized."
            )
        (fields,) = context.saved_tensors
        return _SimulationGradient.apply(fields, weights, context.model, context.is_solved), None


class _SimulationGradient(torch.autograd.Function):
    """A separate autograd node, so that a second derivative raises and is not silently zero."""

    @staticmethod
    def forward(
        context: Any, fields: Tensor, weights: Tensor, model: NumpyModel, is_solved: np.ndarray
    ) -> Tensor:
        gradients = model._compute_gradients(
            _to_float64_array(fields), _to_float64_array(weights), is_solved
        )
        return torch.from_numpy(gradients).to(fields)

    @staticmethod
    def backward(context: Any, _: Tensor) -> None:
        raise NotImplementedError(
            "NumpyModel has no second derivatives. Take differences of its gradient, or write the "
            "simulator in torch."
        )


@dataclass(frozen=True)
class _Failure:
    """A failed call. It holds a description, since the exception may not be picklable."""

    description: str


@dataclass(frozen=True)
class _CheckedFunction:
    """A picklable wrapper of a user's function that validates the result's `shape`.

    An exception in `failures` is returned as a `_Failure`, so that the other rows still run.
    """

    function: Callable[..., ArrayLike]
    name: str
    shape: tuple[int, ...]
    failures: ExceptionTypes

    def __call__(self, *arrays: np.ndarray) -> np.ndarray | _Failure:
        try:
            return_value = self.function(*(np.array(array) for array in arrays))
        except NotImplementedError, RecursionError:
            raise  # These are RuntimeErrors, but they indicate a programming error.
        except self.failures as failure:
            return _Failure(f"{self.name} raised {failure!r}")
        result = as_array(return_value)
        if result.shape != self.shape or result.dtype.kind not in "biuf":
            result_type = "None" if return_value is None else result.dtype
            raise ValueError(
                f"{self.name} must return real numbers of shape {self.shape} for one field but "
                f"returned {result_type} of shape {result.shape}. "
                "Correct the function, or input_shape and output_shape."
            )
        # Always a copy, since a simulator may reuse its output array.
        return (
            result.astype(np.float64) if np.isfinite(result).all() else np.full(self.shape, np.nan)
        )


class _CallRunner:
    """Runs calls sequentially or through an executor, and converts failures to NaN."""

    def __init__(self, executor: Executor | None) -> None:
        self.executor = executor
        self.has_warned = False
        # By default Dask runs equal calls once, so equal fields would share their random noise.
        modules = {base_type.__module__.partition(".")[0] for base_type in type(executor).__mro__}
        self.submit_options = {"pure": False} if "distributed" in modules else {}

    def __deepcopy__(self, memo: object) -> _CallRunner:
        return _CallRunner(self.executor)  # A pool cannot be copied, so copies of a model share it.

    def run_calls(
        self, function: Callable[..., Any], calls: Iterable[tuple[Any, ...]], shape: tuple[int, ...]
    ) -> np.ndarray:
        if self.executor is None:
            outcomes = [function(*arguments) for arguments in calls]
        else:
            submit = partial(self.executor.submit, function, **self.submit_options)
            outcomes = _gather_results(submit(*arguments) for arguments in calls)
        results = np.full((len(outcomes), *shape), np.nan)
        for index, outcome in enumerate(outcomes):
            if not isinstance(outcome, _Failure):
                results[index] = outcome
            elif not self.has_warned:
                self.has_warned = True
                warnings.warn(
                    f"{outcome.description}, so that row is NaN, as later failures will be without "
                    "a warning. To see the traceback, pass failures=().",
                    skip_file_prefixes=_INTERNAL_DIRECTORIES,
                )
        return results


def _gather_results(futures: Iterator[Future]) -> list[Any]:
    """Collect the results in order. An error or an interrupt cancels all pending `futures`."""
    outcomes = []
    pending = deque[Future]()
    try:
        for future in futures:
            pending.append(future)
            if len(pending) == _MAX_PENDING_CALLS:
                outcomes.append(pending[0].result())
                pending.popleft()
        while pending:
            outcomes.append(pending[0].result())
            pending.popleft()
    except CancelledError as error:
        raise CancelledError(
            "The executor cancelled a simulation, as it does when it or its cluster is shut down "
            "or restarted. Keep it open for as long as the model is used."
        ) from error
    finally:
        # Cancel in reverse order, so that a freed worker does not start the next call.
        for future in reversed(pending):
            with suppress(Exception):  # A closed Dask client raises, which would hide the cause.
                future.cancel()
    return outcomes


def _compute_central_difference(
    simulate: _CheckedFunction,
    field: np.ndarray,
    weights: np.ndarray,
    entry_index: int,
    step: float,
) -> float | _Failure:
    perturbation = np.zeros(field.shape)
    perturbation.flat[entry_index] = step
    plus_readings = simulate(field + perturbation)
    minus_readings = simulate(field - perturbation)
    if isinstance(plus_readings, _Failure):
        return plus_readings
    if isinstance(minus_readings, _Failure):
        return minus_readings
    return float(np.sum(weights * (plus_readings - minus_readings)) / (2 * step))


def _to_float64_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy(force=True)


def _find_finite_rows(batch: np.ndarray) -> np.ndarray:
    return np.isfinite(batch).all(axis=tuple(range(1, batch.ndim)))
