"""NumPyro's NUTS, compiled beforehand, with a chain on each core and starts in the posterior."""

import itertools

import jax
import numpy as np
import numpyro
import torch
from jax import numpy as jnp
from numpyro.infer import MCMC, NUTS
from torch import nn

from .trial import Run

numpyro.set_host_device_count(max(torch.get_num_threads(), 2))
numpyro.enable_x64()


def build_nuts_run(
    compute_residual, start: np.ndarray, draw_count: int, *, has_dense_metric: bool
) -> Run:
    """`compute_residual` maps a latent to the residuals, in standard deviations of the noise."""

    def compute_potential(z):
        return 0.5 * (jnp.square(compute_residual(z)).sum() + z @ z)

    def run_chain(key):
        kernel = NUTS(potential_fn=compute_potential, max_tree_depth=7, dense_mass=has_dense_metric)
        mcmc = MCMC(
            kernel, num_warmup=min(500, draw_count // 2), num_samples=draw_count, progress_bar=False
        )
        mcmc.run(key, init_params=start + 0.1 * jax.random.normal(key, start.shape))
        return mcmc.get_samples()

    def make_keys(seed):
        return jax.random.split(jax.random.PRNGKey(seed), jax.local_device_count())

    compiled = jax.pmap(run_chain).lower(make_keys(0)).compile()
    seeds = itertools.count()
    return lambda: np.asarray(compiled(make_keys(next(seeds))))


def make_mild_residual(case):
    return lambda z: (
        (jnp.tanh(z @ case.generator_weights) @ case.model_weights - case.y) / case.noise_std
    )


def make_convolutional_residual(problem, prior, y):
    """The residual function of a trained 28x28 generator and backward heat, with noise std 1."""
    scaling = prior.scaling
    # Backward heat acts on rows and columns separately, so it is two small matrices.
    impulses = torch.eye(28)[:, :, None] * torch.eye(28)[14]
    axis_operator = problem.model(impulses)[:, :, 14]
    axis_operator = (axis_operator / axis_operator[14, 14].sqrt()).numpy()
    low, high = scaling.get_standardized_bounds(torch.float32)
    is_variable = (~scaling.constant).numpy()
    low = float(low)
    high = float(high)

    def compute_residual(z):
        values = z.astype(jnp.float32)[None]
        for layer in prior.generator.dense:
            values = _apply_layer(layer, values)
        values = values.reshape(1, *prior.generator.coarse_shape, -1)
        for layer in prior.generator.convolutions:
            values = _apply_layer(layer, values)
        raw = values[0, :28, :28, 0]
        bounded = low + (jax.nn.softplus(3 * (raw - low)) - jax.nn.softplus(3 * (raw - high))) / 3
        field = is_variable * (float(scaling.center) + float(scaling.std) * bounded)
        return (axis_operator.T @ field @ axis_operator - y.numpy()).ravel()

    return compute_residual


def _apply_layer(layer: nn.Module, values):
    """Apply one of the generator's layers in JAX, with channels last."""
    if isinstance(layer, nn.SiLU):
        return jax.nn.silu(values)
    if isinstance(layer, nn.PixelShuffle):
        _, rows, columns, _ = values.shape
        blocks = values.reshape(rows, columns, 2, 2).transpose(0, 2, 1, 3)
        return blocks.reshape(1, 2 * rows, 2 * columns, 1)
    weight = layer.weight.numpy()
    bias = layer.bias.numpy()
    layout = ("NHWC", "HWIO", "NHWC")
    if isinstance(layer, nn.Linear):
        return values @ weight.T + bias
    kernel = weight.transpose(2, 3, 1, 0)
    if isinstance(layer, nn.Conv2d):
        return (
            jax.lax.conv_general_dilated(values, kernel, (1, 1), "SAME", None, None, layout) + bias
        )
    return jax.lax.conv_transpose(values, kernel, (2, 2), "SAME", None, layout, True) + bias
