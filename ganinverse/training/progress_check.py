"""Detect a training run that diverged or did not lower its validation score."""

from .record import TrainingRecord

#: The length of the learning rate's warm-up, during which the weights change little.
MIN_STEPS = 20
#: The minimum fraction by which training must lower the validation score.
MIN_IMPROVEMENT = 0.05


def check_training(record: TrainingRecord) -> tuple[str, ...]:
    """A message if training stopped on a non-finite loss or made no progress."""
    if record.diverged:
        return (
            f"Training diverged after step {record.steps:,}, so the network is unfinished. Train "
            "it again with a lower learning_rate.",
        )
    if not record.scores:  # The generator was built without training.
        return ()
    initial_score, best_score = record.scores[0], min(record.scores.values())
    has_improved = initial_score - best_score >= MIN_IMPROVEMENT * abs(initial_score)
    if has_improved and record.best_step >= MIN_STEPS:
        return ()
    return (
        f"The network made no real progress in training: its weights are from step "
        f"{record.best_step:,} (at least {MIN_STEPS} is needed), and the validation score went "
        f"from {initial_score:.3g} to {best_score:.3g} (it must fall by {MIN_IMPROVEMENT:.0%}). "
        "Train for longer, with the default learning_rate.",
    )
