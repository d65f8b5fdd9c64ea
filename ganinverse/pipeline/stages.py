"""The stages train, sample, calibrate and report, each on the results of the earlier ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from ..calibration.metrics import Calibration
from ..calibration.run import calibrate
from ..calibration.thresholds import MIN_CASE_COUNT
from ..exports import write_netcdf, write_summary, write_vtk
from ..inference.latent_mcmc import has_failed_solves
from ..posterior.result import Posterior
from ..report import write_report
from ..version import __version__
from .build import EXAMPLES_PER_HELD_OUT_FIELD, EXPORT_EXTENSIONS, PipelineConfig
from .output_directory import OutputDirectory, StageResult
from .schema import LabelKeys, get_keys

#: The regular expression for a report and its exports, given that for their suffix.
REPORT_PATTERN = r"report{0}\.html|summary{0}\.json|posterior{0}\.(nc|vtu)"
ALL_REPORTS_PATTERN = REPORT_PATTERN.format(r"(-\d+)?")
ALL_STAGES_PATTERN = r"(prior|sampler|calibration|posterior(-\d+)?)\.safetensors"


@dataclass(frozen=True)
class Pipeline:
    """The stages of one config. Each reuses its saved result if its inputs are unchanged.

    The content, the order and the container types of each `inputs` determine its fingerprint, so
    a change to them outdates the results that users have.
    """

    config: PipelineConfig
    output_directory: OutputDirectory

    def train_method(self) -> StageResult[Any]:
        """The trained prior or amortized sampler."""
        config = self.config
        route = config.route
        inputs = [config.training_fields, config.train_options, config.seed]
        load_options: dict[str, Any] = {"device": config.device}
        if route.trains_on_problem:
            inputs.append(config.problem_inputs)
            # A file holds a built-in model's arguments, but never a user's code.
            if not config.problem.model_info.has_saved_arguments:
                load_options["model"] = config.problem.model

        def run_training(checkpoint: Path) -> Any:
            run_options = {"seed": config.seed, "device": config.device, "checkpoint": checkpoint}
            options = {**config.train_options, **run_options}
            with config.root.get_table("train").prefix_errors():
                return route.train_method(config.training_fields, config.problem, options)

        field_count, *shape = config.training_fields.shape
        size = "x".join(map(str, shape))
        return self.output_directory.run_stage(
            route.stage_name,
            inputs,
            run_training,
            message=f"Training the {route.stage_name} on {field_count:,} fields of {size}",
            dependents_pattern=f"{ALL_STAGES_PATTERN}|{ALL_REPORTS_PATTERN}",
            load_options=load_options,
        )

    def sample_posteriors(
        self, trained: StageResult[Any]
    ) -> Iterator[tuple[str, StageResult[Posterior]]]:
        """For each measurement, the suffix of its file names and its posterior."""
        config = self.config
        options = {**config.sample_options, "device": config.device}
        sampler = config.route.create_sampler(trained.value, config.problem, options)
        measurement_count = len(config.measurements)
        suffixes = [f"-{index + 1}" for index in range(measurement_count)]
        if measurement_count == 1:
            suffixes = [""]
        other_suffixes = rf"(?!({'|'.join(suffixes)})\.)(-\d+)?"
        self.output_directory.mark_outdated(
            rf"posterior{other_suffixes}\.safetensors|{REPORT_PATTERN.format(other_suffixes)}"
        )

        def sample_measurement(measurement: Tensor, seed: int, checkpoint: Path) -> Posterior:
            return sampler.sample_posteriors(measurement[None], seed=seed, checkpoint=checkpoint)[0]

        for index, suffix in enumerate(suffixes):
            measurement = config.measurements[index]
            missing_count = int(measurement.isnan().sum())
            message = f"Sampling, given {measurement.numel() - missing_count:,} readings"
            if missing_count:
                message += f" ({missing_count:,} more are missing)"
            posterior = self.output_directory.run_stage(
                f"posterior{suffix}",
                (trained.fingerprint, config.problem_inputs, measurement, config.sample_options),
                partial(sample_measurement, measurement, config.seed + index),
                message=message,
                dependents_pattern=REPORT_PATTERN.format(suffix),
                is_invalid=has_failed_solves,
            )
            yield suffix, posterior

    def check_can_calibrate(self) -> None:
        if len(self.config.held_out_fields) == 0:
            raise ValueError(
                f"Calibration needs at least {MIN_CASE_COUNT} held-out fields, which takes "
                f"{EXAMPLES_PER_HELD_OUT_FIELD * MIN_CASE_COUNT} examples and as many in "
                "[calibrate] fields."
            )

    def calibrate_method(
        self, trained: StageResult[Any], *, only_if_finished: bool
    ) -> StageResult[Calibration] | None:
        """The calibration, or None if `only_if_finished` is set and there is none to reuse."""
        config = self.config
        fields = config.held_out_fields
        options = {**config.calibrate_options, "seed": config.seed}
        inputs = trained.fingerprint, config.problem_inputs, fields, options
        if only_if_finished and not self.output_directory.find_checksum("calibration", inputs):
            return None

        def run_calibration(checkpoint: Path) -> Calibration:
            return calibrate(
                trained.value,
                config.problem,
                fields,
                checkpoint=checkpoint,
                device=config.device,
                **options,
            )

        return self.output_directory.run_stage(
            "calibration",
            inputs,
            run_calibration,
            message=f"Calibrating on {len(fields)} held-out fields",
            dependents_pattern=ALL_REPORTS_PATTERN,
        )

    def write_report(
        self,
        suffix: str,
        sampled: StageResult[Posterior],
        calibrated: StageResult[Calibration] | None,
    ) -> Path:
        """Write a posterior's report, summary and exports, and return the report's path."""
        config = self.config
        section = config.root.get_table("report")
        posterior = sampled.value
        calibration = calibrated.value if calibrated else None
        labels = section.select_values(get_keys(LabelKeys))
        input_paths = {
            name.capitalize(): config.root.get_table(name).values["path"]
            for name in ("examples", "measurement")
        }
        report_name = f"report{suffix}.html"
        writers: dict[str, Callable[..., object]] = {
            report_name: partial(
                write_report,
                posterior,
                title=config.report.title,
                truth=config.truth,
                calibration=calibration,
                labels=labels,
                notes=input_paths,
            ),
            f"summary{suffix}.json": partial(
                write_summary, posterior, calibration=calibration, labels=labels
            ),
        }
        export_writers = {
            "netcdf": partial(write_netcdf, posterior, labels=labels),
            "vtk": partial(write_vtk, posterior, mesh=config.mesh_model),
        }
        for name in config.report.exports:
            writers[f"posterior{suffix}.{EXPORT_EXTENSIONS[name]}"] = export_writers[name]
        captions = section.select_values(("title", *get_keys(LabelKeys)))
        # Another version may reach another verdict on the same posterior.
        report_inputs = captions, config.truth, input_paths, __version__
        inputs = sampled.fingerprint, calibrated.fingerprint if calibrated else None, report_inputs
        self.output_directory.write_outputs(inputs, writers, REPORT_PATTERN.format(suffix))
        return self.output_directory.path / report_name
