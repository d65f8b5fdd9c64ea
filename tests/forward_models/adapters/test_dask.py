"""A simulator on a Dask cluster of two worker processes.

Workers cannot import a test module, so the simulators are local functions, pickled by value.
"""

import os
import threading
import time
from concurrent.futures import CancelledError
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import forward_models as fm
import ganinverse as gi

distributed = pytest.importorskip("distributed")

SHAPES = {"input_shape": (3,), "output_shape": (3,)}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        # Without the dashboard, the scheduler still opens a status page; keep it off port 8787.
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        local_directory=tmp_path_factory.mktemp("dask"),
    ) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture(params=["executor", "client"])
def executor(request, client):
    return client.get_executor() if request.param == "executor" else client


@pytest.mark.slow
def test_heat_sources_are_inferred_through_the_cluster(client):
    """A rod with cold ends has three heaters and seven thermometers. The posterior is Gaussian."""
    node_count = 15
    noise_std = 0.002
    parent_pid = os.getpid()
    stiffness = (2 * np.eye(node_count) - np.eye(node_count, k=1) - np.eye(node_count, k=-1)) * (
        node_count + 1
    ) ** 2
    heaters = np.repeat(np.eye(3), 5, axis=0)
    thermometers = np.eye(node_count)[1::2]

    def simulate(powers):
        assert os.getpid() != parent_pid
        return thermometers @ np.linalg.solve(stiffness, heaters @ powers)

    def compute_gradient(powers, weights):
        return heaters.T @ np.linalg.solve(stiffness, thermometers.T @ weights)

    model = fm.NumpyModel(
        simulate,
        gradient=compute_gradient,
        input_shape=(3,),
        output_shape=(7,),
        executor=client.get_executor(),
    )
    problem = gi.InverseProblem(model, gi.GaussianNoise(std=noise_std))
    truth = np.array([1.5, -0.5, 1.0])
    y = problem.simulate(truth, seed=0)
    prior = gi.GaussianPrior(np.zeros(3), 1.0)
    posterior = gi.laplace_posterior(problem, prior, y, draws=2000, seed=0, device="cpu")

    whitened_jacobian = thermometers @ np.linalg.solve(stiffness, heaters) / noise_std
    covariance = np.linalg.inv(np.eye(3) + whitened_jacobian.T @ whitened_jacobian)
    mean = covariance @ whitened_jacobian.T @ y.numpy() / noise_std
    std = np.diag(covariance) ** 0.5
    assert posterior.diagnostics.trusted
    assert (std < 0.1).all()
    assert (abs(posterior.mean.numpy() - mean) < 0.1 * std).all()
    np.testing.assert_allclose(posterior.std, std, rtol=0.07)
    assert (abs(mean - truth) < 4 * std).all()


def test_a_stochastic_simulator_runs_again_for_equal_fields(executor):
    model = fm.NumpyModel(lambda x: np.random.default_rng().normal(x), executor=executor, **SHAPES)
    readings = torch.cat([model(torch.zeros(4, 3)), model(torch.zeros(4, 3))])
    assert len(readings.unique(dim=0)) == 8


def test_a_failed_row_is_nan_in_values_and_differences(executor):
    def simulate_square(field):
        if field[0] < 0:
            raise RuntimeError("did not converge")
        field **= 2  # Arrays that come over a socket may be read-only.
        return field

    model = fm.NumpyModel(simulate_square, finite_differences=True, executor=executor, **SHAPES)
    fields = torch.tensor([[-1.0, 2, 3], [4, 5, 6]], dtype=torch.float64, requires_grad=True)
    with pytest.warns(UserWarning, match="did not converge"):
        readings = model(fields)
    (gradients,) = torch.autograd.grad(readings.sum(), fields)
    assert readings[0].isnan().all()
    assert gradients[0].isnan().all()
    torch.testing.assert_close(readings[1], fields[1] ** 2)
    torch.testing.assert_close(gradients[1], 2 * fields[1])


def test_a_programming_error_is_raised_and_the_other_rows_are_cancelled(executor, cluster):
    def simulate(field):
        if field[0] == 0:
            field.sume()
        time.sleep(0.2)
        return field

    model = fm.NumpyModel(simulate, executor=executor, **SHAPES)
    with pytest.raises(AttributeError, match="sume") as caught:
        model(torch.arange(300.0).reshape(100, 3))
    # The traceback keeps the futures alive, as it does in a notebook. All rows would take 10 s.
    deadline = time.monotonic() + 5
    while cluster.scheduler.total_occupancy and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not cluster.scheduler.total_occupancy, caught


def test_a_client_that_closes_during_a_run_is_an_error(executor, client):
    started = distributed.Event(client=client)

    def simulate(field):
        started.set()
        time.sleep(1)
        return field

    def close_client():
        started.wait(timeout=60)
        client.close()

    closing_thread = threading.Thread(target=close_client)
    closing_thread.start()
    with pytest.raises(CancelledError, match="Keep it open"):
        fm.NumpyModel(simulate, executor=executor, **SHAPES)(torch.zeros(1, 3))
    closing_thread.join()


def test_a_simulator_that_cannot_be_serialized_is_an_error(executor):
    lock = threading.Lock()

    def simulate(field):
        with lock:
            return field

    with pytest.raises(TypeError, match="serialize"):
        fm.NumpyModel(simulate, executor=executor, **SHAPES)(torch.zeros(1, 3))


def test_a_large_batch_is_not_all_submitted_at_once():
    class CountingExecutor:
        """Like the executor for Ray in the docs, it has nothing but `submit`."""

        pending_count = max_pending_count = 0

        def submit(self, function, *arguments):
            self.pending_count += 1
            self.max_pending_count = max(self.max_pending_count, self.pending_count)

            def get_result():
                self.pending_count -= 1
                return function(*arguments)

            return SimpleNamespace(result=get_result)

    executor = CountingExecutor()
    fields = torch.arange(15_000.0).reshape(-1, 3)
    assert torch.equal(fm.NumpyModel(np.negative, executor=executor, **SHAPES)(fields), -fields)
    assert executor.max_pending_count == 4096
