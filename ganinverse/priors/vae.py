"""Train a prior's generator as the decoder of a variational autoencoder (VAE)."""

import copy
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from ..networks.scaling import FieldScaling
from ..runtime.chunking import split_chunks
from ..runtime.rng import make_rng, sample_normal_like
from ..training.objective import Objective, OptimizerConfig


class VariationalAutoencoder(nn.Module):
    """An `encoder`, which returns the mean and log std of q(z | x), and a `decoder` G."""

    def __init__(self, encoder: nn.Module, decoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder


class VariationalObjective(Objective[VariationalAutoencoder]):
    """The negative evidence lower bound, in nats for each of the d entries of a field.

    With the variance of the reconstruction error at its optimum, that is, up to a constant,
    log(E ||G(z) - x||^2 / d) / 2 + E KL(q(z | x) || N(0, I)) / d, with z ~ q(z | x).

    Args:
        sample_examples: Returns a batch of standardized training examples x.
    """

    def __init__(
        self,
        model: VariationalAutoencoder,
        scaling: FieldScaling,
        sample_examples: Callable[[torch.Generator], Tensor],
        *,
        learning_rate: float,
    ) -> None:
        self.model = model
        self.scaling = scaling
        self.sample_examples = sample_examples
        self.optimizer_configs = {
            "autoencoder": OptimizerConfig(model, learning_rate, use_muon=True)
        }

    def compute_losses(self, rng: torch.Generator) -> Iterator[tuple[str, Tensor]]:
        terms = self._compute_loss_terms(self.model, self.sample_examples(rng), rng)
        yield "autoencoder", _reduce_loss_terms(terms)

    def compute_validation_loss(self, model: VariationalAutoencoder, examples: Tensor) -> float:
        """The loss of `model` on standardized `examples`, with the same noise in each call."""
        rng = make_rng(0, "codes", examples.device)
        chunks = split_chunks(examples, examples[0].numel())
        terms = torch.cat([self._compute_loss_terms(model, chunk, rng) for chunk in chunks])
        return float(_reduce_loss_terms(terms))

    def _compute_loss_terms(
        self, model: VariationalAutoencoder, examples: Tensor, rng: torch.Generator
    ) -> Tensor:
        """``(n, 2)``: each example's squared error and KL divergence, both divided by d."""
        mean, log_std = model.encoder(examples)
        latent = torch.addcmul(mean, log_std.exp(), sample_normal_like(mean, rng))
        reconstructions = self.scaling.apply_bounds(model.decoder(latent).float())
        squared_errors = (reconstructions - examples).square().flatten(1)
        divergences = (mean.square() + (2 * log_std).expm1()) / 2 - log_std
        value_count = squared_errors.shape[1]
        return torch.stack([squared_errors.mean(1), divergences.sum(1) / value_count], dim=1)


def _reduce_loss_terms(terms: Tensor) -> Tensor:
    mean_squared_error, divergence = terms.mean(0)
    return (mean_squared_error + 1e-6).log() / 2 + divergence


@torch.no_grad()
def build_whitened_decoder(model: VariationalAutoencoder, examples: Tensor) -> nn.Module:
    """Return a copy of the decoder G that computes G(m + L z).

    m and L L^T are the mean and covariance of the aggregate posterior, q(z | x) averaged over
    `examples`. Training leaves it correlated, so G itself would decode most of N(0, I) to fields
    that are unlike the examples.
    """
    encodings = [model.encoder(chunk) for chunk in split_chunks(examples, examples[0].numel())]
    means, log_stds = (torch.cat(chunks).double() for chunks in zip(*encodings, strict=True))
    example_count, latent_dim = means.shape
    centered = means - means.mean(0)
    covariance = centered.T @ centered / example_count + (2 * log_stds).exp().mean(0).diag()
    # Shrinkage for small training sets: N(0, I) counts as `latent_dim` further examples.
    shrinkage = latent_dim / (example_count + latent_dim)
    covariance = covariance.lerp(torch.eye(latent_dim).to(covariance), shrinkage)
    decoder = copy.deepcopy(model.decoder)
    input_layer = next(layer for layer in decoder.modules() if isinstance(layer, nn.Linear))
    weight = input_layer.weight
    input_layer.bias.add_(weight @ means.mean(0).to(weight))
    weight.copy_(weight @ torch.linalg.cholesky(covariance).to(weight))
    return decoder
