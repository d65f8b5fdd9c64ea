"""Priors that are finite lists, so that the exact posterior is a softmax over the list."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

import forward_models as fm
import ganinverse as gi

EXAMPLE_COUNT = 8000
MEASUREMENT_COUNT = 32
DRAW_COUNT = 500
#: The number of values of an ellipse's temperature, row, column, height and width.
ELLIPSE_LATTICE_SHAPE = (20, 8, 14, 6, 8)


@dataclass
class EnumerableProblem:
    """An inverse problem whose prior is uniform over the ``(n, H, W)`` `fields`."""

    fields: Tensor
    problem: gi.InverseProblem
    noise_std: float

    def sample_fields(self, field_count: int, seed: int) -> Tensor:
        rng = torch.Generator().manual_seed(seed)
        return self.fields[torch.randint(len(self.fields), (field_count,), generator=rng)]

    def sample_examples(self) -> Tensor:
        return self.sample_fields(EXAMPLE_COUNT, seed=0)

    def simulate_measurements(self) -> Tensor:
        return self.problem.simulate(self.sample_fields(MEASUREMENT_COUNT, seed=1), seed=1)

    def compute_weights(self, fields: Tensor, measurements: Tensor) -> Tensor:
        """``(measurement, field)`` posterior probabilities, for a uniform prior over `fields`."""
        y = measurements.flatten(1).double()
        distances = [
            torch.cdist(y, self.problem.model(chunk).flatten(1).double())
            for chunk in fields.split(4096)
        ]
        return (-0.5 * (torch.cat(distances, 1) / self.noise_std) ** 2).softmax(1)

    def compute_errors(self, draws: Tensor, measurements: Tensor) -> tuple[float, float]:
        """Relative L2 errors of the mean and std maps of ``(measurement, draw, H, W)`` draws."""
        chunks = self.fields.split(4096)
        weights = self.compute_weights(self.fields, measurements).split(4096, 1)
        mean, second_moment = (
            sum(
                chunk_weights @ chunk.flatten(1).double() ** power
                for chunk_weights, chunk in zip(weights, chunks, strict=True)
            )
            for power in (1, 2)
        )
        std = (second_moment - mean**2).clamp(min=0).sqrt()
        draws = draws.flatten(2)
        mean_error = (draws.mean(1) - mean).norm() / mean.norm()
        std_error = (draws.std(1) - std).norm() / std.norm()
        return float(mean_error), float(std_error)


def _make_backward_heat_problem(
    fields: Tensor, diffusivity: float, noise_std: float
) -> EnumerableProblem:
    model = fm.BackwardHeat(fields.shape[1:], diffusivity=diffusivity)
    return EnumerableProblem(
        fields, gi.InverseProblem(model, gi.GaussianNoise(std=noise_std)), noise_std
    )


def make_rectangle_problem() -> EnumerableProblem:
    """2,401 fields of 28x28."""
    return _make_backward_heat_problem(gi.fields.all_rectangles(), 0.64, 1.0)


def rasterize_ellipses(indices: Tensor) -> Tensor:
    """The fields at ``(n, 5)`` positions in `ELLIPSE_LATTICE_SHAPE`, which may be fractional."""
    temperature, row, column, height, width = indices.T[..., None, None]
    y = (torch.arange(24)[:, None] - 8 - row) / (3.2 + 0.7 * height)
    x = (torch.arange(36) - 11 - column) / (4.2 + 0.8 * width)
    return (300.0 + 30 * temperature) * (y**2 + x**2 <= 1)


def make_ellipse_problem() -> EnumerableProblem:
    """107,520 fields of 24x36, each a hot ellipse 300 to 870 K above its surroundings."""
    indices = torch.cartesian_prod(*map(torch.arange, ELLIPSE_LATTICE_SHAPE))
    return _make_backward_heat_problem(rasterize_ellipses(indices), 0.4, 150.0)


def make_slab_problem() -> EnumerableProblem:
    """104,976 fields of 24x36, each a hot rectangle 300 to 900 K above its surroundings."""
    edges = itertools.product(range(2, 11), range(13, 22), range(5, 14), range(22, 31))
    bottom, top, left, right = torch.tensor(list(edges)).T[..., None, None]
    y, x = torch.arange(24)[:, None], torch.arange(36)
    is_inside = (bottom <= y) & (y <= top) & (left <= x) & (x <= right)
    temperatures = torch.linspace(300, 900, 16)[:, None, None, None]
    return _make_backward_heat_problem((temperatures * is_inside).flatten(0, 1), 0.4, 150.0)


PRIORS = {
    "rectangles": make_rectangle_problem,
    "slabs": make_slab_problem,
    "ellipses": make_ellipse_problem,
}
