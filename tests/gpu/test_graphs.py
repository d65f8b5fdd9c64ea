"""Behavior that needs a real GPU: graph replays, TF32 and seeds."""

import math

import pytest
import torch

import forward_models as fm
import ganinverse as gi
from ganinverse.runtime import cuda_graphs
from ganinverse.runtime.cuda_graphs import CudaGraphFunction
from ganinverse.runtime.devices import disable_reduced_precision

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore")]
SHAPE = (16, 16)


def collect_outputs(graphed):
    """The outputs for inputs that differ from call to call."""
    return [graphed(torch.full((3,), float(n), device="cuda"))[0].tolist() for n in range(1, 8)]


def test_replays_follow_their_inputs_and_run_no_python():
    calls = []
    graphed = CudaGraphFunction(lambda x: (calls.append(None) or 2 * x,))
    assert collect_outputs(graphed) == [[2.0 * n] * 3 for n in range(1, 8)]
    assert len(calls) == cuda_graphs.EAGER_CALL_COUNT + 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (torch.as_tensor(2 * x.cpu().numpy(), device=x.device),),
        lambda x: (torch.cuda.synchronize() or 2 * x,),
    ],
    ids=["numpy", "unseen wait"],
)
def test_a_function_that_synchronizes_runs_eagerly_without_side_effects(function):
    graphed = CudaGraphFunction(function)
    assert collect_outputs(graphed) == [[2.0 * n] * 3 for n in range(1, 8)]
    assert not graphed.recordings
    assert torch.randn(4, device="cuda").isfinite().all()
    later = CudaGraphFunction(lambda x: (x + 1,))
    assert collect_outputs(later)[-1] == [8.0] * 3 and later.recordings


def test_a_graph_outlives_another():
    rows = torch.randn(64, 8192, device="cuda", dtype=torch.bfloat16)
    retained, deleted = (CudaGraphFunction(lambda x: (x @ x.T,)) for _ in range(2))
    for graphed in (retained, deleted) * 4:
        graphed(rows)
    del deleted, graphed
    torch.cuda.empty_cache()
    unrelated_tensor = torch.zeros(2**24, device="cuda")
    torch.testing.assert_close(retained(rows)[0], rows @ rows.T)
    assert retained.recordings and not unrelated_tensor.any()


def test_tf32_is_off_for_the_sampler_whatever_the_user_chose():
    rows = torch.randn(256, 256, device="cuda")
    images, kernels = rows.view(4, 64, 16, 16), rows[:144].reshape(64, 64, 3, 3)
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        for operation, operands in (
            (torch.matmul, (rows, rows)),
            (torch.conv2d, (images, kernels)),
        ):
            exact = operation(*(operand.double() for operand in operands))
            assert (operation(*operands) - exact).norm() > 1e-5 * exact.norm()
            with disable_reduced_precision():
                assert (operation(*operands) - exact).norm() < 3e-6 * exact.norm()
        assert torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize("route", [1, 2])
def test_a_seed_gives_the_same_draws_with_and_without_replays(route, monkeypatch):
    fields = gi.fields.inclusions(300, SHAPE, seed=0)
    problem = gi.InverseProblem(fm.HeatConduction(SHAPE), gi.GaussianNoise(std=0.02))
    y = problem.simulate(fields[0], seed=0)
    recorded = []
    record_graph = CudaGraphFunction._record_graph
    monkeypatch.setattr(
        CudaGraphFunction,
        "_record_graph",
        lambda *a: recorded.append(record_graph(*a)) or recorded[-1],
    )

    def train_and_sample():
        if route == 2:
            sampler = gi.train_amortized(fields, problem=problem, steps=30, seed=0)
            return sampler.sample(y, draws=16, seed=0).samples
        prior = gi.train_prior(fields, steps=30, seed=0, latent_dim=8)
        options = {"draws": 4, "warmup": 10, "max_steps": 4, "seed": 0}
        return gi.sample_posterior(problem, prior, y, **options).samples

    replayed = train_and_sample()
    assert len(recorded) >= 2 and all(recorded)
    monkeypatch.setattr(cuda_graphs, "EAGER_CALL_COUNT", math.inf)
    assert torch.equal(train_and_sample(), replayed)
