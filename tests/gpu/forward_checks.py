"""Helpers for the tests of the forward models' GPU algorithms. Load this file with ``runpy``.

Triton interprets its kernels only if TRITON_INTERPRET is set before its import. `run_interpreted`
therefore reruns a test file in a subprocess, where the Triton kernels replace the torch kernels.
"""

import inspect
import os
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

contract = SimpleNamespace(
    **runpy.run_path(Path(__file__).parents[1] / "forward_models/test_contract.py")
)
# A test module adds these to its globals, and defines the fixture `model`.
CONTRACT_TESTS = {
    name: test
    for name, test in vars(contract).items()
    if name.startswith("test_") and "model" in inspect.signature(test).parameters
}
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def require_triton():
    if find_spec("triton") is None:
        is_required = os.environ.get("GANINVERSE_REQUIRE_TRITON") == "1"
        (pytest.fail if is_required else pytest.skip)("Triton is not installed")


def run_interpreted(test_file, selection):
    """Run the tests of `test_file` that match `selection`, whatever their tier."""
    require_triton()
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", test_file]
    command += ["-m", "not cuda", "-k", f"not interpreter and ({selection})"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-4000:] + process.stderr[-4000:]


def compute_results(model, fields, weights):
    """The readings, the gradient and, for a scanner, a reconstruction."""
    reconstructions = [model.fbp(weights, window="hann")] if hasattr(model, "fbp") else []
    return [*contract.compute_value_and_gradient(model, fields, weights), *reconstructions]


def sample_signed_inputs(model, row_count):
    """Fields and cotangents of both signs, so that a large sum does not mask a wrong weight."""
    return [values - 1.5 for values in contract.sample_inputs(model, row_count)]


def check_on_cuda(model, row_count, dtype):
    inputs = sample_signed_inputs(model, row_count)
    cuda_inputs = [values.to("cuda", dtype) for values in inputs]
    actual = compute_results(model, *cuda_inputs)
    assert all(values.is_cuda and values.dtype == dtype for values in actual)
    tolerance = 1e-9 if dtype == torch.float64 else 1e-4
    contract.assert_all_close(
        [x.cpu().double() for x in actual], compute_results(model, *inputs), tolerance
    )
    with torch.autocast("cuda", torch.bfloat16):
        assert torch.equal(model(cuda_inputs[0]), actual[0])
    for values in cuda_inputs:
        values[1] = torch.nan
    results_with_nan = compute_results(model, *cuda_inputs)
    contract.assert_all_close(
        [x[::2] for x in results_with_nan], [x[::2] for x in actual], tolerance
    )


def check_graph_replay(model, row_count):
    inputs = [values.to("cuda", torch.float32) for values in sample_signed_inputs(model, row_count)]
    replay_graph(model, inputs, [values.flip(0) * 3 for values in inputs])


def replay_graph(model, inputs, replay_inputs):
    """Capture a graph with `inputs`, and check its results for `replay_inputs` against eager."""
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        compute_results(model, *inputs)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        captured = compute_results(model, *inputs)
    for values, new_values in zip(inputs, replay_inputs, strict=True):
        values.copy_(new_values)
    graph.replay()
    contract.assert_all_close(captured, compute_results(model, *inputs), 0)
    return captured


class _MetaOnlyMode(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        for value in tree_leaves((arguments, keywords, result)):
            if isinstance(value, torch.Tensor):
                assert value.is_meta or value.numel() == 0, operation
        return result


def check_no_host_access(model):
    """Meta tensors have no values to read, and after one call no operation may use the CPU."""
    inputs = [values.to("meta", torch.float32) for values in sample_signed_inputs(model, 3)]
    compute_results(model, *inputs)
    with _MetaOnlyMode():
        compute_results(model, *inputs)
