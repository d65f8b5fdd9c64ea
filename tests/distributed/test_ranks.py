"""Two ranks under torchrun, over gloo on the loopback interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import ganinverse as gi

pytestmark = pytest.mark.slow
MATRIX = torch.tensor([[1.0, 0.5, 0.0], [0.0, 1.0, -2.0]], dtype=torch.float64)
YS = torch.tensor([[0.7, -1.0], [-2.0, 0.3], [1.5, 2.0]], dtype=torch.float64)
COVARIANCE = torch.linalg.inv(torch.eye(3) + 4 * MATRIX.T @ MATRIX)
MEANS, STD = 4 * YS @ MATRIX @ COVARIANCE, COVARIANCE.diagonal().sqrt()


def launch_ranks(*arguments, gpu=False):
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        port = probe_socket.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", *map(str, arguments)]
    environment = (
        os.environ | {"OMP_NUM_THREADS": "1"} | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
    )
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=400)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def output_directory(request, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("ranks")
    process = launch_ranks(
        Path(__file__).with_name("user_script.py"), output_directory, gpu=request.param == "cuda"
    )
    assert process.returncode == 0, process.stderr[-6000:]
    return output_directory


def test_an_unchanged_script(output_directory):
    first, second = (load_file(output_directory / f"results-{rank}") for rank in range(2))
    for results in (first, second):
        torch.testing.assert_close(results["shared gradients"], results["joined gradients"])
        assert not torch.allclose(results["own gradients"], results["joined gradients"])
        assert 0.4 < results["rows"] / results["pooled gradients"] < 0.7

    assert ((first["pooled"].mean(0) - MEANS[0]).abs() < 0.12 * STD).all()
    assert (first["pooled"].T.cov() - COVARIANCE).abs().max() < 0.12 * COVARIANCE.max()
    assert len(first["pooled"].unique(dim=0)) > 0.7 * 16 * 150
    assert ((first["several"] - MEANS).abs() < 0.15 * STD).all()

    for name in ("pooled", "several", "prior", "sampler", "surrogate", "fields", "calibration"):
        assert torch.equal(first[name], second[name]), name
    assert torch.equal(first["diffusion"], second["diffusion"])
    assert len(first["diffusion"].unique(dim=0)) == 40
    assert first["calibration"][0] == 5
    assert first["writes"] >= 5 and second["writes"] == 0

    for rank in range(2):
        with safe_open(output_directory / f"results-{rank}", "pt") as file:
            different_y, exists, other_model, failed = file.metadata()["errors"].splitlines()
        assert different_y.startswith("ValueError") and "differ in its y" in different_y
        assert exists.startswith("FileExistsError")
        assert "differ in its model" in other_model
        assert failed == "ArithmeticError: the solver gave up"
    assert torch.equal(second["resumed"], first["pooled"])


def test_the_command_line_runs_once_and_is_reused(tmp_path):
    fields = gi.fields.inclusions(60, (9, 11), seed=0).numpy()
    np.save(tmp_path / "fields.npy", fields)
    np.save(tmp_path / "y.npy", fields[0] / 2)
    (config := tmp_path / "problem.toml").write_text(
        'route = "amortized"\n[examples]\npath = "fields.npy"\n[measurement]\npath = "y.npy"\n'
        '[model]\nname = "BackwardHeat"\ndiffusivity = 0.2\n[noise]\nstd = 0.5\n'
        "[train]\nsteps = 4\nwidth = 4\n[sample]\ndraws = 6\n"
    )
    process = launch_ranks("-m", "ganinverse", "run", config)
    assert process.stdout.count("Training the sampler") == process.stdout.count("Report:") == 1, (
        process.stderr
    )
    assert (tmp_path / "results/report.html").exists()
    command = [sys.executable, "-m", "ganinverse", "run", config]
    single_process = subprocess.run(command, capture_output=True, text=True)
    assert single_process.stdout.count("Reusing") >= 2
