"""torch's flags for TF32 and bfloat16 arithmetic on float32 tensors.

There are two sets: `fp32_precision` for each backend and operation, and the legacy
`float32_matmul_precision` and `cudnn.allow_tf32`. A legacy setter also overwrites the first set,
and a legacy getter raises if the sets disagree.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

#: (backend, operation). A flag of "none" inherits from an "all" that is listed before it.
FLAG_KEYS = (
    ("generic", "all"),
    *(
        (backend, operation)
        for backend in ("cuda", "mkldnn")
        for operation in ("all", "matmul", "conv", "rnn")
    ),
)
#: Recent versions have a further state, "default", which only raw access reads and writes.
_RAW_ACCESS: dict[str, Any] = (
    {"raw": True} if hasattr(torch.backends, "_get_fp32_precision_state") else {}
)


class _PrecisionFlags(NamedTuple):
    matmul_precision: str
    cudnn_allows_tf32: bool
    fp32_precisions: dict[tuple[str, str], str]


_IEEE_FLAGS = _PrecisionFlags("highest", False, dict.fromkeys(FLAG_KEYS, "ieee"))


@contextmanager
def use_ieee_float32() -> Iterator[None]:
    """Compute float32 in full precision, then restore every flag, whichever API had set it."""
    caller_flags = _read_and_clear_flags()
    try:
        _write_flags(_IEEE_FLAGS)
        yield
    finally:
        _write_flags(caller_flags)


def _read_and_clear_flags() -> _PrecisionFlags:
    """Clearing a flag reveals which later ones inherit it, and lets the legacy getters answer."""
    fp32_precisions = {}
    for key in FLAG_KEYS:
        fp32_precisions[key] = torch._C._get_fp32_precision_getter(*key, **_RAW_ACCESS)
        torch._C._set_fp32_precision_setter(*key, "none")
    try:
        cudnn_allows_tf32 = torch.backends.cudnn.allow_tf32
    except RuntimeError:  # It disagrees with the cleared flags, so it is set.
        cudnn_allows_tf32 = True
    return _PrecisionFlags(torch.get_float32_matmul_precision(), cudnn_allows_tf32, fp32_precisions)


def _write_flags(flags: _PrecisionFlags) -> None:
    torch.set_float32_matmul_precision(flags.matmul_precision)
    torch.backends.cudnn.allow_tf32 = flags.cudnn_allows_tf32
    for key, precision in flags.fp32_precisions.items():
        torch._C._set_fp32_precision_setter(*key, precision, **_RAW_ACCESS)
