"""Validation and defaults of the options of `train_prior`."""

from dataclasses import dataclass

import torch

from ..geometry import FieldSpec
from ..runtime.limits import check_batch_values
from ..runtime.validation import validate_choice
from ..training.options import resolve_integer, resolve_learning_rate, validate_latent_dim
from . import hyperparameters
from .diffusion import hyperparameters as diffusion_hyperparameters

DEFAULT_LEARNING_RATES = {
    "wasserstein": hyperparameters.GAN_LEARNING_RATE,
    "variational": hyperparameters.VAE_LEARNING_RATE,
    "diffusion": diffusion_hyperparameters.LEARNING_RATE,
}


@dataclass(frozen=True)
class TrainingOptions:
    """The validated arguments of `train_prior`. Only `latent_dim` has its default still to set."""

    objective: str
    latent_dim: int | None
    width: int
    batch_size: int
    learning_rate: float
    critic_steps: int


def validate_options(
    field_spec: FieldSpec,
    device: torch.device,
    *,
    objective: str,
    latent_dim: int | None,
    width: int | None,
    batch_size: int | None,
    learning_rate: float | None,
    critic_steps: int | None,
) -> TrainingOptions:
    validate_choice(objective, "objective", tuple(DEFAULT_LEARNING_RATES))
    if objective == "variational" and not field_spec.is_grid:
        raise ValueError(
            "objective='variational' takes (n, H, W) fields. Leave it out for vectors."
        )
    if objective != "wasserstein" and critic_steps is not None:
        raise ValueError(f"objective={objective!r} has no critic. Leave out critic_steps.")
    if objective == "diffusion" and latent_dim is not None:
        raise ValueError("objective='diffusion' has a latent for each entry. Leave out latent_dim.")
    is_cpu = device.type == "cpu"
    default_width = hyperparameters.CPU_WIDTH if is_cpu else hyperparameters.GPU_WIDTH
    default_batch_size = hyperparameters.BATCH_SIZE
    default_critic_steps = hyperparameters.VECTOR_CRITIC_STEPS
    if field_spec.is_grid:
        default_critic_steps = hyperparameters.GRID_CRITIC_STEPS
        if is_cpu and objective == "diffusion":
            default_batch_size = diffusion_hyperparameters.CPU_GRID_BATCH_SIZE
        elif is_cpu:
            default_batch_size = hyperparameters.CPU_GRID_BATCH_SIZE
    options = TrainingOptions(
        objective=objective,
        latent_dim=validate_latent_dim(latent_dim),
        width=resolve_integer(width, "width", default_width),
        batch_size=resolve_integer(batch_size, "batch_size", default_batch_size),
        learning_rate=resolve_learning_rate(learning_rate, DEFAULT_LEARNING_RATES[objective]),
        critic_steps=resolve_integer(critic_steps, "critic_steps", default_critic_steps),
    )
    check_batch_values(options.batch_size, field_spec.value_count)
    return options
