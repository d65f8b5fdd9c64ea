"""The interface between a training method and the training loop."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class OptimizerConfig:
    """One optimizer, and the module whose parameters it updates.

    Attributes:
        learning_rate: The peak of the schedule that `train_model` applies.
        betas: Adam's decay rates.
        use_muon: Use `Muon`, which ignores `betas`, in place of Adam.
    """

    module: nn.Module
    learning_rate: float
    betas: tuple[float, float] = (0.9, 0.999)
    use_muon: bool = False


class Objective[Model: nn.Module](Protocol):
    """The networks of a training method, their optimizers and their losses.

    Attributes:
        model: The network that is averaged, validated and returned.
        optimizer_configs: By name. Their modules hold all trained parameters, without overlap.
    """

    model: Model
    optimizer_configs: Mapping[str, OptimizerConfig]

    def select_phase(self, progress: float) -> Hashable:
        """Called before each step, with the fraction of the budget that is used.

        The result is the key of the step's CUDA graph, so it must differ between steps in which
        `compute_losses` runs different operations.
        """
        return None

    def compute_losses(self, rng: torch.Generator) -> Iterator[tuple[str, Tensor]]:
        """Yield an optimizer's name and a scalar loss for each update of one step.

        The trainer applies each update before it requests the next loss. A GAN yields "critic" k
        times and then "generator"; a VAE yields once. A GPU replays the step without calling this
        method, so it must neither change Python state nor synchronize with the device.
        """
