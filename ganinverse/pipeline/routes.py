"""Everything in which the values of the config's `route` differ."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, override

from torch import Tensor

from ..amortized.posterior_sampler import AmortizedPosteriorSampler
from ..amortized.sampler import AmortizedSampler, round_up_gaps, validate_draw_count
from ..amortized.train import train_amortized
from ..inference.options import validate_sampling_options
from ..inference.posterior_sampler import MCMCPosteriorSampler
from ..posterior.sampler import PosteriorSampler
from ..priors import GaussianPrior, Prior
from ..priors.train import train_prior
from ..problem.inverse_problem import InverseProblem
from . import schema

type Options = Mapping[str, Any]


class Route[Trained](ABC):
    """An inference method, from its config keys to its `PosteriorSampler`.

    Attributes:
        stage_name: The name of what it trains, and the stem of that file.
        train_schema, sample_schema: The keys of [train] and [sample].
        trains_on_problem: Whether its training depends on the forward model and the noise.
        calibrates_by_default: Whether calibration is fast enough to be part of every `run`.
    """

    stage_name: ClassVar[str]
    train_schema: ClassVar[type[schema.Schema]]
    sample_schema: ClassVar[type[schema.Schema]]
    trains_on_problem: ClassVar[bool]
    calibrates_by_default: ClassVar[bool]

    def resolve_train_options(self, options: Options, measurements: Tensor) -> Options:
        """`options` of [train], with the defaults that depend on the `measurements`."""
        return options

    @abstractmethod
    def validate_sample_options(
        self,
        options: Options,
        train_options: Options,
        problem: InverseProblem,
        fields: Tensor,
        measurements: Tensor,
    ) -> None:
        """Raise, before training on the example `fields`, what sampling would raise after it."""

    @abstractmethod
    def train_method(self, fields: Tensor, problem: InverseProblem, options: Options) -> Trained:
        """The result of the training stage."""

    @abstractmethod
    def create_sampler(
        self, trained: Trained, problem: InverseProblem, options: Options
    ) -> PosteriorSampler:
        """Bind the result of `train_method` to the `options` of [sample]."""


class MCMCRoute(Route[Prior]):
    """A learned prior, and MCMC over its latent vector."""

    stage_name = "prior"
    train_schema = schema.PriorTrainSection
    sample_schema = schema.MCMCSampleSection
    trains_on_problem = False
    calibrates_by_default = False

    @override
    def validate_sample_options(
        self,
        options: Options,
        train_options: Options,
        problem: InverseProblem,
        fields: Tensor,
        measurements: Tensor,
    ) -> None:
        if len(measurements):
            placeholder_prior = GaussianPrior.fit(fields[[0, *_find_extreme_indices(fields)]])
            as_diffusion = train_options.get("objective") == "diffusion"
            validate_sampling_options(
                problem, placeholder_prior, measurements[0], as_diffusion=as_diffusion, **options
            )

    @override
    def train_method(self, fields: Tensor, problem: InverseProblem, options: Options) -> Prior:
        return train_prior(fields, **options)

    @override
    def create_sampler(
        self, trained: Prior, problem: InverseProblem, options: Options
    ) -> PosteriorSampler:
        return MCMCPosteriorSampler(trained, problem, options)


class AmortizedRoute(Route[AmortizedSampler]):
    """A network that is trained on simulated measurements to sample the posterior."""

    stage_name = "sampler"
    train_schema = schema.AmortizedTrainSection
    sample_schema = schema.AmortizedSampleSection
    trains_on_problem = True
    calibrates_by_default = True

    @override
    def resolve_train_options(self, options: Options, measurements: Tensor) -> Options:
        missing_fraction = float(max(measurements.isnan().flatten(1).double().mean(1), default=0))
        if not missing_fraction:
            return options
        gaps = options.get("gaps", round_up_gaps(missing_fraction))
        if gaps < missing_fraction:
            raise ValueError(
                f"gaps is below the {missing_fraction:.1%} of the readings that are missing."
            )
        return {**options, "gaps": gaps}

    @override
    def validate_sample_options(
        self,
        options: Options,
        train_options: Options,
        problem: InverseProblem,
        fields: Tensor,
        measurements: Tensor,
    ) -> None:
        if "draws" in options:
            validate_draw_count(options["draws"])

    @override
    def train_method(
        self, fields: Tensor, problem: InverseProblem, options: Options
    ) -> AmortizedSampler:
        return train_amortized(fields, problem=problem, **options)

    @override
    def create_sampler(
        self, trained: AmortizedSampler, problem: InverseProblem, options: Options
    ) -> PosteriorSampler:
        return AmortizedPosteriorSampler(trained, options)


ROUTES: dict[str, Route[Any]] = {"mcmc": MCMCRoute(), "amortized": AmortizedRoute()}


def _find_extreme_indices(fields: Tensor) -> tuple[int, int]:
    """The indices of the fields with the minimum and the maximum of the entry of largest range."""
    rows = fields.flatten(1)
    column = rows[:, (rows.amax(0) - rows.amin(0)).argmax()]
    return int(column.argmin()), int(column.argmax())
