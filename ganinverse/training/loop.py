"""The training loop: learning-rate schedule, weight averaging, validation and checkpoints."""

import copy
import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..runtime.budget import Budget
from ..runtime.devices import has_fast_bfloat16, use_deterministic_cudnn
from ..runtime.distributed import get_process_group
from ..runtime.messages import warn_caller
from ..runtime.progress import create_progress_bar
from ..runtime.rng import reset_seed
from ..storage.checkpoint import Checkpoint
from ..storage.schema import register_checkpoint_type
from .objective import Objective
from .record import TrainingRecord
from .trainer import Trainer

# The constants of this module are heuristic.
#: The learning rate rises linearly over this many steps, and falls linearly to zero over the second
#: half of the budget.
WARMUP_STEPS = 20
#: The moving average spans about the last 1 / EMA_DIVISOR of the steps so far.
EMA_DIVISOR = 20
#: The fraction of the budget between validations. A small training set can be overfitted much
#: sooner, so validation also runs at geometrically spaced steps from `FIRST_VALIDATION_STEP` on.
VALIDATION_INTERVAL = 1 / 16
FIRST_VALIDATION_STEP = 50
#: The minimum ratio of the time between two validations to the duration of one validation.
MIN_VALIDATION_INTERVAL_RATIO = 15


@dataclass(frozen=True)
class TrainingConfig:
    """Which weights `train_model` returns, and when it stops early.

    Attributes:
        use_ema: Return the exponential moving average of the weights at the best validation score.
            Otherwise return the last weights.
        score_tolerance: Later weights are selected if their score is below the best score plus
            this value.
        early_stopping_steps: After this many steps, training stops once the best step lies in the
            first quarter of the steps so far.
    """

    use_ema: bool = True
    score_tolerance: float = 0.0
    early_stopping_steps: float = math.inf


@register_checkpoint_type
@dataclass
class TrainingState:
    """The state of the loop, apart from the weights and the optimizers.

    Attributes:
        start_fraction: The fraction of the budget that was used before the first step.
        validated_fraction: The fraction that was used at the end of the latest validation.
        validation_seconds, step_seconds: The duration of the latest validation and step.
    """

    record: TrainingRecord
    best_score: float = math.inf
    start_fraction: float = 0.0
    validated_fraction: float = 0.0
    next_validation_step: int = FIRST_VALIDATION_STEP
    validation_seconds: float = 0.0
    step_seconds: float = 0.0
    is_finished: bool = False


@use_deterministic_cudnn()
def train_model[Model: nn.Module](
    objective: Objective[Model],
    validation_metric: Callable[[Model], float],
    config: TrainingConfig,
    budget: Budget,
    *,
    checkpoint: Checkpoint,
    rng: torch.Generator,
    progress: bool | None = None,
    reserved_validations: float = 0.0,
) -> tuple[Model, TrainingRecord]:
    """Return a frozen copy of `objective.model` with the selected weights, and the run's record.

    Args:
        validation_metric: A deterministic score on the validation set. Lower is better.
        progress: Whether to show a progress bar; by default only on a terminal.
        reserved_validations: The time to reserve for the caller after training, as a multiple of
            the duration of one validation.
    """
    loop = _TrainingLoop(objective, validation_metric, config, budget, checkpoint, rng)
    loop.restore_or_initialize()
    loop.run_steps(progress, reserved_validations)
    record = loop.state.record
    if record.steps == 0 and not record.warnings:
        record.warnings.append(
            "The time limit was reached before the first training step. Increase minutes."
        )
    for message in record.warnings:
        warn_caller(message)
    get_process_group().broadcast_weights(loop.best_model)
    record.seconds = budget.get_elapsed_seconds()
    return loop.best_model, record


class _TrainingLoop[Model: nn.Module]:
    """One run of `train_model`."""

    def __init__(
        self,
        objective: Objective[Model],
        validation_metric: Callable[[Model], float],
        config: TrainingConfig,
        budget: Budget,
        checkpoint: Checkpoint,
        rng: torch.Generator,
    ) -> None:
        self.validation_metric = validation_metric
        self.config = config
        self.budget = budget
        self.checkpoint = checkpoint.create_scope("training", rng)
        self.rng = rng
        self.process_group = get_process_group()
        is_convolutional = any(isinstance(layer, nn.Conv2d) for layer in objective.model.modules())
        use_bfloat16 = is_convolutional and has_fast_bfloat16(rng.device)
        self.state = TrainingState(TrainingRecord(checkpoint.seed, use_bfloat16))

        modules = [optimizer.module for optimizer in objective.optimizer_configs.values()]
        self.process_group.broadcast_weights(*modules)
        self.trainer = Trainer(objective, rng, use_bfloat16=use_bfloat16)
        self.ema_model = copy.deepcopy(objective.model).requires_grad_(False).eval()
        self.best_model = copy.deepcopy(self.ema_model)
        self.weights: list[Tensor] = list(objective.model.parameters())
        self.ema_weights: list[Tensor] = list(self.ema_model.parameters())
        self.saved_components: list[nn.Module | torch.optim.Optimizer] = [
            *modules,
            self.ema_model,
            self.best_model,
            *self.trainer.optimizers.values(),
        ]

    def restore_or_initialize(self) -> None:
        """Load the checkpoint's state if it has one, and otherwise score the initial weights."""
        entry = self.checkpoint.load_entry("state")
        if entry is None:
            self._validate_weights()
            self.state.start_fraction = self.state.validated_fraction
            return
        self.state, state_dicts = copy.deepcopy(entry)
        with self.checkpoint.report_invalid_entries():
            for component, state_dict in zip(self.saved_components, state_dicts, strict=True):
                component.load_state_dict(state_dict)

    def run_steps(self, progress: bool | None, reserved_validations: float) -> None:
        """Train until the budget is used, early stopping applies or a loss is not finite."""
        state = self.state
        record = state.record
        with (
            create_progress_bar("Training", 1.0, progress) as progress_bar,
            self.checkpoint.save_on_interrupt(),
            self.checkpoint.defer_interrupts(),
            closing(self.trainer),
        ):
            while not state.is_finished:
                if self.checkpoint.is_due:
                    self._save_state()
                # Time for one more step, the final validation and the caller's work, with margins.
                reserved_seconds = (1.3 + reserved_validations) * state.validation_seconds
                reserved_seconds += 1.5 * state.step_seconds
                used_fraction = self.budget.get_used_fraction(record.steps, reserved_seconds)
                if used_fraction >= 1:
                    break
                if self._is_validation_due(used_fraction):
                    self._validate_weights(reserved_seconds)
                    early_stopping_limit = max(
                        self.config.early_stopping_steps, 4 * record.best_step
                    )
                    state.is_finished = record.steps > early_stopping_limit
                    state.next_validation_step = 3 * record.steps // 2 + 25
                    status = f"step {record.steps}, best score {state.best_score:.4g}"
                    progress_bar.set_postfix_str(status, refresh=False)
                else:
                    self._run_step(used_fraction)
                    state.is_finished = record.diverged
                    progress_bar.update(max(used_fraction - progress_bar.n, 0))
            if record.steps not in record.scores:
                self._validate_weights()
            state.is_finished = True
            self._save_state()
            progress_bar.update(1 - progress_bar.n)

    def _run_step(self, used_fraction: float) -> None:
        state = self.state
        record = state.record
        start_time = self.budget.get_elapsed_seconds()
        if self.process_group.size > 1:
            # Seeding by step gives each rank its own stream, which a checkpoint need not store.
            purpose = f"step {record.steps} of rank {self.process_group.rank}"
            reset_seed(self.rng, self.checkpoint.seed, purpose)
        training_fraction = (used_fraction - state.start_fraction) / (1 - state.start_fraction)
        learning_rate_factor = min(1.0, 2 * (1 - used_fraction), (record.steps + 1) / WARMUP_STEPS)
        if not self.trainer.step(training_fraction, learning_rate_factor):
            record.diverged = True
            record.warnings.append(
                f"Training stopped at step {record.steps + 1}, where a loss or its gradient was "
                "not finite. The weights of an earlier step are returned. Check the examples for "
                "extreme values, or decrease learning_rate."
            )
            return
        record.steps += 1
        state.step_seconds = self.budget.get_elapsed_seconds() - start_time
        self._update_ema()

    @torch.no_grad()
    def _update_ema(self) -> None:
        ema_rate = EMA_DIVISOR / (self.state.record.steps + EMA_DIVISOR - 1)
        update_rate = ema_rate if self.config.use_ema else 1.0
        torch._foreach_lerp_(self.ema_weights, self.weights, update_rate)

    def _is_validation_due(self, used_fraction: float) -> bool:
        state = self.state
        interval = used_fraction - state.validated_fraction
        is_due = state.record.steps >= state.next_validation_step or interval >= VALIDATION_INTERVAL
        min_interval = (
            MIN_VALIDATION_INTERVAL_RATIO * state.validation_seconds / self.budget.seconds
        )
        return is_due and interval > min_interval

    def _validate_weights(self, reserved_seconds: float = 0.0) -> None:
        """Score `ema_model`, and copy it to `best_model` if `config` selects it."""
        state = self.state
        record = state.record
        start_time = self.budget.get_elapsed_seconds()
        with torch.no_grad(), self.trainer.autocast:
            score = self.process_group.broadcast_scalar(self.validation_metric(self.ema_model))
        record.scores[record.steps] = score
        if score < state.best_score + self.config.score_tolerance or not self.config.use_ema:
            state.best_score = min(score, state.best_score)
            record.best_step = record.steps
            self.best_model.load_state_dict(self.ema_model.state_dict())
        state.validation_seconds = self.budget.get_elapsed_seconds() - start_time
        state.validated_fraction = self.budget.get_used_fraction(record.steps, reserved_seconds)

    def _save_state(self) -> None:
        state_dicts = [component.state_dict() for component in self.saved_components]
        self.checkpoint.save_entry("state", copy.deepcopy((self.state, state_dicts)))
