"""Bound-constrained least squares, with total variation and a penalty on non-binary values."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice, repeat

import torch
from torch import Tensor

import forward_models as fm

CONVEX_STEP_COUNT = 60
BINARY_STEP_COUNT = 90
REFIT_STEP_COUNT = 40
VARIATION_WEIGHT = 0.0015
#: The total variation is quadratic in differences below this.
HUBER_THRESHOLD = 0.025
#: The final weight of the penalty x (1 - x).
BINARY_WEIGHT = 0.003


class FilteredProjector:
    """F A, where F^2 is a ramp filter: all observed frequencies then converge at one rate."""

    def __init__(self, model: fm.FanBeam, device: torch.device) -> None:
        self.model = model
        bin_count = model.output_shape[1]
        frequency = torch.linspace(0, 0.5, bin_count + 1, device="cpu")
        # The highest frequencies hold most of the coarse grid's error.
        response = (frequency + 0.003).sqrt() * (-2 * frequency**2).exp()
        bin_indices = torch.arange(bin_count, device="cpu")
        self.filter = torch.fft.irfft(response)[(bin_indices[:, None] - bin_indices).abs()].to(
            device
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images) @ self.filter

    def adjoint(self, residuals: Tensor) -> Tensor:
        return self.model.adjoint(residuals @ self.filter)

    @cached_property
    def largest_eigenvalue(self) -> float:
        """The largest eigenvalue of (F A)' F A by power iteration, plus a safety margin."""
        image = self.filter.new_zeros(1, *self.model.input_shape)
        image[0, ::7, ::11] = 1
        for _ in range(30):
            image = self.adjoint(self.forward(image / image.norm()))
        return 1.03 * float(image.norm())


class TabulatedProjector(FilteredProjector):
    """F A as a half-precision matrix, which suits a GPU's tensor cores and large batches."""

    def __init__(self, model: fm.FanBeam, device: torch.device) -> None:
        super().__init__(model, device)
        view_count, bin_count = model.output_shape
        rows = []
        for view in range(view_count):
            sinograms = self.filter.new_zeros(bin_count, view_count, bin_count)
            sinograms[:, view] = self.filter
            rows.append(model.adjoint(sinograms).flatten(1).half())
        self.matrix = torch.cat(rows)
        # Tensor cores are fastest on sizes that 8 divides.
        self.matrix = torch.nn.functional.pad(self.matrix, (0, 0, 0, -len(self.matrix) % 8))

    def forward(self, images: Tensor) -> Tensor:
        view_count, bin_count = self.model.output_shape
        products = images.flatten(1).half() @ self.matrix.T
        return products[:, : view_count * bin_count].float().unflatten(1, (view_count, bin_count))

    def adjoint(self, residuals: Tensor) -> Tensor:
        padded = self.matrix.new_zeros(len(residuals), len(self.matrix))
        padded[:, : residuals[0].numel()] = residuals.flatten(1)
        return (padded @ self.matrix).float().unflatten(1, self.model.input_shape)


def reconstruct_holes(
    projector: FilteredProjector, target: Tensor, upper_bound: Tensor
) -> tuple[Tensor, Tensor]:
    """The convex solution from zero, and the solution after the binary penalty is ramped up."""
    binary_weights = [0.0] * CONVEX_STEP_COUNT + [
        BINARY_WEIGHT * step / BINARY_STEP_COUNT for step in range(BINARY_STEP_COUNT)
    ]
    iterates = _iterate_fista(
        projector, target, upper_bound, torch.zeros_like(upper_bound), binary_weights
    )
    return _advance_iterates(CONVEX_STEP_COUNT, iterates), _advance_iterates(
        BINARY_STEP_COUNT, iterates
    )


def refit_holes(
    projector: FilteredProjector, target: Tensor, upper_bound: Tensor, holes: Tensor
) -> Tensor:
    """Nearly binary images close to `holes` that fit `target`."""
    return _advance_iterates(
        REFIT_STEP_COUNT,
        _iterate_fista(projector, target, upper_bound, holes, repeat(BINARY_WEIGHT)),
    )


def _iterate_fista(
    projector: FilteredProjector,
    target: Tensor,
    upper_bound: Tensor,
    holes: Tensor,
    binary_weights: Iterable[float],
) -> Iterator[Tensor]:
    """Yield FISTA iterates from `holes`, subject to 0 <= x <= `upper_bound`.

    The objective is |F A x - target|^2 / (2 |F A|^2) + VARIATION_WEIGHT TV(x) + w x (1 - x), with
    one w of `binary_weights` for each step.
    """
    step_size = 1 / (1 + 4 * VARIATION_WEIGHT / HUBER_THRESHOLD)
    extrapolated = holes
    zero = torch.zeros_like(upper_bound)
    for step, binary_weight in enumerate(binary_weights):
        gradient = projector.adjoint(projector.forward(extrapolated) - target)
        updated = extrapolated.add(gradient, alpha=-step_size / projector.largest_eigenvalue)
        updated.add_(compute_variation_gradient(extrapolated), alpha=-step_size * VARIATION_WEIGHT)
        if binary_weight:
            updated.add_(extrapolated - 0.5, alpha=2 * step_size * binary_weight)
        previous = holes
        holes = updated.clamp_(zero, upper_bound)
        extrapolated = previous.lerp(holes, 1 + step / (step + 3))
        yield holes


def _advance_iterates(step_count: int, iterates: Iterator[Tensor]) -> Tensor:
    """Consume `step_count` iterates, and return the last."""
    return next(islice(iterates, step_count - 1, None))


def compute_variation_gradient(images: Tensor) -> Tensor:
    """The gradient of the Huber total variation of ``(n, H, W)`` images, with periodic edges."""
    down, right = images.roll(-1, 1) - images, images.roll(-1, 2) - images
    magnitude = torch.hypot(down, right).clamp_(min=HUBER_THRESHOLD)
    down, right = down.div_(magnitude), right.div_(magnitude)
    return down.roll(1, 1).sub_(down).add_(right.roll(1, 2)).sub_(right)
