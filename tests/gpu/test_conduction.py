"""The device solver: on the CPU, with torch kernels and in Triton's interpreter, and on CUDA."""

import copy
import math
import pickle
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.spatial import Delaunay
from torch._subclasses import FakeTensorMode

import forward_models as fm
from forward_models.heat import steady, transient
from forward_models.sparse import dispatch, time_stepping
from forward_models.sparse.gpu import multifrontal, solver, symbolic, torch_kernels

checks = SimpleNamespace(**runpy.run_path(Path(__file__).with_name("forward_checks.py")))
contract = checks.contract
IS_INTERPRETED = checks.IS_INTERPRETED
globals().update(checks.CONTRACT_TESTS)

sample_inputs = contract.sample_inputs
assert_same = contract.assert_all_close
compute_value_and_gradient = contract.compute_value_and_gradient
POINTS = contract.POINTS
WALLS = contract.BOUNDARIES


def build_mesh(node_count, component_count=1):
    interior_points = np.random.default_rng(0).uniform(0.02, 0.98, (node_count, 2))
    points = np.vstack([[(0, 0), (0, 1), (1, 0), (1, 1)], interior_points])
    triangles = Delaunay(points).simplices
    return (
        np.vstack([points + np.array([2 * component, 0]) for component in range(component_count)]),
        np.vstack([triangles + component * len(points) for component in range(component_count)]),
    )


def build_transient_heat(shape, steps=32):
    def compute_diffusivity(x, y):
        return np.where(x > y, 1e-3, 10.0)

    return fm.TransientHeat(shape, diffusivity=compute_diffusivity, steps=steps)


SMALL_MODELS = {
    "one free node": lambda: fm.HeatConduction((3, 3)),
    "strip": lambda: fm.HeatConduction((2, 40), boundaries={"top": fm.Flux(1.0)}),
    "blocks and sensors": lambda: fm.HeatConduction(
        (21, 19), coefficient_shape=(2, 3), sensors=POINTS
    ),
    "walls and load cases": lambda: fm.HeatConduction(
        (9, 12), source=[1.0, lambda x, y: x - y], boundaries=WALLS
    ),
    "mesh": lambda: fm.MeshConduction(
        build_mesh(150), boundaries=fm.FixedTemperature(lambda x, y: x)
    ),
    "mesh in pieces": lambda: fm.MeshConduction(build_mesh(30, component_count=3), (5, 9)),
    "transient": lambda: build_transient_heat((7, 9), steps=8),
}
LARGE_MODELS = {
    "28 x 28": lambda: fm.HeatConduction((28, 28)),
    "64 x 64": lambda: fm.HeatConduction((64, 64)),
    "128 x 128": lambda: fm.HeatConduction((128, 128)),
    "37 x 70, walls": lambda: fm.HeatConduction((37, 70), boundaries=WALLS),
    "large mesh": lambda: fm.MeshConduction(build_mesh(2000), (16, 16), sensors=POINTS),
    "large transient": lambda: build_transient_heat((40, 36)),
}
MODELS = SMALL_MODELS | LARGE_MODELS


def use_device_solver(monkeypatch):
    for module in (steady, transient):
        monkeypatch.setattr(module, "should_use_cpu_solver", lambda device: False)
    if not IS_INTERPRETED:
        return
    from forward_models.sparse.gpu import triton_kernels

    monkeypatch.setattr(dispatch, "select_kernels", lambda device: triton_kernels)


@pytest.fixture(
    params=[name for name in contract.MODELS if name.startswith(("cond", "mesh", "transient"))]
)
def model(request, monkeypatch):
    use_device_solver(monkeypatch)
    return contract.MODELS[request.param]()


def sample_high_contrast_inputs(model, row_count):
    """Fields of 1 and 1e4 at random, with cotangents of both signs."""
    fields, weights = sample_inputs(model, row_count)
    fields = 1e4 ** (fields > 1.5).double()
    return fields, weights - 1.4


@pytest.mark.parametrize("name", SMALL_MODELS if IS_INTERPRETED else MODELS)
def test_device_solver_matches_cpu_solver_at_high_contrast(name, monkeypatch):
    model = MODELS[name]()
    batch = sample_high_contrast_inputs(model, 1 if IS_INTERPRETED else 2)
    expected = compute_value_and_gradient(model, *batch)
    use_device_solver(monkeypatch)
    assert_same(compute_value_and_gradient(model, *batch), expected, 1e-9)


@pytest.mark.parametrize(
    ("module", "limit", "value", "shape"),
    [(symbolic, "MAX_PIVOTS", 3, (9, 10)), (multifrontal, "GPU_LEAF_SIZE", 200, (13, 14))],
)
def test_long_supernodes_become_chains(module, limit, value, shape, monkeypatch):
    model = fm.HeatConduction(shape)
    batch = sample_high_contrast_inputs(model, 2)
    expected = compute_value_and_gradient(model, *batch)
    use_device_solver(monkeypatch)
    monkeypatch.setattr(module, limit, value)
    assert_same(compute_value_and_gradient(model, *batch), expected, 1e-9)


@pytest.mark.parametrize("name", ["walls and load cases", "transient"])
def test_chunks_and_recomputed_factors_change_nothing(name, monkeypatch):
    model = MODELS[name]()
    batch = sample_inputs(model, 5)
    expected = compute_value_and_gradient(model, *batch)
    use_device_solver(monkeypatch)
    for module in (solver, time_stepping):
        monkeypatch.setattr(module, "compute_chunk_size", lambda device, values_per_row: 2)
    assert_same(compute_value_and_gradient(model, *batch), expected)


def check_failed_rows(device):
    model = fm.HeatConduction((7, 9), sensors=POINTS)
    fields, weights = (values.to(device) for values in sample_inputs(model, 6))
    expected = compute_value_and_gradient(model, fields[5:], weights[5:])
    # With a zero in one corner the matrix is still positive definite. Row 4 overflows.
    fields[0, 0, 0] = 0.0
    fields[1, 3, 3] = math.nan
    fields[2, 3, 3] = math.inf
    fields[3] = -1.0
    fields[4] = 1e308
    weights[1] = 0
    readings, gradient = compute_value_and_gradient(model, fields, weights)
    assert readings[:5].isnan().all()
    assert gradient[[0, 2, 3, 4]].isnan().all()
    assert not gradient[1].any()
    assert_same([readings[5:], gradient[5:]], expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter.
def test_failed_rows_read_nan_and_can_be_masked(monkeypatch):
    use_device_solver(monkeypatch)
    check_failed_rows("cpu")


@pytest.mark.parametrize("name", ["walls and load cases", "mesh", "transient"])
def test_solver_does_not_access_the_host(name):
    checks.check_no_host_access(MODELS[name]())


def test_a_trace_with_fake_tensors_caches_no_tables(monkeypatch):
    model = MODELS["walls and load cases"]()
    fields, _ = sample_inputs(model, 2)
    expected = model(fields)
    use_device_solver(monkeypatch)
    with FakeTensorMode() as mode:
        assert model(mode.from_tensor(fields)).shape == expected.shape
    assert_same([model(fields)], [expected])


def test_copies_and_pickles_omit_the_device_cache(model):
    fields, weights = sample_inputs(model, 2)
    pickle_size = len(pickle.dumps(model)) if model.arguments else None
    with torch.inference_mode():
        model(fields)
    expected = compute_value_and_gradient(model, fields, weights)
    copies = [copy.deepcopy(model)]
    if pickle_size:
        assert len(pickle.dumps(model)) == pickle_size
        copies.append(pickle.loads(pickle.dumps(model)))
    for model_copy in copies:
        assert_same(compute_value_and_gradient(model_copy, fields, weights), expected, 0)


def test_check_kernels_accepts_correct_kernels(monkeypatch):
    use_device_solver(monkeypatch)
    device = torch.device("cpu")
    dispatch.check_kernels(dispatch.select_kernels(device), device)


def test_the_kernels_match_the_cpu_solver_in_the_interpreter():
    checks.run_interpreted(__file__, "(high_contrast and walls) or check_kernels")


@pytest.mark.slow
def test_the_kernels_solve_edge_cases_in_the_interpreter():
    checks.run_interpreted(__file__, "high_contrast or chains or failed_rows")


@pytest.mark.slow
def test_the_kernels_satisfy_the_contract_in_the_interpreter():
    checks.run_interpreted(__file__, "blocks and not high_contrast")


@pytest.fixture(params=["triton", "torch"])
def cuda(request, monkeypatch):
    device = torch.device("cuda", torch.cuda.current_device())
    if request.param == "torch":
        monkeypatch.setattr(dispatch, "select_kernels", lambda device: torch_kernels)
    else:
        checks.require_triton()
        assert dispatch.select_kernels(device) is not torch_kernels
    return device


@pytest.mark.cuda
@pytest.mark.parametrize("name", MODELS)
def test_cuda_matches_the_cpu_solver_and_replays_in_a_graph(name, cuda):
    model = MODELS[name]()
    batch = sample_high_contrast_inputs(model, 5)
    expected = compute_value_and_gradient(model, *batch)
    replayed = checks.replay_graph(
        model, [values.to(cuda) for values in sample_inputs(model, 5)], batch
    )
    assert_same([result.cpu() for result in replayed], expected, 1e-9)


@pytest.mark.cuda
def test_cuda_repeats_a_large_batch_exactly_under_autocast_and_tf32(cuda, monkeypatch):
    model = MODELS["64 x 64"]()
    batch = [values.to(cuda, torch.float32) for values in sample_high_contrast_inputs(model, 300)]
    expected = compute_value_and_gradient(model, *batch)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    with torch.autocast("cuda", dtype=torch.bfloat16):
        assert_same(compute_value_and_gradient(model, *batch), expected, 0)
    assert model(batch[0][:0]).shape == (0, 64, 64)


@pytest.mark.cuda
def test_cuda_marks_failed_rows(cuda):
    check_failed_rows(cuda)
