"""`train_prior`: validate the options, and train a prior with the selected objective."""

from dataclasses import asdict
from typing import Literal

from ..geometry import FieldSpec
from ..runtime.budget import Budget
from ..runtime.devices import Device, get_device_name, resolve_device
from ..runtime.rng import make_rng
from ..runtime.torch_modes import suspend_caller_modes
from ..runtime.validation import Array, as_examples
from ..storage.checkpoint import Checkpoint, CheckpointPath
from ..storage.recovery import make_resumable
from .diffusion.prior import DiffusionPrior
from .diffusion.train import fit_diffusion_prior
from .generator_training import fit_generator_prior
from .options import validate_options
from .trained import TrainedPrior

MIN_EXAMPLE_COUNT = 10


@suspend_caller_modes()
@make_resumable
def train_prior(
    fields: Array,
    *,
    minutes: float | None = None,
    steps: int | None = None,
    seed: int | None = None,
    objective: Literal["wasserstein", "variational", "diffusion"] = "wasserstein",
    latent_dim: int | None = None,
    width: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    critic_steps: int | None = None,
    checkpoint: CheckpointPath = None,
    device: Device = None,
    progress: bool | None = None,
) -> TrainedPrior | DiffusionPrior:
    """Train a generative prior on example fields.

    A tenth of the examples is held out for validation. The returned generator has the moving
    average of the weights, at the last validation whose sliced Wasserstein distance was within
    sampling error of the lowest. Its fields stay within the examples' bounds. Its reconstruction
    error on the held-out examples is estimated too, and is included in its posteriors.

    Args:
        fields: ``(n, H, W)``, or ``(n, d)`` for vectors, in physical units.
        minutes: The time limit of the whole call. With neither this nor `steps`, it is 5.
        steps: Generator updates. Unlike `minutes`, this gives the same prior for the same `seed`.
        objective: "variational", for grids, trains with an encoder and no critic, and returns the
            weights with the best held-out evidence lower bound. It fits large fields far more
            closely in a given time. Its draws may be less realistic, so it suits informative
            measurements. "diffusion" trains a denoiser, and returns a `DiffusionPrior` with the
            best held-out denoising error. It suits sharp textures, on which latent MCMC is slow.
        latent_dim: By default twice the number of principal components that explain 90% of the
            variance, between 16 and 128; but a WGAN-GP of a stationary texture has a spatial latent
            of its own size.
        width: Channels at the finest level of the networks; dense layers have 8 times as many.
        batch_size: Examples in each update.
        learning_rate: The generator's, by default 0.001, or 0.003 with an encoder. The critic's is
            twice that. A denoiser's is 0.008.
        critic_steps: Critic updates for each generator update.
        checkpoint: A file to which the run is saved periodically. The same call resumes from it.
        device: By default the GPU if there is one.
        progress: Show a progress bar; by default only on a terminal.
    """
    budget = Budget.from_training_limits(minutes, steps)
    device = resolve_device(device)
    examples = as_examples(fields, MIN_EXAMPLE_COUNT)
    options = validate_options(
        FieldSpec.from_batch(examples),
        device,
        objective=objective,
        latent_dim=latent_dim,
        width=width,
        batch_size=batch_size,
        learning_rate=learning_rate,
        critic_steps=critic_steps,
    )
    settings = [minutes, steps, asdict(options), get_device_name(device)]
    inputs = {"fields": examples, "prior's settings": settings}
    opened_checkpoint = Checkpoint.open_file(checkpoint, seed, inputs)
    budget.include_resumed_time(opened_checkpoint)
    rng = make_rng(opened_checkpoint.seed, "train prior", device)
    fit_prior = fit_diffusion_prior if objective == "diffusion" else fit_generator_prior
    return fit_prior(examples, options, budget, opened_checkpoint, rng, progress)
