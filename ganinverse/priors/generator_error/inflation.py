"""The factor on the generator error that gives 90% coverage of validation residuals."""

import time

import torch
from torch import Tensor

from ...runtime.chunking import map_rows, subsample_evenly
from ...runtime.rng import sample_normal_like, sample_uniform_like
from . import constants
from .model import GeneratorError
from .projection import GenerateFn, project_visible_entries


@torch.no_grad()
def fit_inflation(
    error: GeneratorError,
    generate: GenerateFn,
    latents: Tensor,
    examples: Tensor,
    components: Tensor,
    timeout: float,
    rng: torch.Generator,
) -> float:
    """Cross-validate `error` on entries that are hidden from the projection of `examples`.

    With the leverage h, a fitted entry's residual has 1 - h times the true variance, and a hidden
    entry's 1 / (1 - h) times. The result is therefore the geometric mean of their two factors.

    Args:
        latents: The projections of the whole `examples`, on which `error` was fitted.
        components: ``(k, d)``, the directions along which coverage is measured.
    """
    latents, examples = (
        subsample_evenly(rows, max(constants.MIN_CROSS_VALIDATION_COUNT, len(rows) // 3))
        for rows in (latents, examples)
    )
    is_hidden = sample_uniform_like(examples, rng) < constants.HIDDEN_FRACTION
    fitted = map_rows(generate, latents, examples[0].numel(), examples.device).to(examples)
    deadline = time.perf_counter() + timeout
    predicted = project_visible_entries(generate, latents, examples, is_hidden, timeout)
    # The second fit starts from the first, so if it is cut short it understates the factor.
    min_inflation = constants.TIMEOUT_INFLATION if time.perf_counter() > deadline else 1.0
    product = 1.0
    for fields in (fitted, predicted):
        coefficients = sample_normal_like(fields.new_empty(len(fields), error.size), rng)
        simulated, actual = (
            (residuals * is_hidden).flatten(1) @ components.T
            for residuals in (error(coefficients, error.compute_scale(fields)), examples - fields)
        )
        rms = simulated.square().mean(0).sqrt()
        simulated_limit, actual_limit = (
            (values / rms).abs().nanquantile(constants.COVERAGE_LEVEL)
            for values in (simulated, actual)
        )
        product *= float((actual_limit / simulated_limit).nan_to_num(1.0))
    return min(max(product**0.5, min_inflation), constants.MAX_INFLATION)
