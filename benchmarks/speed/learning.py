"""Training of priors and amortized samplers, and an amortized sampler's draws and calibration."""

from functools import partial

import torch
from amortized_peers import train_bayesflow, train_sbi
from enumerable import make_rectangle_problem

import ganinverse as gi

from .problems import (
    TRAINING_STEP_COUNT,
    load_trained_sampler,
    make_inclusion_problem,
    simulate_measurements,
)
from .trial import Rates, Run, Trial

#: The duration of each run of `train_model` and of the plain loop.
TRAINING_SECONDS = 2.0
PEER_TRAINING_MINUTES = 0.5


def measure_step_rates(side: int, *, route: int) -> Rates:
    from training import REPEAT_COUNT, compare_step_rates

    rate, plain_rate = compare_step_rates(route, side, "cpu", TRAINING_SECONDS)
    return Rates(rate, "A plain eager loop", plain_rate, REPEAT_COUNT)


def prepare_prior_training(example_count: int) -> Trial:
    """Times the work before and after a training loop of `TRAINING_STEP_COUNT` steps."""
    return Trial(
        partial(
            gi.train_prior,
            make_inclusion_problem(example_count)[0],
            steps=TRAINING_STEP_COUNT,
            seed=0,
        )
    )


def prepare_amortized_training(example_count: int) -> Trial:
    examples, problem = make_inclusion_problem(example_count)
    return Trial(
        partial(gi.train_amortized, examples, problem=problem, steps=TRAINING_STEP_COUNT, seed=0)
    )


def prepare_draws(draw_count: int, *, posteriors: int = 1) -> Trial:
    run = partial(
        load_trained_sampler().sample, simulate_measurements(posteriors), draws=draw_count, seed=0
    )
    return Trial(run, amount=lambda _: draw_count * posteriors)


def prepare_calibration(case_count: int) -> Trial:
    fields, problem = make_inclusion_problem(case_count, seed=1)
    return Trial(partial(gi.calibrate, load_trained_sampler(), problem, fields, draws=100, seed=0))


def prepare_flow_comparison(draw_count: int) -> Trial:
    """Draws beside flow matching, which amortized_exact.py shows to be about as accurate.

    sbi's ODE solver adapts its step size to the trained vector field, so the peers are trained too.
    """
    case = make_rectangle_problem()
    measurement = case.simulate_measurements()[0]
    sampler = gi.train_amortized(
        case.sample_examples(), problem=case.problem, steps=TRAINING_STEP_COUNT, seed=0
    )

    def prepare_peer(train) -> Run:
        return partial(train(case, PEER_TRAINING_MINUTES), measurement, draw_count)

    def sample_fields() -> torch.Tensor:
        return sampler.sample(measurement, draws=draw_count, seed=0).samples

    peers = {
        "BayesFlow": partial(prepare_peer, train_bayesflow),
        "sbi": partial(prepare_peer, partial(train_sbi, model="fmpe")),
    }
    return Trial(sample_fields, peers, amount=len)
