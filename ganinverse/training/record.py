"""The record of a training run."""

from dataclasses import dataclass, field

from ..storage.schema import register_type


@register_type("TrainingRecord", "seed bfloat16 steps seconds best_step scores warnings diverged")
@dataclass
class TrainingRecord:
    """The length, validation scores and warnings of a training run.

    Attributes:
        bfloat16: Whether the losses were computed under bfloat16 autocast.
        best_step: The step whose weights were returned.
        scores: The validation score of the averaged weights, by step. Lower is better.
        diverged: Whether training stopped on a non-finite loss or gradient.
    """

    seed: int
    bfloat16: bool
    steps: int = 0
    seconds: float = 0.0
    best_step: int = 0
    scores: dict[int, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    diverged: bool = False

    def describe(self) -> str:
        return (
            f"weights of step {self.best_step:,} of {self.steps:,} "
            f"({self.seconds:.0f} s, seed {self.seed})"
        )
