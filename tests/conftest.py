import os
import uuid
from pathlib import Path

import pytest
import torch

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def reference_data():
    """The folder of public reference data described in data/README.md."""
    default = Path(__file__).parents[2] / "shared" / "data"
    directory = Path(os.environ.get("GANINVERSE_REFERENCE_DATA", default))
    if not directory.is_dir():
        reason = f"no reference data at {directory}; see data/README.md"
        (pytest.fail if os.environ.get("GANINVERSE_REQUIRE_DATA") else pytest.skip)(reason)
    return directory


@pytest.fixture(autouse=True)
def recovery_directory(tmp_path_factory, monkeypatch):
    """Automatic checkpoints stay out of the user's cache, and out of other tests."""
    directory = tmp_path_factory.getbasetemp() / "recovery" / uuid.uuid4().hex
    monkeypatch.setenv("GANINVERSE_RECOVERY_DIR", str(directory))
    return directory


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")
