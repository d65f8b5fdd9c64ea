"""Move initial latents of a texture generator out of local optima, by encoding a pixelwise fit.

Inside one phase the generator is saturated, so a feature that is missing there has no gradient.
"""

import time

import torch
from torch import Tensor

from ..mcmc.lbfgs import maximize_lbfgs
from ..priors import AugmentedPrior
from ..priors.generator_error.projection import encode_examples
from ..problem.inverse_problem import InverseProblem
from ..runtime.torch_modes import InferenceTensorAdapter

#: The L-BFGS iterations and tolerance of the pixelwise fit. Heuristic.
PIXEL_FIT_ITERATIONS = 40
PIXEL_FIT_TOLERANCE = 0.01


def encode_pixelwise_fits(
    problem: InverseProblem,
    prior: AugmentedPrior,
    measurement: Tensor,
    latents: Tensor,
    deadline: float,
) -> tuple[Tensor, Tensor]:
    """The encodings of the MAP fields under white noise about those of `latents`, and those fields.

    That noise has the examples' variance, and the standardized fields stay within bounds.
    """
    trained = prior.trained
    scaling = trained.scaling
    log_likelihood = InferenceTensorAdapter(problem.nominal_noise.log_likelihood)
    with torch.no_grad():
        centers = prior.generate_standardized(latents)
    low, high = scaling.get_standardized_bounds(centers.dtype)

    def add_offsets(offsets: Tensor) -> Tensor:
        return (centers + offsets.view_as(centers).to(centers)).clamp(low, high)

    def compute_log_density(offsets: Tensor) -> Tensor:
        predictions = problem.predict_reshaped(scaling.restore_units(add_offsets(offsets)))
        return log_likelihood(measurement, predictions.double()) - offsets.square().sum(1) / 2

    offsets = maximize_lbfgs(
        compute_log_density,
        torch.zeros_like(centers).flatten(1),
        PIXEL_FIT_ITERATIONS,
        PIXEL_FIT_TOLERANCE,
        deadline,
    ).position
    fitted_fields = add_offsets(offsets)
    generator_latents, error_latents = latents.tensor_split([trained.latent_dim], dim=1)
    encoded = encode_examples(
        trained.generator,
        scaling,
        generator_latents.to(centers),
        fitted_fields,
        deadline - time.perf_counter(),
    )
    return torch.cat([encoded.to(latents), error_latents], dim=1), fitted_fields
