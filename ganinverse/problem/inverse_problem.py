"""A forward model together with its noise."""

import copy
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..runtime.chunking import map_rows
from ..runtime.devices import (
    Device,
    DeviceAdapter,
    disable_reduced_precision,
    get_cached_copy,
    resolve_device,
    use_evaluation_mode,
)
from ..runtime.rng import make_rng
from ..runtime.validation import (
    Array,
    as_finite,
    as_tensor,
    find_finite_rows,
    find_first_index,
)
from ..storage.schema import register_type
from .model_info import ModelInfo, as_shape, inspect_model
from .noise import GaussianNoise, Noise, UnknownLevel, add_corrected_model_error


@register_type("InverseProblem", "model noise input_shape")
class InverseProblem:
    """y = noise(model(field)).

    Args:
        model: Any function from ``(batch, *input_shape)`` to ``(batch, *output_shape)`` that treats
            rows independently, and returns NaN for a row it cannot solve.
        noise: Such as `GaussianNoise`. A `CorrectedModel`'s own error is added to it.
        input_shape: The shape of one field, for a model that has no ``input_shape`` of its own.
    """

    transient_fields = ("_predict_fn", "model_info")
    external_fields = ("model", "noise")

    def __init__(
        self,
        model: Callable[[Tensor], Tensor],
        noise: Noise | UnknownLevel,
        *,
        input_shape: Sequence[int] | None = None,
    ) -> None:
        if not callable(model):
            raise ValueError(f"model must be a module or function, not {model!r}.")
        if not isinstance(noise, Noise | UnknownLevel):
            raise ValueError(
                f"noise must be a model such as GaussianNoise(std=...), not {noise!r}."
            )
        self.model = model
        self.noise = noise
        self.finish_loading()
        declared_shape = self.model_info.input_shape
        input_shape = as_shape(input_shape)
        if declared_shape and input_shape and declared_shape != input_shape:
            raise ValueError(
                f"input_shape is {input_shape}, but the model takes {declared_shape}. Leave it out."
            )
        self.input_shape = declared_shape or input_shape
        if self.model_info.output_shape:
            self.nominal_noise.check(self.model_info.output_shape)
        if error := self.model_info.model_error:
            if not isinstance(noise, GaussianNoise):
                raise ValueError(
                    f"A corrected model's error can only be added to GaussianNoise, not {noise!r}."
                )
            self.noise = add_corrected_model_error(noise, error.factor, error.std)

    def finish_loading(self) -> None:
        self._predict_fn: Callable[[Tensor], Tensor] = DeviceAdapter(self.model)
        #: Describes `model`, so its output is that of all readings even after `of_readings`.
        self.model_info: ModelInfo = inspect_model(self.model)

    @property
    def nominal_noise(self) -> Noise:
        """The noise; for an `UnknownLevel`, its `guess`."""
        return self.noise.guess if isinstance(self.noise, UnknownLevel) else self.noise

    def of_readings(self, kept: Tensor) -> InverseProblem:
        """The problem restricted to the readings at the row-major indices `kept`."""
        subproblem = copy.copy(self)
        subproblem.noise = self.noise.of_readings(kept)

        def predict_selected(fields: Tensor) -> Tensor:
            indices = get_cached_copy(kept, kept.new_empty(0, device=fields.device))
            return self.predict(fields).flatten(1).index_select(1, indices)

        subproblem._predict_fn = predict_selected
        return subproblem

    def predict(self, fields: Tensor) -> Tensor:
        """The noise-free, differentiable output for a batch."""
        with use_evaluation_mode(self.model):
            prediction = self._predict_fn(fields)
        if prediction.shape[:1] != fields.shape[:1] or not prediction.is_floating_point():
            raise ValueError(
                f"The model must return one row of real numbers for each field, but mapped shape "
                f"{tuple(fields.shape)} to {tuple(prediction.shape)} of {prediction.dtype}."
            )
        return prediction if prediction.ndim > 1 else prediction[:, None]

    def predict_reshaped(self, fields: Tensor) -> Tensor:
        """`predict` for fields whose shape may differ from the model's by axes of length 1."""
        return self.predict(fields.reshape(-1, *(self.input_shape or fields.shape[1:])))

    @disable_reduced_precision()
    def solve(self, fields: Tensor, device: torch.device) -> Tensor:
        """`predict` in chunks on `device`, returned on the CPU. A failed solve is an error."""
        self.check_positivity(float(fields.min()), "The fields")
        predictions = map_rows(self.predict, fields, fields[0].numel(), device)
        if (is_unsolved := ~find_finite_rows(predictions)).any():
            raise ValueError(
                f"The model returned NaN or infinity for {int(is_unsolved.sum())} of {len(fields)} "
                f"fields, first for field {find_first_index(is_unsolved)[0]}. Check that its "
                "values are in the range that the model can solve."
            )
        self.nominal_noise.check(tuple(predictions.shape[1:]))
        return predictions

    def simulate(self, field: Array, *, seed: int | None = None, device: Device = None) -> Tensor:
        """A noisy measurement of one field, or one for each field of a batch."""
        fields = as_finite(field, "field")
        shape = self.input_shape
        if shape is None:
            raise ValueError(
                "The model has no input_shape, so one field cannot be told from a batch. Pass "
                "InverseProblem(model, noise, input_shape=...)."
            )
        is_single = fields.shape == shape
        if not is_single and (fields.shape[1:] != shape or len(fields) == 0):
            raise ValueError(
                f"The model takes a field of shape {shape}, or a batch of them, but field has "
                f"shape {tuple(fields.shape)}."
            )
        predictions = self.solve(fields[None] if is_single else fields, resolve_device(device))
        rng = make_rng(seed, "simulate")
        measurements = map_rows(
            lambda rows: self.nominal_noise.sample(rows.double(), rng).to(rows.dtype),
            predictions,
            predictions[0].numel(),
        )
        return measurements[0] if is_single else measurements

    def compute_reference_output(self, field: Tensor) -> Tensor:
        """``(2, reading_count)``: a prediction and a seeded noise draw, to detect changed code."""
        with torch.no_grad():
            prediction = self.predict(field[None]).double().cpu()
            measurement = self.noise.sample(prediction.nan_to_num(0.0), make_rng(0, "probe"))
        return torch.cat(
            [prediction, measurement - self.nominal_noise.expected(prediction)]
        ).flatten(1)

    def describe(self) -> dict[str, str]:
        """The entries of `Posterior.settings` that describe the problem."""
        return {"model": self.model_info.name, "noise": repr(self.noise)}

    def check_positivity(self, min_value: float | None, name: str) -> None:
        """Reject `min_value` <= 0, the minimum of `name`, if the model requires positive fields."""
        if min_value is not None and min_value <= 0 and self.model_info.requires_positive_input:
            raise ValueError(
                f"{name} reach down to {min_value:g}, but {type(self.model).__name__} needs a "
                "positive conductivity. Map the values to physical ones, such as 1 + 9 * image."
            )


def as_measurements(y: Array, shape: tuple[int, ...]) -> tuple[Tensor, bool]:
    """``(n, *shape)`` measurements, and whether `y` was a single one. Nothing is broadcast.

    NaN marks a missing reading.
    """
    measurements = as_tensor(y, "y")
    as_finite(measurements.masked_fill(measurements.isnan(), 0), "y")
    actual_shape = tuple(measurements.shape)
    is_single = actual_shape == shape or (actual_shape == () and math.prod(shape) == 1)
    if is_single or (actual_shape[1:] == shape and actual_shape[0] > 0):
        batch = measurements.reshape(-1, *shape)
        if batch.isnan().flatten(1).all(1).any():
            raise ValueError("All readings of a measurement are NaN, so nothing is left to invert.")
        return batch, is_single
    hint = " It looks transposed." if actual_shape[::-1] == shape else ""
    raise ValueError(
        f"The model's output has shape {shape}, but y has shape {actual_shape}.{hint} Pass one "
        "measurement of the output's shape, or several stacked along a new first axis."
    )
