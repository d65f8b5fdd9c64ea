"""Solve the forward model for a set of examples, within a time budget and with checkpoints."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..problem.inverse_problem import InverseProblem
from ..runtime.budget import Budget
from ..runtime.chunking import get_chunk_size, subsample_evenly
from ..runtime.distributed import get_process_group
from ..runtime.validation import check_size, find_finite_rows
from ..storage.checkpoint import Checkpoint
from ..storage.collectives import map_across_ranks

#: The fraction of the time budget after which no further batch is solved.
SOLVE_TIME_FRACTION = 0.5
MIN_BATCH_SIZE = 16
#: Past this fraction of failed solves in a checkpoint, repeating them may restart the training.
OUTAGE_FRACTION = 0.1
#: The checkpoint entry ``(predictions, is_solved, is_finished)``.
ENTRY_NAME = "solves"


def solve_examples(
    problem: InverseProblem,
    examples: Tensor,
    is_requested: Tensor,
    budget: Budget,
    checkpoint: Checkpoint,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """Return the predictions for ``(n, *shape)`` examples, and an ``(n,)`` mask of the solved ones.

    Each example in the mask `is_requested` is solved once, if the budget allows. The order is a
    golden-ratio sequence, so that any prefix of it covers a sorted list evenly. A resumed run
    repeats the solves that failed, since their cause may have been a simulator outage.
    """
    order = (torch.arange(len(examples), dtype=torch.float64) * (5**0.5 - 1) / 2).frac().argsort()
    order = order[is_requested[order]] if is_requested.any() else order[:1]
    rank_count = get_process_group().size
    solve_batch = partial(_solve_batch, problem, examples, device)

    def verify_model(probed_problem: InverseProblem) -> None:
        field = examples[order[0]].to(device)
        checkpoint.verify_outputs(
            "model or noise", lambda: probed_problem.compute_reference_output(field)
        )

    # A new automatic checkpoint takes its probe from the first batch, which costs no solve.
    is_verified = bool(checkpoint) or checkpoint.is_resumed or rank_count > 1
    if is_verified:
        verify_model(problem)
    predictions, is_solved, is_finished = _restore_solves(checkpoint, len(examples), solve_batch)
    pending = order[:0] if is_finished else order[~is_solved[order]]
    solved_count = int(is_solved.sum())
    max_batch_size = get_chunk_size(examples[0].numel(), device)
    with checkpoint.save_on_interrupt():
        while len(pending):
            if solved_count and budget.has_elapsed(SOLVE_TIME_FRACTION * budget.seconds):
                break
            batch_size = max(MIN_BATCH_SIZE, min(solved_count // 4, max_batch_size))
            indices, pending = pending.tensor_split([batch_size * rank_count])
            batch_predictions = solve_batch(indices)
            if predictions is None:
                output_shape = tuple(batch_predictions.shape[1:])
                check_size((len(examples), *output_shape), "The examples' predictions")
                problem.nominal_noise.check(output_shape)
                predictions = batch_predictions.new_zeros(len(examples), *output_shape)
                if not is_verified:
                    cached_model = partial(_get_first_row, batch_predictions)
                    verify_model(InverseProblem(cached_model, problem.noise))
            predictions[indices] = batch_predictions
            is_solved = is_solved.index_fill(0, indices, True)
            solved_count += len(indices)
            checkpoint.save_entry(ENTRY_NAME, (predictions, is_solved, False))
        # A resumed run must train on the same examples, even if it has time to solve more.
        checkpoint.save_entry(ENTRY_NAME, (predictions, is_solved, True))
    assert predictions is not None
    return predictions, is_solved


def _solve_batch(
    problem: InverseProblem, examples: Tensor, device: torch.device, indices: Tensor
) -> Tensor:
    """The predictions for ``examples[indices]`` on the CPU. Each rank solves one shard."""
    shards = examples[indices].split(-(-len(indices) // get_process_group().size))

    @torch.no_grad()
    def solve_shards(shard_indices: range) -> list[Tensor]:
        return [problem.predict(shards[index].to(device)).cpu() for index in shard_indices]

    return torch.cat(list(map_across_ranks(solve_shards, len(shards))))


def _restore_solves(
    checkpoint: Checkpoint, example_count: int, solve_batch: Callable[[Tensor], Tensor]
) -> tuple[Tensor | None, Tensor, bool]:
    """The checkpoint's entry, with failed solves marked unsolved unless training depends on it."""
    entry = checkpoint.load_entry(ENTRY_NAME)
    if entry is None:
        return None, torch.zeros(example_count, dtype=torch.bool), False
    predictions, is_solved, is_finished = entry
    failed_indices = (is_solved & ~find_finite_rows(predictions)).nonzero()[:, 0]
    has_training_state = checkpoint.has_entries_after(ENTRY_NAME)
    is_outage = len(failed_indices) > OUTAGE_FRACTION * int(is_solved.sum())
    if is_outage and has_training_state:
        # The training state is discarded only if a retry shows that the failures were transient.
        retried_predictions = solve_batch(subsample_evenly(failed_indices, MIN_BATCH_SIZE))
        is_outage = bool(find_finite_rows(retried_predictions).any())
    if is_outage:
        checkpoint.restart_after(ENTRY_NAME)
    if is_outage or (len(failed_indices) and not has_training_state):
        return predictions, is_solved.index_fill(0, failed_indices, False), False
    return predictions, is_solved, is_finished


def _get_first_row(predictions: Tensor, fields: Tensor) -> Tensor:
    return predictions[:1]
