"""Record the seeded output of each entry point, to show that a refactoring changes no bit.

    python benchmarks/seeded_outputs.py record FILE.npz [NAME ...]
    python benchmarks/seeded_outputs.py compare FILE.npz [NAME ...]

Record on one commit and compare on another, on the same machine. Only public names are used.
"""

import argparse
import sys
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import forward_models as fm
import ganinverse as gi

SHAPE = (10, 12)
OPTIONS = {"seed": 0, "device": "cpu"}
FIELDS = gi.fields.inclusions(120, SHAPE, radius=(0.2, 0.4), seed=0)
VECTORS = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
POINTS = [(0.3, 0.4), (0.7, 0.5), (0.5, 0.8)]
ANGLES = np.arange(6) * 30.0
MODELS: dict[str, Callable[[], fm.ForwardModel]] = {
    "conduction": partial(fm.HeatConduction, SHAPE, boundaries={"left": fm.Convective(2.0)}),
    "backward-heat": partial(fm.BackwardHeat, SHAPE, diffusivity=0.2),
    "radon": partial(fm.Radon, SHAPE, angles_deg=ANGLES),
    "sensors": partial(fm.HeatConduction, SHAPE, sensors=POINTS),
    "transient": partial(fm.TransientHeat, SHAPE, diffusivity=0.1),
    "burgers": partial(fm.Burgers, 16, times=[0.1, 0.3]),
}


def evaluate_model(name: str) -> list[Tensor]:
    model = MODELS[name]()
    fields = gi.fields.pinned_paths(3, 16, seed=0) if name == "burgers" else FIELDS[:3]
    fields = fields.double().requires_grad_()
    outputs = model(fields)
    return [outputs, *torch.autograd.grad(outputs.square().sum(), fields)]


def make_problem(name: str) -> gi.InverseProblem:
    return gi.InverseProblem(MODELS[name](), gi.GaussianNoise(std=0.1))


def get_draws(posterior: gi.Posterior) -> list[Tensor]:
    return [posterior.samples, torch.tensor(posterior.diagnostics.fit.misfit)]


@cache
def train_prior(objective: str = "wasserstein") -> gi.TrainedPrior:
    return gi.train_prior(FIELDS, steps=6, width=4, latent_dim=4, objective=objective, **OPTIONS)


@cache
def train_sampler(name: str, **options: object) -> gi.AmortizedSampler:
    return gi.train_amortized(
        FIELDS, problem=make_problem(name), steps=8, width=8, **options, **OPTIONS
    )


def sample_amortized(name: str, **options: object) -> list[Tensor]:
    y = make_problem(name).simulate(FIELDS[0], seed=0)
    return get_draws(train_sampler(name, **options).sample(y, draws=4, seed=0))


def sample_latent(
    name: str, method: Callable = gi.sample_posterior, **options: object
) -> list[Tensor]:
    problem = make_problem(name)
    return get_draws(
        method(problem, train_prior(), problem.simulate(FIELDS[0], seed=0), **options, **OPTIONS)
    )


def sample_vectors(
    model: Callable[[Tensor], object], method: Callable = gi.sample_posterior
) -> list[Tensor]:
    problem = gi.InverseProblem(model, gi.GaussianNoise(std=0.3), input_shape=(3,))
    posteriors = method(problem, gi.GaussianPrior.fit(VECTORS), VECTORS[:2].abs(), **OPTIONS)
    return [posterior.samples for posterior in posteriors]


def sample_density(kernel: str) -> list[Tensor]:
    options = {"draws": 10, "warmup": 30, "kernel": kernel, **OPTIONS}
    return [gi.mcmc.sample(lambda x: -x.pow(4).sum(1), VECTORS[:4], **options).values]


def calibrate_sampler() -> list[Tensor]:
    result = gi.calibrate(
        train_sampler("radon"), make_problem("radon"), FIELDS[:4], draws=8, **OPTIONS
    )
    return [result.rank_histogram, torch.tensor([result.crps, result.baseline.crps])]


def train_corrected() -> list[Tensor]:
    coarse = fm.HeatConduction((5, 6), sensors=POINTS)
    model = gi.train_discrepancy(
        FIELDS, coarse=coarse, fine=MODELS["sensors"](), steps=6, **OPTIONS
    )
    problem = gi.InverseProblem(model, gi.GaussianNoise(std=0.001))
    return [problem.simulate(FIELDS[:2], seed=0), model.error_factor, model.error_std]


def minimize_variation() -> list[Tensor]:
    problem = make_problem("radon")
    return [
        gi.total_variation(
            problem, problem.simulate(FIELDS[0], seed=0), weight=0.1, bounds=(1, 10), iterations=30
        )
    ]


SHORT_RUN = {"chains": 4, "draws": 5, "warmup": 12, "max_steps": 3}
CASES: dict[str, Callable[[], list[Tensor]]] = {
    **{f"model-{name}": partial(evaluate_model, name) for name in MODELS},
    "model-fbp": lambda: [MODELS["radon"]().fbp(MODELS["radon"]()(FIELDS[:2]))],
    "fields": lambda: [
        generate(2, (16, 16), seed=0)
        for generate in (
            gi.fields.shepp_logan,
            gi.fields.rectangles,
            gi.fields.gaussian_random_fields,
            partial(gi.fields.cahn_hilliard, stripe_width=0.3),
        )
    ],
    "prior-gan": lambda: [
        train_prior().sample(2, seed=0),
        train_prior().baseline.sample(2, seed=0),
    ],
    "prior-vae": lambda: [train_prior("variational").sample(2, seed=0)],
    "prior-vector": lambda: [gi.train_prior(VECTORS, steps=6, **OPTIONS).sample(2, seed=0)],
    "inference-hmc": partial(sample_latent, "conduction", **SHORT_RUN),
    "inference-nuts": partial(sample_latent, "backward-heat", kernel="nuts", **SHORT_RUN),
    "inference-smc": partial(sample_latent, "radon", tempering=True, budget=3000),
    "inference-batch": partial(sample_vectors, torch.sinh),
    "inference-modes": partial(
        sample_vectors, lambda x: torch.cat([x[:, :1].square(), x[:, 1:]], 1)
    ),
    "inference-pcn": partial(sample_vectors, lambda x: x.numpy() * 2),
    "inference-laplace": partial(sample_latent, "backward-heat", gi.laplace_posterior, draws=8),
    "inference-linear": partial(sample_vectors, lambda x: x.cumsum(1), gi.laplace_posterior),
    "inference-variation": minimize_variation,
    **{f"mcmc-{kernel}": partial(sample_density, kernel) for kernel in ("hmc", "nuts")},
    "amortized-grid": partial(sample_amortized, "radon"),
    "amortized-gaps": partial(sample_amortized, "conduction", gaps=0.2),
    "amortized-plain": partial(sample_amortized, "sensors", objective="plain"),
    "amortized-pairs": lambda: [
        gi.train_amortized(VECTORS, measurements=VECTORS.cumsum(1), steps=6, **OPTIONS)
        .sample(VECTORS[0], draws=4, seed=0)
        .samples
    ],
    "amortized-locality": lambda: [
        gi.locality(
            train_sampler("radon"), MODELS["radon"]()(FIELDS[:2]), [(3, 4)], latents=2, seed=0
        )
    ],
    "calibration": calibrate_sampler,
    "placement": lambda: [
        gi.place_sensors(make_problem("conduction"), FIELDS, 3, **OPTIONS).chosen
    ],
    "surrogate": lambda: [
        gi.train_surrogate(
            VECTORS[:60, :2], VECTORS[:60].square().sum(1), steps=6, **OPTIONS
        ).sample(VECTORS[:3, :2], draws=4, seed=0)
    ],
    "surrogate-discrepancy": train_corrected,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("record", "compare"))
    parser.add_argument("file", type=Path)
    parser.add_argument("prefixes", nargs="*", help=f"of any of: {', '.join(CASES)}")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    outputs = {
        name: torch.cat([tensor.detach().double().flatten() for tensor in compute()]).numpy()
        for name, compute in CASES.items()
        if name.startswith(tuple(arguments.prefixes or [""]))
    }
    if arguments.action == "record":
        np.savez(arguments.file, **outputs)
        return
    expected = np.load(arguments.file)
    changed_names = [
        name
        for name in outputs
        if not np.array_equal(outputs[name], expected[name], equal_nan=True)
    ]
    print(f"{len(outputs) - len(changed_names)} of {len(outputs)} outputs are identical.")
    sys.exit(f"Changed: {', '.join(changed_names)}" if changed_names else 0)


if __name__ == "__main__":
    main()
