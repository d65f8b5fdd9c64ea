"""Every published problem at full size, on held-out fields, with its baselines and error floor.

    python benchmarks/full_size.py STAGE[,STAGE...] [PROBLEM ...] --mnist FILE

The problems are those of the scripts in examples/; by default all. The stages are:

    cases      Simulate the held-out measurements on the CPU, and cache them.
    examples   Generate the training fields, and cache them.
    train      Train, and write compact weights. Problems that share a prior train it once.
    ours       Invert the held-out measurements with those weights.
    floor      The exact posterior's mean, or a regression U-Net that is trained for --minutes.
    variation  Tune total variation's weight on other fields, then apply it.
    gaussian   The MAP under the Gaussian prior that is fitted to the examples.
    baselines  The last two.
    table      Print the results so far, as Markdown.

The first two run automatically when another stage needs them. Each result is appended to a file in
--results as soon as it is known, and replaces any earlier one for the same field. Stages may run
as parallel processes, and --first splits the fields of one stage among several.
"""

import argparse
import json
import math
import sys
import time
import traceback
import warnings
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import ganinverse as gi
from ganinverse.calibration.metrics import summarize_cases
from ganinverse.runtime.chunking import subsample_evenly
from ganinverse.runtime.devices import resolve_device
from ganinverse.runtime.files import replace_atomically
from ganinverse.runtime.rng import make_rng

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import backward_heat
import digits_conduction
import inclusions
import microstructure
import shepp_logan
from experiment import HELD_OUT_SEED, TUNING_SEED, WEIGHTS_DIRECTORY, Experiment

#: This many held-out fields are simulated, of which --cases are used.
HELD_OUT_COUNT = 100
TUNING_FIELD_COUNT = 8
SCORED_DRAW_COUNT = 500
#: The ratio of adjacent total-variation weights in the search.
WEIGHT_RATIO = 1.5
BASELINE_STAGES = ("variation", "gaussian")

#: The recorded result for each held-out field, by its index.
type Results = dict[int, dict[str, Any]]


@dataclass
class ProblemBenchmark:
    """The stages for one problem."""

    name: str
    experiment: Experiment
    arguments: argparse.Namespace

    def run_stage(self, stage: str) -> None:
        start_time = time.perf_counter()
        if stage not in ("cases", "examples", "train"):
            self.load_cases()
        # The posteriors' verdicts are recorded, and a baseline's verdict does not matter.
        with warnings.catch_warnings(action="ignore", category=gi.UntrustedWarning):
            STAGES[stage](self)
        print(f"{stage} {self.name}: {time.perf_counter() - start_time:.1f} s", flush=True)

    def load_cases(self) -> None:
        """Set the held-out and tuning fields and their measurements, from the cache."""
        experiment = self.experiment

        def simulate_cases() -> dict[str, Any]:
            return {
                "held_out": experiment.simulate_readings(HELD_OUT_COUNT, HELD_OUT_SEED),
                "tuning": experiment.simulate_readings(TUNING_FIELD_COUNT, TUNING_SEED),
                "grid_errors": experiment.grid_errors,
            }

        cases = self._load_or_compute("simulations", simulate_cases)
        experiment.grid_errors = cases["grid_errors"]
        self.truths, readings = cases["held_out"]
        self.measurements = experiment.simulate_measurements(readings, HELD_OUT_SEED)
        self.tuning_truths, tuning_readings = cases["tuning"]
        self.tuning_measurements = experiment.simulate_measurements(tuning_readings, TUNING_SEED)

    def load_examples(self) -> Tensor:
        return self._load_or_compute("examples", self.experiment.generate_examples)

    def train_method(self) -> None:
        method = self.experiment.train_method(self.load_examples(), **self.training_options)
        if self.arguments.originals:
            method.save(self.experiment.get_weights_path(self.arguments.originals), overwrite=True)
        path = method.save(self.weights_path, compact=True, overwrite=True)
        megabytes = path.stat().st_size / 1e6
        self._record_results("train", {"megabytes": megabytes, "training": method.describe()})

    def score_posteriors(self) -> None:
        method = gi.load(self.weights_path)
        rng = make_rng(0, "ranks")
        directions = method.example_directions.cpu()
        weights_checksum = zlib.crc32(self.weights_path.read_bytes()[:-4])
        minutes = self.arguments.field_minutes
        for indices in self.case_indices.split(self.arguments.together):
            start_time = time.perf_counter()
            posteriors = self.experiment.sample_posterior(
                method,
                self.measurements[indices],
                seed=int(indices[0]),
                budget=self.arguments.budget,
                minutes=minutes and minutes * len(indices),
                refine=False,
            )
            seconds = (time.perf_counter() - start_time) / len(indices)
            for index, posterior in zip(indices.tolist(), posteriors, strict=True):
                truth = self.truths[index]
                diagnostics = posterior.diagnostics
                # `posterior.samples` would hold every draw in memory.
                draw_indices = subsample_evenly(
                    torch.arange(posterior.draws.count), SCORED_DRAW_COUNT
                )
                draws = posterior.draws.select_draws(draw_indices)
                case = truth, draws, diagnostics.trusted, diagnostics.converged
                result = {
                    "case": index,
                    "weights": weights_checksum,
                    "squared_error": float((posterior.mean - truth).square().mean()),
                    "variance": float(posterior.std.square().mean()),
                    "coverage": summarize_cases([case], directions, truth[None], rng).coverage,
                    "converged": diagnostics.converged,
                    "trusted": diagnostics.trusted,
                    "seconds": seconds,
                    "gradients": posterior.settings.get("gradients"),
                    "warnings": diagnostics.warnings,
                }
                self._record_results("ours", result)

    def score_floor(self) -> None:
        """Estimate the lowest achievable error, which is that of the exact posterior mean."""
        experiment = self.experiment
        problem = experiment.problem
        y = self.measurements
        indices = torch.arange(HELD_OUT_COUNT)
        if experiment.generate_fields is gi.fields.rectangles:
            fields = gi.fields.all_rectangles().double()
            distances = torch.cdist(y.flatten(1).double(), problem.predict(fields).flatten(1))
            probabilities = (-0.5 * (distances / experiment.noise_std) ** 2).softmax(1)
            self._record_errors("floor", indices, probabilities @ fields.flatten(1), method="exact")
            return
        sampler_options = experiment.training_options if experiment.route == 2 else {}
        options = sampler_options | self.training_options
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The spread has collapsed")
            network = gi.train_amortized(
                self.load_examples(), problem=problem, objective="regression", seed=0, **options
            )
        means = torch.stack([posterior.mean for posterior in network.sample(y, draws=2, seed=0)])
        self._record_errors("floor", indices, means, method=network.record.describe())

    def score_total_variation(self) -> None:
        weight = self._find_variation_weight()
        options = self.experiment.variation_options | {"weight": weight}
        y = self.measurements[self.case_indices]
        estimates = gi.total_variation(self.experiment.problem, y, **options)
        self._record_errors("variation", self.case_indices, estimates, weight=weight)

    def score_gaussian_map(self) -> None:
        """The prior is refitted, since a compact file holds fewer of its components."""
        prior = gi.GaussianPrior.fit_baseline(self.load_examples(), make_rng(0, "baseline"))
        prior = prior.to(resolve_device(None))
        measurements = self.measurements[self.case_indices]
        estimates = torch.stack(
            [self.experiment.compute_gaussian_map(prior, y) for y in measurements]
        )
        self._record_errors("gaussian", self.case_indices, estimates, transform=prior.transform)

    def format_table_row(self) -> str:
        """Each ratio of errors is over the fields that both stages have scored."""
        results = self._read_results("ours")
        squared_error = compute_mean(results, "squared_error")
        cells = [self.name, str(self.experiment.route), str(len(results))]
        cells.append(f"{squared_error**0.5:.3g}")
        for stage in (*BASELINE_STAGES, "floor"):
            stage_results = self._read_results(stage)
            indices = results.keys() & stage_results.keys()
            stage_error = compute_mean(stage_results, "squared_error", indices)
            cell = f"{stage_error**0.5:.3g}"
            if indices:
                ratio = (compute_mean(results, "squared_error", indices) / stage_error) ** 0.5
                cell += f" ({ratio:.2f})"
            if 0 < len(indices) < len(results):
                cell += f", {len(indices)} fields"
            cells.append(cell)
        cells += [
            f"{compute_mean(results, 'coverage'):.3f}",
            f"{(compute_mean(results, 'variance') / squared_error) ** 0.5:.2f}",
            f"{compute_mean(results, 'converged'):.0%}",
            f"{compute_mean(results, 'trusted'):.0%}",
            f"{compute_mean(results, 'seconds'):.3g}",
        ]
        return "| " + " | ".join("" if "nan" in cell else cell for cell in cells) + " |"

    @property
    def weights_path(self) -> Path:
        return self.experiment.get_weights_path(self.arguments.weights)

    @property
    def case_indices(self) -> Tensor:
        return torch.arange(self.arguments.first, self.arguments.first + self.arguments.cases)

    @cached_property
    def training_options(self) -> dict[str, Any]:
        options = {key: getattr(self.arguments, key) for key in ("minutes", "width", "batch_size")}
        return {key: value for key, value in options.items() if value is not None}

    def _find_variation_weight(self) -> float:
        """The weight with locally least error on the tuning fields, among powers of the ratio.

        The search starts at the example's weight, and ends when both adjacent weights are worse.
        """
        options = self.experiment.variation_options
        errors: dict[int, float] = {}
        best_exponent = 0
        while abs(best_exponent) < 20:
            exponents = sorted({best_exponent + step for step in (-1, 0, 1)} - errors.keys())
            if not exponents:
                break
            row_exponents = torch.tensor(exponents).repeat_interleave(TUNING_FIELD_COUNT)
            weights = options["weight"] * WEIGHT_RATIO**row_exponents
            y = torch.cat([self.tuning_measurements] * len(exponents))
            estimates = gi.total_variation(
                self.experiment.problem, y, **options | {"weight": weights}
            )
            squares = (estimates.unflatten(0, (len(exponents), -1)) - self.tuning_truths).square()
            errors.update(zip(exponents, squares.flatten(1).mean(1).tolist(), strict=True))
            best_exponent = min(errors, key=errors.__getitem__)
        return options["weight"] * WEIGHT_RATIO**best_exponent

    def _load_or_compute(self, kind: str, compute: Callable[[], Any]) -> Any:
        """Problems that share their weights also share fields and noise-free readings."""
        shape = "x".join(map(str, self.experiment.full_model.input_shape))
        file_name = f"{self.experiment.weights_name}-{shape}-{self.experiment.example_count}.pt"
        path = self.arguments.cache / kind / file_name
        if not path.exists():
            value = compute()
            with (
                replace_atomically(path, overwrite=True) as temporary_path,
                temporary_path.open("wb") as file,
            ):
                torch.save(value, file)
        return torch.load(path, weights_only=True, mmap=True)

    def _record_errors(self, stage: str, indices: Tensor, estimates: Tensor, **notes: Any) -> None:
        errors = (estimates.flatten(1) - self.truths[indices].flatten(1)).square().mean(1)
        results = (
            {"case": index, "squared_error": error} | notes
            for index, error in zip(indices.tolist(), errors.tolist(), strict=True)
        )
        self._record_results(stage, *results)

    def _record_results(self, stage: str, *results: dict[str, Any]) -> None:
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
        self.arguments.results.mkdir(parents=True, exist_ok=True)
        lines = (json.dumps(result | {"device": device}) + "\n" for result in results)
        with self._get_results_path(stage).open("a") as file:
            file.write("".join(lines))

    def _read_results(self, stage: str) -> Results:
        """The latest result for each field, from the latest weights."""
        path = self._get_results_path(stage)
        lines = path.read_text().splitlines() if path.exists() else []
        # A killed process may leave an incomplete line.
        results = [
            json.loads(line) for line in lines if line.endswith("}") and line.count("{") == 1
        ]
        return {
            result["case"]: result
            for result in results
            if result.get("weights") == results[-1].get("weights")
        }

    def _get_results_path(self, stage: str) -> Path:
        return self.arguments.results / f"{self.name}.{stage}.jsonl"


STAGES: dict[str, Callable[[ProblemBenchmark], object]] = {
    "cases": ProblemBenchmark.load_cases,
    "examples": ProblemBenchmark.load_examples,
    "train": ProblemBenchmark.train_method,
    "ours": ProblemBenchmark.score_posteriors,
    "floor": ProblemBenchmark.score_floor,
    "variation": ProblemBenchmark.score_total_variation,
    "gaussian": ProblemBenchmark.score_gaussian_map,
}


def compute_mean(results: Results, key: str, indices: Collection[int] = ()) -> float:
    """The mean of `key` over the cases at `indices`, by default all; NaN if there are none."""
    values = [results[index][key] for index in indices or results]
    return sum(values) / len(values) if values else math.nan


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("stages")
    add("problems", nargs="*")
    add("--mnist", type=Path, help="t10k-images-idx3-ubyte.gz; without it, it is downloaded")
    add("--minutes", type=float, default=1, help="for each training run, including the floor's")
    add("--width", type=int, help="of the networks")
    add("--batch-size", type=int, help="in training")
    add("--cases", type=int, default=20, help="number of held-out fields")
    add("--first", type=int, default=0, help="index of the first held-out field")
    add("--together", type=int, default=4, help="number of fields that are inverted in one call")
    add("--budget", type=int, help="limit on MCMC's gradient evaluations for each field")
    add("--field-minutes", type=float, help="limit on MCMC's time for each field")
    add("--weights", type=Path, default=WEIGHTS_DIRECTORY, help="directory of the compact weights")
    add("--originals", type=Path, help="directory in which to also save unquantized weights")
    add("--results", type=Path, default=Path("results/full-size"))
    add("--cache", type=Path, default=Path("results/cache"))
    add("--quick", action="store_true", help="the examples' small versions; use other directories")
    arguments = parser.parse_args(argv)
    if not 0 <= arguments.first < arguments.first + arguments.cases <= HELD_OUT_COUNT:
        parser.error(f"--first and --cases must select among the {HELD_OUT_COUNT} held-out fields.")
    arguments.stages = arguments.stages.replace("baselines", ",".join(BASELINE_STAGES)).split(",")
    stage_names = (*STAGES, "table")
    if unknown := set(arguments.stages) - set(stage_names):
        parser.error(f"{unknown.pop()} is none of the stages: {', '.join(stage_names)}.")
    return arguments


def print_table(benchmarks: list[ProblemBenchmark]) -> None:
    print(
        "| Problem | Route | Fields | RMS error | Total variation | Fitted Gaussian "
        "| Floor | Coverage | Spread ratio | Converged | Trusted | Seconds a field |"
    )
    print("|---" * 12 + "|")
    for benchmark in benchmarks:
        print(benchmark.format_table_row())


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    experiments = {
        **microstructure.make_experiments(arguments.quick),
        **digits_conduction.make_experiments(arguments.quick, arguments.mnist),
        **inclusions.make_experiments(arguments.quick),
        **shepp_logan.make_experiments(arguments.quick),
        **backward_heat.make_experiments(arguments.quick, arguments.mnist),
    }
    if unknown := set(arguments.problems) - experiments.keys():
        raise SystemExit(f"{unknown.pop()} is none of the problems: {', '.join(experiments)}.")
    names = arguments.problems or experiments
    benchmarks = [ProblemBenchmark(name, experiments[name], arguments) for name in names]
    first_by_weights = {benchmark.weights_path: benchmark for benchmark in reversed(benchmarks)}
    failures = []
    for stage in arguments.stages:
        if stage == "table":
            print_table(benchmarks)
            continue
        for benchmark in reversed(first_by_weights.values()) if stage == "train" else benchmarks:
            try:
                benchmark.run_stage(stage)
            except Exception:  # The other problems still run.
                traceback.print_exc()
                failures.append(f"{stage} {benchmark.name}")
    if failures:
        raise SystemExit(f"Failed: {', '.join(failures)}.")


if __name__ == "__main__":
    main()
