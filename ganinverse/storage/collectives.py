"""Distribute computation over ranks. Results are serialized as in files, and never pickled."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor

from ..runtime.distributed import ProcessGroup, get_process_group, restore_error, serialize_error
from .decoding import Decoder
from .fingerprint import compute_fingerprint, is_close
from .serialization import ChunkedTensor, encode_value

_TREE = "tree"
_INPUTS_DIFFER = (
    "The ranks share this call's work, but differ in its {}. Give all the same inputs, seed your "
    "own random numbers and keep files where all ranks see them. For work of a rank's own, use "
    "`with ganinverse.alone():`."
)


def run_on_rank_zero[Result](compute: Callable[[], Result], *streams: torch.Generator) -> Result:
    """The result of `compute`, which rank zero runs. The states of `streams` are broadcast too."""
    if (group := get_process_group()).size == 1:
        return compute()
    result, states = _run_on_rank(
        group, 0, lambda: (compute(), [stream.get_state() for stream in streams])
    )
    for stream, state in zip(streams, states, strict=True):
        stream.set_state(state)
    return result


def map_across_ranks[Result](
    compute: Callable[[range], Iterable[Result]], count: int
) -> Iterator[Result]:
    """A result for each of `count` items, in order. Each rank computes a strided subset."""
    if (group := get_process_group()).size == 1:
        yield from compute(range(count))
        return

    def iterate_results() -> Iterator[Result]:
        yield from compute(range(group.rank, count, group.size))

    local_results = iterate_results()
    for start in range(0, count, group.size):
        sources = range(min(group.size, count - start))
        outcomes = list[Any]()
        try:
            if group.rank in sources:
                group.send_outcome(partial(next, local_results), outcomes.append)
        finally:
            outcomes = [
                _broadcast_object(group, source, outcomes and outcomes[0]) for source in sources
            ]
        yield from map(group.receive_outcome, outcomes)


def gather_first_error(group: ProcessGroup, local_error: Exception | None) -> Exception:
    """The error of the lowest rank that has one."""
    described = [
        _broadcast_object(group, source, local_error and serialize_error(local_error))
        for source in range(group.size)
    ]
    return restore_error(*next(description for description in described if description))


def require_same_inputs(inputs: Mapping[str, Any]) -> None:
    """Ranks with different inputs would pool their work into a wrong result."""
    if (group := get_process_group()).size == 1:
        return
    fingerprints = {name: compute_fingerprint(value) for name, value in inputs.items()}
    others = [_broadcast_object(group, source, fingerprints) for source in range(group.size)]
    if differing := {
        name for other in others for name in other if other[name] != fingerprints.get(name)
    }:
        raise ValueError(_INPUTS_DIFFER.format(", ".join(sorted(differing))))


def require_same_code(subject: str, compute: Callable[[], Tensor]) -> None:
    """A user's code has no fingerprint, so its results are compared, unless they are random."""
    if (group := get_process_group()).size == 1:
        return
    local_outputs = [compute().detach().cpu() for _ in range(2)]
    results = [_broadcast_object(group, source, local_outputs) for source in range(group.size)]
    if all(is_close(*pair) for pair in results) and not all(
        is_close(results[0][0], first_output) for first_output, _ in results
    ):
        raise ValueError(_INPUTS_DIFFER.format(subject))


def _run_on_rank[Result](group: ProcessGroup, source: int, compute: Callable[[], Result]) -> Result:
    if group.rank == source:
        return group.send_outcome(compute, partial(_broadcast_object, group, source))
    return group.receive_outcome(_broadcast_object(group, source, None))


def _broadcast_object(group: ProcessGroup, source: int, value: Any) -> Any:
    """The `value` of rank `source`."""
    if group.rank == source:
        tensors: dict[str, Tensor | ChunkedTensor] = {}
        tree = json.dumps(encode_value(value, "value", tensors))
        parts = {name: _to_contiguous(part) for name, part in tensors.items()}
        message = _as_byte_tensor(save(parts | {_TREE: _as_byte_tensor(tree.encode())}))
        group.broadcast_tensor(torch.tensor(len(message)), source)
        group.broadcast_tensor(message, source)
        return value
    length = int(group.broadcast_tensor(torch.tensor(0), source))
    parts = load(
        group.broadcast_tensor(torch.empty(length, dtype=torch.uint8), source).numpy().tobytes()
    )

    def read_chunked_tensor(name: str) -> ChunkedTensor:
        return ChunkedTensor(tuple(parts[name].shape), parts[name].dtype, lambda: [parts[name]])

    decode = Decoder(parts.__getitem__, read_chunked_tensor, in_place=True)
    return decode(json.loads(parts[_TREE].numpy().tobytes()))


def _to_contiguous(part: Tensor | ChunkedTensor) -> Tensor:
    tensor = torch.cat(list(part.make_chunks())) if isinstance(part, ChunkedTensor) else part
    return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)


def _as_byte_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
