"""Observation operators, which read a subset of a model's output."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .autodiff.linear import apply_linear_map
from .backends.device_cache import DeviceConstant
from .backends.sparse_product import SparseProduct
from .base import ForwardModel, Origin
from .interpolation import Extent, as_points, build_bilinear_weights
from .validation import (
    as_constant_tensor,
    as_tensor,
    validate_array_shape,
    validate_extent,
    validate_origin,
)

Model = Callable[[Tensor], Tensor]
Shape = tuple[int, ...]


class _ObservationModel(ForwardModel):
    """A linear operator applied to another model's output. It copies that model's attributes."""

    def __init__(self, model: Model, input_shape: Shape | None, output_shape: Shape | None) -> None:
        super().__init__()
        if not callable(model):
            raise ValueError(f"model must be a forward model or a function but got {model!r:.80}.")
        self.model = model
        self.input_shape = _resolve_shape(model, "input_shape", input_shape)
        self.full_shape = _resolve_shape(model, "output_shape", output_shape)
        self.differentiable: bool = getattr(model, "differentiable", True)
        for name in ("linear", "positive", "origin", "extent", "cell_centred"):
            setattr(self, name, getattr(model, name, getattr(ForwardModel, name)))

    def evaluate(self, fields: Tensor) -> Tensor:
        full_output = self.model(fields)
        expected_shape = (len(fields), *self.full_shape)
        if tuple(full_output.shape) != expected_shape:
            raise ValueError(
                f"Expected the model to return shape {expected_shape} but it returned "
                f"{tuple(full_output.shape)}. Correct the model, the mask or output_shape."
            )
        return self.select(full_output).to(fields)

    def select(self, measurement: Tensor | ArrayLike) -> Tensor:
        """The readings in one full measurement of the wrapped model, or in a batch of them."""
        full_output = as_tensor(measurement, "measurement")
        _require_trailing_shape(full_output, self.full_shape, "a full measurement")
        return self._extract_readings(full_output)

    def _extract_readings(self, full_output: Tensor) -> Tensor:
        raise NotImplementedError


class Masked(_ObservationModel):
    """The readings of ``model`` that ``mask`` keeps, as ``(batch, m)`` in row-major order.

    Args:
        model: A forward model, or any batched function.
        mask: Boolean, with the shape of the model's output; true where a reading is kept.
        input_shape: One field's shape, if the model does not declare it.
    """

    mask: Tensor

    def __init__(
        self, model: Model, mask: Tensor | ArrayLike, *, input_shape: Shape | None = None
    ) -> None:
        values = as_constant_tensor(mask, "mask")
        super().__init__(model, input_shape, getattr(model, "output_shape", values.shape))
        if values.shape != self.full_shape:
            raise ValueError(
                f"mask must have the shape of the model's output, {self.full_shape}, but got "
                f"{tuple(values.shape)}."
            )
        if not ((values == 0) | (values == 1)).all():
            raise ValueError(
                "mask must hold only true and false, or 1 and 0, but has other values. "
                "For an image, pass a comparison such as image > 0."
            )
        if not values.any():
            raise ValueError("mask keeps no reading. It must be true where a reading is kept.")
        self.register_buffer("mask", values.bool(), persistent=False)
        indices = self.mask.flatten().nonzero()[:, 0]
        self._indices = DeviceConstant(indices)
        self.output_shape = (len(indices),)
        sensors = getattr(model, "sensors", None)
        if sensors is not None and self.full_shape[-1:] == (len(sensors),):
            self.sensors = sensors[self.mask.reshape(-1, len(sensors)).any(0)]

    def _extract_readings(self, full_output: Tensor) -> Tensor:
        return full_output.flatten(-self.mask.ndim).index_select(-1, self._indices(full_output))

    def restore(self, readings: Tensor | ArrayLike, *, fill: float = torch.nan) -> Tensor:
        """``(..., m)`` readings scattered into a full measurement, with ``fill`` elsewhere."""
        values = as_tensor(readings, "readings")
        _require_trailing_shape(values, self.output_shape, "readings")
        full_output = values.new_full((*values.shape[:-1], self.mask.numel()), fill)
        full_output = full_output.index_copy(-1, self._indices(values), values)
        return full_output.unflatten(-1, self.full_shape)


class Sensors(_ObservationModel):
    """Bilinear readings at points of a gridded output: ``(..., H, W)`` becomes ``(..., m)``.

    Args:
        model: A forward model, or any batched function.
        points: ``(m, 2)`` positions as (x, y), with y upward. They may lie on the edge.
        input_shape, output_shape: For one field, if the model does not declare them.
        extent: Where the output's outermost nodes lie, as (left, right, bottom, top). By default
            it is the model's own, or else the unit square.
        origin: Whether the output's row 0 is at the bottom or the top. By default it is the
            model's own, or else "lower".
    """

    def __init__(
        self,
        model: Model,
        points: Tensor | ArrayLike,
        *,
        input_shape: Shape | None = None,
        output_shape: Shape | None = None,
        extent: Extent | None = None,
        origin: Origin | None = None,
    ) -> None:
        super().__init__(model, input_shape, output_shape)
        # gridded_output is meaningful only for a model that declares an extent.
        is_off_domain = self.extent is not None and not getattr(model, "gridded_output", True)
        if len(self.full_shape) < 2 or (is_off_domain and extent is None):
            raise ValueError(
                f"Sensors need an output on a grid over the domain, but {type(model).__name__}'s, "
                f"of shape {self.full_shape}, is not. To keep some of its readings, use Masked."
            )
        if extent is not None:
            self.extent = validate_extent(extent)
        self.extent = self.extent or (0.0, 1.0, 0.0, 1.0)
        self.origin = validate_origin(self.origin if origin is None else origin)
        self.sensors = torch.from_numpy(as_points(points))
        self.output_shape = (*self.full_shape[:-2], len(self.sensors))
        matrix = build_bilinear_weights(
            self.full_shape[-2:], self.sensors, extent=self.extent, origin=self.origin
        )
        # Unique nodes and gather-based products make the summation order on a GPU deterministic.
        nodes = np.unique(matrix.indices).astype(np.int64)
        self._node_indices = DeviceConstant(nodes)
        self._interpolate = SparseProduct(matrix[:, nodes])
        self._interpolate_adjoint = SparseProduct(matrix[:, nodes].T)

    def _extract_readings(self, full_output: Tensor) -> Tensor:
        nodal_values = full_output.flatten(-2).index_select(-1, self._node_indices(full_output))
        readings = apply_linear_map(
            nodal_values.reshape(-1, nodal_values.shape[-1]),
            self._interpolate,
            self._interpolate_adjoint,
        )
        return readings.reshape(*full_output.shape[:-2], self.output_shape[-1])


def _resolve_shape(model: Model, name: str, requested_shape: Shape | None) -> Shape:
    """The model's attribute `name` or the `requested_shape`, which must agree if both exist."""
    declared_shape = getattr(model, name, None)
    if declared_shape is None and requested_shape is None:
        raise ValueError(f"The model does not declare its {name}. Pass {name}= for one field.")
    shape = validate_array_shape(
        declared_shape if requested_shape is None else requested_shape, name
    )
    if declared_shape is not None and shape != validate_array_shape(declared_shape, name):
        raise ValueError(
            f"The model's {name} is {declared_shape} but got {shape}. Leave {name} out."
        )
    return shape


def _require_trailing_shape(values: Tensor, shape: Shape, name: str) -> None:
    if values.shape[-len(shape) :] != shape:
        raise ValueError(
            f"Expected {name} of shape {shape}, or a batch, but got {tuple(values.shape)}."
        )
