"""Training steps per second, beside a plain float32 eager loop on the same networks and losses.

    python benchmarks/training.py [--seconds 4]

The plain loop has torch's default Adam and memory format. Our figure covers all of `train_model`:
its weight averaging, its validation and, on a GPU, the capture of its CUDA graph. Route 2 is timed
after its regression phase. Each figure is the median of five alternating runs.
"""

import argparse
import statistics
import time
import warnings
from contextlib import suppress
from unittest import mock

import torch

import forward_models as fm
import ganinverse as gi
from ganinverse.networks.layers import use_channels_last
from ganinverse.runtime.budget import Budget
from ganinverse.runtime.devices import resolve_device
from ganinverse.runtime.rng import make_rng
from ganinverse.storage.checkpoint import Checkpoint
from ganinverse.training.loop import train_model
from ganinverse.training.objective import Objective

REPEAT_COUNT = 5


def capture_training_arguments(route: int, side: int, device: str | None):
    """The objective, validation metric and config that an entry point passes to `train_model`."""
    fields = gi.fields.inclusions(1000, (side, side), seed=0)
    target = f"ganinverse.{'priors' if route == 1 else 'amortized'}.train.train_model"
    with mock.patch(target, side_effect=StopIteration) as mock_train, suppress(StopIteration):
        if route == 1:
            gi.train_prior(fields, seed=0, device=device)
        else:
            model = fm.HeatConduction((side, side))
            problem = gi.InverseProblem(model, gi.GaussianNoise(std=0.02))
            gi.train_amortized(fields, problem=problem, seed=0, device=device)
    return mock_train.call_args.args[:3]


def measure_plain_loop(objective: Objective, rng: torch.Generator, seconds: float) -> float:
    """The plain loop's steps per second."""
    modules = {name: config.module for name, config in objective.optimizer_configs.items()}
    optimizers = {}
    for name, module in modules.items():
        module.to(memory_format=torch.contiguous_format)
        optimizers[name] = torch.optim.Adam(module.parameters(), 1e-4)
    step_count = 0
    start_time = time.perf_counter()
    while time.perf_counter() < start_time + seconds:
        for name, loss in objective.compute_losses(rng):
            optimizer = optimizers[name]
            optimizer.zero_grad()
            loss.backward(inputs=optimizer.param_groups[0]["params"])
            optimizer.step()
        step_count += 1
    loss.item()  # Waits for the device.
    for module in modules.values():
        use_channels_last(module)
    return step_count / (time.perf_counter() - start_time)


def compare_step_rates(
    route: int, side: int, device: str | None, seconds: float
) -> tuple[float, float]:
    """The steps per second of `train_model` and of the plain loop, with `seconds` for each run."""
    objective, metric, config = capture_training_arguments(route, side, device)
    if route == 2:
        objective.regression_step_count = None
    rng = make_rng(0, "benchmark", resolve_device(device))
    rates = []
    plain_rates = []
    for _ in range(REPEAT_COUNT):
        plain_rates.append(measure_plain_loop(objective, rng, seconds))
        budget = Budget.from_training_limits(seconds / 60, None)
        with warnings.catch_warnings(action="ignore"):
            _, record = train_model(
                objective, metric, config, budget, checkpoint=Checkpoint(), rng=rng
            )
        rates.append(record.steps / record.seconds)
    return statistics.median(rates), statistics.median(plain_rates)


def print_table(device: str | None, seconds: float) -> None:
    print("| Training, 64x64 | Steps a second | Plain loop | Ratio |\n|---|--:|--:|--:|")
    for route in (1, 2):
        rate, plain_rate = compare_step_rates(route, 64, device, seconds)
        ratio = rate / plain_rate
        print(f"| Route {route} | {rate:.1f} | {plain_rate:.1f} | {ratio:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4)
    print_table(None, parser.parse_args().seconds)
