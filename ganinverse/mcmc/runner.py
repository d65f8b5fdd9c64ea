"""The loop that advances chains with fixed kernel parameters."""

from collections.abc import Callable

import torch

from .base import Kernel, LogDensity
from .chains import ChainBuffer


async def run_block(
    kernel: Kernel,
    density: LogDensity,
    buffer: ChainBuffer,
    rng: torch.Generator,
    transition_count: float,
    *,
    should_stop: Callable[[], bool] = lambda: False,
    on_transition: Callable[[], object] = lambda: None,
) -> None:
    """Advance the chains in `buffer` until each has made `transition_count` transitions in all.

    Budgets and checkpoints belong to the caller, and enter only through the two callbacks.

    Args:
        transition_count: May be infinite, if `should_stop` ends the block.
        should_stop: Called before each transition, except while `buffer` is empty: a result needs
            at least one draw.
        on_transition: Called after each transition is in `buffer`.
    """
    while buffer.transition_count < transition_count:
        if buffer.draw_count > 0 and should_stop():
            break
        buffer.append_transition(*await kernel(density, buffer.state, buffer.parameters, rng))
        on_transition()
