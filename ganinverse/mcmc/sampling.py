"""`mcmc.sample`: warm-up and sampling of a user's density, with an automatic checkpoint.

It is the only module of the package that uses checkpoints, budgets or ranks.
"""

import itertools
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from ..runtime.budget import Budget, convert_minutes
from ..runtime.devices import Device, disable_reduced_precision, resolve_device
from ..runtime.distributed import get_process_group
from ..runtime.progress import create_progress_bar
from ..runtime.rng import make_rng, resolve_seed
from ..runtime.validation import (
    Array,
    find_first_index,
    validate_choice,
    validate_integer,
    validate_probability,
)
from ..storage.checkpoint import Checkpoint
from ..storage.recovery import make_resumable
from . import hmc, nuts
from .adaptation import run_warm_up
from .base import (
    ChainState,
    Kernel,
    KernelParameters,
    LogDensity,
    LogDensityFunction,
    TransitionInfo,
    as_positions,
)
from .chains import ChainBuffer, Chains
from .coroutines import run_coroutine
from .lbfgs import best_starts
from .runner import run_block

KERNELS: dict[str, Kernel] = {"hmc": hmc.step, "nuts": nuts.step}
#: 4 GiB of float64 draws.
MAX_STORED_VALUES = 2**29
#: Limits on the warm-up transitions in a checkpoint: their position values, and their number.
MAX_RECORDED_VALUES = 2**25
MAX_RECORDED_TRANSITIONS = 5000
#: The fractions of the time limit at which the optimization and the warm-up end. Heuristic.
OPTIMIZATION_TIME_FRACTION = 0.2
WARM_UP_FRACTION = 0.5
#: The distance from the initial positions at which a resumed call compares the density.
PROBE_OFFSET = 1e-3


@make_resumable
@disable_reduced_precision()
def sample(
    log_density: LogDensityFunction,
    initial: Array,
    *,
    draws: int = 1000,
    warmup: int = 500,
    seed: int | None = None,
    kernel: Literal["hmc", "nuts"] = "hmc",
    optimize: bool = False,
    target_acceptance: float = 0.85,
    max_steps: int = 1023,
    minutes: float | None = None,
    device: Device = None,
    progress: bool | None = None,
) -> Chains:
    """Sample a differentiable density, with all chains in one batch.

    Args:
        log_density: Maps ``(n, d)`` to ``(n,)`` up to a constant, each row independently. It
            receives float64 if it accepts that. NaN or -inf rejects a point.
        initial: ``(chains, d)`` initial positions. The draws have their dtype.
        draws: The number of draws of each chain.
        warmup: Iterations for each chain that adapt the kernel and are discarded.
        seed: Makes the run reproducible, unless `minutes` ends it.
        kernel: HMC shares one trajectory length among the chains, which suits a batch. NUTS
            chooses one for each transition.
        optimize: Start from the optima that `best_starts` finds from `initial`. Unsuitable for
            densities without a mode, such as a centered hierarchical model's.
        target_acceptance: Higher values give smaller steps.
        max_steps: The most leapfrog steps in one transition.
        minutes: A time limit, of which warm-up may take half.
        device: By default the GPU if there is one.
        progress: Show a progress bar; by default only on a terminal.
    """
    budget = Budget(seconds=convert_minutes(minutes))
    validate_choice(kernel, "kernel", tuple(KERNELS))
    draws = validate_integer(draws, "draws")
    warmup = validate_integer(warmup, "warmup", minimum=0)
    positions = as_positions(initial).to(resolve_device(device))
    check_storage(len(positions), draws, positions.shape[1])
    target_acceptance = validate_probability(target_acceptance, "target_acceptance")
    max_steps = validate_integer(max_steps, "max_steps")
    settings = [draws, warmup, kernel, optimize, target_acceptance, max_steps, minutes]
    # Ranks do not divide this call's work and may each have other chains, so they get no file.
    is_single_process = get_process_group().size == 1
    checkpoint = (
        Checkpoint.open_file(None, seed, {"initial": positions, "settings": settings})
        if is_single_process
        else Checkpoint(resolve_seed(seed))
    )
    budget.include_resumed_time(checkpoint)
    rng = make_rng(checkpoint.seed, "mcmc", positions.device)
    density = LogDensity.from_function(log_density)
    starts = positions
    if optimize:
        deadline = budget.reserve_time(fraction=1 - OPTIMIZATION_TIME_FRACTION).deadline
        starts = best_starts(density, positions, len(positions), deadline=deadline).position
    state = run_coroutine(density.evaluate(starts.double()))
    if (is_invalid := state.log_density.isinf()).any():
        raise ValueError(
            "log_density or its gradient is not finite where chain "
            f"{find_first_index(is_invalid)[0]} starts. Start every chain where the density is "
            "positive."
        )

    if is_single_process:
        checkpoint.verify_outputs("log_density", partial(_probe_density, density, state.position))
    checkpoint = checkpoint.create_scope("chains", rng, density)
    checkpoint = checkpoint.add_condition(density.is_operational)
    with create_progress_bar("Sampling", warmup + draws, progress) as bar:
        adapt_kernel = partial(
            run_warm_up,
            record_transitions(
                KERNELS[kernel], checkpoint.create_scope("warm-up"), positions.numel()
            ),
            density,
            state,
            iteration_count=warmup,
            target_acceptance=target_acceptance,
            max_steps=max_steps,
            rng=rng,
            should_stop=partial(budget.has_elapsed, WARM_UP_FRACTION * budget.seconds),
            on_transition=bar.update,
        )
        state, parameters = run_coroutine(checkpoint.load_or_await("warm-up", adapt_kernel))
        buffer = load_buffer(checkpoint, "draws") or ChainBuffer(
            state, parameters, draws, positions.dtype
        )

        def save_progress() -> None:
            checkpoint.save_entry("draws", buffer.to_snapshot())
            bar.update()

        run_coroutine(
            run_block(
                KERNELS[kernel],
                density,
                buffer,
                rng,
                draws,
                should_stop=budget.is_past_deadline,
                on_transition=save_progress,
            )
        )
    return buffer.to_chains(density)


def check_storage(chain_count: int, draw_count: int, dimension: int) -> None:
    """Refuse a request for more than `MAX_STORED_VALUES` values."""
    if chain_count * draw_count * dimension > MAX_STORED_VALUES:
        raise ValueError(
            f"{chain_count} chains of {draw_count} draws in {dimension} dimensions are past the "
            f"limit of {MAX_STORED_VALUES:,} stored values. Ask for fewer draws or chains."
        )


def load_buffer(checkpoint: Checkpoint, name: str) -> ChainBuffer | None:
    """The buffer whose snapshot is the entry `name`, if there is one."""
    if (snapshot := checkpoint.load_entry(name)) is None:
        return None
    with checkpoint.report_invalid_entries():
        return ChainBuffer.from_snapshot(snapshot)


def record_transitions(kernel: Kernel, checkpoint: Checkpoint, value_count: int) -> Kernel:
    """`kernel` with its results saved, so that a resumed warm-up replays them without evaluations.

    Args:
        value_count: The number of values in the positions of all chains.
    """
    indices = itertools.count()
    max_count = min(MAX_RECORDED_VALUES // value_count, MAX_RECORDED_TRANSITIONS)

    async def step(
        density: LogDensity, state: ChainState, parameters: KernelParameters, rng: torch.Generator
    ) -> tuple[ChainState, TransitionInfo]:
        run_transition = partial(kernel, density, state, parameters, rng)
        if (index := next(indices)) < max_count:
            return await checkpoint.load_or_await(str(index), run_transition)
        return await run_transition()

    return step


def _probe_density(density: LogDensity, starts: Tensor) -> Tensor:
    """Values and gradients near `starts`, which are often at a mode that many densities share."""
    rng = make_rng(0, "probe", starts.device)
    offsets = torch.rand(starts.shape, generator=rng, dtype=starts.dtype, device=starts.device)
    values, gradients = density.function(starts + PROBE_OFFSET * offsets)
    # In separate rows, so that a large additive constant does not set the gradient's tolerance.
    return torch.cat([values.double()[:, None].expand_as(gradients), gradients.double()])
