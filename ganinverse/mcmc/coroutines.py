"""Algorithms as coroutines that suspend at each density evaluation.

A kernel or an optimizer is an ``async def`` that awaits `LogDensity.evaluate`. There is no event
loop and no thread. `run_coroutine` answers each request at once; a batching driver can instead
collect the requests of several independent runs and answer them with one call of the model.

A context manager with global state, such as `torch.no_grad`, must not span an ``await``, since
other runs execute in between.
"""

from collections.abc import Callable, Coroutine, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from torch import Tensor

#: Maps ``(n, d)`` positions to ``(n,)`` log densities and their ``(n, d)`` gradients.
type ValueAndGradientFunction = Callable[[Tensor], tuple[Tensor, ...]]


@dataclass(slots=True)
class EvaluationRequest:
    """Awaiting it suspends the coroutine until the driver sends ``function(position)``."""

    function: ValueAndGradientFunction
    position: Tensor

    def __await__(self) -> Generator[EvaluationRequest, tuple[Tensor, ...], tuple[Tensor, ...]]:
        return (yield self)


def run_coroutine[Result](coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Run `coroutine` to its end, evaluating each of its requests separately."""
    response = None
    with closing(coroutine):
        while True:
            try:
                request = coroutine.send(response)
            except StopIteration as stop:
                result: Result = stop.value
                return result
            response = request.function(request.position)
