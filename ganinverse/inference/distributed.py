"""Distribute one sampler's chains over ranks.

Rank zero runs the sampler, so that adaptation and diagnostics use all chains. For each evaluation
it broadcasts the positions, and every rank evaluates one shard of them.
"""

from collections.abc import Callable, Coroutine
from typing import Any

import torch
from torch import Tensor

from ..mcmc.base import LogDensity
from ..mcmc.coroutines import run_coroutine
from ..runtime.distributed import ProcessGroup, get_process_group
from ..storage.collectives import gather_first_error, run_on_rank_zero

#: Broadcast in place of the positions' shape, it tells the other ranks that the sampler has ended.
STOP_SHAPE = (0, 0)


async def await_on_rank_zero[Result](compute: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
    """`run_on_rank_zero` for a coroutine. Only a single process batches its requests."""
    if get_process_group().size == 1:
        return await compute()
    return run_on_rank_zero(lambda: run_coroutine(compute()))


async def distribute_chains[Result](
    density: LogDensity,
    sample: Callable[[LogDensity], Coroutine[Any, Any, Result]],
    device: torch.device,
) -> Result:
    """The result of ``sample(density)``, on every rank."""
    if (group := get_process_group()).size == 1:
        return await sample(density)

    def evaluate_on_all_ranks(positions: Tensor) -> tuple[Tensor, Tensor]:
        group.broadcast_tensor(torch.tensor(positions.shape))
        outputs, error = _evaluate_shard(group, density, group.broadcast_tensor(positions), device)
        if error:
            raise error
        return outputs[:, 0].to(device), outputs[:, 1:].to(device)

    def run_sampler() -> Result:
        sharded = LogDensity(evaluate_on_all_ranks, is_differentiable=density.is_differentiable)
        try:
            return run_coroutine(sample(sharded))
        finally:
            group.broadcast_tensor(torch.tensor(STOP_SHAPE))

    if group.rank != 0:
        _run_worker(group, density, device)
    return run_on_rank_zero(run_sampler)


def _run_worker(group: ProcessGroup, density: LogDensity, device: torch.device) -> None:
    """Evaluate this rank's shard of each broadcast batch, until rank zero sends `STOP_SHAPE`."""
    while (shape := tuple(group.broadcast_tensor(torch.tensor(STOP_SHAPE)).tolist())) != STOP_SHAPE:
        positions = group.broadcast_tensor(torch.empty(shape, dtype=torch.float64))
        _evaluate_shard(group, density, positions, device)


def _evaluate_shard(
    group: ProcessGroup, density: LogDensity, positions: Tensor, device: torch.device
) -> tuple[Tensor, Exception | None]:
    """``(n, 1 + d)`` log densities and gradients of all `positions`, and the error of any rank."""
    shard_size = -(-len(positions) // group.size)
    shard = positions[group.rank * shard_size :][:shard_size]
    local_error = None
    # A rank whose model raises an error must still join the gather. It sets the last column.
    outputs = positions.new_zeros(shard_size, 2 + positions.shape[1])
    try:
        if len(shard):
            values, gradient = density.function(shard.to(device))
            outputs[: len(shard), :-1] = torch.cat([values[:, None], gradient], dim=1)
    except Exception as error:
        local_error = error
        outputs[:, -1] = 1
    outputs = group.gather_rows(outputs)
    first_error = gather_first_error(group, local_error) if outputs[:, -1].any() else None
    return outputs[: len(positions), :-1], local_error or first_error
