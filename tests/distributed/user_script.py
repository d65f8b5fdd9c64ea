"""The script that each rank runs. Only its checks and its output depend on the rank."""

import os
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from safetensors.torch import save_file
from torch import nn

import forward_models as fm
import ganinverse as gi
from ganinverse.runtime import files
from ganinverse.runtime.devices import resolve_device
from ganinverse.training import wasserstein
from ganinverse.training.objective import OptimizerConfig
from ganinverse.training.trainer import Trainer

warnings.simplefilter("ignore")
output_directory = Path(sys.argv[1])
rank = int(os.environ["RANK"])
results = {}
device = resolve_device(None)


def compute_gradients(rows):
    """Of one step on these rows of a fixed batch, whose penalty is taken at fixed points."""
    torch.manual_seed(0)
    real, latent = torch.randn(2, 16, 3, dtype=torch.float64).to(device)[:, rows]
    generator, critic = nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    generator.to(real)
    critic.to(real)

    def compute_losses(rng):
        batch = wasserstein.AdversarialBatch(real, generator(latent))
        yield "critic", wasserstein.compute_critic_loss(critic, batch, rng, 1.0)
        yield "generator", wasserstein.compute_adversarial_loss(critic, batch)

    objective = SimpleNamespace(
        optimizer_configs={
            "critic": OptimizerConfig(critic, 0.1, (0.0, 0.9)),
            "generator": OptimizerConfig(generator, 0.1, (0.0, 0.9)),
        },
        select_phase=lambda progress: None,
        compute_losses=compute_losses,
    )
    with mock.patch.object(wasserstein, "sample_uniform_like", lambda tensor, _: tensor.sigmoid()):
        Trainer(objective, torch.Generator(device), use_bfloat16=False).step(0, 1)
    return torch.cat([w.grad.flatten() for w in (*critic.parameters(), *generator.parameters())])


def flatten_weights(module):
    return torch.cat([tensor.flatten().double() for tensor in module.state_dict().values()])


results["shared gradients"] = compute_gradients(slice(rank, None, 2))
with gi.alone():
    results["joined gradients"] = compute_gradients(slice(None))
    results["own gradients"] = compute_gradients(slice(rank, None, 2))

rows = []
writes = []
replace = Path.replace
files.Path.replace = lambda *arguments: writes.append(None) or replace(*arguments)
matrix = torch.tensor([[1.0, 0.5, 0.0], [0.0, 1.0, -2.0]], dtype=torch.float64)
linear = gi.InverseProblem(
    lambda x: rows.append(len(x)) or x @ matrix.T, gi.GaussianNoise(std=0.5), input_shape=(3,)
)
gaussian = gi.GaussianPrior(torch.zeros(3, dtype=torch.float64), 1.0)
ys = torch.tensor([[0.7, -1.0], [-2.0, 0.3], [1.5, 2.0]], dtype=torch.float64)
options = {"kernel": "hmc", "draws": 150, "warmup": 50, "chains": 16, "seed": 0}
pooled = gi.sample_posterior(
    linear, gaussian, ys[0], checkpoint=output_directory / "run", **options
)
results |= {"pooled": pooled.samples, "rows": torch.tensor(sum(rows))}
results["pooled gradients"] = torch.tensor(pooled.settings["gradients"])
several = gi.sample_posterior(linear, gaussian, ys, draws=100)
results["several"] = torch.stack([posterior.mean for posterior in several])

fields = gi.fields.inclusions(120, (10, 12))
problem = gi.InverseProblem(fm.HeatConduction((10, 12)), gi.GaussianNoise(std=0.05))
y = problem.simulate(fields[0])
prior = gi.train_prior(fields, minutes=0.02, width=4, latent_dim=4)
sampler = gi.train_amortized(
    fields, problem=problem, steps=14, width=4, checkpoint=output_directory / "two"
)
surrogate = gi.train_surrogate(fields[:, 4, 4:6], fields[:, 5, 5], steps=4)
results |= {
    "prior": flatten_weights(prior),
    "sampler": flatten_weights(sampler),
    "surrogate": flatten_weights(surrogate),
}
short_options = {"chains": 3, "draws": 4, "warmup": 2, "max_steps": 2}
posterior = gi.sample_posterior(problem, prior, y, **short_options)
results["fields"] = gi.load(posterior.save(output_directory / "posterior")).samples
diffusion = gi.train_prior(fields[:, 4, 4:7], objective="diffusion", steps=3, width=1)
results["diffusion"] = gi.sample_posterior(linear, diffusion, ys[0], draws=40).samples
calibration = gi.calibrate(sampler, problem, fields[:5], draws=8)
results["calibration"] = torch.tensor(
    [calibration.cases, calibration.rms_error, calibration.baseline.rms_error]
)
gi.write_report(posterior, output_directory / "report.html")
if rank == 0:
    prior.save(output_directory / "prior")
results["writes"] = torch.tensor(len(writes))


def raise_on_rank_one(x):
    if rank == 1 and len(x) == 3:
        raise ArithmeticError("the solver gave up")
    return x @ matrix.T


errors = []
noise = linear.noise
for failing_call in (
    lambda: gi.sample_posterior(linear, gaussian, ys[rank], seed=0),
    lambda: posterior.save(output_directory / "posterior"),
    lambda: gi.sample_posterior(gi.InverseProblem(lambda x: x[:, :2] + rank, noise), gaussian, ys),
    lambda: gi.sample_posterior(
        gi.InverseProblem(raise_on_rank_one, noise), gaussian, ys[0], chains=6, kernel="hmc"
    ),
):
    try:
        failing_call()
    except (ValueError, OSError, ArithmeticError) as error:
        errors.append(f"{type(error).__name__}: {error}")
resumed = gi.sample_posterior(
    linear, gaussian, ys[0], checkpoint=output_directory / "run", **options
)
results["resumed"] = resumed.samples
results = {name: tensor.cpu().clone() for name, tensor in results.items()}
save_file(results, output_directory / f"results-{rank}", {"errors": "\n".join(errors)})
