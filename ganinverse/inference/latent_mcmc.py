"""`sample_posterior`: MCMC over a prior's latent, with the forward model in the likelihood."""

import math
import time
from collections.abc import Iterator
from functools import partial
from typing import Literal

import torch

from ..mcmc.diagnostics import MIN_ESS
from ..posterior.draws import MAX_STORED_VALUES
from ..posterior.result import Posterior, warn_if_untrusted
from ..priors import Prior
from ..problem.inverse_problem import InverseProblem
from ..runtime.budget import Budget, convert_minutes
from ..runtime.chunking import get_chunk_size
from ..runtime.devices import Device, disable_reduced_precision, get_device_name
from ..runtime.distributed import get_process_group
from ..runtime.progress import create_progress_bar
from ..runtime.rng import make_rng, sample_seed
from ..runtime.validation import Array
from ..storage.checkpoint import Checkpoint, CheckpointPath
from ..storage.collectives import map_across_ranks
from ..storage.recovery import make_resumable
from . import thresholds
from .batching import run_batched
from .diffusion.options import AnnealingConfig
from .diffusion.sampling import sample_diffusion_posteriors
from .initialization import GeneratorErrorMode, InferenceContext
from .measurement_run import MeasurementRun, SamplingResult
from .options import SamplerConfig, SamplingRequest, create_request


@make_resumable
@disable_reduced_precision()
def sample_posterior(
    problem: InverseProblem,
    prior: Prior,
    y: Array,
    *,
    seed: int | None = None,
    ess: int = MIN_ESS,
    budget: int | None = None,
    minutes: float | None = None,
    generator_error: GeneratorErrorMode = True,
    tempering: bool | None = None,
    backend: Literal["native", "pyro"] = "native",
    kernel: Literal["hmc", "nuts"] | None = None,
    chains: int | None = None,
    draws: int | None = None,
    warmup: int | None = None,
    target_acceptance: float = 0.8,
    max_steps: int = 127,
    checkpoint: CheckpointPath | Checkpoint = None,
    device: Device = None,
    progress: bool | None = None,
) -> Posterior | list[Posterior]:
    """The posterior of the field given the measurement `y`.

    It runs until the chains have converged or the budget is spent; ``settings["ended"]`` says
    which. A result that fails a check is returned with an `UntrustedWarning`.

    A `DiffusionPrior` and a model with a gradient give independent draws, from longer schedules
    until two agree. Of the sampler's options, only `draws`, `budget` and `minutes` then apply.

    Args:
        y: One measurement, or several along a first axis, which gives a list of posteriors.
            NaN marks a missing reading.
        seed: Makes the run reproducible, unless `minutes` is given.
        ess: The minimum effective sample size. Cheap posteriors get several thousand.
        budget: The most gradients for one measurement, after the start search; for a model
            without a gradient, solves. By default 2 million, falling to 500,000 for large fields,
            and no limit if `minutes` is given. On a GPU it grows with the default chains.
        minutes: A time limit for the whole call. Not available with Pyro.
        generator_error: Include the representation error of a trained generator. "sampled" never
            linearizes the model in that error, at the cost of many more gradients.
        tempering: True always uses tempered SMC, which estimates the modes' weights, and False
            never. By default it is used where chains from competing optima do not mix.
        backend: "pyro" runs Pyro's NUTS, one chain after another, for a fixed number of draws.
        kernel: Use plain "hmc" or "nuts", and never split HMC.
        chains: By default 16, more for an easy posterior, 32 to 256 on a GPU, and 4 with Pyro.
        draws: A fixed number for each chain, in place of the stopping rule and of tempering. For a
            diffusion prior, the total: by default 64, or 256 on a GPU.
        warmup: Iterations for each chain that adapt the kernel and are discarded.
        target_acceptance: Higher values give smaller steps and fewer divergences.
        max_steps: The most gradients that one draw may cost.
        checkpoint: A file to which the run is saved periodically. The same call resumes from it.
            Several measurements are then sampled one after another. Not available with Pyro.
        device: By default the GPU if there is one.
        progress: Show a progress bar; by default only on a terminal.
    """
    time_budget = Budget(seconds=convert_minutes(minutes))
    request = create_request(
        problem,
        prior,
        y,
        seed=seed,
        ess=ess,
        budget=budget,
        minutes=minutes,
        generator_error=generator_error,
        tempering=tempering,
        backend=backend,
        kernel=kernel,
        chains=chains,
        draws=draws,
        warmup=warmup,
        target_acceptance=target_acceptance,
        max_steps=max_steps,
        checkpoint=checkpoint,
        device=device,
    )
    device = request.context.device
    settings = [vars(request.config), minutes, generator_error, get_device_name(device)]
    inputs = {"problem": problem, "prior": prior, "y": request.measurements, "settings": settings}
    checkpoint = Checkpoint.open_file(checkpoint, seed, inputs)
    # Equal latents can give a uniform field, on which a moved sensor or another blur has no effect.
    latent = torch.rand(1, prior.latent_dim, generator=make_rng(0, "probe"), device="cpu")
    latent = latent.to(device, torch.float64)
    input_shape = problem.input_shape or prior.shape
    checkpoint.verify_outputs(
        "model, noise or prior",
        lambda: problem.compute_reference_output(prior(latent).reshape(input_shape)),
    )
    time_budget.include_resumed_time(checkpoint)
    with checkpoint.save_on_interrupt():
        run_arguments = checkpoint, time_budget.deadline, progress
        if isinstance(config := request.config, AnnealingConfig):
            posteriors = sample_diffusion_posteriors(
                request.context, request.measurements, config, *run_arguments
            )
        else:
            posteriors = _sample_measurements(request, config, *run_arguments)
    warn_if_untrusted(posteriors)
    return posteriors[0] if request.is_single else posteriors


def has_failed_solves(posterior: Posterior) -> bool:
    """Whether it is untrusted and had failed solves, which a simulator outage may have caused."""
    diagnostics = posterior.diagnostics
    return bool(diagnostics.chains and diagnostics.chains.failures) and not diagnostics.trusted


def _sample_measurements(
    request: SamplingRequest,
    config: SamplerConfig,
    checkpoint: Checkpoint,
    deadline: float,
    progress: bool | None,
) -> list[Posterior]:
    """Ranks divide the measurements or, if there are fewer of those, each measurement's chains."""
    rng = make_rng(checkpoint.seed, "starts")
    runs = [
        MeasurementRun(
            request.context,
            config,
            measurement,
            sample_seed(rng),
            checkpoint,
            f"measurement {index}",
            progress,
        )
        for index, measurement in enumerate(request.measurements)
    ]
    rank_count = get_process_group().size
    has_named_file = bool(checkpoint)
    divides_measurements = rank_count > 1 and (
        config.uses_pyro or (len(runs) >= rank_count and not has_named_file)
    )
    divides_chains = rank_count > 1 and not divides_measurements
    # A batch's results depend on its other rows in the last bits, which a resumed run would change.
    batch_size = 1 if has_named_file or divides_chains else _get_batch_size(request.context, config)

    def iterate_results(indices: range) -> Iterator[SamplingResult]:
        selected_runs = [runs[index] for index in indices]
        return _run_samplers(selected_runs, batch_size, deadline, progress and not config.uses_pyro)

    results = (
        map_across_ranks(lambda indices: list(iterate_results(indices)), len(runs))
        if divides_measurements
        else iterate_results(range(len(runs)))
    )
    posteriors: list[Posterior] = []
    for run, result in zip(runs, results, strict=True):
        now = time.perf_counter()
        run_deadline = now + (deadline - now) / (len(runs) - len(posteriors))
        posteriors.append(run.build_posterior(result, MAX_STORED_VALUES // len(runs), run_deadline))
        if has_failed_solves(posteriors[-1]):
            checkpoint.drop_entry(run.name, result.seconds)
    return posteriors


def _get_batch_size(context: InferenceContext, config: SamplerConfig) -> int:
    """The number of measurements whose chains fit in one chunk of the model's input."""
    # On a GPU one measurement's chains fill a batch, whose constant shape allows a CUDA graph.
    if config.uses_pyro or context.device.type != "cpu":
        return 1
    chunk_size = get_chunk_size(math.prod(context.prior.shape))
    return min(
        max(chunk_size // thresholds.CPU_CHAIN_COUNT, 1), thresholds.MAX_BATCHED_MEASUREMENTS
    )


def _run_samplers(
    runs: list[MeasurementRun], batch_size: int, deadline: float, progress: bool | None
) -> Iterator[SamplingResult]:
    """Run `batch_size` samplers at a time. Each batch gets its fraction of the remaining time."""
    completed_fractions = {run.name: 0.0 for run in runs}
    with create_progress_bar("Sampling", len(runs), progress) as bar:

        def report_progress(name: str, fraction: float) -> None:
            bar.update(max(fraction - completed_fractions[name], 0))
            completed_fractions[name] = max(fraction, completed_fractions[name])

        async def load_or_sample(
            run: MeasurementRun, batch_deadline: float, run_count: int
        ) -> SamplingResult:
            sample = partial(
                run.run_sampler, batch_deadline, run_count, partial(report_progress, run.name)
            )
            return await run.checkpoint.load_or_await(run.name, sample)

        for start in range(0, len(runs), batch_size):
            batch = runs[start : start + batch_size]
            now = time.perf_counter()
            batch_deadline = now + (deadline - now) * len(batch) / (len(runs) - start)
            yield from run_batched(
                [load_or_sample(run, batch_deadline, len(batch)) for run in batch]
            )
