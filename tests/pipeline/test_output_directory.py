"""What a run may delete, and what survives a failed write, a signal or a killed job."""

import errno
import json
import math
import os
import signal
import socket
import stat

import pytest
from filelock import SoftFileLease

import forward_models as fm
import ganinverse as gi
from ganinverse.cli import BAD_INPUT, TERMINATED, WRITE_FAILED, main
from ganinverse.inference import controller
from ganinverse.pipeline import lock, stages
from ganinverse.runtime.files import write_atomically
from ganinverse.storage import checkpoint_file
from ganinverse.training.trainer import Trainer

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs POSIX modes, links and signals")


@pytest.fixture
def config_path(write_config, monkeypatch):
    """An amortized config, with a stub for the report that does no plotting."""

    def write_report(posterior, path, *, overwrite, **options):
        write_atomically(path, f"{posterior.draws.count} draws".encode(), overwrite=overwrite)

    monkeypatch.setattr(stages, "write_report", write_report)
    return write_config(("draws = 6", "draws = 6\n[calibrate]\nalways = false"), route="amortized")


def run_command(config_path, *options, command="run"):
    return main([command, str(config_path), *options])


def replace_text(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def test_overwrite_deletes_only_what_a_run_wrote(config_path, tmp_path):
    (results := tmp_path / "results").mkdir()
    names = "report-2024.html summary-1.json posterior-7.safetensors posterior.nc prior.safetensors"
    for name in (*names.split(), "report.html"):
        (results / name).write_text("user")
    run_command(config_path, "--overwrite")
    (results / "posterior-2024.safetensors").hardlink_to(results / "posterior.safetensors")
    (results / "summary.json").write_text("edited")
    replace_text(config_path, "steps = 4", "steps = 5")
    run_command(config_path, "--overwrite", command="train")
    assert all((results / name).read_text() == "user" for name in names.split())
    assert (results / "posterior-2024.safetensors").exists()
    assert (results / "earlier/1/report.html").read_text() == "user"
    assert (results / "earlier/2/summary.json").read_text() == "edited"
    # The replaced sampler is deleted. The results that got no replacement are not.
    archived_names = {path.name for path in results.glob("earlier/2/*")}
    assert archived_names == {"report.html", "summary.json", "posterior.safetensors"}
    assert not {"report.html", "posterior.safetensors"} & {path.name for path in results.iterdir()}


@pytest.mark.parametrize("change", [("steps = 4", "steps = 5"), ("draws = 6", "draws = 7")])
def test_a_report_stays_until_its_replacement_is_complete(change, config_path, tmp_path, capsys):
    def write_to_full_disk(posterior, path, **options):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    report = tmp_path / "results" / "report.html"
    run_command(config_path)
    old_inode = report.stat().st_ino
    replace_text(config_path, *change)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stages, "write_report", write_to_full_disk)
        assert run_command(config_path, "--overwrite") == WRITE_FAILED
    assert f"Could not write {report}: No space" in capsys.readouterr().err
    assert report.read_text() == "6 draws" and report.with_name("summary.json").exists()
    run_command(config_path, "--overwrite")
    assert report.stat().st_ino != old_inode
    assert not (tmp_path / "results" / "earlier").exists()


@pytest.mark.parametrize("options", [[], ["--overwrite"]])
def test_results_keep_their_modes_and_links(options, config_path, tmp_path):
    results = tmp_path / "results"
    published = tmp_path / "published.html"
    run_command(config_path)
    (results / "report.html").rename(published)
    (results / "report.html").symlink_to("../published.html")
    (results / "posterior.safetensors").chmod(0o600)
    replace_text(config_path, "draws = 6", "draws = 7")
    run_command(config_path, *options)
    assert (results / "report.html").is_symlink() and published.read_text() == "7 draws"
    assert stat.S_IMODE((results / "posterior.safetensors").stat().st_mode) == 0o600
    archived = [path.read_text() for path in results.glob("earlier/1/report.html")]
    assert archived == ([] if options else ["6 draws"])


def test_a_directory_without_a_manifest_is_reused_and_cleaned(config_path, tmp_path, capsys):
    """An older directory has only the fingerprint of each report."""
    results = tmp_path / "results"
    run_command(config_path)
    manifest = results / ".work" / "manifest.json"
    inputs = json.loads(manifest.read_text())["report.html"]["inputs"]
    (results / ".work" / "report.html.inputs").write_text(inputs)
    manifest.unlink()
    capsys.readouterr()
    run_command(config_path)
    assert capsys.readouterr().out.count("Reusing") == 2 and not (results / "earlier").exists()
    replace_text(config_path, "steps = 4", "steps = 5")
    run_command(config_path, "--overwrite", command="train")
    assert [path.name for path in results.iterdir() if path.is_file()] == ["sampler.safetensors"]
    assert {path.name for path in results.glob("earlier/1/*")} == {
        "report.html",
        "summary.json",
        "posterior.safetensors",
    }


def test_a_failed_checkpoint_write_is_not_bad_input(config_path, monkeypatch, capsys):
    fsync = os.fsync

    def reject_large_files(descriptor):
        if os.fstat(descriptor).st_size > 1000:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", reject_large_files)
    assert run_command(config_path) == WRITE_FAILED
    assert ".work/sampler-" in capsys.readouterr().err


def test_overwrite_repeats_a_posterior_from_an_outage(write_config, tmp_path, monkeypatch):
    run_block = controller.run_block

    async def run_block_during_outage(*arguments, **keywords):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                fm.HeatConduction, "forward", lambda _, x: x.flatten(1)[:, :49] * math.nan
            )
            await run_block(*arguments, **keywords)

    config_path = write_config()
    path = tmp_path / "results" / "posterior.safetensors"
    monkeypatch.setattr(controller, "run_block", run_block_during_outage)
    run_command(config_path, command="sample")
    assert gi.load(path).diagnostics.chains.failures == 12
    monkeypatch.undo()
    run_command(config_path, "--overwrite", command="sample")
    assert gi.load(path).diagnostics.chains.failures < 12


def test_sigterm_writes_a_checkpoint_from_which_the_command_resumes(config_path, monkeypatch):
    step = Trainer.step
    calls = []

    def step_and_terminate(*arguments):
        calls.append(None)
        if len(calls) == 2:
            assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
            signal.raise_signal(signal.SIGTERM)
        return step(*arguments)

    monkeypatch.setattr(checkpoint_file, "SECONDS", 1e9)
    monkeypatch.setattr(Trainer, "step", step_and_terminate)
    assert run_command(config_path, command="train") == TERMINATED
    assert run_command(config_path, command="train") == 0
    assert len(calls) == 4


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_only_a_live_run_holds_the_lock(
    error_number, config_path, tmp_path, monkeypatch
):
    def reject_flock(*arguments):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr("fcntl.flock", reject_flock)
    # The lease is lost if the heartbeat thread pauses for most of it, as on a loaded machine.
    lease_seconds = 4.0
    monkeypatch.setattr(lock, "LEASE_SECONDS", lease_seconds)
    path = tmp_path / "results" / ".work" / "lease"
    with SoftFileLease(path, lease_duration=lease_seconds, heartbeat_interval=0.05):
        marker = path.read_text()
        assert run_command(config_path, command="train") == BAD_INPUT
    # What a job leaves that is killed on another node, whose processes cannot be looked up.
    assert socket.gethostname() in marker
    path.write_text(marker.replace(socket.gethostname(), "other-node"))
    path.with_name("lock").write_text("4242\nother-node\n")
    assert run_command(config_path, command="train") == 0
    assert not path.exists()
