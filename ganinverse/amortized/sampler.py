"""The amortized sampler: a trained network that maps a measurement to posterior draws."""

import copy
import math

import torch
from torch import Tensor, nn

from ..geometry import FieldSpec, Layout
from ..posterior.draws import MAX_STORED_VALUES
from ..posterior.result import Posterior, warn_if_untrusted
from ..priors import GaussianPrior
from ..problem.inverse_problem import InverseProblem, as_measurements
from ..problem.noise import Noise
from ..runtime.chunking import split_chunks
from ..runtime.devices import Device, resolve_device
from ..runtime.progress import create_progress_bar
from ..runtime.rng import resolve_seed
from ..runtime.torch_modes import suspend_caller_modes
from ..runtime.validation import Array, validate_choice, validate_integer
from ..storage.archive import Saveable
from ..storage.schema import register_type
from ..storage.serialization import Placeholder
from ..training.record import TrainingRecord
from .backprojection import can_backproject, select_backprojection
from .conditioner import Conditioner, Generator
from .measurement_run import MeasurementRun
from .outlier_detection import OutOfDistributionDetector
from .validation import HeldOutCheck


@register_type(
    "AmortizedSampler",
    "problem output_shape gaps record held_out shape layout needs_model example_directions "
    "generator conditioner baseline",
    described="problem_settings",
    novelty="outlier_detector",
)
class AmortizedSampler(nn.Module, Saveable):
    """What `train_amortized` returns.

    Attributes:
        problem: None if it was trained on stored pairs.
        output_shape: The shape of one measurement.
        gaps: The maximum fraction of missing readings that it was trained for.
        baseline: The Gaussian fitted to the same examples, with which `calibrate` compares it.
        record: The training history.
        held_out: The error and checks of its single pass on the validation pairs.
        example_directions: ``(d, k)``, the examples' principal directions, for `calibrate`.
    """

    example_directions: Tensor

    def __init__(
        self,
        generator: Generator,
        conditioner: Conditioner,
        outlier_detector: OutOfDistributionDetector,
        *,
        problem: InverseProblem | None,
        output_shape: tuple[int, ...],
        gaps: float,
        baseline: GaussianPrior,
        record: TrainingRecord,
        held_out: HeldOutCheck,
        example_directions: Tensor,
    ) -> None:
        super().__init__()
        self.generator = generator
        self.conditioner = conditioner
        self.outlier_detector = outlier_detector
        self.problem = problem
        self.output_shape = output_shape
        self.gaps = gaps
        self.record = record
        self.held_out = held_out
        self.shape = conditioner.shape
        self.baseline = baseline
        self.layout = problem.model_info.layout if problem else Layout()
        self.problem_settings = (
            problem.describe() if problem else {"model": "none: trained on stored pairs"}
        )
        self.needs_model = bool(
            problem and conditioner.is_convolutional and can_backproject(problem.model_info)
        )
        self.register_buffer("example_directions", example_directions)

    def finish_loading(self) -> None:
        """Restore the conditioner's functions, which are not saved."""
        problem = self.problem
        conditioner = self.conditioner
        conditioner.linearise = (problem.nominal_noise if problem else Noise()).linearise
        conditioner.backprojection = (
            select_backprojection(problem, self.field_spec, self.output_shape)
            if conditioner.is_convolutional
            else None
        )

    def probe(self) -> Tensor | None:
        """The problem's output for a reference field, which identifies a user's code on loading."""
        if self.problem is None or self.lacks_model:
            return None
        field = self.conditioner.scaling.reference
        return self.problem.compute_reference_output(
            field.reshape(self.problem.input_shape or self.shape)
        )

    @property
    def lacks_model(self) -> bool:
        """Whether it was loaded without the user-defined model that it was trained with."""
        return self.problem is not None and isinstance(self.problem.model, Placeholder)

    @property
    def field_spec(self) -> FieldSpec:
        """What the axes of a sampled field mean."""
        return FieldSpec.from_shape(self.shape)

    @property
    def device(self) -> torch.device:
        return self.conditioner.error.device

    @suspend_caller_modes()
    def sample(
        self,
        y: Array,
        *,
        draws: int = 1000,
        refine: bool = True,
        seed: int | None = None,
        device: Device = None,
        progress: bool | None = None,
    ) -> Posterior | list[Posterior]:
        """The posterior of the field given the measurement `y`, from independent draws.

        Statistics are streamed, so memory does not grow with `draws`. A result that fails a check
        is returned with an `UntrustedWarning`; see its `diagnostics`.

        Args:
            y: One measurement, or several along a first axis, which gives a list of posteriors.
                NaN marks a missing reading, if the network was trained with `gaps`.
            draws: The number of draws for each measurement, from 2 to 100 million.
            refine: If the single pass fails its verdict, correct the draws with the model's
                gradient, at 25 to 470 gradients for each. The verdict still fails.
            device: By default the network's device.
            progress: Whether to show a progress bar; by default only on a terminal.
        """
        if device is not None and (device := resolve_device(device)) != self.device:
            moved_sampler = copy.deepcopy(self, {id(self.problem): self.problem}).to(device)
            return moved_sampler.sample(y, draws=draws, refine=refine, seed=seed, progress=progress)
        draw_count = validate_draw_count(draws)
        validate_choice(refine, "refine", (True, False))
        measurements, is_single = self.as_measurements(y)
        seed = resolve_seed(seed)
        posteriors: list[Posterior] = []
        max_stored_values = MAX_STORED_VALUES // len(measurements)
        values_per_measurement = self.field_spec.value_count + measurements[0].numel()
        with create_progress_bar("Sampling", len(measurements), progress) as bar, torch.no_grad():
            for batch in split_chunks(measurements, values_per_measurement):
                conditions = self.conditioner(batch.to(self.device))
                outlier_checks = self.outlier_detector.check_conditions(
                    conditions, self.conditioner.estimator
                )
                for index, outlier_check in enumerate(outlier_checks):
                    run = MeasurementRun(
                        sampler=self,
                        measurement=batch[index],
                        condition=conditions.select_rows(slice(index, index + 1)),
                        draw_count=draw_count,
                        seed=seed,
                        purpose=f"draws {len(posteriors)}",
                        max_stored_values=max_stored_values,
                    )
                    posteriors.append(run.build_posterior(outlier_check, refine=refine))
                    bar.update()
        warn_if_untrusted(posteriors)
        return posteriors[0] if is_single else posteriors

    def as_measurements(self, y: Array) -> tuple[Tensor, bool]:
        """Validated ``(n, *output_shape)`` measurements, and whether `y` was a single one."""
        measurements, is_single = as_measurements(y, self.output_shape)
        missing_count = measurements.isnan().flatten(1).sum(1).max().item()
        missing_fraction = missing_count / measurements[0].numel()
        if missing_fraction > self.gaps + 1e-9:
            limit = f"at most {self.gaps:.0%}" if self.gaps else "none"
            raise ValueError(
                f"{missing_fraction:.1%} of a measurement's readings are NaN, but the network was "
                f"trained with {limit} missing. Train it again with "
                f"gaps={round_up_gaps(missing_fraction):g}."
            )
        if self.problem is not None:
            self.problem.nominal_noise.check_measurement(measurements)
        return measurements, is_single

    def describe(self) -> str:
        """One line for a report."""
        return f"conditional WGAN-GP, {self.record.describe()}"


def validate_draw_count(draws: int) -> int:
    """`draws`, if `AmortizedSampler.sample` accepts it. Its upper limit is in `SIZE_LIMITS`."""
    return validate_integer(draws, "draws", minimum=2)


def round_up_gaps(missing_fraction: float) -> float:
    """The value of `gaps` to train with: `missing_fraction`, rounded up to a tenth, but below 1."""
    return min(math.ceil(10 * missing_fraction) / 10, max(missing_fraction, 0.99))
