"""The encoder of a variational autoencoder."""

from torch import Tensor, nn

from ..geometry import FieldSpec
from ..runtime.limits import check_network_size
from .layers import (
    build_downsampling_layers,
    disable_autocast,
    flatten_feature_maps,
    initialize_weights,
)

#: q(z | x) starts narrow, so that the decoder does not learn to ignore the latent.
INITIAL_LOG_STD = -2.0


class GridEncoder(nn.Module):
    """Maps fields on a grid to the ``(n, latent_dim)`` mean and log std of a diagonal q(z | x)."""

    @check_network_size
    def __init__(self, field_spec: FieldSpec, latent_dim: int, width: int) -> None:
        super().__init__()
        self.field_spec = field_spec
        self.convolutions, feature_count = build_downsampling_layers(
            field_spec.spatial_shape, field_spec.channel_count, width, nn.SiLU
        )
        initialize_weights(self.convolutions)
        self.dense = nn.Linear(feature_count, 2 * latent_dim)

    def forward(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        feature_maps = self.convolutions(self.field_spec.to_channels_first(fields))
        features = flatten_feature_maps(feature_maps).to(fields.dtype)
        with disable_autocast(fields):
            mean, log_std = self.dense(features).chunk(2, dim=1)
        return mean, log_std + INITIAL_LOG_STD
