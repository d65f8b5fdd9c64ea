"""The base class of priors, and the prior that wraps a user's generator."""

import copy
import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..geometry import FieldSpec
from ..linalg.pca import compute_leading_directions
from ..runtime.chunking import map_rows
from ..runtime.devices import DeviceAdapter
from ..runtime.rng import make_rng, sample_seed
from ..runtime.torch_modes import suspend_caller_modes
from ..runtime.validation import check_size, validate_integer
from ..storage.archive import Saveable
from ..storage.schema import register_type

if TYPE_CHECKING:
    from .gaussian import GaussianPrior

#: The prior draws from which principal directions are estimated: the minimum, plus as many as
#: hold PCA_VALUE_COUNT values, up to the maximum. Heuristic.
MIN_PCA_DRAWS = 128
MAX_PCA_DRAWS = 2048
PCA_VALUE_COUNT = 2**23


class Prior(nn.Module, Saveable):
    """The distribution of ``prior(z)`` for z ~ N(0, I).

    Calling a prior maps ``(..., latent_dim)`` to ``(..., *shape)`` in physical units. The map is
    deterministic and differentiable, and treats latents independently. A subclass sets
    `latent_dim` and `shape`, and implements `decode`.
    """

    latent_dim: int
    shape: tuple[int, ...]

    def forward(self, latent: Tensor) -> Tensor:
        if latent.shape[-1:] != (self.latent_dim,):
            raise ValueError(
                f"The latent must have shape (..., {self.latent_dim}), not {tuple(latent.shape)}."
            )
        fields = self.decode(latent.reshape(-1, self.latent_dim).to(self.device))
        return fields.reshape(*latent.shape[:-1], *self.shape).to(latent.device)

    def decode(self, latent: Tensor) -> Tensor:
        """``(n, latent_dim)``, of any floating dtype and on the prior's device, to fields."""
        raise NotImplementedError

    @property
    def field_spec(self) -> FieldSpec:
        return FieldSpec.from_shape(self.shape)

    @property
    def is_gaussian(self) -> bool:
        """Whether `decode` is known to be affine, so that the field is Gaussian."""
        return False

    @property
    def device(self) -> torch.device:
        tensors = itertools.chain(self.buffers(), self.parameters())
        return next((tensor.device for tensor in tensors), torch.device("cpu"))

    @property
    def lowest_example(self) -> float | None:
        """The minimum of the training examples, or None if the prior was not fitted to any."""
        return None

    @suspend_caller_modes()
    def sample(self, n: int, *, seed: int | None = None) -> Tensor:
        """``(n, *shape)`` draws on the CPU."""
        check_size((validate_integer(n, "n"), *self.shape), "The draws")
        latent = torch.randn(n, self.latent_dim, generator=make_rng(seed, "prior"))
        return map_rows(self, latent, math.prod(self.shape), self.device)

    def get_baseline(self) -> GaussianPrior | None:
        """The Gaussian fitted to the training examples, or None if there is none."""
        return None

    def get_example_directions(self, rng: torch.Generator) -> Tensor:
        """``(d, k)`` principal directions on the CPU: of the training examples, or of draws."""
        extra_count = PCA_VALUE_COUNT // self.field_spec.value_count
        draw_count = min(MAX_PCA_DRAWS, MIN_PCA_DRAWS + extra_count)
        return compute_leading_directions(self.sample(draw_count, seed=sample_seed(rng)), rng)

    def describe(self) -> str:
        """One line for a report."""
        return f"{type(self).__name__}, {self.latent_dim} latents"


@register_type("LatentPrior", "generator latent_dim")
class LatentPrior(Prior):
    """A user's own generator from z ~ N(0, I) to fields, taken as exact.

    A module is copied, frozen and put in evaluation mode, so dropout and batch norm neither add
    noise nor couple the chains. The original is not modified.

    Args:
        generator: Maps ``(n, latent_dim)`` to ``(n, *shape)``.
    """

    external_fields = ("generator",)

    def __init__(self, generator: Callable[[Tensor], Tensor], latent_dim: int) -> None:
        super().__init__()
        if not callable(generator):
            raise ValueError(f"generator must be a module or function, not {generator!r}.")
        if isinstance(generator, nn.Module):
            generator = copy.deepcopy(generator).eval().requires_grad_(False)
        self.generator = generator
        self.latent_dim = validate_integer(latent_dim, "latent_dim")
        self._decode_fn = DeviceAdapter(generator)
        rng = make_rng(0, "probe")
        latent = torch.randn(4, self.latent_dim, generator=rng, dtype=torch.float64)
        latent = latent.to(self.device)
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                fields = self.decode(latent)
                subset_fields = self.decode(latent[:2])
        except RuntimeError as error:
            raise ValueError(
                f"The generator failed on latents of shape (4, {latent_dim}): {error}. "
                "Check latent_dim."
            ) from error
        if fields.ndim < 2 or len(fields) != 4 or len(subset_fields) != 2:
            raise ValueError(
                f"The generator must map (4, {latent_dim}) to (4, *shape), but returned "
                f"{tuple(fields.shape)}."
            )
        self.shape = tuple(fields.shape[1:])
        if (fields[:2] - subset_fields).abs().max() > 0.01 * fields.std(0).max():
            raise ValueError(
                "The generator gave different fields for the same latent. It must draw no noise of "
                "its own and use no statistics of the batch, even in evaluation mode."
            )

    def probe(self) -> Tensor:
        return self(torch.linspace(-1, 1, self.latent_dim, dtype=torch.float64)[None] + 0.3)

    @property
    def arguments(self) -> dict[str, object]:
        return {"generator": self.generator, "latent_dim": self.latent_dim}

    def decode(self, latent: Tensor) -> Tensor:
        return self._decode_fn(latent)

    def train(self, mode: bool = True) -> LatentPrior:
        # A parent module that is put in training mode must not enable the generator's dropout.
        return super().train(False)
