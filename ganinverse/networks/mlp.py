"""The conditional generator for vectors."""

import torch
from torch import Tensor, nn

from ..runtime.limits import check_network_size
from ..storage.schema import register_type

BLOCK_COUNT = 3


@register_type("ResidualMLP", "width", outputs="output_dim", code="embedding_dim")
class ResidualMLP(nn.Module):
    """Maps a measurement's embedding and a latent to a vector. It has the interface of `UNet`.

    The embedding scales and shifts the input of each block (feature-wise linear modulation, FiLM),
    so that the posterior's standard deviation can depend on the measurement.

    Attributes:
        summary: The embedding network.
        steering: The linear map from its output to each block's scale and shift.
    """

    @check_network_size
    def __init__(self, output_dim: int, embedding_dim: int, width: int) -> None:
        super().__init__()
        self.arguments = {"output_dim": output_dim, "embedding_dim": embedding_dim, "width": width}
        self.latent_dim = output_dim + 4
        hidden_dim = max(4 * width, min(2 * output_dim, 512))
        self.summary = nn.Sequential(
            nn.Linear(embedding_dim, hidden_dim), _build_block(hidden_dim), nn.SiLU()
        )
        self.steering = nn.Linear(hidden_dim, 2 * BLOCK_COUNT * hidden_dim)
        self.first = nn.Linear(self.latent_dim, hidden_dim)
        self.last = nn.Linear(hidden_dim, output_dim)
        self.blocks = nn.ModuleList(_build_block(hidden_dim) for _ in range(BLOCK_COUNT))

    def encode(self, feature_maps: Tensor, embedding: Tensor) -> list[Tensor]:
        """The scale and the shift of each block, in that order. `feature_maps` is ignored."""
        return list(self.steering(self.summary(embedding)).chunk(2 * BLOCK_COUNT, dim=1))

    def decode(self, encoding: list[Tensor], latent: Tensor) -> Tensor:
        """Map ``(n, draws, latent_dim)`` latents to ``(n, draws, output_dim)`` vectors."""
        features = self.first(latent)
        for block, scale, shift in zip(self.blocks, encoding[::2], encoding[1::2], strict=True):
            features = features + block(torch.addcmul(shift[:, None], features, 1 + scale[:, None]))
        # The skip connection gives each output an independent latent, whatever the hidden size.
        return self.last(features) + 0.5 * latent[..., : self.last.out_features]


def _build_block(hidden_dim: int) -> nn.Module:
    return nn.Sequential(
        nn.SiLU(), nn.Linear(hidden_dim, hidden_dim), nn.SiLU(), nn.Linear(hidden_dim, hidden_dim)
    )
