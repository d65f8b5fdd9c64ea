"""BayesFlow and sbi, trained for a fixed time on an enumerable problem."""

import contextlib
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator

import torch
from enumerable import EnumerableProblem
from torch import Tensor
from torch.distributions import Independent, Normal

#: From one measurement and a draw count to ``(draw_count, H, W)`` draws.
Sampler = Callable[[Tensor, int], Tensor]


def _iterate_batches(
    case: EnumerableProblem, batch_size: int, minutes: float
) -> Iterator[tuple[Tensor, Tensor, float]]:
    """Yield fields, measurements and a cosine learning-rate factor, timed from step 3."""
    fields = case.sample_examples()
    predictions = case.problem.model(fields)
    step = 0
    start_time = time.perf_counter()
    while (
        elapsed_fraction := 0 if step < 3 else (time.perf_counter() - start_time) / (60 * minutes)
    ) < 1:
        indices = torch.randint(len(fields), (batch_size,))
        step = step + 1
        measurements = predictions[indices] + case.noise_std * torch.randn_like(
            predictions[indices]
        )
        yield (
            fields[indices],
            measurements,
            min(step / 50, (1 + math.cos(math.pi * elapsed_fraction)) / 2),
        )
        start_time = time.perf_counter() if step < 3 else start_time


def train_bayesflow(case: EnumerableProblem, minutes: float) -> Sampler:
    """Flow matching with BayesFlow's U-Net, sized for a CPU and compiled by JAX."""
    os.environ["KERAS_BACKEND"] = "jax"
    import bayesflow as bf
    import jax
    import keras

    torch.manual_seed(0)
    keras.utils.set_random_seed(0)
    center = case.fields.mean()
    std = case.fields.std()

    def to_image(values: Tensor):
        return ((values - center) / std)[..., None].numpy()

    unet_options = {"widths": (8, 16, 32), "res_blocks": 1, "attn_stage": None, "groups": 4}
    network = bf.networks.FlowMatching(
        subnet=bf.networks.UNet,
        subnet_kwargs=unet_options,
        integrate_kwargs={"method": "euler", "steps": 10},
    )
    approximator = bf.ContinuousApproximator(
        inference_network=network, adapter=bf.Adapter(), standardize=None
    )
    approximator.compile(optimizer=keras.optimizers.Adam(3e-3, clipnorm=1.5))

    def as_batch(fields: Tensor, measurements: Tensor) -> dict:
        return {
            "inference_variables": to_image(fields),
            "inference_conditions": to_image(measurements),
        }

    first_batch = keras.tree.map_structure(
        keras.ops.convert_to_tensor, as_batch(*[case.fields[:16]] * 2)
    )
    approximator.build_from_data(first_batch)
    approximator.compute_metrics(**first_batch)
    optimizer = approximator.optimizer
    optimizer.build(approximator.trainable_variables)
    # The step that `fit` compiles, driven here so that training can stop at a time limit.
    groups = (
        approximator.trainable_variables,
        approximator.non_trainable_variables,
        optimizer.variables,
        approximator.metrics_variables,
    )
    state = tuple([variable.value for variable in group] for group in groups)
    step = jax.jit(approximator.stateless_train_step)
    rate_index = [variable.name for variable in optimizer.variables].index("learning_rate")
    for fields, measurements, rate_factor in _iterate_batches(case, 16, minutes):
        state[2][rate_index] = jax.numpy.float32(3e-3 * rate_factor)
        _, state = jax.block_until_ready(step(state, as_batch(fields, measurements)))
    for variable, value in zip(approximator.trainable_variables, state[0], strict=True):
        variable.assign(value)

    @jax.jit
    def integrate_flow(noise, conditions):
        return network(noise, conditions=conditions, inverse=True)

    def sample(y: Tensor, draw_count: int) -> Tensor:
        conditions = to_image(y.expand(50, *y.shape))
        chunks = [
            integrate_flow(torch.randn(conditions.shape).numpy(), conditions)
            for _ in range(-(-draw_count // 50))
        ]
        return (
            torch.cat([torch.from_dlpack(chunk) for chunk in chunks])[:draw_count, ..., 0] * std
            + center
        )

    return sample


def train_sbi(case: EnumerableProblem, minutes: float, *, model: str) -> Sampler:
    """sbi's estimators do best on few dimensions, so fields and readings are reduced by PCA."""
    from sbi.inference import FMPE
    from sbi.neural_nets import posterior_flow_nn, posterior_nn

    torch.manual_seed(0)
    examples = case.sample_examples()
    field_mean, field_basis = _fit_pca(examples, 128 if model == "fmpe" else 48)
    reading_mean, reading_basis = _fit_pca(case.problem.model(examples), 32)

    def encode_pairs(fields: Tensor, measurements: Tensor) -> tuple[Tensor, Tensor]:
        # The fields are a finite list; without added noise a density on them has no optimum.
        theta = (fields.flatten(1) - field_mean) @ field_basis
        theta = theta + 0.1 * examples[0].std() * torch.randn_like(theta)
        return theta, (measurements.flatten(1) - reading_mean) @ reading_basis

    build_estimator = (
        posterior_flow_nn("mlp", hidden_features=256)
        if model == "fmpe"
        else posterior_nn(model, hidden_features=128)
    )
    estimator = build_estimator(*encode_pairs(examples, case.problem.simulate(examples, seed=0)))
    optimizer = torch.optim.Adam(estimator.parameters(), fused=True)
    for fields, measurements, rate_factor in _iterate_batches(case, 200, minutes):
        optimizer.zero_grad()
        estimator.loss(*encode_pairs(fields, measurements)).mean().backward()
        torch.nn.utils.clip_grad_norm_(estimator.parameters(), 5.0)
        optimizer.param_groups[0]["lr"] = 2e-3 * rate_factor
        optimizer.step()
    estimator.eval()
    unbounded_prior = Independent(Normal(torch.zeros(field_basis.shape[1]), 1.0), 1)
    flow = None
    if model == "fmpe":
        # sbi writes its logs to the working directory.
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            flow = FMPE(unbounded_prior).build_posterior(estimator, sample_with="ode")

    @torch.no_grad()
    def sample(y: Tensor, draw_count: int) -> Tensor:
        x = (y.flatten()[None] - reading_mean) @ reading_basis
        theta = (
            flow.sample((draw_count,), x=x, show_progress_bars=False)
            if flow
            else estimator.sample((draw_count,), x)[:, 0]
        )
        fields = (theta @ field_basis.T + field_mean).reshape(draw_count, *examples.shape[1:])
        return fields.clamp(examples.min(), examples.max())

    return sample


def _fit_pca(values: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The mean of the flattened `values`, and their ``(d, rank)`` leading eigenvectors."""
    rows = values.flatten(1)
    return rows.mean(0), torch.linalg.eigh(rows.T.cov()).eigenvectors[:, -rank:]
