"""A departure from the examples in the form of one uniform ellipse; see docs/methods.md."""

import math

import numpy as np
import torch
from scipy.optimize import least_squares
from torch import Tensor

from ..networks.scaling import FieldScaling
from ..runtime.rng import sample_normal_like
from . import thresholds
from .likelihood import MeasurementLikelihood

#: The center's row and column, the radius, two anisotropies, the edge's width, and the contrast.
PARAMETER_COUNT = 7


class EllipticalInclusion:
    """Adds an ellipse to each field. Its parameters are standard normal under its prior.

    Args:
        center, radius: The prior's medians, in pixels. `radius` is also the center's std.

    Attributes:
        parameters: ``(PARAMETER_COUNT,)``, the MAP estimate of the latest `fit_parameters`.
        cost: Its negative log density, up to a constant.
    """

    def __init__(
        self,
        scaling: FieldScaling,
        likelihood: MeasurementLikelihood,
        center: tuple[int, ...],
        radius: float,
    ) -> None:
        self.scaling = scaling
        self.likelihood = likelihood
        self.center = center
        self.radius = radius
        self.parameters = torch.zeros(PARAMETER_COUNT, dtype=torch.float64)
        self.jacobian = torch.zeros(0, PARAMETER_COUNT, dtype=torch.float64)
        self.cost = math.inf

    @classmethod
    def from_search(
        cls,
        scaling: FieldScaling,
        likelihood: MeasurementLikelihood,
        background: Tensor,
        center: tuple[int, ...],
    ) -> EllipticalInclusion | None:
        """The best fit from a geometric sequence of radii, unless it is small or insignificant."""
        radius = thresholds.MIN_INCLUSION_RADIUS
        candidates = []
        while radius <= min(background.shape) / 4:
            candidates.append(cls(scaling, likelihood, center, radius))
            candidates[-1].fit_parameters(background)
            radius *= 2
        if not candidates:
            return None
        best = min(candidates, key=lambda candidate: candidate.cost)
        scores = likelihood.compute_scores(background[None])
        # The Bayesian information criterion.
        required_gain = PARAMETER_COUNT * math.log(scores.numel()) / 2
        is_significant = scores.square().sum() / 2 - best.cost > required_gain
        fitted_radius = best.radius * math.exp(thresholds.LOG_RADIUS_STD * best.parameters[2])
        return best if is_significant and fitted_radius >= thresholds.MIN_INCLUSION_RADIUS else None

    def fit_parameters(self, background: Tensor) -> None:
        """Continue to the MAP estimate for the field `background`, in physical units."""
        edge_step = thresholds.DIFFERENCE_STEP_PIXELS / self.radius
        steps = torch.tensor(
            [
                *[edge_step] * 2,
                edge_step / thresholds.LOG_RADIUS_STD,
                *[edge_step / thresholds.ANISOTROPY_STD] * 2,
                1.0,
                0.01,
            ],
            dtype=torch.float64,
        )

        def compute_residuals(parameters: Tensor) -> Tensor:
            scores = self.likelihood.compute_scores(self.add_inclusions(background, parameters))
            return torch.cat([scores, parameters], dim=1)

        def compute_jacobian(parameters: np.ndarray) -> np.ndarray:
            offsets = torch.cat([steps.diag(), -steps.diag()])
            above, below = compute_residuals(torch.from_numpy(parameters) + offsets).chunk(2)
            return ((above - below).T / (2 * steps)).numpy()

        result = least_squares(
            lambda parameters: compute_residuals(torch.from_numpy(parameters)[None])[0].numpy(),
            self.parameters.numpy(),
            compute_jacobian,
            max_nfev=thresholds.MAX_FIT_EVALUATIONS,
        )
        self.parameters = torch.from_numpy(result.x)
        self.jacobian = torch.from_numpy(result.jac)
        self.cost = float(result.cost)

    def remove_effect(self, background: Tensor) -> Tensor:
        """The measurement, minus what the fitted inclusion adds to that of `background`."""
        likelihood = self.likelihood
        fields = torch.cat(
            [self.add_inclusions(background, self.parameters[None]), background[None]]
        )
        predictions = likelihood.full_problem.predict_reshaped(fields)
        with_inclusion, without_inclusion = likelihood.full_problem.nominal_noise.expected(
            predictions
        )
        return likelihood.full_measurement - (with_inclusion - without_inclusion)

    def __call__(self, fields: Tensor, rng: torch.Generator) -> Tensor:
        """The ``(n, *shape)`` `fields`, each plus a draw of the inclusion given that field.

        For the residuals r and their Jacobian J at the MAP estimate, a draw solves
        J' (r + e) = 0 with standard normal e: randomize-then-optimize, by the chord method.
        """
        basis, triangle = torch.linalg.qr(self.jacobian)
        parameters = self.parameters.expand(len(fields), -1)
        noise = sample_normal_like(parameters.to(fields.device), rng).cpu()

        def compute_errors(trial: Tensor) -> Tensor:
            scores = self.likelihood.compute_scores(self.add_inclusions(fields, trial))
            return torch.cat([scores, trial], dim=1) @ basis + noise

        errors = compute_errors(parameters)
        step_sizes = torch.ones_like(errors[:, :1])
        for _ in range(thresholds.CHORD_ITERATION_COUNT):
            steps = torch.linalg.solve_triangular(triangle, errors.T, upper=True).T
            trial = parameters - step_sizes * steps
            trial_errors = compute_errors(trial)
            is_better = (trial_errors.norm(dim=1) < errors.norm(dim=1))[:, None]
            parameters = torch.where(is_better, trial, parameters)
            errors = torch.where(is_better, trial_errors, errors)
            step_sizes = torch.where(is_better, step_sizes, step_sizes / 2)
        return self.add_inclusions(fields, parameters)

    def add_inclusions(self, fields: Tensor, parameters: Tensor) -> Tensor:
        """``(n, H, W)``: `fields` plus one inclusion for each of the n rows of `parameters`."""
        row, column, size, stretch, shear, edge, contrast = parameters.to(fields).T[..., None, None]
        rows, columns = (torch.arange(side).to(fields) for side in fields.shape[-2:])
        rows = rows[:, None] - self.center[0] - self.radius * row
        columns = columns - self.center[1] - self.radius * column
        # A stretch and a shear, each of which preserves the area.
        stretch = (thresholds.ANISOTROPY_STD * stretch).exp()
        distances = torch.hypot(
            (rows + 2 * thresholds.ANISOTROPY_STD * shear * columns) * stretch, columns / stretch
        )
        radius = self.radius * (thresholds.LOG_RADIUS_STD * size).exp()
        edge_width = thresholds.EDGE_WIDTH * (thresholds.LOG_EDGE_WIDTH_STD * edge).exp()
        low, high = self.scaling.get_standardized_bounds(fields.dtype)
        offsets = (high - low) * contrast * ((radius - distances) / edge_width).sigmoid()
        return self.scaling.add_offsets(fields, offsets)
