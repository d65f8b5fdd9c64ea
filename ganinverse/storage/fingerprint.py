"""Hashes that detect a change of inputs or settings."""

import hashlib
import json
from typing import Any

from torch import Tensor, nn

from .archive import as_bytes
from .serialization import ChunkedTensor, NotStorableError, encode_value

#: The relative difference in the results of the same code on other hardware or library versions.
ROUNDING_TOLERANCE = 1e-4


def compute_fingerprint(value: Any) -> str:
    """A hash of anything that can be saved. Of a user's code, only name and weights count."""
    tensors: dict[str, Tensor | ChunkedTensor] = {}
    try:
        tree = encode_value(value, "", tensors)
    except NotStorableError:
        weights = value.state_dict() if isinstance(value, nn.Module) else None
        tree = encode_value([type(value).__name__, weights], "", tensors)
    digest = hashlib.sha256(json.dumps(tree).encode())
    for part in tensors.values():
        digest.update(repr((tuple(part.shape), part.dtype)).encode())
        for chunk in part.make_chunks() if isinstance(part, ChunkedTensor) else [part]:
            digest.update(as_bytes(chunk))
    return digest.hexdigest()


def is_close(expected: Tensor, actual: Tensor, tolerance: float = ROUNDING_TOLERANCE) -> bool:
    """Whether two results differ by at most `tolerance` times each row's largest magnitude."""
    if expected.shape != actual.shape:
        return False
    expected, actual = (
        part.cpu().double().reshape(len(part), -1).nan_to_num(0.0, 0.0, 0.0)
        for part in (expected, actual)
    )
    return bool(((actual - expected).abs().amax(1) <= tolerance * expected.abs().amax(1)).all())
