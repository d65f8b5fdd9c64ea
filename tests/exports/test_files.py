import os
import stat

import numpy as np
import pytest

from ganinverse.exports import write_netcdf, write_summary, write_vtk
from ganinverse.report import write_report
from ganinverse.runtime.files import WriteError, replace_atomically, write_atomically


@pytest.mark.parametrize("write", [write_netcdf, write_summary, write_vtk])
def test_an_existing_file_is_replaced_only_with_overwrite(write, make_posterior, tmp_path):
    posterior = make_posterior([[1, 2], [3, 4]])
    path = tmp_path / "p.vtu"
    path.write_bytes(b"mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write(posterior, path)
    with pytest.raises(ValueError, match="one Posterior"):
        write([posterior], path, overwrite=True)
    assert path.read_bytes() == b"mine"
    assert write(posterior, path, overwrite=True).read_bytes() != b"mine"
    assert list(tmp_path.iterdir()) == [path]


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("old")
    with (
        pytest.raises(KeyboardInterrupt),
        replace_atomically(path, overwrite=True) as temporary_path,
    ):
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_file_that_appears_during_the_write_is_kept(tmp_path):
    path = tmp_path / "new" / "a.txt"
    with (
        pytest.raises(FileExistsError),
        replace_atomically(path, overwrite=False) as temporary_path,
    ):
        temporary_path.write_text("ours")
        path.write_text("theirs")
    assert [file.read_text() for file in path.parent.iterdir()] == ["theirs"]


def save_posterior(posterior, path, **options):
    return posterior.save(path, **options)


WRITERS = [write_netcdf, write_summary, write_vtk, save_posterior]
posix_only = pytest.mark.skipif(os.name == "nt", reason="needs POSIX modes, links and limits")


@posix_only
@pytest.mark.parametrize("write", [*WRITERS, write_report])
def test_a_replacement_follows_a_link_and_keeps_the_mode(write, make_posterior, tmp_path):
    (tmp_path / "store").mkdir()
    target = tmp_path / "store" / "content"
    link = tmp_path / "p.vtu"
    target.write_bytes(b"old")
    target.chmod(0o640)
    link.symlink_to("store/content")
    write(make_posterior([[1, 2], [3, 4]]), link, overwrite=True)
    assert link.is_symlink() and target.read_bytes() != b"old"
    assert stat.S_IMODE(target.stat().st_mode) == 0o640
    assert list(target.parent.iterdir()) == [target]


@posix_only
def test_a_private_file_is_private_while_it_is_written_and_a_new_one_has_the_default_mode(tmp_path):
    (path := tmp_path / "private").touch(0o600)
    with replace_atomically(path, overwrite=True) as temporary_path:
        assert stat.S_IMODE(temporary_path.stat().st_mode) == 0o600
    (tmp_path / "reference").touch()
    write_atomically(tmp_path / "new", b"", overwrite=False)
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "reference").stat().st_mode


@posix_only
def test_a_special_file_is_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with pytest.raises(WriteError, match="not a regular file"):
        write_atomically(path, b"", overwrite=True)
    assert path.is_fifo()


@posix_only
@pytest.mark.parametrize("max_bytes", [100, 9000])
@pytest.mark.parametrize("write", [write_netcdf, write_vtk, save_posterior])
def test_a_failed_write_names_the_file_and_keeps_the_old_one(
    write, max_bytes, make_posterior, tmp_path
):
    import resource

    posterior = make_posterior(np.random.default_rng(0).random((40, 40)))
    path = tmp_path / "p.vtu"
    content = write(posterior, path).read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        with pytest.raises(WriteError, match=r"Could not write \S*/p\.vtu: .*too large"):
            write(posterior, path, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [content]
