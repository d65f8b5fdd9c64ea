"""A model's first use on a device is verified, so a corrupted kernel never gives a result."""

import importlib
import math
import runpy
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import forward_models as fm
from forward_models.backends import triton_support
from forward_models.backends.device_check import DeviceCheck
from forward_models.burgers import device_solver
from forward_models.ct import torch_backend
from forward_models.heat import steady
from forward_models.sparse import dispatch
from forward_models.sparse.gpu import torch_kernels

checks = SimpleNamespace(**runpy.run_path(Path(__file__).with_name("forward_checks.py")))
contract = checks.contract

pytestmark = pytest.mark.filterwarnings("error:Device verification failed")
MODELS = {
    "conduction": contract.MODELS["conduction, walls and load cases"],
    "mesh": contract.MODELS["mesh, pixels and sensors"],
    "masked": contract.MODELS["masked conduction"],
    "transient": lambda: fm.TransientHeat((5, 6), diffusivity=0.1, steps=8),
    "radon": contract.MODELS["radon"],
    "fan beam": contract.MODELS["fan beam"],
    "burgers": lambda: fm.Burgers(9, times=[0.0, 0.05, 0.12]),
}


def corrupt_kernel(monkeypatch, owner, name, factor=1 + 1e-5):
    """Scale the kernel's result, or the last of its results, by `factor`."""
    kernel = getattr(owner, name)

    def run_corrupted(*arguments):
        result = kernel(*arguments)
        return (*result[:-1], factor * result[-1]) if type(result) is tuple else factor * result

    monkeypatch.setattr(owner, name, run_corrupted)


def assert_matches_cpu(model, device, row_count=2):
    inputs = contract.sample_inputs(model, row_count)
    actual = checks.compute_results(model, *(values.to(device) for values in inputs))
    assert all(values.device == device for values in actual)
    contract.assert_all_close(
        [values.cpu() for values in actual], checks.compute_results(model, *inputs), 1e-9
    )


@pytest.fixture
def verified_subjects(monkeypatch):
    subjects = []
    select_implementation = DeviceCheck.select_implementation

    def record_check(check, *arguments):
        subjects.append(check.subject)
        return select_implementation(check, *arguments)

    monkeypatch.setattr(DeviceCheck, "select_implementation", record_check)
    return subjects


@pytest.mark.parametrize("factor", [1 + 1e-5, math.nan])
@pytest.mark.parametrize(
    ("name", "owner", "kernel", "quantity"),
    [
        ("conduction", torch_kernels, "eliminate_pivots", "value"),
        ("conduction", torch_kernels, "compute_pair_products", "gradient"),
        ("mesh", torch_kernels, "gather_sums", "value"),
        ("masked", torch_kernels, "solve_forward", "value"),
        ("transient", torch_kernels, "gather_sums", "value"),
        ("radon", torch_backend, "project_images", "value"),
        ("fan beam", torch_backend, "backproject_sinograms", "(gradient|value)"),
        ("burgers", device_solver.DeviceSolver, "_solve_adjoint_rows", "gradient"),
        ("burgers", device_solver.DeviceSolver, "_get_sines", "value"),
    ],
)
def test_corrupted_torch_kernel_falls_back_to_cpu(
    name, owner, kernel, quantity, factor, fake_gpu, monkeypatch
):
    corrupt_kernel(monkeypatch, owner, kernel, factor)
    with pytest.warns(RuntimeWarning, match=f"the {quantity} differs.*back to the CPU"):
        assert_matches_cpu(MODELS[name](), fake_gpu.device)


def test_kernel_that_mixes_rows_is_rejected(fake_gpu, monkeypatch):
    project_images = torch_backend.project_images
    monkeypatch.setattr(
        torch_backend, "project_images", lambda *inputs: project_images(*inputs).roll(1, 0)
    )
    with pytest.warns(RuntimeWarning, match="value differs"):
        assert_matches_cpu(MODELS["radon"](), fake_gpu.device)


def test_kernel_that_does_not_compile_falls_back_to_torch(fake_gpu, monkeypatch):
    def raise_compiler_error(*arguments):
        raise OSError("ptxas failed")

    kernels = SimpleNamespace(
        **vars(torch_kernels) | {"compute_pair_products": raise_compiler_error}
    )
    monkeypatch.setattr(dispatch, "select_kernels", lambda device: kernels)
    with pytest.warns(RuntimeWarning, match="ptxas failed.*back to torch operations"):
        assert_matches_cpu(MODELS["conduction"](), fake_gpu.device)


@pytest.fixture
def triton_device(request, monkeypatch):
    """A device on which the Triton kernels are preferred: CUDA, or the CPU in the interpreter."""
    if not checks.IS_INTERPRETED:
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU or Triton's interpreter")
        checks.require_triton()
        return torch.device("cuda", 0)
    kernels = importlib.import_module("forward_models.sparse.gpu.triton_kernels")
    backend = importlib.import_module("forward_models.ct.triton_backend")
    monkeypatch.setattr(steady, "should_use_cpu_solver", lambda device: False)
    monkeypatch.setattr(dispatch, "select_kernels", lambda device: kernels)
    monkeypatch.setattr("forward_models.ct.dispatch.get_preferred_backend", lambda batch: backend)
    return torch.device("cpu")


@pytest.mark.parametrize(
    ("build_model", "module", "kernel"),
    [
        (partial(fm.HeatConduction, (4, 4)), "sparse.gpu.triton_kernels", "compute_pair_products"),
        (partial(fm.Radon, (4, 4), angles_deg=[0, 50]), "ct.triton_backend", "project_images"),
    ],
)
def test_corrupted_triton_kernel_falls_back_to_torch(
    build_model, module, kernel, request, monkeypatch
):
    inputs = contract.sample_inputs(build_model(), 2)
    expected = checks.compute_results(build_model(), *inputs)
    device = request.getfixturevalue("triton_device")
    corrupt_kernel(monkeypatch, importlib.import_module(f"forward_models.{module}"), kernel)
    with pytest.warns(RuntimeWarning, match="Triton kernels.*differs.*back to torch operations"):
        actual = checks.compute_results(build_model(), *(values.to(device) for values in inputs))
    contract.assert_all_close([values.cpu() for values in actual], expected, 1e-9)


def test_corrupted_triton_tile_for_large_batches_is_rejected(triton_device, monkeypatch):
    backend = importlib.import_module("forward_models.ct.triton_backend")
    assert (
        backend.TILE_CONFIGS is importlib.import_module("forward_models.ct.dispatch").TILE_CONFIGS
    )
    project_images = backend.project_images
    monkeypatch.setattr(
        backend,
        "project_images",
        lambda images, *rest: project_images(images, *rest) * (1 + (len(images) > 8)),
    )
    model = fm.Radon((4, 4), angles_deg=[0, 50])
    images = contract.sample_values(1, (4, 4)).to(triton_device)
    expected = model(images).expand(12, -1, -1)
    with pytest.warns(RuntimeWarning, match="back to torch operations"):
        torch.testing.assert_close(model(images.expand(12, -1, -1)), expected)


@pytest.mark.slow
def test_corrupted_kernels_are_rejected_in_the_interpreter():
    checks.run_interpreted(__file__, "corrupted_triton")


@pytest.mark.parametrize("name", MODELS)
def test_check_runs_once_and_leaves_global_rng_unchanged(name, gpu, verified_subjects):
    model = MODELS[name]()
    rng_state = torch.get_rng_state()
    for row_count in (2, 3):
        assert_matches_cpu(model, gpu, row_count)
    assert len(verified_subjects) == (2 if hasattr(model, "fbp") else 1)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_ct_is_verified_for_each_dtype(fake_gpu, monkeypatch):
    model = MODELS["radon"]()
    assert_matches_cpu(model, fake_gpu.device)
    corrupt_kernel(monkeypatch, torch_backend, "project_images", 1.01)
    images = contract.sample_values(2, model.input_shape).float()
    with pytest.warns(RuntimeWarning, match="value differs"):
        assert torch.equal(model(images.to(fake_gpu.device)).cpu(), model(images))


@pytest.mark.parametrize("name", ["conduction", "transient", "radon", "burgers"])
@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "autocast"])
def test_first_call_may_run_in_any_mode(name, mode, gpu, verified_subjects):
    model = MODELS[name]()
    fields = contract.sample_values(2, model.input_shape).float().to(gpu).requires_grad_()
    autocast = torch.autocast("cuda" if gpu.type == "cuda" else "cpu", torch.bfloat16)
    with autocast if mode == "autocast" else getattr(torch, mode)():
        readings = model(fields)
    assert len(verified_subjects) == 1
    torch.testing.assert_close(readings.cpu(), model(fields.cpu()))
    assert_matches_cpu(model, gpu)


def test_first_call_may_run_under_activation_checkpointing(monkeypatch, verified_subjects):
    model = MODELS["burgers"]()
    inputs = contract.sample_inputs(model, 2)
    expected = contract.compute_value_and_gradient(model, *inputs)
    monkeypatch.setattr("forward_models.burgers.model.should_use_cpu_solver", lambda device: False)
    checkpointed = partial(checkpoint, model, use_reentrant=False)
    contract.assert_all_close(
        contract.compute_value_and_gradient(checkpointed, *inputs), expected, 1e-9
    )
    assert verified_subjects == ["Burgers"]


@pytest.mark.parametrize("name", ["conduction", "transient", "radon", "burgers"])
def test_first_call_during_capture_raises_and_is_not_cached(
    name, fake_gpu, monkeypatch, verified_subjects
):
    model = MODELS[name]()
    fields = contract.sample_values(2, model.input_shape).to(fake_gpu.device)
    wait_count = fake_gpu.sync_count
    monkeypatch.setattr(triton_support, "_is_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="before the capture"):
        model(fields)
    assert fake_gpu.sync_count == wait_count
    monkeypatch.setattr(triton_support, "_is_capturing", lambda: False)
    expected = model(fields)
    monkeypatch.setattr(triton_support, "_is_capturing", lambda: True)
    assert torch.equal(model(fields), expected)
    assert len(verified_subjects) == 2


@pytest.mark.parametrize(
    "build_model",
    [
        # The temperature does not depend on k, so the gradient is rounding error alone.
        lambda: fm.HeatConduction((3, 3), source=0, boundaries=fm.FixedTemperature(100)),
        lambda: fm.HeatConduction((20, 20), source=0, boundaries=fm.FixedTemperature(100)),
        lambda: fm.HeatConduction((9, 9), source=0),
        lambda: fm.HeatConduction((20, 20), boundaries=fm.Convective(1e-14, ambient=300)),
        lambda: fm.HeatConduction((20, 20), length=(1e4, 1), boundaries=fm.Convective(1)),
        lambda: fm.TransientHeat((9, 9), diffusivity=1e6),
        lambda: fm.TransientHeat((9, 9), diffusivity=lambda x, y: 1e-6 + 1e6 * (abs(x - 3) < 1)),
        lambda: fm.Burgers(17, times=[0.01, 1.0], tolerance=1e-5, max_steps=4),
        lambda: fm.Burgers(9, times=[1e4], viscosity=10.0, tolerance=1e-3),
        lambda: fm.Radon((2, 1000), angles_deg=[33]),
    ],
)
def test_correct_kernels_pass_on_ill_conditioned_problems(build_model, gpu, verified_subjects):
    model = build_model()
    model(contract.sample_values(1, model.input_shape).float().to(gpu))
    assert len(verified_subjects) == 1
