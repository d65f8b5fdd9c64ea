"""The safetensors file that holds a JSON tree and its tensors."""

import errno
import json
import math
import os
import shutil
import zlib
from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..runtime.chunking import get_chunk_size
from ..runtime.distributed import write_on_rank_zero
from ..runtime.files import replace_atomically
from ..runtime.open_files import FileReader
from ..version import __version__
from .quantization import PROBE, Quantizer, restore_tensor
from .schema import get_type_tag
from .serialization import ChunkedTensor, encode_value
from .validation import MAX_HEADER_BYTES, check_json_size, parse_json, report_invalid_file

FORMAT = "ganinverse"
FORMAT_VERSION = 2
CHECKSUM = "crc32"
#: A file may declare this many values, plus so many per byte. Compact files hold 1 to 3 per byte.
BASE_VALUE_COUNT = 2**22
MAX_VALUES_PER_BYTE = 32
_DTYPES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8",
    torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8",
    torch.bool: "BOOL",
}  # fmt: skip


class Saveable:
    """An object that `save` writes and `load` reads."""

    def probe(self) -> Tensor | None:
        """Reference outputs, by which `load` verifies that a user's code is unchanged."""
        return None

    def save(
        self, path: str | os.PathLike[str], *, overwrite: bool = False, compact: bool = False
    ) -> Path:
        """Write one safetensors file, in one step, and return its path.

        Args:
            compact: For a trained prior or an amortized sampler: round its large matrices, each
                as far as its use allows. Posteriors then change by a small part of their std.
        """
        return write_archive(path, get_type_tag(self), self, overwrite=overwrite, compact=compact)


@write_on_rank_zero
def write_archive(
    path: str | os.PathLike[str],
    kind: str,
    value: Any,
    *,
    overwrite: bool,
    inputs: str = "",
    compact: bool = False,
) -> Path:
    """safetensors' own writer takes only tensors that are in memory, which draws need not be.

    Args:
        inputs: A fingerprint of what the value was made from.
    """
    tensors: dict[str, Tensor | ChunkedTensor] = {}
    tree = json.dumps(encode_value(value, "", tensors), allow_nan=False)
    if '{"yours": ' in tree and isinstance(value, Saveable):
        with torch.no_grad():
            if (probe := value.probe()) is not None:
                tensors[PROBE] = probe
    metadata = {"format": FORMAT, "format_version": str(FORMAT_VERSION), "kind": kind}
    if compact:
        metadata["rounded"] = json.dumps(Quantizer(kind, tensors).index)
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, Any] = {
        "__metadata__": metadata | {"written_by": __version__, "inputs": inputs, "tree": tree}
    }
    end = 0
    for name, part in (*ordered, (CHECKSUM, torch.empty(4, dtype=torch.uint8))):
        start = end
        end = end + math.prod(part.shape) * part.dtype.itemsize
        header[name] = {
            "dtype": _DTYPES[part.dtype], "shape": list(part.shape), "data_offsets": [start, end]
        }  # fmt: skip
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    check_json_size(text)
    with replace_atomically(path, overwrite=overwrite) as partial, partial.open("wb") as file:
        if end > (free := shutil.disk_usage(partial.parent).free):
            raise OSError(
                errno.ENOSPC, f"it would take {end / 1e9:.3g} GB, but {free / 1e9:.3g} GB are free."
            )
        file.write(head := len(text).to_bytes(8, "little") + text)
        checksum = zlib.crc32(head)
        for _, part in ordered:
            for chunk in part.make_chunks() if isinstance(part, ChunkedTensor) else [part]:
                file.write(data := as_bytes(chunk))
                checksum = zlib.crc32(data, checksum)
        file.write(checksum.to_bytes(4, "little"))
    return Path(path).expanduser()


def as_bytes(tensor: Tensor) -> memoryview:
    flat = tensor.cpu().reshape(-1)
    flat = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data


class Archive:
    """A file with a valid checksum. It stays open, so it can be read after it is replaced."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._reader = FileReader(self.path)
        self._size = os.fstat(self._file.fileno()).st_size
        length = int.from_bytes(self._file.read(8), "little")
        if length < self._size:  # safetensors reports the other case as a truncated file.
            with report_invalid_file(self.path):
                check_json_size(header := self._file.read(min(length, MAX_HEADER_BYTES + 1)))
        try:
            with safe_open(self.path, "pt") as opened:
                metadata = opened.metadata() or {}
        except SafetensorError as error:
            raise ValueError(
                f"{self.path} is truncated, or is not a file that ganinverse saved ({error}). "
                "Copy or save it again. For an array file, use read_array."
            ) from error
        if metadata.get("format") != FORMAT:
            raise ValueError(f"{self.path} is a safetensors file, but ganinverse did not save it.")
        self.written_by = metadata.get("written_by")
        version = metadata.get("format_version", "unknown")
        if version not in [str(known) for known in range(1, FORMAT_VERSION + 1)]:
            raise ValueError(
                f"{self.path} has format version {version}, from ganinverse {self.written_by}, "
                f"which is newer than this one's ({FORMAT_VERSION}). Upgrade ganinverse."
            )
        self.format_version = int(version)
        self.checksum = self._verify_checksum()
        self._data_offset = 8 + length
        self._read_names: set[str] = set()
        with report_invalid_file(self.path):
            self.kind = metadata["kind"]
            self.inputs = metadata["inputs"]
            self._header = parse_json(header)
            self.tree = parse_json(metadata["tree"])
            del self._header["__metadata__"]
            self._rounded = parse_json(metadata.get("rounded", "{}"))
            self.max_tensor_size = self._check_tensor_sizes()

    @property
    def _file(self) -> BufferedIOBase:
        return self._reader.file

    def _check_tensor_sizes(self) -> int:
        """Bound the declared shapes by the file's size, and return the largest value count."""
        shapes = [entry["shape"] for entry in (*self._header.values(), *self._rounded.values())]
        if not all(type(side) is int and side >= 0 for shape in shapes for side in shape):
            raise ValueError("A tensor's shape is not a list of non-negative integers.")
        # An empty axis would hide the lengths of the others.
        sizes = [math.prod(filter(None, shape)) for shape in shapes]
        if sum(sizes) > BASE_VALUE_COUNT + MAX_VALUES_PER_BYTE * self._size:
            raise ValueError(f"It declares {sum(sizes):,} values in {self._size:,} bytes.")
        return max(sizes)

    def _reserve_name(self, name: str) -> None:
        """Each reference allocates a copy, so repeated references could exhaust memory."""
        if name not in self._header and name not in self._rounded:
            raise ValueError(f"It refers to the tensor {name!r:.80}, which it does not hold.")
        if name in self._read_names:
            raise ValueError(f"It refers to the tensor {name!r:.80} more than once.")
        self._read_names.add(name)

    def read_tensor(self, name: str) -> Tensor:
        self._reserve_name(name)
        if name in self._rounded:
            return restore_tensor(self._rounded[name], self._read_tensor)
        return self._read_tensor(name)

    def _read_tensor(self, name: str) -> Tensor:
        return self._read_values(name, self._header[name]["shape"], 0)

    def read_reference_output(self) -> Tensor | None:
        return self.read_tensor(PROBE) if PROBE in self._header else None

    def read_chunked_tensor(self, name: str) -> ChunkedTensor:
        self._reserve_name(name)
        count, *shape = self._header[name]["shape"]
        size = math.prod(shape)

        def make_chunks() -> Iterator[Tensor]:
            for start in range(0, count, step := get_chunk_size(size)):
                yield self._read_values(name, [min(step, count - start), *shape], start * size)

        return ChunkedTensor((count, *shape), self._get_dtype(name), make_chunks)

    def _read_values(self, name: str, shape: list[int], start_index: int) -> Tensor:
        # safetensors maps the file, which would count all of a large posterior as memory in use.
        values = torch.empty(shape, dtype=self._get_dtype(name), device="cpu")
        offset = self._header[name]["data_offsets"][0] + start_index * values.itemsize
        self._file.seek(self._data_offset + offset)
        if values.numel() and self._file.readinto(as_bytes(values)) != values.nbytes:
            raise ValueError(f"{self.path} was changed while it was in use. Load it again.")
        return values

    def _get_dtype(self, name: str) -> torch.dtype:
        return {code: dtype for dtype, code in _DTYPES.items()}[self._header[name]["dtype"]]

    def _verify_checksum(self) -> str:
        checksum = 0
        remaining_bytes = self._size - 4
        self._file.seek(0)
        while remaining_bytes and (block := self._file.read(min(remaining_bytes, 2**22))):
            checksum = zlib.crc32(block, checksum)
            remaining_bytes = remaining_bytes - len(block)
        if self._file.read() != checksum.to_bytes(4, "little"):
            raise ValueError(
                f"{self.path} is damaged: its checksum does not match. Copy or save it again."
            )
        return f"{checksum:08x}"
