"""The full-size examples' shared steps: train or load, invert a held-out field, and report."""

import argparse
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from torch import Tensor
from torch.nn.functional import interpolate

import forward_models as fm
import ganinverse as gi

WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "data"
#: One seed for each set of fields, so that the sets are independent.
HELD_OUT_SEED, TUNING_SEED, GRID_ERROR_SEED, TRAINING_SEED = range(4)
#: Training examples are generated in this many parallel chunks, with consecutive seeds.
CHUNK_COUNT = 16
TrainedMethod = gi.TrainedPrior | gi.AmortizedSampler


class FieldGenerator(Protocol):
    def __call__(self, field_count: int, /, *, seed: int, **options: Any) -> Tensor: ...


@dataclass(kw_only=True)
class Experiment:
    """One inverse problem, and the method that solves it.

    Attributes:
        route: 1 for latent-space MCMC, 2 for amortized inference.
        weights_name: The stem of the trained method's file, which experiments may share.
        full_model: The forward model, before `mask` is applied.
        generate_fields: Samples the distribution of the true fields.
        example_count: The number of training fields.
        variation_options: Keywords of `gi.total_variation`. benchmarks/full_size.py tunes `weight`.
        training_options: Further keywords of `gi.train_prior` or `gi.train_amortized`.
        mask: True for each reading that is measured; None if all are.
        grid_error_field_count: If not zero, the model's discretization error is measured on this
            many fields, and added to the noise.
        budget: The limit on gradient evaluations for the report's MCMC, if not the default.
        is_optional: Whether it runs only when it is named on the command line.
        has_shipped_weights: If not, its first run needs --train.
    """

    title: str
    route: Literal[1, 2]
    weights_name: str
    full_model: fm.ForwardModel
    noise_std: float
    generate_fields: FieldGenerator
    example_count: int
    variation_options: dict[str, Any]
    labels: dict[str, str]
    training_options: dict[str, Any] = field(default_factory=dict)
    mask: Tensor | None = None
    grid_error_field_count: int = 0
    budget: int | None = None
    is_optional: bool = False
    has_shipped_weights: bool = True

    def generate_examples(self) -> Tensor:
        """The training fields, which do not depend on the number of threads."""

        def generate_chunk(index: int) -> Tensor:
            chunk_size = self.example_count // CHUNK_COUNT
            return self.generate_fields(chunk_size, seed=TRAINING_SEED + index)

        worker_count = max((os.cpu_count() or 1) // torch.get_num_threads(), 1)
        with ThreadPoolExecutor(worker_count) as pool:
            return torch.cat(list(pool.map(generate_chunk, range(CHUNK_COUNT))))

    def simulate_readings(self, field_count: int, seed: int) -> tuple[Tensor, Tensor]:
        """Fields, and all their noise-free readings. Subclasses solve on a finer grid."""
        fields = self.generate_fields(field_count, seed=seed)
        return fields, self.full_model(fields)

    def simulate_measurements(self, readings: Tensor, seed: int) -> Tensor:
        """Add noise to ``(n, *output_shape)`` noise-free `readings`, and apply `mask`."""
        noise = gi.GaussianNoise(std=self.noise_std)
        rng = torch.Generator().manual_seed(seed)
        # Row by row, so that a measurement does not depend on the batch size.
        measurements = torch.cat([noise.sample(row[None], rng) for row in readings])
        return measurements if self.mask is None else measurements[:, self.mask]

    @cached_property
    def grid_errors(self) -> Tensor | None:
        """``(grid_error_field_count, *output_shape)``: fine-grid readings less the model's."""
        if not self.grid_error_field_count:
            return None
        fields, readings = self.simulate_readings(self.grid_error_field_count, GRID_ERROR_SEED)
        return readings - self.full_model(fields)

    @cached_property
    def problem(self) -> gi.InverseProblem:
        noise = gi.GaussianNoise(std=self.noise_std)
        if self.grid_errors is not None:
            noise = noise.add_model_error(self.grid_errors)
        if self.mask is None:
            return gi.InverseProblem(self.full_model, noise)
        indices = self.mask.flatten().nonzero()[:, 0]
        return gi.InverseProblem(fm.Masked(self.full_model, self.mask), noise.of_readings(indices))

    def get_weights_path(self, directory: Path) -> Path:
        return directory / f"{self.weights_name}.safetensors"

    def train_method(self, fields: Tensor, **options: Any) -> TrainedMethod:
        """Train a prior or a sampler on `fields`. `options` override `training_options`."""
        options = self.training_options | options
        if self.route == 1:
            return gi.train_prior(fields, seed=0, **options)
        return gi.train_amortized(fields, problem=self.problem, seed=0, **options)

    def sample_posterior(
        self,
        method: TrainedMethod,
        y: Tensor,
        seed: int = 0,
        *,
        refine: bool = True,
        **mcmc_limits: Any,
    ) -> gi.Posterior | list[gi.Posterior]:
        """The posterior of `y`, or a list of posteriors if `y` holds several measurements."""
        if isinstance(method, gi.AmortizedSampler):
            return method.sample(y, draws=1000, refine=refine, seed=seed)
        return gi.sample_posterior(self.problem, method, y, seed=seed, **mcmc_limits)

    def compute_gaussian_map(self, prior: gi.GaussianPrior, y: Tensor) -> Tensor:
        """The MAP estimate for one measurement under `prior`, clamped to the fields' bounds.

        For a linear model it is the posterior mean. A log-Gaussian's mean lies far above the
        bounds wherever the measurement is uninformative, and would be an unfairly weak baseline.
        """
        log_density = partial(self._compute_log_density, prior, y.to(prior.device, torch.float64))
        initial = torch.zeros(1, prior.latent_dim, dtype=torch.float64, device=prior.device)
        optimum = gi.mcmc.maximize(log_density, initial, tolerance=1e-3)
        return prior(optimum.position)[0].clamp(*self.variation_options["bounds"]).cpu()

    def compute_direct_estimates(self, y: Tensor) -> dict[str, Tensor]:
        """Estimates that need neither a prior nor an optimizer, by label."""
        return {}

    def _compute_log_density(self, prior: gi.GaussianPrior, y: Tensor, latents: Tensor) -> Tensor:
        """log p(y | z) + log p(z), up to a constant, for ``(n, latent_dim)`` latents z."""
        predictions = self.problem.predict(prior(latents)).double()
        log_likelihood = self.problem.noise.log_likelihood(y[None], predictions)
        return log_likelihood - latents.square().sum(1) / 2


class ConductionExperiment(Experiment):
    """Readings are simulated on a grid with half the spacing and the same bilinear conductivity."""

    def simulate_readings(self, field_count: int, seed: int) -> tuple[Tensor, Tensor]:
        fields = self.generate_fields(field_count, seed=seed)
        fine_shape = tuple(2 * node_count - 1 for node_count in fields.shape[1:])
        fine_model = fm.HeatConduction(**self.full_model.arguments | {"shape": fine_shape})
        fine_fields = interpolate(fields[:, None], fine_shape, mode="bilinear", align_corners=True)
        return fields, fine_model(fine_fields[:, 0])[:, ::2, ::2].contiguous()


@dataclass
class DigitSplits:
    """A `FieldGenerator` over MNIST's 10,000 test digits, where each seed has a disjoint split.

    Each seed below `TRAINING_SEED` has `SPLIT_SIZE` digits, and the training chunks have the rest.
    """

    path: Path | None
    value_range: tuple[float, float]
    SPLIT_SIZE = 200

    @cached_property
    def digits(self) -> Tensor:
        return gi.fields.mnist(
            10_000, path=self.path, split="test", values=self.value_range, seed=0
        )

    def __call__(self, field_count: int, *, seed: int) -> Tensor:
        if seed < TRAINING_SEED:
            return self.digits.split(self.SPLIT_SIZE)[seed][:field_count].clone()
        training_digits = self.digits[TRAINING_SEED * self.SPLIT_SIZE :]
        return training_digits[seed - TRAINING_SEED :: CHUNK_COUNT][:field_count]


def parse_arguments(
    description: str, argv: list[str] | None, *, uses_mnist: bool = False
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    add = parser.add_argument
    add("names", nargs="*", help="the experiments to run, if not the default ones")
    add("--out", type=Path, default=Path("results"), help="directory for the reports")
    add("--weights", type=Path, default=WEIGHTS_DIRECTORY, help="directory of the trained methods")
    add("--train", type=float, metavar="MINUTES", help="retrain, and replace the weights")
    add("--minutes", type=float, help="time limit for each MCMC run")
    add("--quick", action="store_true", help="a small, inaccurate version that needs no weights")
    add("--case", type=int, default=0, choices=range(100), metavar="0..99", help="held-out field")
    if uses_mnist:
        add("--mnist", type=Path, help="t10k-images-idx3-ubyte.gz; without it, it is downloaded")
    return parser.parse_args(argv)


def run_experiments(
    experiments: dict[str, Experiment],
    arguments: argparse.Namespace,
    callback: Callable[[str, Experiment, TrainedMethod], None] | None = None,
) -> None:
    """Report on each experiment that `arguments` select, and call `callback` after each."""
    if unknown := [name for name in arguments.names if name not in experiments]:
        raise SystemExit(f"{unknown[0]} is none of the experiments: {', '.join(experiments)}.")
    default_names = [name for name, experiment in experiments.items() if not experiment.is_optional]
    methods: dict[str, TrainedMethod] = {}
    for name in arguments.names or default_names[: 1 if arguments.quick else None]:
        experiment = experiments[name]
        if experiment.weights_name not in methods:
            methods[experiment.weights_name] = _load_or_train(experiment, arguments)
        method = methods[experiment.weights_name]
        report_experiment(name, experiment, method, arguments)
        if callback:
            callback(name, experiment, method)


def _load_or_train(experiment: Experiment, arguments: argparse.Namespace) -> TrainedMethod:
    if arguments.quick:
        options = {"width": 8, "steps": 150} | ({"latent_dim": 16} if experiment.route == 1 else {})
        return experiment.train_method(experiment.generate_examples(), **options)
    path = experiment.get_weights_path(arguments.weights)
    if arguments.train:
        method = experiment.train_method(experiment.generate_examples(), minutes=arguments.train)
        method.save(path, compact=True, overwrite=True)
    if not path.exists():
        raise SystemExit(f"{path} is missing. Pass --train MINUTES to make it.")
    return gi.load(path)


def report_experiment(
    name: str, experiment: Experiment, method: TrainedMethod, arguments: argparse.Namespace
) -> None:
    """Invert held-out field `arguments.case`, write its report, and print each RMS error."""
    fields, readings = experiment.simulate_readings(arguments.case + 1, HELD_OUT_SEED)
    truth = fields[-1]
    y = experiment.simulate_measurements(readings, HELD_OUT_SEED)[-1]
    minutes = arguments.minutes or (0.1 if arguments.quick else None)
    posterior = experiment.sample_posterior(method, y, minutes=minutes, budget=experiment.budget)
    quick_options = {"iterations": 150} if arguments.quick else {}
    variation_options = experiment.variation_options | quick_options
    baselines = {
        "Total variation": gi.total_variation(experiment.problem, y, **variation_options),
        "Fitted Gaussian": experiment.compute_gaussian_map(method.baseline, y),
        **experiment.compute_direct_estimates(y),
    }
    report_path = gi.write_report(
        posterior,
        arguments.out / f"{name}.html",
        title=experiment.title,
        truth=truth,
        beside=baselines,
        labels=experiment.labels,
    )
    print(f"{experiment.title}. {posterior.diagnostics.verdict}")
    for label, estimate in {"Posterior mean": posterior.mean, **baselines}.items():
        print(f"  RMS error, {label}: {(estimate - truth).square().mean().sqrt():.4f}")
    print(f"  Report: {report_path}")
