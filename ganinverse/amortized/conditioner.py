"""The maps from a measurement to the network's input, and from its output to a field."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..geometry import FieldSpec
from ..networks.layers import disable_autocast
from ..networks.mlp import ResidualMLP
from ..networks.scaling import SHARPNESS, FieldScaling
from ..networks.unet import UNet
from ..storage.schema import register_type
from .backprojection import Backprojection
from .linear_estimator import LinearEstimate, LinearEstimator, WarpedLinearEstimator
from .thresholds import MIN_LONG_SIDE, MIN_SHORT_SIDE, SOFT_CLIP_SCALE

type Generator = UNet | ResidualMLP


def should_use_convolutions(field_spec: FieldSpec) -> bool:
    """Whether the field is a 2-D grid large enough for the U-Net. Others get dense networks."""
    sides = field_spec.spatial_shape
    return (
        field_spec.spatial_dims == 2
        and min(sides) >= MIN_SHORT_SIDE
        and max(sides) >= MIN_LONG_SIDE
    )


class Condition(NamedTuple):
    """The networks' input for n measurements, with entries of order 1.

    Attributes:
        feature_maps: ``(n, channels, H, W)``; without channels for dense networks.
        embedding: ``(n, embedding_size)``, the linear estimator's embedding of the measurement.
        estimate: ``(n, *shape)``, the linear estimate of the standardized field.
        log_residual_rms: See `LinearEstimate`.
    """

    feature_maps: Tensor
    embedding: Tensor
    estimate: Tensor
    log_residual_rms: Tensor

    def select_rows(self, index: slice | Tensor) -> Condition:
        return Condition(*(tensor[index] for tensor in self))


@register_type(
    "Conditioner",
    "shape map_scales scaling",
    grid="is_convolutional",
    error="error",
    lift="estimator",
)
class Conditioner(nn.Module):
    """The network's pre- and postprocessing, which is fitted before training and then fixed.

    Args:
        scaling: Standardizes the fields.
        backprojection: Adds feature maps with the detail that the principal components lose.
        linearise: Inverts a nonlinearity of the noise model, such as a count's exponential.
        validation_pairs: Standardized fields and their measurements, which set the scales.

    Attributes:
        is_convolutional: Whether the networks are convolutional.
        error: The RMS error of the linear estimate, which is the unit of the network's output.
            It is a scalar for convolutional networks, and otherwise has the field's shape.
        map_scales: ``(1, channels, 1, 1)``, the RMS of each feature map.
    """

    error: Tensor
    map_scales: Tensor
    transient_fields = ("backprojection", "linearise")

    def __init__(
        self,
        scaling: FieldScaling,
        estimator: LinearEstimator,
        backprojection: Backprojection | None,
        linearise: Callable[[Tensor], Tensor],
        validation_pairs: tuple[Tensor, Tensor],
    ) -> None:
        super().__init__()
        fields, measurements = validation_pairs
        self.scaling = scaling
        self.estimator = estimator
        self.backprojection = backprojection
        self.linearise = linearise
        self.shape = tuple(fields.shape[1:])
        self.is_convolutional = should_use_convolutions(self.field_spec)
        output = estimator(linearise(measurements))
        squared_errors = (output.estimate.view_as(fields) - fields).square().mean(0)
        rms_error = (squared_errors.mean() if self.is_convolutional else squared_errors).sqrt()
        self.register_buffer("error", rms_error.clamp(min=1e-5))
        feature_maps = self._build_feature_maps(output, measurements)
        self.register_buffer(
            "map_scales", feature_maps.square().mean((0, 2, 3), keepdim=True).sqrt() + 1e-20
        )

    @property
    def field_spec(self) -> FieldSpec:
        return FieldSpec.from_shape(self.shape)

    def forward(self, measurements: Tensor) -> Condition:
        with disable_autocast(measurements):
            output = self.estimator(self.linearise(measurements))
            feature_maps = self._build_feature_maps(output, measurements) / self.map_scales
        return Condition(
            _clip_softly(feature_maps),
            _clip_softly(output.embedding),
            output.estimate.unflatten(1, self.shape),
            output.log_residual_rms,
        )

    def generate_fields(
        self,
        generator: Generator,
        condition: Condition,
        draw_count: int,
        rng: torch.Generator | None,
    ) -> Tensor:
        """The result of `generate_outputs`, within the examples' bounds."""
        return self.apply_bounds(self.generate_outputs(generator, condition, draw_count, rng))

    def apply_bounds(self, outputs: Tensor) -> Tensor:
        return self.scaling.apply_bounds(outputs, SHARPNESS / self.error)

    def generate_outputs(
        self,
        generator: Generator,
        condition: Condition,
        draw_count: int,
        rng: torch.Generator | None,
        encoding: list[Tensor] | None = None,
    ) -> Tensor:
        """``(n, draw_count, *shape)`` standardized fields, before the soft clamp at the bounds.

        Each is the linear estimate plus the generator's output, in units of that estimate's error.

        Args:
            rng: With None, the latent is zero.
            encoding: The result of `generator.encode` for `condition`, if it is already computed.
        """
        latent = condition.embedding.new_zeros(
            len(condition.embedding), draw_count, generator.latent_dim
        )
        if rng is not None:
            latent.normal_(generator=rng)
        encoding = encoding or generator.encode(condition.feature_maps, condition.embedding)
        output = generator.decode(encoding, latent)
        estimate = condition.estimate[:, None]
        output = output.to(estimate.dtype).reshape(*output.shape[:2], *self.shape)
        return torch.addcmul(estimate, output, self.error)

    def _build_feature_maps(self, output: LinearEstimate, measurements: Tensor) -> Tensor:
        """``(n, channels, H, W)``: the linear estimate, then any backprojections."""
        if not self.is_convolutional:
            return output.estimate.new_zeros(len(measurements), 0, 1, 1)
        estimator = self.estimator
        feature_maps = [self.field_spec.to_channels_first(output.estimate.unflatten(1, self.shape))]
        if (backproject := self.backprojection) is not None:
            # Standardization removed the readings' relative sizes, which the map should show.
            relative_scale = (estimator.scale / estimator.scale.max()).to(estimator.basis.dtype)
            feature_maps.append(backproject(output.readings * relative_scale))
            if isinstance(estimator, WarpedLinearEstimator):
                # A backprojection is sharp only for readings on their original, linear scale.
                feature_maps.append(backproject(estimator.restore_linear_scale(output.readings)))
            if estimator.allows_missing:
                is_missing = measurements.flatten(1).isnan()
                feature_maps.append(backproject(is_missing.to(output.readings.dtype)))
        return torch.cat(feature_maps, dim=1)


def _clip_softly(values: Tensor) -> Tensor:
    """Keep heavy-tailed inputs near the range on which the network was trained."""
    return SOFT_CLIP_SCALE * (values / SOFT_CLIP_SCALE).asinh()
