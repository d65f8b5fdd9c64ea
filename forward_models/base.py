"""The base class of all forward models."""

from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from .arguments import record_arguments
from .arrays import as_array

Origin = Literal["lower", "upper"]


class ForwardModel(nn.Module):
    """A map from ``(batch, *input_shape)`` to ``(batch, *output_shape)``.

    Rows are independent, nothing is mutated, and the result has the input's dtype and device.
    A row that cannot be solved is returned as NaN. Subclasses implement `evaluate`.

    Attributes:
        linear: Whether the map is linear, so that its vector-Jacobian product is its adjoint.
        positive: Whether every entry of a field must be positive, as for a conductivity.
        origin: Whether row 0 of a field is drawn at the bottom or at the top.
        extent: ``(left, right, bottom, top)`` of the domain in physical units, if it has any.
        sensors: ``(m, 2)`` positions as (x, y), if the readings are taken at points.
        gridded_output: Whether the output's last two axes cover the same domain as the field.
        cell_centred: Whether a field's entries are blocks that fill the extent, and not nodes.
        arguments: A built-in model's constructor arguments, which are its saved form. None if
            any of them is not plain data.
        legacy_arguments: For each constructor parameter that a saved file may lack, the value that
            rebuilds the model as it was saved.
    """

    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    linear: bool = False
    positive: bool = False
    origin: Origin = "lower"
    extent: tuple[float, float, float, float] | None = None
    sensors: Tensor | None = None
    gridded_output: bool = False
    cell_centred: bool = False
    arguments: dict[str, Any] | None = None
    legacy_arguments: ClassVar[dict[str, Any]] = {}

    def __new__(cls, *positional: Any, **keywords: Any) -> Self:
        model = super().__new__(cls)
        if cls.__module__.startswith(f"{__package__}."):
            vars(model)["arguments"] = record_arguments(cls, positional, keywords)
        return model

    def _drop_argument(self, name: str) -> None:
        """Remove `name` from `arguments`. Call it only if the legacy value builds the same model.

        The model then has the same saved form and fingerprint as before the parameter existed.
        """
        if self.arguments is not None:
            del self.arguments[name]

    def forward(self, fields: Tensor) -> Tensor:
        if not isinstance(fields, Tensor):
            fields = _as_batch(fields)
        if tuple(fields.shape[1:]) != self.input_shape or fields.ndim == 0:
            raise ValueError(
                f"{type(self).__name__} takes a batch of shape "
                f"(n, {', '.join(map(str, self.input_shape))}) but got {tuple(fields.shape)}. "
                "For one field, pass field[None]."
            )
        if not fields.is_floating_point():
            fields = fields.to(torch.get_default_dtype())
        return self.evaluate(fields)

    def evaluate(self, fields: Tensor) -> Tensor:
        """Compute the readings of a floating-point batch whose shape has been validated."""
        raise NotImplementedError


def _as_batch(fields: Any) -> Tensor:
    """Convert an array or nested lists to a tensor, with NaN for masked entries."""
    # torch does not support the negative strides of a flipped NumPy view.
    batch = torch.as_tensor(as_array(fields).copy())
    innermost = fields
    while isinstance(innermost, list | tuple) and innermost:
        innermost = innermost[0]
    # As in torch.as_tensor, Python floats take the default dtype.
    return batch.to(torch.get_default_dtype()) if type(innermost) is float else batch
