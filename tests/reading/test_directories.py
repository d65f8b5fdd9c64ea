import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from scipy.io import savemat

from ganinverse.reading import directories, field_files, read_fields
from ganinverse.runtime import validation

FIELDS = np.random.default_rng(0).integers(0, 2**16, (5, 6, 7)).astype(np.uint16)
NAMES = ["scan1.tif", "Scan2.TIF", "scan10.tiff"]


@pytest.fixture
def scans(tmp_path):
    (directory := tmp_path / "scans [1]").mkdir()
    for name, stack in zip(NAMES, [FIELDS[0], FIELDS[1:3], FIELDS[3:]], strict=True):
        tifffile.imwrite(directory / name, stack)
    for name in ["._scan1.tif", "Thumbs.db", "desktop.ini", "README.txt", "setup.json"]:
        (directory / name).write_text("not data")
    return directory


def test_a_directory_is_joined_in_natural_order(scans):
    assert [file.name for file in field_files(scans)] == NAMES
    assert_array_equal(read_fields(scans), FIELDS, strict=True)
    assert_array_equal(read_fields(scans / "*.tif"), FIELDS[:3])
    assert_array_equal(read_fields(scans.parent / "**" / "*.tif*"), FIELDS)
    assert_array_equal(read_fields(scans / NAMES[0]), FIELDS[:1])


def test_several_kinds_give_patterns_that_work(scans):
    (scans / "sensors.csv").write_text("x,y,T\n")
    with pytest.raises(ValueError, match=r"\*\.tif\*' \(3 files\).*\*\.csv"):
        read_fields(scans)
    assert_array_equal(read_fields(scans / "*.tif*"), FIELDS)


@pytest.mark.parametrize("mismatched_field", [FIELDS[0].T, FIELDS[0].astype(np.uint8)])
def test_a_mismatched_file_is_named(scans, mismatched_field):
    tifffile.imwrite(scans / "scan5.tif", mismatched_field)
    with pytest.raises(ValueError, match=r"scan5\.tif"):
        read_fields(scans)


def test_path_without_fields_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="no file"):
        read_fields(tmp_path)
    for name in ("absent", "*.tif", "absent/*.tif"):
        with pytest.raises(FileNotFoundError):
            read_fields(tmp_path / name)


def test_vectors(tmp_path):
    for index, vector in enumerate(FIELDS[0]):
        np.savetxt(tmp_path / f"{index}.txt", vector)
        savemat(tmp_path / f"{index}.mat", {"v": vector})
    np.save(tmp_path / "all.npy", FIELDS[0])
    for name in ("*.txt", "*.mat", "all.npy"):
        assert_array_equal(read_fields(tmp_path / name), FIELDS[0])


def test_a_matlab_stack_along_its_last_axis(tmp_path):
    savemat(path := tmp_path / "a.mat", {"k": np.dstack(FIELDS[..., :6])})
    with pytest.raises(ValueError, match="stack_axis=-1"):
        read_fields(path)
    assert_array_equal(read_fields(path, stack_axis=-1), FIELDS[..., :6])


@pytest.mark.parametrize(
    ("module", "limit", "value"),
    [(validation, "MAX_ARRAY_SIZE", FIELDS.size - 1), (directories, "MAX_FIELD_SIZE", 41)],
)
def test_limits_are_checked_before_loading(scans, monkeypatch, module, limit, value):
    monkeypatch.setattr(module, limit, value)
    monkeypatch.delattr(directories, "load_array")
    with pytest.raises(ValueError, match="limit"):
        read_fields(scans)
