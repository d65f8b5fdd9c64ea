"""The tuned constants of `train_amortized`. A constant with no stated basis is heuristic."""

import math
from dataclasses import dataclass, replace

import torch

from ..geometry import FieldSpec

# The terms of `ProperScore`, beside the energy score and the entries' CRPS, which have weight 1.
#: The CRPS along the principal directions of the linear estimate's error.
MAX_SCORED_DIRECTIONS = 128
DIRECTION_SCORE_WEIGHT = 0.3
#: The log-kernel score of vectors. Its resolution is in units of the linear estimate's error.
LOG_KERNEL_WEIGHT = 3
LOG_KERNEL_RESOLUTION = 0.02

#: A CPU learns most in a given time from batches of about this many pixels.
CPU_BATCH_VALUES = 2**16
MIN_BATCH_SIZE = 8
MAX_GRID_BATCH_SIZE = 64
#: The critic's part of a batch has at least this many pairs.
MIN_CRITIC_BATCH_SIZE = 4
#: The regression phase takes this many steps before it uses their rate to predict the total.
RATE_ESTIMATION_STEPS = 10
#: The time that is reserved for the checks after training, as a number of validations.
FINAL_CHECK_VALIDATIONS = 3.0


@dataclass(frozen=True)
class Hyperparameters:
    """The sizes, loss weights and optimizer settings of one run.

    Attributes:
        learning_rate: The generator's.
        draw_count: Draws for each pair of a batch. A proper score needs at least 2.
        critic_weight: The weight of the adversarial loss beside the proper scores. On the
            rectangles of docs/benchmarks.md, 0.1 is as accurate as 0, and gives sharper draws.
        critic_fraction: The fraction of each batch that the critic is evaluated on.
        penalty_fraction: The fraction of those pairs on which the gradient penalty is estimated.
        critic_learning_rate: None for `learning_rate`.
        betas: Adam's, for the critic and, unless `use_muon`, for the generator.
        use_ema: See `TrainingConfig`.
        regression_fraction, regression_epochs: The regression phase ends at this fraction of the
            budget or, to prevent overfitting, after this many epochs. It finds the posterior mean
            in about half the time that the proper scores take.
        min_generative_steps: It also ends while the budget still has this many steps, in which the
            posterior's variance is learned.
    """

    width: int
    batch_size: int
    learning_rate: float
    draw_count: int
    critic_weight: float = 0.1
    critic_fraction: float = 0.25
    penalty_fraction: float = 0.5
    critic_steps: int = 1
    critic_learning_rate: float | None = 1e-3
    betas: tuple[float, float] = (0.5, 0.99)
    use_muon: bool = True
    use_ema: bool = True
    regression_fraction: float = 0.0
    regression_epochs: float = 10.0
    min_generative_steps: int = 400


def get_scored_defaults(field_spec: FieldSpec, device: torch.device) -> Hyperparameters:
    """For objective="scored". `field_spec` is the network's, for which a small grid is a vector."""
    if not field_spec.is_grid:
        return Hyperparameters(width=24, batch_size=256, learning_rate=5e-3, draw_count=8)
    batch_size = MAX_GRID_BATCH_SIZE
    if device.type == "cpu":
        batch_size = min(
            max(CPU_BATCH_VALUES // field_spec.value_count, MIN_BATCH_SIZE), batch_size
        )
    return Hyperparameters(
        width=32, batch_size=batch_size, learning_rate=3e-3, draw_count=2, regression_fraction=0.55
    )


def get_plain_defaults(field_spec: FieldSpec, device: torch.device) -> Hyperparameters:
    """For objective="plain": the published conditional WGAN's optimizer, on the same networks."""
    defaults = get_scored_defaults(field_spec, device)
    return Hyperparameters(
        width=defaults.width,
        batch_size=max(defaults.batch_size // 2, MIN_BATCH_SIZE),
        learning_rate=1e-3,
        draw_count=1,
        critic_weight=1.0,
        critic_fraction=1.0,
        penalty_fraction=1.0,
        critic_steps=4,
        critic_learning_rate=None,
        betas=(0.5, 0.9),
        use_muon=False,
        use_ema=False,
    )


def get_regression_defaults(field_spec: FieldSpec, device: torch.device) -> Hyperparameters:
    """For objective="regression", whose regression phase never ends."""
    return replace(
        get_scored_defaults(field_spec, device),
        regression_fraction=math.inf,
        regression_epochs=math.inf,
        min_generative_steps=0,
    )


DEFAULTS_BY_OBJECTIVE = {
    "scored": get_scored_defaults,
    "plain": get_plain_defaults,
    "regression": get_regression_defaults,
}
