"""Process groups under torchrun. All ranks make the same calls; one process is a group of one."""

import atexit
import builtins
import json
import multiprocessing
import os
import socket
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

#: One rank may wait while another samples. torchrun ends them all if one fails.
COLLECTIVE_TIMEOUT = timedelta(days=7)
#: If rank zero has not begun a shared write or seed within this time, the ranks have diverged.
RENDEZVOUS_TIMEOUT = timedelta(minutes=10)
#: Tells a simulator's subprocess, which inherits torchrun's variables, that it is no rank.
RANK_TAKEN_VARIABLE = "GANINVERSE_RANK_TAKEN"

_local_mode_stack: list[None] = []


@dataclass(frozen=True)
class ProcessGroup:
    """Every rank must call each method, in the same order.

    Attributes:
        cpu_group, gpu_group: For tensors on the CPU and, if each rank has its own, on a GPU.
    """

    rank: int = 0
    size: int = 1
    cpu_group: Any = None
    gpu_group: Any = None
    _topic_counts: Counter[str] = field(default_factory=Counter)

    def broadcast_scalar(self, number: float) -> float:
        """Rank zero's `number`, such as a clock reading, so that all ranks take the same branch."""
        if self.size == 1:
            return number
        return float(self.broadcast_tensor(torch.tensor(number, dtype=torch.float64)))

    def broadcast_tensor(self, values: Tensor, source: int = 0) -> Tensor:
        """The source's `values`, on the CPU. The others pass any of that shape and dtype."""
        shared = values.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        dist.broadcast(shared, source, self.cpu_group)
        return shared

    def gather_rows(self, rows: Tensor) -> Tensor:
        """All ranks' equally shaped `rows`, one after another, on the CPU."""
        parts = [torch.empty(rows.shape, dtype=rows.dtype) for _ in range(self.size)]
        dist.all_gather(parts, rows.cpu().contiguous(), self.cpu_group)
        return torch.cat(parts)

    @torch.no_grad()
    def broadcast_weights(self, *modules: torch.nn.Module) -> None:
        """Copy rank zero's parameters into `modules`."""
        for weight in (w for module in modules for w in module.parameters() if self.size > 1):
            weight.copy_(self.broadcast_tensor(weight))

    @torch.no_grad()
    def reduce_mean(self, tensors: list[Tensor]) -> None:
        """Average `tensors` over the ranks, in place. Over NCCL, a CUDA graph can capture it."""
        if self.size == 1:
            return
        flat = torch.cat([part.flatten() for part in tensors])
        has_nccl = self.gpu_group is not None
        flat = flat if has_nccl and flat.is_cuda else flat.cpu()
        dist.all_reduce(flat, group=self.gpu_group if flat.is_cuda else self.cpu_group)
        means = (flat / self.size).to(tensors[0].device).split([part.numel() for part in tensors])
        torch._foreach_copy_(tensors, list(map(Tensor.view_as, means, tensors, strict=True)))

    def broadcast_result(self, topic: str, compute: Callable[[], Any]) -> Any:
        """The JSON result of `compute`, which only rank zero runs.

        That rank waits for no other, so a script may also make the call on it alone.
        """
        if self.size == 1:
            return compute()
        self._topic_counts[topic] += 1
        store = dist.distributed_c10d._get_default_store()
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        key = f"ganinverse/{restarts}/{topic}/{self._topic_counts[topic]}"
        if self.rank == 0:
            store.set(f"{key}/begun", "1")
            return self.send_outcome(compute, lambda outcome: store.set(key, json.dumps(outcome)))
        try:
            store.wait([f"{key}/begun"], RENDEZVOUS_TIMEOUT)
        except RuntimeError as error:
            raise ValueError(
                f"Rank {self.rank} waited in vain for the first rank's {topic}. Give all ranks the "
                "same paths, or use `with ganinverse.alone():` for work of a rank's own."
            ) from error
        store.wait([key], COLLECTIVE_TIMEOUT)
        return self.receive_outcome(json.loads(store.get(key)))

    @staticmethod
    def send_outcome(compute: Callable[[], Any], send: Callable[[list[Any]], object]) -> Any:
        """Run `compute` locally, and `send` its result or its error."""
        try:
            with alone():
                result = compute()
        except Exception as error:
            send(serialize_error(error))
            raise
        send([None, result])
        return result

    @staticmethod
    def receive_outcome(outcome: list[Any]) -> Any:
        """The result in an outcome from `send_outcome`. An error in it is raised."""
        kind, result = outcome
        if kind is not None:
            raise restore_error(kind, result)
        return result


def serialize_error(error: Exception) -> list[str]:
    """An error's nearest built-in kind and its message, for another rank to `restore_error`."""
    kinds = (
        error_type for error_type in type(error).__mro__ if error_type.__module__ == "builtins"
    )
    # Unicode's errors cannot be built from a message.
    return [
        next(error_type.__name__ for error_type in kinds if "Unicode" not in error_type.__name__),
        str(error),
    ]


def restore_error(kind: str, message: str) -> Exception:
    return getattr(builtins, kind)(message)


def get_process_group() -> ProcessGroup:
    """The ranks of torchrun, or of a process group that the user has started."""
    if _local_mode_stack or not dist.is_available():
        return ProcessGroup()
    if not dist.is_initialized():
        is_launched = (
            "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
        )
        if not is_launched or RANK_TAKEN_VARIABLE in os.environ or multiprocessing.parent_process():
            return ProcessGroup()
        os.environ[RANK_TAKEN_VARIABLE] = "1"
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        dist.init_process_group("gloo", timeout=COLLECTIVE_TIMEOUT)
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    return _create_process_group(dist.group.WORLD)


@cache
def _create_process_group(world: object) -> ProcessGroup:
    if dist.get_world_size() == 1:
        return ProcessGroup()
    group = ProcessGroup(
        dist.get_rank(), dist.get_world_size(), dist.new_group(None, COLLECTIVE_TIMEOUT, "gloo")
    )
    if not _has_distinct_gpus(group):
        return group
    return ProcessGroup(
        group.rank, group.size, group.cpu_group, dist.new_group(None, COLLECTIVE_TIMEOUT, "nccl")
    )


def _has_distinct_gpus(group: ProcessGroup) -> bool:
    """Whether NCCL can be used. It refuses two ranks on one GPU.

    Ranks share one if there are too few, or if a user's own process group never selected theirs.
    """
    has_gpu = dist.is_nccl_available() and torch.cuda.is_available()
    host_id = zlib.crc32(socket.gethostname().encode())
    gpu_ids = group.gather_rows(
        torch.tensor([[host_id, torch.cuda.current_device() if has_gpu else -1]])
    )
    return bool((gpu_ids >= 0).all()) and len(gpu_ids.unique(dim=0)) == group.size


@contextmanager
def alone() -> Iterator[None]:
    """In this block a rank works by itself: it shares no work, and writes its own files."""
    _local_mode_stack.append(None)
    try:
        yield
    finally:
        _local_mode_stack.pop()


def write_on_rank_zero[**Arguments](write: Callable[Arguments, Path]) -> Callable[Arguments, Path]:
    """Only the first rank writes. The others return once the file is there."""

    @wraps(write)
    def write_once(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Path:
        candidates = [keywords.get("path"), *arguments]
        path = next((value for value in candidates if isinstance(value, str | os.PathLike)), "")
        topic = f"file {os.fspath(path)}"
        return Path(
            get_process_group().broadcast_result(topic, lambda: str(write(*arguments, **keywords)))
        )

    return write_once
