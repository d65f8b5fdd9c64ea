"""The diffusion prior on a device other than the CPU: the fake one, and CUDA where there is one."""

import pytest
import torch

import forward_models as fm
import ganinverse as gi

pytestmark = pytest.mark.filterwarnings("ignore")
SHAPE = (6, 7)


@pytest.mark.parametrize(
    "noise", [gi.GaussianNoise(std=0.01), gi.UnknownLevel(gi.GaussianNoise(std=0.01), within=3)]
)
def test_a_diffusion_prior_trains_and_fits_a_measurement(gpu, tmp_path, noise):
    fields = gi.fields.gaussian_random_fields(300, SHAPE, length=0.4, seed=0).exp()
    prior = gi.train_prior(fields[1:], objective="diffusion", steps=6, width=4, seed=0, device=gpu)
    assert {tensor.device for tensor in prior.state_dict().values()} == {gpu}
    loaded = gi.load(prior.save(tmp_path / "prior"), device="cpu")
    torch.testing.assert_close(loaded.sample(3, seed=1), prior.sample(3, seed=1), rtol=0.02, atol=0)

    problem = gi.InverseProblem(fm.BackwardHeat(SHAPE, diffusivity=0.2), noise)
    y = problem.simulate(fields[0], seed=0, device="cpu")
    posterior = gi.sample_posterior(problem, prior, y, draws=8, budget=10_000, seed=0, device=gpu)
    assert posterior.samples.shape == (8, *SHAPE)
    assert posterior.samples.device.type == "cpu"
    assert posterior.diagnostics.fit.misfit < 2
