"""Priors: maps from a standard normal latent to a field."""

from .base import LatentPrior, Prior
from .diffusion.prior import DiffusionPrior
from .gaussian import GaussianPrior
from .trained import AugmentedPrior, TrainedPrior

__all__ = [
    "AugmentedPrior",
    "DiffusionPrior",
    "GaussianPrior",
    "LatentPrior",
    "Prior",
    "TrainedPrior",
]
