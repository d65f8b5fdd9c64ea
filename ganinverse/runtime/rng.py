"""Explicit random generators. torch's global generators are never advanced."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from .distributed import get_process_group
from .validation import validate_integer


def resolve_seed(seed: int | None) -> int:
    """The seed itself, or a fresh one that all ranks share and that can be recorded."""
    return (
        get_process_group().broadcast_result("seed", lambda: secrets.randbits(32))
        if seed is None
        else validate_integer(seed, "seed", minimum=0)
    )


def make_rng(seed: int | None, purpose: str, device: torch.device | str = "cpu") -> torch.Generator:
    """An independent generator for each pair of `seed` and `purpose`.

    Scripts pass one seed everywhere. With a shared stream, the simulated noise would equal the
    latent of the true field, and the first chain would start at the truth.
    """
    return reset_seed(torch.Generator(device), resolve_seed(seed), purpose)


def reset_seed(rng: torch.Generator, seed: int, purpose: str) -> torch.Generator:
    entropy = np.random.SeedSequence([seed, *purpose.encode()])
    return rng.manual_seed(int(entropy.generate_state(1, np.uint64)[0]))


def sample_normal_like(tensor: Tensor, rng: torch.Generator) -> Tensor:
    return torch.randn(tensor.shape, generator=rng, dtype=tensor.dtype, device=tensor.device)


def sample_uniform_like(tensor: Tensor, rng: torch.Generator) -> Tensor:
    return torch.rand(tensor.shape, generator=rng, dtype=tensor.dtype, device=tensor.device)


def sample_seed(rng: torch.Generator) -> int:
    return int(torch.randint(2**62, (), generator=rng, device=rng.device))


@contextmanager
def seed_global_rng(rng: torch.Generator, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators of the CPU and of `device` from `rng`, and restore them on exit.

    This serves code that takes no generator, such as the initialization of layers.
    """
    gpu_indices = [device.index] if device and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpu_indices):
        seed = sample_seed(rng)
        for generator in (
            torch.default_generator,
            *(torch.cuda.default_generators[i] for i in gpu_indices),
        ):
            generator.manual_seed(seed)
        yield
