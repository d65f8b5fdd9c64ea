"""Capture a function as a CUDA graph, whose replay has no Python overhead for each operation."""

import gc
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

#: A capture costs as much as a few calls, so a shape is captured only at this call.
EAGER_CALL_COUNT = 3
MAX_GRAPHS = 12
#: From this version on, a capture registers its generators, and the explicit call is deprecated.
LAZY_REGISTRATION_VERSION = "2.14.0a0"
_LOG = logging.getLogger(__name__)


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: tuple[Tensor, ...]

    def replay_graph(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        for static_input, value in zip(self.inputs, inputs, strict=True):
            static_input.copy_(value)
        self.graph.replay()
        return tuple(output.clone() for output in self.outputs)


class CudaGraphFunction:
    """A function from tensors to a tuple of tensors, recorded once for each shape of its inputs.

    It runs eagerly on a CPU, and if it synchronizes with the host, as a NumPy model does. A replay
    runs no Python code, so every value that varies must be an input or part of `key`.

    Args:
        rng: The generator that the function samples from, if any. Without one, the function must
            have no side effects: its first replay is compared with an eager call, which detects
            computation outside torch.
    """

    def __init__(
        self, function: Callable[..., tuple[Tensor, ...]], rng: torch.Generator | None = None
    ) -> None:
        self.function = function
        self.rng = rng
        self.recordings: dict[Hashable, _Recording] = {}
        self._call_counts = Counter[Hashable]()
        self._is_recordable = True
        self._pool: Any = None

    def __call__(self, *inputs: Tensor, key: Hashable = None) -> tuple[Tensor, ...]:
        if not (inputs[0].is_cuda and self._is_recordable):
            return self.function(*inputs)
        key = key, *((tensor.shape, tensor.dtype) for tensor in inputs)
        if recording := self.recordings.get(key):
            return recording.replay_graph(inputs)
        self._call_counts[key] += 1
        if self._call_counts[key] < EAGER_CALL_COUNT or len(self.recordings) >= MAX_GRAPHS:
            return self.function(*inputs)
        with _use_side_stream(inputs[0].device):
            with _record_synchronizations() as synchronizations:
                outputs = self.function(*inputs)
            recording = None if synchronizations else self._record_graph(inputs)
        if recording and (
            self.rng is not None or _is_close(recording.replay_graph(inputs), outputs)
        ):
            self.recordings[key] = recording
        else:
            self._is_recordable = False
            locations = [f"{warning.filename}:{warning.lineno}" for warning in synchronizations]
            _LOG.info("%s is not replayed. It waits for the GPU at %s", self.function, locations)
        return outputs

    def _record_graph(self, inputs: tuple[Tensor, ...]) -> _Recording | None:
        graph = self._create_graph()
        static_inputs = [torch.zeros_like(tensor) for tensor in inputs]
        # Outputs are copied at once, so all shapes can work in the same memory.
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        # While recording, the allocator cannot give back what earlier graphs left in its cache.
        torch.cuda.empty_cache()
        try:
            with _capture_graph(graph, self._pool):
                return _Recording(graph, static_inputs, self.function(*static_inputs))
        except RuntimeError as error:
            _LOG.info("Recording %s failed: %s", self.function, error)
            # torch leaves the random streams marked as recording, until a recording succeeds.
            with _capture_graph(self._create_graph(), None):
                static_inputs[0].zero_()
            return None

    def _create_graph(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        if self.rng is not None and TorchVersion(torch.__version__) < LAZY_REGISTRATION_VERSION:
            graph.register_generator_state(self.rng)
        return graph


@contextmanager
def _capture_graph(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    # Collecting another graph would end the recording.
    is_gc_enabled = gc.isenabled()
    gc.disable()
    # A graph must hold cuBLAS's workspace in its own memory: torch frees a shared one too early.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield
        finally:
            graph.capture_end()
    except RuntimeError:
        # After a failed capture, the allocator still allocates from the pool.
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        raise
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        if is_gc_enabled:
            gc.enable()


@contextmanager
def _record_synchronizations() -> Iterator[list[warnings.WarningMessage]]:
    """On exit, the list has one entry for each synchronization of the host with the GPU."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield caught
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    caught[:] = [warning for warning in caught if "called a synchronizing" in str(warning.message)]


@contextmanager
def _use_side_stream(device: torch.device) -> Iterator[None]:
    """CUDA cannot record its default stream."""
    main = torch.cuda.current_stream(device)
    side = _get_side_stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.device(device), torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


@cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _is_close(replayed: tuple[Tensor, ...], eager: tuple[Tensor, ...]) -> bool:
    pairs = [
        (actual.nan_to_num(0.0, 0.0, 0.0), expected.nan_to_num(0.0, 0.0, 0.0))
        for actual, expected in zip(replayed, eager, strict=True)
    ]
    return all(
        (actual - expected).abs().max() <= 1e-5 * expected.abs().max() for actual, expected in pairs
    )
