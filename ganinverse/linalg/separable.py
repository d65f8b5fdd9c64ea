"""An orthonormal basis that is a Kronecker product of one basis for each axis of a field."""

import torch
from torch import Tensor, nn

from ..storage.schema import register_type

#: A longer axis keeps its standard basis, since a dense one costs its length for each entry.
MAX_AXIS_SIZE = 1024


@register_type("SeparableBasis", "shape")
class SeparableBasis(nn.Module):
    """The principal directions along each axis of fields of this `shape`.

    For a vector this is PCA. For a stationary grid it is close to the cosine transform.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.arguments = {"shape": shape}
        self.axes = [axis for axis, size in enumerate(shape, start=1) if size <= MAX_AXIS_SIZE]
        for axis in self.axes:
            self.register_buffer(f"axis_{axis}", torch.eye(shape[axis - 1], dtype=torch.float32))

    def fit_directions(self, centered_fields: Tensor) -> None:
        """Fit to ``(n, *shape)`` fields whose mean is zero."""
        for axis in self.axes:
            directions = self.get_buffer(f"axis_{axis}")
            lines = centered_fields.movedim(axis, -1).reshape(-1, len(directions)).double()
            directions.copy_(torch.linalg.eigh(lines.T @ lines).eigenvectors.flip(1))

    def to_coefficients(self, fields: Tensor) -> Tensor:
        """``(n, *shape)`` coefficients of ``(n, *shape)`` fields."""
        return self._multiply_axes(fields, transpose=False)

    def to_fields(self, coefficients: Tensor) -> Tensor:
        """The inverse of `to_coefficients`."""
        return self._multiply_axes(coefficients, transpose=True)

    def _multiply_axes(self, values: Tensor, *, transpose: bool) -> Tensor:
        with torch.autocast(values.device.type, enabled=False):
            for axis in self.axes:
                directions = self.get_buffer(f"axis_{axis}")
                matrix = directions.T if transpose else directions
                values = (values.movedim(axis, -1) @ matrix).movedim(-1, axis)
        return values
