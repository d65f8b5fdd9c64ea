"""Latent-space MCMC, with default settings, against an enumerated posterior.

python benchmarks/prior_exact.py rectangles slabs ellipses --minutes 10
"""

import argparse
import time
import warnings

import torch
from enumerable import PRIORS

import ganinverse as gi


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("priors", nargs="+", choices=PRIORS)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--steps", type=int, help="instead of --minutes")
    parser.add_argument("--measurements", type=int, default=16)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", gi.UntrustedWarning)
    print(
        "| Prior | Mean error | Std error | Converged | CPU minutes of training "
        "| CPU seconds a posterior |\n" + "|---" * 6 + "|"
    )
    for name in arguments.priors:
        case = PRIORS[name]()
        measurements = case.simulate_measurements()[: arguments.measurements]
        minutes = None if arguments.steps else arguments.minutes
        start_time = time.process_time()
        prior = gi.train_prior(
            case.sample_examples(), minutes=minutes, steps=arguments.steps, seed=0
        )
        training_minutes = (time.process_time() - start_time) / 60
        start_time = time.process_time()
        posteriors = gi.sample_posterior(case.problem, prior, measurements, seed=0)
        seconds = (time.process_time() - start_time) / len(posteriors)
        draws = [
            posterior.draws.select_draws(torch.linspace(0, posterior.draws.count - 1, 1000).long())
            for posterior in posteriors
        ]
        mean_error, std_error = case.compute_errors(torch.stack(draws), measurements)
        converged_count = sum(posterior.diagnostics.converged for posterior in posteriors)
        print(
            f"| {name} | {mean_error:.3f} | {std_error:.3f} "
            f"| {converged_count} of {len(posteriors)} "
            f"| {training_minutes:.1f} | {seconds:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
