"""The prior that `train_prior` returns."""

from torch import Tensor, nn

from ..networks.scaling import FieldScaling
from ..networks.texture import TextureGenerator
from ..storage.schema import register_type
from ..training.record import TrainingRecord
from .base import Prior
from .gaussian import GaussianPrior
from .generator_error.displacement import Displacement
from .generator_error.model import GeneratorError
from .learned import LearnedPrior
from .outlier_detection import PCAOutlierDetector


@register_type(
    "TrainedPrior",
    "record method latent_dim shape example_directions generator scaling error baseline span",
)
class TrainedPrior(LearnedPrior):
    """A generator whose fields stay within the examples' bounds.

    Attributes:
        error: Its generator error, estimated on the held-out examples. Posteriors include it.
        baseline: The Gaussian fitted to the same examples, with which it is compared.
        record: The steps, duration and warnings of its training.
        example_directions: ``(d, k)``, the examples' principal directions, for `calibrate`.
        method: The name of the training objective.
    """

    error: GeneratorError
    method = "WGAN-GP"

    def __init__(
        self,
        generator: nn.Module,
        scaling: FieldScaling,
        latent_dim: int,
        *,
        error: GeneratorError,
        baseline: GaussianPrior,
        span: PCAOutlierDetector,
        record: TrainingRecord,
        example_directions: Tensor,
        method: str = method,
    ) -> None:
        super().__init__()
        self.generator = generator
        self.scaling = scaling
        self.error = error
        self.record = record
        self.baseline = baseline
        self.span = span
        self.method = method
        self.latent_dim = latent_dim
        self.shape = tuple(scaling.reference.shape)
        self.register_buffer("example_directions", example_directions)

    def decode(self, latent: Tensor) -> Tensor:
        raw_fields = self.generator(latent.to(next(self.generator.parameters())))
        return self.scaling.restore_units(self.scaling.apply_bounds(raw_fields))

    def describe(self) -> str:
        return f"{self.method}, {self.latent_dim} latents, {self.record.describe()}"


class AugmentedPrior(Prior):
    """A trained prior whose latent is extended by the coefficients of its generator error.

    The latent is the generator's, then the displacement's, then any of the additive error.

    Args:
        samples_additive_error: If false, `MarginalLikelihood` integrates that error out.
    """

    def __init__(self, trained: TrainedPrior, *, samples_additive_error: bool) -> None:
        super().__init__()
        self.trained = trained
        self.shape = trained.shape
        self.samples_additive_error = samples_additive_error
        self.warp_latent_dim = trained.latent_dim + trained.error.displacement.size
        self.latent_dim = self.warp_latent_dim + samples_additive_error * trained.error.size

    def decode(self, latent: Tensor) -> Tensor:
        fields = self.generate_standardized(latent)
        if self.samples_additive_error:
            error = self.trained.error
            coefficients = latent[:, self.warp_latent_dim :].to(fields)
            fields = fields + error(coefficients, error.compute_scale(fields))
        return self.trained.scaling.restore_units(fields)

    def generate_standardized(self, latent: Tensor) -> Tensor:
        """The displaced fields without the additive error, in standardized units."""
        trained = self.trained
        return generate_displaced_fields(
            trained.generator,
            trained.scaling,
            trained.error.displacement,
            latent[:, : self.warp_latent_dim],
        )

    @property
    def lowest_example(self) -> float:
        return self.trained.lowest_example

    def describe(self) -> str:
        return self.trained.describe()


def generate_displaced_fields(
    generator: nn.Module, scaling: FieldScaling, displacement: Displacement, latent: Tensor
) -> Tensor:
    """Standardized fields for the generator's latents followed by the displacement's."""
    latent = latent.to(next(generator.parameters()))
    generator_latent, coefficients = latent.split(
        [latent.shape[1] - displacement.size, displacement.size], dim=1
    )
    return scaling.apply_bounds(
        displacement(generate_outputs(generator, generator_latent), coefficients)
    )


def generate_outputs(generator: nn.Module, latent: Tensor) -> Tensor:
    """The unbounded fields to which the generator error refers."""
    outputs = generator(latent)
    return generator.soften_edges(outputs) if isinstance(generator, TextureGenerator) else outputs
