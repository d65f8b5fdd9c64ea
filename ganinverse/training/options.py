"""Validation of the options that all training functions have."""

from ..runtime.limits import MAX_TRAINED_LATENT_DIM, check_limit
from ..runtime.validation import validate_integer, validate_positive


def resolve_integer[Default: int | None](
    value: int | None, name: str, default: Default
) -> int | Default:
    """Return `default` for None, and otherwise `value` if it is a valid size for option `name`."""
    return default if value is None else validate_integer(value, name)


def resolve_learning_rate[Default: float | None](
    learning_rate: float | None, default: Default
) -> float | Default:
    """Return `default` for None, and otherwise `learning_rate` if it is positive and finite."""
    return default if learning_rate is None else validate_positive(learning_rate, "learning_rate")


def validate_latent_dim(latent_dim: int | None) -> int | None:
    """None stays None, since the default depends on the training data."""
    if latent_dim is None:
        return None
    latent_dim = validate_integer(latent_dim, "latent_dim")
    return check_limit(latent_dim, "latent_dim", MAX_TRAINED_LATENT_DIM)
