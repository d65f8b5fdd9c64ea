"""Validation of the arguments that the exports, the plots and the report share."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from ..calibration.metrics import Calibration
from ..posterior.result import Posterior
from ..runtime.validation import Array, as_finite, validate_choice


class Labels(NamedTuple):
    """The user's names and units, each empty if it was not given."""

    field: str = ""
    measurement: str = ""
    length: str = ""


def as_labels(labels: Mapping[str, str] | None) -> Labels:
    if not isinstance(labels, Mapping | None):
        raise ValueError(
            f"labels must be a mapping such as {{'length': 'm'}}, not {labels!r:.100}."
        )
    for key, text in (labels or {}).items():
        validate_choice(key, "A key of labels", Labels._fields)
        if not isinstance(text, str):
            raise ValueError(f"labels[{key!r}] must be text, not {text!r:.100}.")
    return Labels(**(labels or {}))


def validate_posterior(posterior: Posterior, function_name: str) -> None:
    if not isinstance(posterior, Posterior):
        raise ValueError(
            f"{function_name} takes one Posterior, not a {type(posterior).__name__}. For several "
            "measurements, call it once for each."
        )


def validate_calibration(calibration: Calibration | None, *, optional: bool = True) -> None:
    if not isinstance(calibration, Calibration) and not (optional and calibration is None):
        raise ValueError(
            f"calibration must come from calibrate, not be a {type(calibration).__name__}."
        )


def validate_comparable(posterior: Posterior, other: Posterior, name: str) -> None:
    """Raise unless the argument `name` has the field shape and the measurement of `posterior`."""
    shape = tuple(posterior.mean.shape)
    if not isinstance(other, Posterior) or other.mean.shape != shape:
        raise ValueError(
            f"{name} must be a Posterior over fields of shape {shape}, but is {other!r:.100}."
        )
    expected = posterior.measurement.double()
    actual = other.measurement.double()
    if (
        expected.shape != actual.shape
        or not expected.isclose(actual, rtol=1e-5, atol=0, equal_nan=True).all()
    ):
        raise ValueError(f"{name} must be a posterior for the same measurement, but is not.")


def as_field(values: Array, posterior: Posterior, name: str) -> Tensor:
    """Convert the argument `name` to a finite tensor with the field shape of `posterior`."""
    field = as_finite(values, name)
    if field.shape != posterior.mean.shape:
        raise ValueError(
            f"{name} must have the field's shape {tuple(posterior.mean.shape)}, but has shape "
            f"{tuple(field.shape)}."
        )
    return field


def as_truth(truth: Array, posterior: Posterior) -> Tensor | None:
    return None if truth is None else as_field(truth, posterior, "truth")
