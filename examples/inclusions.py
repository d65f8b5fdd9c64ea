"""Infer a conducting disc from the steady temperature, by amortized inference.

    python examples/inclusions.py --out results

It also inverts an out-of-distribution field with two discs, and plots the sensitivity of six pixels
to each reading.
"""

from dataclasses import replace
from functools import partial

from experiment import (
    HELD_OUT_SEED,
    ConductionExperiment,
    Experiment,
    TrainedMethod,
    parse_arguments,
    report_experiment,
    run_experiments,
)

import forward_models as fm
import ganinverse as gi


def make_experiments(quick: bool = False) -> dict[str, Experiment]:
    shape = (20, 20) if quick else (64, 64)
    return {
        "inclusions": ConductionExperiment(
            title="Conduction around an inclusion",
            route=2,
            weights_name="inclusions-sampler",
            full_model=fm.HeatConduction(shape, source=10.0),
            noise_std=0.018,
            generate_fields=partial(gi.fields.inclusions, shape=shape),
            example_count=2000 if quick else 32_000,
            variation_options={"weight": 0.67, "bounds": (1.0, 10.0), "transform": "log"},
            labels={"field": "Conductivity", "measurement": "Temperature"},
        )
    }


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(__doc__, argv)

    def analyze_sampler(name: str, experiment: Experiment, sampler: TrainedMethod) -> None:
        """Report on a field with two discs, and write the sensitivity maps."""
        generate_two_discs = partial(
            experiment.generate_fields, discs=2, radius=(0.1, 0.2), margin=0.2
        )
        two_discs = replace(
            experiment,
            title="Two inclusions, where training saw one",
            generate_fields=generate_two_discs,
        )
        report_experiment(f"{name}-two-discs", two_discs, sampler, arguments)

        _, readings = experiment.simulate_readings(10 if arguments.quick else 100, HELD_OUT_SEED)
        indices = [quarter * sampler.shape[0] // 4 for quarter in (1, 2, 3)]
        pixels = [(row, column) for row in indices[:2] for column in indices]
        measurements = experiment.simulate_measurements(readings, HELD_OUT_SEED)
        sensitivities = gi.locality(sampler, measurements, pixels, seed=0)
        figure_path = arguments.out / "locality.png"
        gi.plot_locality(sampler, sensitivities, pixels).savefig(figure_path)
        print(f"Locality: {figure_path}")

    run_experiments(make_experiments(arguments.quick), arguments, callback=analyze_sampler)


if __name__ == "__main__":
    main()
