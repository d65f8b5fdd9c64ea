"""The fully convolutional generator and critic for stationary textures."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from ..geometry import FieldSpec
from ..runtime.limits import check_network_size
from ..storage.schema import register_type
from .layers import crop_to_shape, disable_autocast, initialize_weights

#: The latent grid extends this many cells past each edge, so the field is stationary up to it.
LATENT_MARGIN = 2
#: The Gaussian field's std in the initial output, in standard deviations of the examples.
INITIAL_GAIN = 1.5
#: The initial weight of the network's correction.
INITIAL_CORRECTION_SCALE = 0.1
#: Between adjacent pixels at an edge, before the bounds are applied, as a multiple of their range.
MAX_EDGE_STEP = 1.5
#: The limit on the RMS of the output's part that is not linear in u, relative to the output's std.
MAX_NONLINEAR_FRACTION = 0.15


def compute_latent_shape(spatial_shape: tuple[int, ...], stride: int) -> tuple[int, ...]:
    return tuple(math.ceil(size / stride) + 2 * LATENT_MARGIN for size in spatial_shape)


@register_type("TextureGenerator", "shape stride width")
class TextureGenerator(nn.Module):
    """Maps ``(n, latent_dim)`` latents to ``(n, *shape)`` fields u + N(u).

    The latent is a grid with one value for every `stride` pixels along each axis. A linear filter
    turns it into a Gaussian field u, and N is a shallow network. An edge is then nearly a level set
    of u, so its position constrains the latent almost linearly, and the posterior has few modes.

    Attributes:
        edge_gain, edge_level: See `soften_edges`.
    """

    edge_gain: Tensor
    edge_level: Tensor

    @check_network_size
    def __init__(self, shape: tuple[int, ...], stride: int, width: int) -> None:
        super().__init__()
        self.arguments = {"shape": shape, "stride": stride, "width": width}
        self.shape = shape
        self.stride = stride
        self.latent_shape = compute_latent_shape(shape, stride)
        self.latent_dim = math.prod(self.latent_shape)
        self.filter = nn.Conv2d(1, stride**2, 2 * LATENT_MARGIN + 1, bias=False)
        self.correction = nn.Sequential(
            nn.Conv2d(1, width, 6, stride=2, padding=2),
            nn.SiLU(),
            nn.Conv2d(width, width, 3, padding=1),
            nn.SiLU(),
            nn.Conv2d(width, 4, 3, padding=1),
            nn.PixelShuffle(2),
        )
        self.register_buffer("edge_gain", torch.ones(()))
        self.register_buffer("edge_level", torch.zeros(()))
        initialize_weights(self)
        for weight in self.correction[-2].parameters():
            weight.data *= INITIAL_CORRECTION_SCALE

    @torch.no_grad()
    def fit_filter(self, examples: Tensor) -> None:
        """Give u the spectrum of the standardized `examples`, up to the latent's Nyquist limit."""
        stride = self.stride
        size = (2 * LATENT_MARGIN + 1) * stride
        shape = [max(size, side) for side in examples.shape[1:]]
        amplitudes = torch.fft.fft2(examples, shape).abs().square().mean(0).sqrt()
        rows, columns = (torch.fft.fftfreq(side).to(examples) for side in shape)
        for frequencies in (rows[:, None], columns):
            # The filter is centered between pixels, on its latent's cell.
            delay = torch.exp(-1j * math.pi * frequencies * (size - 1))
            taper = (0.5 + 4 * (0.5 - stride * frequencies.abs())).clamp(0, 1).sqrt()
            amplitudes = amplitudes * delay * taper
        kernel = torch.fft.ifft2(amplitudes).real[:size, :size]
        weights = pixel_unshuffle(kernel[None], stride).flip(1, 2)[:, None]
        self.filter.weight.copy_(INITIAL_GAIN * stride * weights / weights.norm())

    @torch.no_grad()
    def fit_edge_gain(self, latents: Tensor, low: Tensor, high: Tensor) -> None:
        """Limit the mean step across the middle of the bounds to `MAX_EDGE_STEP` of their range."""
        self.edge_level.copy_(((low + high) / 2).squeeze())
        offsets = (self(latents) - self.edge_level) / (high - low)
        steps = torch.cat(
            [
                lines.diff().abs()[lines[..., 1:] * lines[..., :-1] < 0]
                for lines in (offsets, offsets.mT)
            ]
        )
        self.edge_gain.copy_((MAX_EDGE_STEP / steps.mean()).nan_to_num(1.0).clamp(max=1))

    def soften_edges(self, outputs: Tensor) -> Tensor:
        """Scale `outputs` about `edge_level`, so that an edge takes about one pixel.

        Training on binary examples steepens the edges without limit, and HMC's step size falls in
        proportion. A posterior therefore uses these outputs, and its error sharpens them again.
        """
        return torch.lerp(self.edge_level, outputs, self.edge_gain)

    def forward(self, latent: Tensor) -> Tensor:
        gaussian_fields = self._apply_filter(latent)
        fields = gaussian_fields + self.correction(gaussian_fields)
        return crop_to_shape(fields[:, 0], self.shape)

    def compute_nonlinearity_penalty(self, latent: Tensor, outputs: Tensor) -> Tensor:
        """By how much the norm of `outputs` less their regression on u exceeds its limit.

        Without it, longer training reproduces held-out fields less closely, and chains mix several
        times more slowly. Its gradient has the norm of a critic's.
        """
        gaussian_fields = crop_to_shape(self._apply_filter(latent)[:, 0], self.shape)
        predictors, targets = (fields - fields.mean() for fields in (gaussian_fields, outputs))
        slope = (predictors * targets).sum() / predictors.square().sum()
        residual_norm, target_norm = (
            fields.flatten(1).norm(dim=1).mean()
            for fields in (targets - slope * predictors, targets)
        )
        return (residual_norm - MAX_NONLINEAR_FRACTION * target_norm.detach()).relu()

    def _apply_filter(self, latent: Tensor) -> Tensor:
        with disable_autocast(latent):
            grid = latent.unflatten(1, (1, *self.latent_shape))
            return pixel_shuffle(self.filter(grid), self.stride)


class TextureCritic(nn.Module):
    """Maps ``(n, *shape)`` fields to ``(n,)`` sums of the scores of overlapping patches."""

    @check_network_size
    def __init__(self, field_spec: FieldSpec, width: int) -> None:
        super().__init__()
        self.field_spec = field_spec
        self.layers = nn.Sequential(
            nn.Conv2d(field_spec.channel_count, width, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(width, 2 * width, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(2 * width, 4 * width, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(4 * width, 1, 1),
        )
        initialize_weights(self)

    def forward(self, fields: Tensor) -> Tensor:
        scores = self.layers(self.field_spec.to_channels_first(fields)).float().flatten(1)
        return scores.sum(1) / scores.shape[1] ** 0.5
