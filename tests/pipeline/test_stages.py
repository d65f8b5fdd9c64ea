import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

import ganinverse as gi
from ganinverse.cli import BAD_INPUT, NOT_CONVERGED, main


def run_command(path, capsys, command="run", *options):
    status = main([command, str(path), *options])
    return status, capsys.readouterr().out


def replace_text(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def test_stages_are_reused_until_their_inputs_change(write_config, capsys, tmp_path):
    path = write_config()
    results = tmp_path / "results"
    assert run_command(path, capsys, "train")[0] == 0
    status, output = run_command(path, capsys)
    assert status == NOT_CONVERGED
    assert "Training" not in output and "Sampling" in output
    assert json.loads((results / "summary.json").read_text())["converged"] is False
    initial_contents = {
        file.name: file.read_bytes() for file in results.glob("*.*") if file.is_file()
    }

    replace_text(path, "[noise]", "# A comment changes nothing.\n[noise]")
    status, output = run_command(path, capsys)
    assert status == NOT_CONVERGED and output.count("Reusing") == 2 and "Moved" not in output

    replace_text(
        tmp_path / "sensors.csv", (tmp_path / "sensors.csv").read_text().split(",")[-1], "\n"
    )
    output = run_command(path, capsys)[1]
    assert "Training" not in output and "48 readings (1 more" in output
    assert "1 of 49" in (results / "report.html").read_text(encoding="utf-8")
    archived_contents = {
        file.name: file.read_bytes() for file in (results / "earlier" / "1").iterdir()
    }
    assert archived_contents == {
        name: initial_contents[name] for name in initial_contents.keys() - {"prior.safetensors"}
    }

    (tmp_path / "scans" / "7.TIF").unlink()
    assert "Training" in run_command(path, capsys, "train", "--overwrite")[1]
    archived_names = {file.name for file in (results / "earlier" / "2").iterdir()}
    assert archived_names == initial_contents.keys() - {"prior.safetensors"}


def test_amortized_route_trains_for_missing_readings_and_calibrates(write_config, capsys, tmp_path):
    extra_sections = (
        'draws = 6\n[calibrate]\nbaseline = false\n[report]\nexports = ["vtk", "netcdf"]'
    )
    path = write_config(("draws = 6", extra_sections), route="amortized")
    assert run_command(path, capsys, "train")[0] == 0
    sampler_without_gaps = gi.load(tmp_path / "results" / "sampler.safetensors")
    replace_text(
        tmp_path / "sensors.csv", (tmp_path / "sensors.csv").read_text().split(",")[-1], "NaN\n"
    )
    with pytest.raises(ValueError, match=r"gaps=0\.1"):
        sampler_without_gaps.sample(gi.read_sensors(tmp_path / "sensors.csv").values)
    output = run_command(path, capsys)[1]
    assert "Training" in output and "Calibrating on 6" in output
    assert gi.load(tmp_path / "results" / "sampler.safetensors").gaps == 0.1
    assert {"posterior.vtu", "posterior.nc"} < {f.name for f in (tmp_path / "results").iterdir()}


def test_changed_user_model_outdates_the_stages(write_config, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    path = write_config(('"HeatConduction"', '"user_scaled:model"'), route="amortized")
    for gain, is_reused in ((1, False), (1, True), (2, False)):
        (tmp_path / "user_gain.py").write_text(f"GAIN = {gain}")
        (tmp_path / "user_scaled.py").write_text(
            "from user_gain import GAIN\nmodel = lambda x: GAIN * x"
        )
        sys.modules.pop("user_gain", None)
        sys.modules.pop("user_scaled", None)
        assert ("Reusing" in run_command(path, capsys, "sample")[1]) == is_reused


def test_two_runs_do_not_share_an_output_directory(write_config, tmp_path, capsys):
    (tmp_path / "results" / ".work").mkdir(parents=True)
    with FileLock(tmp_path / "results" / ".work" / "lock"):
        assert main(["run", str(write_config())]) == BAD_INPUT
    assert "Another run" in capsys.readouterr().err


@pytest.mark.slow
def test_inclusion_is_located_correctly_with_origin_upper(write_config, tmp_path, capsys):
    changes = ("steps = 4\nwidth = 4", "steps = 250\nwidth = 16"), ("draws = 6", "draws = 200")
    run_command(
        write_config(*changes, route="amortized", shape=(12, 16), example_count=1500),
        capsys,
        "sample",
    )
    posterior = gi.load(tmp_path / "results" / "posterior.safetensors")
    excess = (posterior.mean - 1).square()
    assert excess[:6, :8].sum() > 0.8 * excess.sum()
    image = gi.plot_posterior(posterior).axes[0].images[0]
    assert image.origin == "upper" and image.get_extent()[2] < image.get_extent()[3]


KILL_SCRIPT = """
import os, random, signal, sys, time
import torch, torch._dynamo
import ganinverse.pipeline.stages
from ganinverse import cli
from ganinverse.storage import checkpoint_file

torch.set_num_threads(1)
checkpoint_file.SECONDS, checkpoint_file.PAUSE = 0.02, 2


def run_until_timeout(output_directory, get_timeout):
    start_time = time.perf_counter()
    if (child := os.fork()) == 0:
        os._exit(cli.main(["sample", sys.argv[1], "--out", output_directory]))
    while not (wait_result := os.waitpid(child, os.WNOHANG))[0]:
        if time.perf_counter() > start_time + get_timeout():
            os.kill(child, signal.SIGKILL)
        time.sleep(0.005)
    return os.waitstatus_to_exitcode(wait_result[1]), time.perf_counter() - start_time


def list_checkpoints():
    return {(f.name, f.inode()) for f in os.scandir("interrupted/.work") if f.name[-1] == "s"}


status, total_seconds = run_until_timeout("uninterrupted", lambda: 1e9)
random.seed(0)
os.makedirs("interrupted/.work")
for kill_index in range(10):
    # Each process runs until it has written a checkpoint, and then for a random time.
    initial_checkpoints = list_checkpoints()
    start_time = time.perf_counter()
    timeouts = []

    def get_timeout():
        if not timeouts and list_checkpoints() != initial_checkpoints:
            elapsed = time.perf_counter() - start_time
            timeouts.append(elapsed + random.uniform(0, total_seconds / 18))
        return timeouts[0] if timeouts else 1e9

    killed_status = run_until_timeout("interrupted", get_timeout)[0]
    assert killed_status == -signal.SIGKILL, f"it ended before kill {kill_index}"
assert run_until_timeout("interrupted", lambda: 1e9)[0] == status
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs fork and SIGKILL")
@pytest.mark.parametrize(
    ("route", "steps", "draws"), [("mcmc", 80, 150), ("amortized", 300, 100)], ids=str
)
def test_run_killed_ten_times_equals_an_uninterrupted_run(
    write_config, tmp_path, route, steps, draws
):
    path = write_config(
        ("steps = 4", f"steps = {steps}"), ("draws = 6", f"draws = {draws}"), route=route
    )
    if route == "mcmc":
        replace_text(path, "warmup = 4", "warmup = 40\nmax_steps = 12")
    process = subprocess.run(
        [sys.executable, "-c", KILL_SCRIPT, path], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("from its checkpoint") >= 5
    for file in (tmp_path / "uninterrupted").glob("*.safetensors"):
        expected = load_file(file)
        actual = load_file(tmp_path / "interrupted" / file.name)
        assert expected.keys() == actual.keys()
        assert all(
            torch.equal(expected[name], actual[name]) for name in expected.keys() - {"crc32"}
        )
    work_files = {file.name for file in (tmp_path / "interrupted" / ".work").iterdir()}
    assert work_files - {"lock"} == {"manifest.json"}


def test_outdated_files_are_archived(write_config, tmp_path, capsys):
    model_with_sensors = '"HeatConduction"\nsensors = "sensors.csv"'
    path = write_config(
        ('"sensors.csv"', '"y.npy"'), ('"HeatConduction"', model_with_sensors), route="amortized"
    )
    y = gi.read_sensors(tmp_path / "sensors.csv").values
    results = tmp_path / "results"
    for stack, names in (([y] * 3, "-1 -2 -3"), ([y] * 2, "-1 -2"), (y, "")):
        np.save(tmp_path / "y.npy", stack)
        run_command(path, capsys, "sample")
        assert {file.stem for file in results.glob("post*")} == {
            f"posterior{suffix}" for suffix in names.split(" ")
        }
    run_command(path, capsys)
    (results / "report.html").write_text("of the last posterior")
    replace_text(path, "draws = 6", "draws = 7")
    output = run_command(path, capsys, "sample")[1]
    assert "Moved the outdated posterior.safetensors, report.html, summary.json" in output
    assert not (results / "report.html").exists()
    replace_text(path, '"upper"', '"lower"')
    run_command(path, capsys, "sample")
    assert gi.load(results / "posterior.safetensors").layout.origin == "lower"


def test_calibration_requires_the_sensor_table(write_config, capsys):
    assert main(["calibrate", str(write_config(("sensors.csv", "sensor.csv")))]) == BAD_INPUT
    assert "sensor.csv" in capsys.readouterr().err


def test_a_diffusion_prior_is_trained_sampled_and_reported(write_config, capsys, tmp_path):
    path = write_config(("steps = 4", 'steps = 4\nobjective = "diffusion"'))
    assert main(["run", str(path)]) == BAD_INPUT
    assert "Leave out chains, warmup" in capsys.readouterr().err
    assert not (tmp_path / "results" / "prior.safetensors").exists()

    replace_text(path, "warmup = 4\nchains = 2", "budget = 9000")
    assert run_command(path, capsys)[0] == NOT_CONVERGED
    assert isinstance(gi.load(tmp_path / "results" / "prior.safetensors"), gi.DiffusionPrior)
    assert "Guided diffusion" in (tmp_path / "results" / "report.html").read_text(encoding="utf-8")
