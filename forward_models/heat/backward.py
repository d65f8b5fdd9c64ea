"""Heat flow with a constant diffusivity, solved exactly in time by sine series."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.amp.autocast_mode import is_autocast_available

from ..autodiff.linear import apply_linear_map
from ..backends.device_cache import DeviceCache
from ..base import ForwardModel, Origin
from ..validation import validate_grid_shape, validate_integer, validate_origin, validate_positive

# A mode that decays by more than exp(-45), relative to the slowest, is below float64 rounding.
_NEGLIGIBLE_EXPONENT = 45.0
# Up to this many nodes on an axis, one dense product is faster than two low-rank products.
_MAX_DENSE_NODES = 32


class BackwardHeat(ForwardModel):
    """Initial to final temperature under du/dt = diffusivity laplace(u), with u = 0 on the sides.

    The domain is a square of side ``length``, whatever the shape. ``field[i, j]`` lies at
    x = length j/(W-1), y = length i/(H-1). Sine mode (m, n) decays by
    exp(-diffusivity time pi^2 (m^2 + n^2) / length^2). Input and output are ``(batch, H, W)``;
    boundary nodes are ignored on input and zero on output.

    Args:
        shape: Nodes (H, W), with the boundary; 3 to 4,096 along each axis.
        diffusivity: In length squared per time.
        origin: Where row 0 lies. The physics is symmetric, so only sensors and plots depend on it.
    """

    linear = True
    gridded_output = True

    def __init__(
        self,
        shape: tuple[int, int],
        *,
        diffusivity: float,
        time: float = 1.0,
        length: float = 2 * math.pi,
        origin: Origin = "lower",
    ) -> None:
        super().__init__()
        row_count, column_count = validate_grid_shape(shape, minimum=3)
        validate_integer(
            max(row_count, column_count), "The longer side of shape", minimum=3, limit=4096
        )
        self.input_shape = self.output_shape = (row_count, column_count)
        self.diffusivity = validate_positive(diffusivity, "diffusivity")
        self.time = validate_positive(time, "time")
        self.length = validate_positive(length, "length")
        self.origin = validate_origin(origin)
        self.extent = (0.0, self.length, 0.0, self.length)
        decay_rate = self.diffusivity * self.time * (math.pi / self.length) ** 2
        self._axis_factors = (
            _build_decay_factors(row_count, decay_rate),
            _build_decay_factors(column_count, decay_rate),
        )
        self._factor_cache = DeviceCache()

    def evaluate(self, fields: Tensor) -> Tensor:
        # Autocast would also round autograd's gradient, which is otherwise the faster one.
        if _is_autocast(fields):
            return apply_linear_map(fields, self._apply_factors, self._apply_transposes)
        return self._apply_factors(fields)

    def _apply_factors(self, fields: Tensor) -> Tensor:
        return _multiply_factors(fields[:, 1:-1, 1:-1], *self._get_factors(fields))

    def _apply_transposes(self, cotangents: Tensor) -> Tensor:
        row_factors, column_factors = (
            [factor.T for factor in reversed(axis)] for axis in self._get_factors(cotangents)
        )
        interior_gradients = _multiply_factors(cotangents, row_factors, column_factors)
        return nn.functional.pad(interior_gradients, (1, 1, 1, 1))

    def _get_factors(self, reference_tensor: Tensor) -> list[list[Tensor]]:
        """The factors of the row axis and the column axis, cast like `reference_tensor`."""
        device = reference_tensor.device
        dtype = reference_tensor.dtype

        def cast_factors() -> list[list[Tensor]]:
            return [[factor.to(dtype).to(device) for factor in axis] for axis in self._axis_factors]

        return self._factor_cache.get_or_build((device, dtype), cast_factors)


def _is_autocast(values: Tensor) -> bool:
    device_type = values.device.type
    return is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)


def _multiply_factors(
    values: Tensor, row_factors: list[Tensor], column_factors: list[Tensor]
) -> Tensor:
    """Apply each axis's factors in order. The decay operator is separable in the two axes."""
    with (
        torch.autocast(values.device.type, enabled=False) if _is_autocast(values) else nullcontext()
    ):
        values = row_factors[0] @ (values @ column_factors[0].T)
        for factor in row_factors[1:]:
            values = factor @ values
        for factor in column_factors[1:]:
            values = values @ factor.T
        return values


def _build_decay_factors(node_count: int, decay_rate: float) -> list[Tensor]:
    """The float64 matrix from an axis's interior nodes to all its nodes, as one or two factors.

    Sine mode m decays by exp(-decay_rate m^2). The factors are in order of application.
    """
    modes = torch.arange(1, node_count - 1, dtype=torch.float64)
    modes = modes[decay_rate * (modes**2 - 1) <= _NEGLIGIBLE_EXPONENT]
    node_indices = torch.arange(node_count).double()
    sines = torch.sin(math.pi * torch.outer(node_indices, modes) / (node_count - 1))
    sines[-1] = 0
    analysis = (sines[1:-1] * torch.exp(-decay_rate * modes**2)).T * (2 / (node_count - 1))
    # The low-rank form is cheaper if few modes are retained.
    is_low_rank = node_count > max(2 * len(modes), _MAX_DENSE_NODES)
    return [analysis, sines] if is_low_rank else [sines @ analysis]
