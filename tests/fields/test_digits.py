import gzip
import hashlib
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch

from ganinverse import fields
from ganinverse.fields import digits

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 28, 28), dtype=np.uint8)
IDX = struct.pack(">4I", 0x803, 6, 28, 28) + PIXELS.tobytes()
GZIPPED = gzip.compress(IDX)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A loopback server's address, and the path of the test split on it."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}", tmp_path / digits.FILES["test"][0]
        server.shutdown()
        thread.join()


@pytest.mark.parametrize("content", [IDX, GZIPPED], ids=["plain", "gzip"])
def test_a_local_file_is_read_scaled_sampled_and_resized(tmp_path, content):
    path = tmp_path / "images"
    path.write_bytes(content)
    all_images = fields.mnist(path=path, values=(1, 10))
    torch.testing.assert_close(all_images, 1 + torch.from_numpy(PIXELS) / 255 * 9)
    first, repeated, other = (fields.mnist(6, path=path, values=(1, 10), seed=s) for s in (0, 0, 1))
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)
    assert torch.equal(first.unique(dim=0), all_images.unique(dim=0))
    assert fields.mnist(2, (14, 40), path=path).shape == (2, 14, 40)
    with pytest.raises(ValueError, match="6 images but n is 7"):
        fields.mnist(7, path=path)


@pytest.mark.parametrize(
    "content",
    [b"", IDX[:-1], IDX + b"0", GZIPPED[:-20], struct.pack(">2I", 0x801, 20) + bytes(20)],
    ids=["empty", "short", "long", "truncated gzip", "labels"],
)
def test_a_damaged_or_missing_file_is_refused(tmp_path, content):
    path = tmp_path / "images"
    with pytest.raises(OSError, match="images"):
        fields.mnist(path=path)
    path.write_bytes(content)
    with pytest.raises(ValueError, match="not a whole IDX file"):
        fields.mnist(path=path)


def test_a_download_is_verified_and_cached(mirror, tmp_path, monkeypatch):
    address, served_path = mirror
    load_images = partial(fields.mnist, split="test", mirror=address, cache=tmp_path / "cache")
    with pytest.raises(OSError, match="path="):
        load_images()
    served_path.write_bytes(GZIPPED)
    with pytest.raises(ValueError, match="SHA256"):
        load_images()
    checksum = f"sha256:{hashlib.sha256(GZIPPED).hexdigest()}"
    monkeypatch.setitem(digits.FILES, "test", (served_path.name, checksum))
    downloaded = load_images()
    served_path.unlink()
    assert torch.equal(downloaded, load_images())
    assert torch.equal(downloaded, torch.from_numpy(PIXELS) / 255)


def test_the_official_test_split_has_the_recorded_checksum(mirror, tmp_path, reference_data):
    address, served_path = mirror
    served_path.write_bytes((reference_data / "mnist" / served_path.name).read_bytes())
    images = fields.mnist(split="test", mirror=address, cache=tmp_path / "cache")
    assert images.shape == (10_000, 28, 28)
    assert images.mean() == pytest.approx(0.1325, abs=1e-4)
