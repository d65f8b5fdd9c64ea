"""CT's GPU algorithms, on the CPU and on a GPU."""

import importlib
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import forward_models as fm
from forward_models.backends import triton_support
from forward_models.ct import dispatch, torch_backend

checks = SimpleNamespace(**runpy.run_path(Path(__file__).with_name("forward_checks.py")))
contract = checks.contract
globals().update(checks.CONTRACT_TESTS)

pytestmark = pytest.mark.filterwarnings("ignore:The detector spans")
IS_INTERPRETED = checks.IS_INTERPRETED
skip_in_interpreter = pytest.mark.skipif(IS_INTERPRETED, reason="runs in the outer process")
ANGLES = [0, 20, 45, 90, 133, 180, 250, 270, 315]


def build_fan_beam(shape, detectors, detector_size, source_origin, angles=ANGLES, **options):
    return fm.FanBeam(
        shape,
        angles_deg=angles,
        detectors=detectors,
        pixel_size=0.5,
        detector_size=detector_size,
        source_origin=source_origin,
        source_detector=2 * source_origin,
        **options,
    )


SCANS = {
    "rays through pixel centers": lambda: fm.Radon((9, 9), angles_deg=ANGLES, detectors=13),
    "tall and cropped": lambda: fm.Radon((11, 3), angles_deg=ANGLES, detectors=4, center_offset=-2),
    "rays that miss": lambda: fm.Radon((2, 10), angles_deg=ANGLES, detectors=25, center_offset=0.3),
    "one pixel and one bin": lambda: fm.Radon((1, 1), angles_deg=[30], detectors=1),
    "fan, fine bins": lambda: build_fan_beam((5, 6), 24, 0.4, 9.0, center_offset=1.3),
    "fan, coarse bins": lambda: build_fan_beam((9, 6), 4, 3.5, 20.0),
    "fan, source by the corner": lambda: build_fan_beam((6, 6), 14, 1.5, 2.13),
}
LARGE_SCANS = {
    "radon": lambda: fm.Radon((61, 70), angles_deg=np.arange(0, 180, 4.5)),
    "fan": lambda: build_fan_beam((70, 61), 150, 0.7, 60.0, np.arange(0, 360, 7.5)),
}


def use_backend(backend, monkeypatch):
    monkeypatch.setattr(dispatch, "get_preferred_backend", lambda batch: backend)


@pytest.fixture
def backend():
    if IS_INTERPRETED:
        return importlib.import_module("forward_models.ct.triton_backend")
    return torch_backend


@pytest.fixture(params=["radon", "fan beam"])
def model(request, backend, monkeypatch):
    use_backend(backend, monkeypatch)
    return contract.MODELS[request.param]()


def check_against_cpu(model, row_count, backend, monkeypatch):
    inputs = checks.sample_signed_inputs(model, row_count)
    expected = checks.compute_results(model, *inputs)
    use_backend(backend, monkeypatch)
    monkeypatch.setattr(torch_backend, "MAX_CHUNK_ENTRIES", 2000)
    actual = checks.compute_results(model, *inputs)
    contract.assert_all_close(actual, expected, 1e-11)
    sinogram_product = (actual[0] * inputs[1]).sum()
    image_product = (inputs[0] * actual[1]).sum()
    assert sinogram_product.item() == pytest.approx(image_product.item(), rel=1e-10)


@pytest.mark.parametrize("scan", SCANS)
def test_edge_case_scans_match_the_cpu(scan, backend, monkeypatch):
    check_against_cpu(SCANS[scan](), 2, backend, monkeypatch)


@pytest.mark.parametrize("row_count", [7, 33, 131])
def test_batches_of_any_size_match_the_cpu(row_count, backend, monkeypatch):
    check_against_cpu(contract.MODELS["radon"](), row_count, backend, monkeypatch)


@skip_in_interpreter
@pytest.mark.parametrize("scan", LARGE_SCANS)
def test_larger_scans_match_the_cpu(scan, monkeypatch):
    check_against_cpu(LARGE_SCANS[scan](), 2, torch_backend, monkeypatch)


@skip_in_interpreter
@pytest.mark.parametrize("name", ["radon", "fan beam"])
def test_ct_does_not_access_the_host(name):
    checks.check_no_host_access(contract.MODELS[name]())


def test_the_kernels_match_the_cpu_in_the_interpreter():
    checks.run_interpreted(__file__, "edge_case_scans")


@pytest.mark.slow
def test_the_kernels_satisfy_the_contract_in_the_interpreter():
    checks.run_interpreted(__file__, "not edge_case_scans")


@pytest.fixture
def uncached_gpu():
    triton_support.load_triton_kernels.cache_clear()
    yield torch.device("cuda")
    triton_support.load_triton_kernels.cache_clear()


@pytest.fixture
def failing_launch_check(monkeypatch):
    def raise_compiler_error(device):
        raise RuntimeError("no C compiler")

    checks.require_triton()
    monkeypatch.setattr("forward_models.ct.triton_backend.check_launch", raise_compiler_error)


def test_a_gpu_without_triton_uses_the_torch_backend(uncached_gpu, monkeypatch):
    monkeypatch.setattr(triton_support, "find_spec", lambda name: None)
    assert dispatch._get_cuda_backend(uncached_gpu) is torch_backend


def test_a_triton_that_cannot_run_warns_and_falls_back(uncached_gpu, failing_launch_check):
    with pytest.warns(UserWarning, match="no C compiler"):
        assert dispatch._get_cuda_backend(uncached_gpu) is torch_backend


def test_a_launch_check_that_fails_during_a_capture_is_retried(
    uncached_gpu, failing_launch_check, monkeypatch
):
    monkeypatch.setattr(triton_support, "_is_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="before the capture"):
        dispatch._get_cuda_backend(uncached_gpu)
    monkeypatch.setattr("forward_models.ct.triton_backend.check_launch", lambda device: None)
    assert dispatch._get_cuda_backend(uncached_gpu) is not torch_backend


def test_a_parameter_uses_the_triton_backend(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(dispatch, "_get_cuda_backend", lambda device: "kernels")
    assert (
        dispatch.get_preferred_backend(torch.nn.Parameter(torch.empty(1, device="meta")))
        == "kernels"
    )


@pytest.fixture(params=["triton", "torch"])
def cuda_backend(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(dispatch, "_get_cuda_backend", lambda device: torch_backend)
    else:
        checks.require_triton()
        assert dispatch.get_preferred_backend(torch.empty(1, device="cuda")) is not torch_backend


@pytest.mark.cuda
@pytest.mark.parametrize("scan", LARGE_SCANS)
@pytest.mark.parametrize(("row_count", "dtype"), [(3, torch.float64), (70, torch.float32)])
def test_cuda_matches_the_cpu(cuda_backend, scan, row_count, dtype):
    checks.check_on_cuda(LARGE_SCANS[scan](), row_count, dtype)


@pytest.mark.cuda
@pytest.mark.parametrize("scan", LARGE_SCANS)
def test_a_cuda_graph_replays(cuda_backend, scan):
    checks.check_graph_replay(LARGE_SCANS[scan](), 70)
