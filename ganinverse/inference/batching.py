"""Evaluate the densities of several measurements with one call of the prior and the model.

Each measurement's sampler is a coroutine (see `mcmc.coroutines`), with its own method, adaptation
and stopping rule. `run_batched` advances all of them to their next evaluation, and answers these
requests as one batch.
"""

import math
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..mcmc.coroutines import EvaluationRequest
from ..priors import Prior
from ..problem.inverse_problem import InverseProblem
from ..runtime.chunking import get_chunk_size, split_chunks
from ..runtime.cuda_graphs import CudaGraphFunction


class BatchableDensity(Protocol):
    """A log density in two stages. Those with the same prior and problem share the first."""

    prior: Prior
    problem: InverseProblem
    differentiable: bool

    def predict(self, position: Tensor) -> Tensor: ...

    def compute_log_density(self, position: Tensor, prediction: Tensor) -> Tensor: ...


class _Query(NamedTuple):
    """Positions of a density, to which `fixed_coordinate` is appended unless it is None."""

    density: BatchableDensity
    position: Tensor
    fixed_coordinate: float | None


class BatchableFunction:
    """The values and gradients of `density`, in a form that `run_batched` can merge with others.

    Args:
        fixed_coordinate: If given, the value of the density's last coordinate, which the function's
            positions and gradients then lack.
    """

    def __init__(self, density: BatchableDensity, fixed_coordinate: float | None = None) -> None:
        self.density = density
        self.fixed_coordinate = fixed_coordinate
        self._evaluate_alone = CudaGraphFunction(
            lambda position: _evaluate_queries([_Query(density, position, fixed_coordinate)])[0]
        )

    def __call__(self, position: Tensor) -> tuple[Tensor, ...]:
        return self._evaluate_alone(position)


@torch.no_grad()
def run_batched[Result](coroutines: Sequence[Coroutine[Any, Any, Result]]) -> list[Result]:
    """The results of `coroutines`, each of whose requests must hold a `BatchableFunction`.

    An error in one coroutine or in the model closes them all.
    """
    results: dict[int, Result] = {}
    responses: dict[int, tuple[Tensor, ...] | None] = dict.fromkeys(range(len(coroutines)))
    with ExitStack() as stack:
        for coroutine in coroutines:
            stack.callback(coroutine.close)
        while responses:
            requests: dict[int, EvaluationRequest] = {}
            for index, response in responses.items():
                try:
                    requests[index] = coroutines[index].send(response)
                except StopIteration as stop:
                    results[index] = stop.value
            responses = dict(
                zip(requests, _evaluate_requests(list(requests.values())), strict=True)
            )
    return [results[index] for index in range(len(coroutines))]


def _evaluate_requests(requests: list[EvaluationRequest]) -> Sequence[tuple[Tensor, ...]]:
    if len(requests) == 1:  # On a GPU, this call replays a CUDA graph.
        return [requests[0].function(requests[0].position)]
    queries = []
    for request in requests:
        function = request.function
        assert isinstance(function, BatchableFunction)
        queries.append(_Query(function.density, request.position, function.fixed_coordinate))
    return _evaluate_queries(queries)


def _evaluate_queries(queries: list[_Query]) -> list[tuple[Tensor, Tensor]]:
    """Each query's ``(n,)`` log densities and their gradients, in the shape of its positions."""
    values: list[list[Tensor]] = [[] for _ in queries]
    gradients: list[list[Tensor]] = [[] for _ in queries]
    for batch in _iterate_batches(queries):
        indices, positions = zip(*batch, strict=True)
        outputs = _evaluate_batch([queries[index].density for index in indices], positions)
        for index, chunk_values, chunk_gradient in zip(indices, *outputs, strict=True):
            values[index].append(chunk_values.detach())
            gradients[index].append(chunk_gradient)
    return [
        (
            _concatenate_chunks(value_chunks),
            _concatenate_chunks(gradient_chunks)[:, : query.position.shape[1]],
        )
        for query, value_chunks, gradient_chunks in zip(queries, values, gradients, strict=True)
    ]


def _evaluate_batch(
    densities: list[BatchableDensity], positions: Sequence[Tensor]
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Each density's values and gradients at its positions, from one forward and backward pass."""
    is_differentiable = densities[0].differentiable
    with torch.set_grad_enabled(is_differentiable):
        leaves = [position.detach().requires_grad_(is_differentiable) for position in positions]
        prediction = densities[0].predict(_concatenate_chunks(leaves))
        # For a single density, a split would only add a copy to the backward pass.
        predictions = [prediction] if len(leaves) == 1 else prediction.split(list(map(len, leaves)))
        values = [
            density.compute_log_density(leaf, rows)
            for density, leaf, rows in zip(densities, leaves, predictions, strict=True)
        ]
        if not is_differentiable:
            return values, [torch.zeros_like(leaf) for leaf in leaves]
        return values, torch.autograd.grad(_concatenate_chunks(values).sum(), leaves)


def _iterate_batches(queries: list[_Query]) -> Iterator[list[tuple[int, Tensor]]]:
    """Pairs of query index and positions, which share prior and problem and fit in one chunk."""
    open_batches: dict[tuple[int, int], list[tuple[int, Tensor]]] = {}
    for index, (density, position, fixed_coordinate) in enumerate(queries):
        if fixed_coordinate is not None:
            position = torch.nn.functional.pad(position, (0, 1), value=fixed_coordinate)
        field_size = math.prod(density.prior.shape)
        capacity = get_chunk_size(field_size, position.device)
        batch = open_batches.setdefault((id(density.prior), id(density.problem)), [])
        for chunk in split_chunks(position, field_size):
            if sum(len(rows) for _, rows in batch) + len(chunk) > capacity:
                yield batch.copy()
                batch.clear()
            batch.append((index, chunk))
    yield from open_batches.values()


def _concatenate_chunks(chunks: list[Tensor]) -> Tensor:
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks)
