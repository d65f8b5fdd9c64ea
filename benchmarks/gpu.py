"""The GPU's headline figures.

    python benchmarks/gpu.py [physics] [training] [draws] [posterior] [--prior FILE]

Rates are the median of five runs after one warm-up run. `posterior` times one default call of
`sample_posterior`, from measurement to verdict, for each of three inclusions at 64x64; its prior is
trained for half a minute, and saved in FILE.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import training

import forward_models as fm
import ganinverse as gi
from ganinverse.runtime.cuda_graphs import EAGER_CALL_COUNT, CudaGraphFunction

SHAPE = (64, 64)
PROBLEM = gi.InverseProblem(fm.HeatConduction(SHAPE), gi.GaussianNoise(std=0.018))


def measure_seconds(run: Callable[[], object], call_count: int = 1) -> float:
    """The median seconds for one call of `run`, over five timings of `call_count` calls."""
    timings = []
    for _ in range(6):
        start_time = time.perf_counter()
        for _ in range(call_count):
            run()
        torch.cuda.synchronize()
        timings.append((time.perf_counter() - start_time) / call_count)
    return statistics.median(timings[1:])


def measure_gradient_seconds(model: fm.ForwardModel, batch_size: int, dtype: torch.dtype) -> float:
    """Seconds for one batched gradient, replayed from a CUDA graph as in a sampler."""

    def compute_gradient(fields: torch.Tensor) -> tuple[torch.Tensor, ...]:
        leaf = fields.detach().requires_grad_()
        return torch.autograd.grad(model(leaf).square().sum(), leaf)

    fields = torch.randn(batch_size, *model.input_shape, dtype=dtype, device="cuda").exp()
    graphed_gradient = CudaGraphFunction(compute_gradient)
    return measure_seconds(lambda: graphed_gradient(fields), EAGER_CALL_COUNT + 1)


def report_gradient_rates() -> None:
    angles = torch.arange(128) * 180 / 128
    batch_sizes = (32, 256, 2048)
    models = {
        "Conduction, 28x28, float64": fm.HeatConduction((28, 28)),
        "Conduction, 64x64, float64": PROBLEM.model,
        "Conduction, 128x128, float64": fm.HeatConduction((128, 128)),
        "Radon, 128x128, 128 views, float32": fm.Radon((128, 128), angles_deg=angles),
        "Backward heat, 64x64, float32": fm.BackwardHeat(SHAPE, diffusivity=0.2),
    }
    print("| Gradients a second | Batch of 32 | 256 | 2,048 |\n|---|--:|--:|--:|")
    for name, model in models.items():
        dtype = getattr(torch, name.split()[-1])
        rates = (
            f"{batch_size / measure_gradient_seconds(model, batch_size, dtype):,.0f}"
            for batch_size in batch_sizes
        )
        print(f"| {name} | {' | '.join(rates)} |", flush=True)


def report_draw_rates() -> None:
    fields = gi.fields.inclusions(1000, SHAPE, seed=0)
    sampler = gi.train_amortized(fields, problem=PROBLEM, steps=20, seed=0)
    y = PROBLEM.simulate(fields[0], seed=0)
    for draw_count in (1000, 8000, 100_000):
        rate = draw_count / measure_seconds(
            lambda draw_count=draw_count: sampler.sample(y, draws=draw_count, refine=False, seed=0)
        )
        print(f"Route 2 at 64x64, {draw_count:,} draws with their statistics: {rate:,.0f} a second")


def report_posterior_times(prior_path: Path | None) -> None:
    if prior_path and prior_path.exists():
        prior = gi.load(prior_path)
    else:
        prior = gi.train_prior(gi.fields.inclusions(20_000, SHAPE, seed=0), minutes=0.5, seed=0)
        if prior_path:
            prior.save(prior_path)
    print(
        "| Field | Seconds | Converged | R-hat | Gradients | Sampler |\n|---|--:|---|--:|--:|---|"
    )
    for number, truth in enumerate(gi.fields.inclusions(3, SHAPE, seed=1), start=1):
        y = PROBLEM.simulate(truth, seed=number)
        start_time = time.perf_counter()
        posterior = gi.sample_posterior(PROBLEM, prior, y, seed=number)
        seconds = time.perf_counter() - start_time
        diagnostics = posterior.diagnostics
        settings = posterior.settings
        print(
            f"| {number} | {seconds:.1f} | {diagnostics.converged} "
            f"| {diagnostics.chains.rhat.max():.3f} "
            f"| {settings['gradients']:,} | {settings['sampler']} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--prior", type=Path)
    arguments = parser.parse_args()
    reports = {
        "physics": report_gradient_rates,
        "training": lambda: training.print_table("cuda", seconds=1.0),
        "draws": report_draw_rates,
        "posterior": lambda: report_posterior_times(arguments.prior),
    }
    if not torch.cuda.is_available() or set(arguments.parts) - reports.keys():
        parser.error(f"This needs a GPU, and its parts are {', '.join(reports)}.")
    warnings.simplefilter("ignore")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name in arguments.parts or reports:
        print()
        reports[name]()


if __name__ == "__main__":
    main()
