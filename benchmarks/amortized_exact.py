"""Amortized inference and its peers against an enumerated posterior, at equal training time.

Prints one Markdown row for each method:

    pip install bayesflow jax sbi  # for the peers only
    python benchmarks/amortized_exact.py rectangles default plain bayesflow --minutes 5

Every method gets the same 8,000 fields, with new noise at each step, and a learning rate that
falls to zero as its time ends. Compilation is not counted against a peer.
"""

import argparse
import statistics
import time
from functools import partial

import torch
from amortized_peers import Sampler, train_bayesflow, train_sbi
from enumerable import DRAW_COUNT, PRIORS, EnumerableProblem

import ganinverse as gi


def train_ganinverse(case: EnumerableProblem, minutes: float, **options) -> Sampler:
    sampler = gi.train_amortized(
        case.sample_examples(), problem=case.problem, minutes=minutes, seed=0, **options
    )
    return lambda y, draw_count: sampler.sample(y, draws=draw_count, refine=False, seed=0).samples


METHODS = {
    "default": train_ganinverse,
    "no-critic": partial(train_ganinverse, critic_weight=0),
    "plain": partial(train_ganinverse, objective="plain"),
    "bayesflow": train_bayesflow,
    **{f"sbi-{model}": partial(train_sbi, model=model) for model in ("mdn", "nsf", "maf", "fmpe")},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prior", choices=PRIORS)
    parser.add_argument("methods", nargs="+", choices=METHODS)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--draws", type=int, default=DRAW_COUNT)
    parser.add_argument("--measurements", type=int, default=32)
    arguments = parser.parse_args()
    case = PRIORS[arguments.prior]()
    measurements = case.simulate_measurements()[: arguments.measurements]
    print(
        "| Method | Mean error | Std error | Distance to the nearest field | Draws a second |\n"
        "|---|---|---|---|---|"
    )
    for name in arguments.methods:
        sample = METHODS[name](case, arguments.minutes)
        draws = []
        seconds = []
        for y in measurements:
            start_time = time.perf_counter()
            draws.append(sample(y, arguments.draws))
            seconds.append(time.perf_counter() - start_time)
        all_draws = torch.stack(draws)
        mean_error, std_error = case.compute_errors(all_draws, measurements)
        # The distance from a draw to the nearest field of the prior, relative to a draw's norm.
        subset = all_draws[:, :16].flatten(0, 1).flatten(1).float()
        distances = torch.cdist(subset, case.fields.flatten(1)).amin(1)
        relative_distance = distances.mean() / subset.norm(dim=1).mean()
        draws_per_second = arguments.draws / statistics.median(seconds)
        print(
            f"| {name} | {mean_error:.3f} | {std_error:.3f} | {relative_distance:.3f} "
            f"| {draws_per_second:,.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
