"""Backward heat, masks, sensors and Burgers on a device."""

import copy
import math
import pickle
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from scipy import sparse

import forward_models as fm
from forward_models.backends.sparse_product import SparseProduct
from ganinverse.fields import pinned_paths
from ganinverse.storage.fingerprint import compute_fingerprint

checks = SimpleNamespace(**runpy.run_path(Path(__file__).with_name("forward_checks.py")))
contract = checks.contract
globals().update(checks.CONTRACT_TESTS)

LINEAR_MODELS = ["backward heat", "backward heat, few modes", "masked, linear", "sensors, linear"]


def copy_with_device_solver(burgers):
    """A copy that runs the device solver on the CPU."""
    burgers = copy.deepcopy(burgers)
    burgers._cpu_solver = burgers._device_solver
    return burgers


@pytest.fixture(scope="module")
def model():
    # The linear models run the same code everywhere, so the contract has covered them already.
    return copy_with_device_solver(fm.Burgers(9, times=[0.0, 0.05, 0.12]))


def check_burgers(model, fields, weights=None):
    weights = checks.sample_signed_inputs(model, len(fields))[1] if weights is None else weights
    device_model = copy_with_device_solver(model)
    device_model._device_solver._chunk_size = 3
    expected = checks.compute_results(model, fields, weights)
    for actual_values, expected_values in zip(
        checks.compute_results(device_model, fields, weights), expected, strict=True
    ):
        tolerance = 1e-9 * expected_values.nan_to_num().abs().max().item()
        torch.testing.assert_close(
            actual_values, expected_values, rtol=0, atol=tolerance, equal_nan=True
        )
    return expected


def test_burgers_rows_that_drop_modes_match_the_cpu():
    check_burgers(fm.Burgers(times=[0, 0.3, 5, 50]), pinned_paths(3, seed=0).double())


def build_half_sines(*amplitudes):
    return torch.tensor(amplitudes).double()[:, None] * torch.linspace(0, math.pi, 17).sin()


def test_burgers_rows_that_add_modes_match_the_cpu():
    check_burgers(fm.Burgers(17, times=[0.2, 1.0], tolerance=1e-5), build_half_sines(0, 0.1, 4, -2))


@pytest.mark.parametrize("limit", [{"max_modes": 20}, {"max_steps": 4}])
def test_burgers_rows_fail_as_on_the_cpu(limit):
    model = fm.Burgers(17, times=[0.01, 1.0], tolerance=1e-5, **limit)
    weights = checks.sample_signed_inputs(model, 4)[1]
    weights[2] = 0
    readings, gradient = check_burgers(model, build_half_sines(0.01, 8, 8, math.inf), weights)
    assert readings.isnan().all((1, 2)).tolist() == [False, True, True, True]
    assert gradient.isnan().all(1).tolist() == [False, True, False, True]


def test_a_sparse_product_sums_long_rows_and_isolates_nan_from_short_rows():
    matrix = contract.sample_values(3, (1100,)).double()
    values = contract.sample_values(2, (1100,)).double()
    matrix[1, :-1] = 0
    matrix[2, :-40] = 0
    product = SparseProduct(sparse.csr_array(matrix.numpy()))
    expected = values @ matrix.T
    values[0, 0] = expected[0, 0] = math.nan
    torch.testing.assert_close(product(values), expected, equal_nan=True)
    assert product(values[:0]).shape == (0, 3)


@pytest.mark.parametrize("name", LINEAR_MODELS)
def test_linear_models_do_not_access_the_host(name):
    checks.check_no_host_access(contract.MODELS[name]())


@pytest.mark.parametrize("name", [*LINEAR_MODELS, "radon"])
def test_autocast_does_not_round_the_gradient(name):
    model = contract.MODELS[name]()
    inputs = [values.float() for values in contract.sample_inputs(model, 2)]
    with torch.autocast("cpu", torch.bfloat16):
        actual = checks.compute_results(model, *inputs)
    contract.assert_all_close(actual, checks.compute_results(model, *inputs), 1e-5)


@pytest.mark.parametrize("name", [*LINEAR_MODELS, "radon"])
def test_tables_on_a_device_are_not_copied_saved_or_fingerprinted(name):
    model = contract.MODELS[name]()
    fields = contract.sample_values(2, model.input_shape)
    initial_signature = compute_fingerprint(model), len(pickle.dumps(model))
    model(fields.to("meta"))
    assert (compute_fingerprint(model), len(pickle.dumps(model))) == initial_signature
    assert not model.state_dict()
    assert torch.equal(copy.deepcopy(model).float()(fields), model(fields))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # torch's own, in forward mode.
@pytest.mark.parametrize("name", LINEAR_MODELS)
@pytest.mark.parametrize("first_mode", [torch.inference_mode(), torch.func.hessian])
def test_tables_outlive_the_mode_of_the_first_call(name, first_mode):
    model = contract.MODELS[name]()
    unused_model = contract.MODELS[name]()
    fields, weights = (values.float() for values in contract.sample_inputs(model, 1))
    for transform in (first_mode, torch.func.hessian):
        transform(lambda fields: model(fields).square().sum())(fields)
    actual, expected = (
        checks.compute_results(instance, fields, weights) for instance in (model, unused_model)
    )
    contract.assert_all_close(actual, expected, 0)


@pytest.mark.cuda
@pytest.mark.parametrize("name", [*LINEAR_MODELS, "burgers"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_cuda_matches_the_cpu(name, dtype):
    checks.check_on_cuda(contract.MODELS[name](), 5, dtype)


@pytest.mark.cuda
@pytest.mark.parametrize("name", LINEAR_MODELS)
def test_a_cuda_graph_replays(name):
    checks.check_graph_replay(contract.MODELS[name](), 5)
