"""Ahead-of-time compilation of the Triton kernels for sm_90, which needs no GPU.

The interpreter accepts Python that the compiler rejects.
"""

import importlib
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import forward_models as fm

checks = SimpleNamespace(**runpy.run_path(Path(__file__).with_name("forward_checks.py")))


@pytest.mark.slow
def test_every_kernel_compiles_for_sm_90(monkeypatch):
    checks.require_triton()
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import JITFunction, mangle_type

    compiled_names = {}

    def compile_instead_of_launching(kernel, *arguments, grid, warmup, **keywords):
        values = dict(zip(kernel.arg_names, arguments, strict=False))
        values |= {name: keywords.pop(name) for name in kernel.arg_names if name not in values}
        constants = {
            name: value for name, value in values.items() if name.isupper() or value is None
        }
        signature = {
            name: "constexpr" if name in constants else mangle_type(value)
            for name, value in values.items()
        }
        key = repr((kernel.__name__, signature, constants))
        if key not in compiled_names:
            source = ASTSource(kernel, signature, constants)
            assert triton.compile(source, GPUTarget("cuda", 90, 32), keywords).asm["cubin"]
            compiled_names[key] = kernel.__name__

    kernels = importlib.import_module("forward_models.sparse.gpu.triton_kernels")
    backend = importlib.import_module("forward_models.ct.triton_backend")
    monkeypatch.setattr(JITFunction, "run", compile_instead_of_launching)
    monkeypatch.setattr("forward_models.sparse.dispatch.select_kernels", lambda device: kernels)
    monkeypatch.setattr("forward_models.ct.dispatch.get_preferred_backend", lambda batch: backend)
    for model in (fm.HeatConduction((20, 20)), fm.Radon((8, 8), angles_deg=[0, 50])):
        inputs = checks.sample_signed_inputs(model, 2)
        checks.compute_results(model, *(values.to("meta", torch.float32) for values in inputs))
    assert len(set(compiled_names.values())) == 8
