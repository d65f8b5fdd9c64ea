"""Priors as sample sites of a Pyro model, and Pyro's NUTS as a back end of `sample_posterior`."""

import math

import pyro
import torch
from pyro.distributions import Normal
from pyro.infer import MCMC, NUTS
from torch import Tensor

from ..mcmc import Chains
from ..mcmc.base import LogDensityFunction
from ..priors import Prior
from ..runtime.rng import make_rng, seed_global_rng

#: Draws whose log densities are recomputed in one batch, which bounds the memory.
CHUNK_SIZE = 32


def pyro_field(name: str, prior: Prior) -> Tensor:
    """Draw a field inside a Pyro model.

    The model gains the sample site ``f"{name}_latent"``, which is standard normal, and the
    deterministic site `name`. It works under plates and with vectorized particles.
    """
    standard_normal = Normal(torch.zeros(prior.latent_dim, device=prior.device), 1.0).to_event(1)
    latent = pyro.sample(f"{name}_latent", standard_normal)
    return pyro.deterministic(name, prior(latent), event_dim=len(prior.shape))


def sample_with_pyro(
    log_density: LogDensityFunction,
    initial: Tensor,
    *,
    draws: int,
    warmup: int,
    seed: int,
    target_acceptance: float,
    max_steps: int,
    progress: bool,
) -> Chains:
    """Pyro's NUTS with its own adaptation, one chain after another."""
    evaluation_count = 0

    def compute_potential(sites: dict[str, Tensor]) -> Tensor:
        nonlocal evaluation_count
        evaluation_count += 1
        return -log_density(sites["latent"][None].to(initial.device))[0].cpu()

    rng = make_rng(seed, "pyro")
    values = []
    step_sizes = []
    divergence_count = 0
    for start in initial.cpu():
        kernel = NUTS(
            potential_fn=compute_potential,
            # Pyro's last and longest window holds about half of the warm-up.
            full_mass=warmup >= 4 * len(start),
            target_accept_prob=target_acceptance,
            max_tree_depth=int(math.log2(max_steps + 1)),
        )
        run = MCMC(
            kernel,
            draws,
            warmup,
            initial_params={"latent": start},
            disable_progbar=not progress,
        )
        with seed_global_rng(rng), torch.enable_grad():
            run.run()
        values.append(run.get_samples()["latent"])
        step_sizes.append(kernel.step_size)
        divergence_count += len(run._diagnostics[0]["divergences"])
    with torch.no_grad():
        log_densities = [
            torch.cat(
                [log_density(rows.to(initial.device)).cpu() for rows in chain.split(CHUNK_SIZE)]
            )
            for chain in values
        ]
    return Chains(
        values=torch.stack(values),
        log_density=torch.stack(log_densities),
        step_size=torch.tensor(step_sizes),
        divergences=divergence_count,
        failures=0,
        gradients=evaluation_count,
    )
