"""torch's global state: precision flags, autocast, and the choice of a device."""

import itertools
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
from torch import backends

from ganinverse.runtime import cuda_graphs as graphs
from ganinverse.runtime import devices, precision
from ganinverse.runtime import distributed as ranks
from ganinverse.runtime.devices import DeviceAdapter, disable_reduced_precision, resolve_device
from ganinverse.runtime.torch_modes import suspend_caller_modes

OPERATIONS = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
OPERATIONS += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
SETTERS = {
    "nothing": lambda: None,
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "legacy cublas": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "legacy cudnn": lambda: setattr(backends.cudnn, "allow_tf32", False),
    "generic tf32": lambda: setattr(backends, "fp32_precision", "tf32"),
    "generic ieee": lambda: setattr(backends, "fp32_precision", "ieee"),
    "cuda tf32": lambda: setattr(backends.cudnn, "fp32_precision", "tf32"),
    "matmul tf32": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "conv ieee": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
    "mkldnn bf16": lambda: setattr(backends.mkldnn.matmul, "fp32_precision", "bf16"),
}


def read_public_flags():
    """None stands for a legacy getter that raises."""
    legacy_getters = [
        torch.get_float32_matmul_precision,
        lambda: backends.cuda.matmul.allow_tf32,
        lambda: backends.cudnn.allow_tf32,
    ]
    legacy_flags = [None] * len(legacy_getters)
    for index, getter in enumerate(legacy_getters):
        with suppress(RuntimeError):
            legacy_flags[index] = getter()
    return legacy_flags + [owner.fp32_precision for owner in OPERATIONS]


def test_precision_flags_are_restored_and_respond_to_later_changes_as_before():
    initial_flags = precision._read_and_clear_flags()
    try:
        for first, second, later in itertools.product(SETTERS, repeat=3):
            histories = []
            for is_interrupted in (False, True):
                precision._write_flags(initial_flags)
                SETTERS[first](), SETTERS[second]()
                if is_interrupted:
                    with pytest.raises(KeyError), disable_reduced_precision():
                        assert read_public_flags() == ["highest", False, False] + ["ieee"] * 6
                        raise KeyError
                flags = read_public_flags()
                SETTERS[later]()
                histories.append((flags, read_public_flags()))
            assert histories[0] == histories[1], (first, second, later)
    finally:
        precision._write_flags(initial_flags)


def test_an_inner_autocast_sees_updated_weights_and_the_callers_block_is_restored():
    weight, identity = torch.ones(1, 1, requires_grad=True), torch.ones(1, 1)
    with torch.autocast("cpu", torch.bfloat16), torch.autocast("cpu", torch.float16):
        with suspend_caller_modes():
            assert (identity @ weight).dtype == torch.float32
            for expected in (1, 2, 4):
                with torch.autocast("cpu", torch.bfloat16):
                    assert identity @ weight == expected
                weight.detach().mul_(2)
        assert (identity @ weight).dtype == torch.float16
    assert not torch.is_autocast_enabled("cpu")
    assert torch.autocast_increment_nesting() == 1 and torch.autocast_decrement_nesting() == 0


@pytest.mark.parametrize("convert", [torch.Tensor.t, torch.Tensor.to_sparse])
def test_a_closure_over_an_inference_tensor_has_its_gradient(convert):
    with torch.inference_mode():
        matrix = convert(torch.arange(12.0).reshape(3, 4)[1:, 2:])
    leaf = torch.ones(1, 2, requires_grad=True)
    DeviceAdapter(lambda x: torch.mm(matrix, x.T).T)(leaf).sum().backward()
    assert leaf.grad.tolist() == [matrix.to_dense().sum(0).tolist()]


@pytest.fixture
def mock_devices(monkeypatch):
    """Any device can be allocated on, and "mps" refuses float64 as torch's backend does."""

    def allocate_tensor(size, dtype=None, device=None):
        if torch.device(device).type == "mps" and dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return SimpleNamespace(device=torch.device(device))

    monkeypatch.setattr(torch, "empty", allocate_tensor)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 2)


def test_a_device_without_float64_is_refused(mock_devices):
    with pytest.raises(ValueError, match=r"'mps' does not support float64.*device='cpu'"):
        resolve_device("mps")


def test_each_rank_gets_its_own_gpu(mock_devices, monkeypatch):
    assert [resolve_device(f"cuda:{index}").index for index in (0, 1)] == [0, 1]
    monkeypatch.setattr(devices, "get_process_group", lambda: ranks.ProcessGroup(rank=2, size=4))
    for device in (None, "cuda", "cuda:0", torch.device("cuda", 0), "cuda:2"):
        assert resolve_device(device) == torch.device("cuda", 2)
    assert resolve_device("cpu").type == "cpu"
    with pytest.raises(ValueError, match=r"not the GPU of rank 2.*CUDA_VISIBLE_DEVICES"):
        resolve_device("cuda:1")


@pytest.mark.parametrize(
    ("host_offset", "other_gpu", "expected"),
    [(0, 2, False), (0, 3, True), (1, 2, True), (1, -1, False)],
)
def test_nccl_needs_a_distinct_gpu_for_each_rank(
    mock_devices, monkeypatch, host_offset, other_gpu, expected
):
    def gather_rows(row):
        return torch.cat([row, torch.tensor([[row[0, 0] + host_offset, other_gpu]])])

    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    assert ranks._has_distinct_gpus(SimpleNamespace(size=2, gather_rows=gather_rows)) is expected


@pytest.mark.parametrize(
    ("version", "call_count"), [("2.10.0", 1), ("2.13.0+cu130", 1), ("2.14.0a0", 0), ("2.16.0", 0)]
)
def test_a_generator_is_registered_only_where_torch_needs_it(monkeypatch, version, call_count):
    calls, rng = [], torch.Generator()
    graph = SimpleNamespace(register_generator_state=calls.append)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch, "__version__", version)
    graphs.CudaGraphFunction(torch.sin, rng)._create_graph()
    assert calls == [rng] * call_count
