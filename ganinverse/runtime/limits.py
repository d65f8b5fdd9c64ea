"""Upper limits on sizes, checked before any memory is allocated for them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

#: By parameter name, so that a limit holds in every function, config and saved file.
SIZE_LIMITS = {
    "batch_size": 2**16,
    "budget": 2**63,
    "chains": 2**16,
    "components": 2**22,
    "critic_steps": 1000,
    "depth": 256,
    "draws": 10**8,
    "ess": 10**8,
    "generator_steps": 1000,
    "iterations": 2**63,
    "latent_dim": 2**24,
    "latents": 2**16,
    "max_steps": 2**31,
    "steps": 2**63,
    "warmup": 10**7,
    "width": 4096,
}
MAX_TRAINED_LATENT_DIM = 2**16
MAX_BATCH_VALUES = 2**30
MAX_WEIGHT_COUNT = 2**30

_is_counting_weights = ContextVar("is_counting_weights", default=False)


def check_limit(value: int, name: str, limit: int | None = None) -> int:
    """Return `value` if it is at most `limit`, by default the entry of `SIZE_LIMITS`, if any."""
    limit = SIZE_LIMITS.get(name) if limit is None else limit
    if limit is not None and value > limit:
        raise ValueError(f"{name} is {value:,}, past the limit of {limit:,}. Use a smaller value.")
    return value


def check_batch_values(batch_size: int, row_size: int) -> None:
    if batch_size * row_size > MAX_BATCH_VALUES:
        raise ValueError(
            f"batch_size={batch_size:,} with {row_size:,} values in each example is past the limit "
            f"of {MAX_BATCH_VALUES:,} values in a batch. Use a smaller batch_size."
        )


class _WeightCounter(TorchFunctionMode):
    """Counts the values requested from `torch.empty`, which allocates each layer's weights."""

    def __init__(self, max_count: int, message: str) -> None:
        super().__init__()
        self.remaining_count = max_count
        self.message = message

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.empty and args:
            self.remaining_count -= math.prod(args[0] if isinstance(args[0], tuple) else args)
            if self.remaining_count < 0:
                raise ValueError(self.message)
        return func(*args, **(kwargs or {}))


@contextmanager
def limit_weight_count(max_count: int, message: str) -> Iterator[None]:
    """Raise ValueError(message) before the layers built in this block exceed `max_count` values."""
    token = _is_counting_weights.set(True)
    try:
        with _WeightCounter(max_count, message):
            yield
    finally:
        _is_counting_weights.reset(token)


def check_network_size[**Arguments](
    initialize: Callable[Arguments, None],
) -> Callable[Arguments, None]:
    """Decorate a network's `__init__` with a dry run that enforces `MAX_WEIGHT_COUNT`."""

    @wraps(initialize)
    def initialize_checked(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> None:
        if not _is_counting_weights.get():
            message = (
                f"The {type(arguments[0]).__name__} network would be past the limit of "
                f"{MAX_WEIGHT_COUNT:,} weights. Use a smaller width, depth or latent_dim."
            )
            with torch.device("meta"), limit_weight_count(MAX_WEIGHT_COUNT, message):
                initialize(*arguments, **keywords)
        initialize(*arguments, **keywords)

    return initialize_checked
