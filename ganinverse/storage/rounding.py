"""A matrix as compressed integers, with a scale for each row and each column."""

import zlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

#: A smooth row compresses best as its differences, and a rough one as it is.
ORDERS = (0, 1, 2)


class QuantizedMatrix(NamedTuple):
    """matrix[i, j] = rows[i] * columns[j] * integers[i, j].

    Attributes:
        codes: One byte that says how often each row of integers was differenced, and then a
            zlib stream of the results: folded to 0, -1, 1, -2, ..., as four planes of bytes.
    """

    codes: Tensor
    rows: Tensor
    columns: Tensor

    @classmethod
    def from_matrix(cls, matrix: Tensor, error: float) -> QuantizedMatrix:
        """The RMS change is `error` times the RMS entry, in each column whatever its units."""
        matrix = matrix.double()
        columns = matrix.square().mean(0).sqrt().bfloat16()
        matrix = _scale_columns(matrix, columns)
        # Rounding to a step changes a value by the step over the root of 12.
        column_count = max(int(columns.count_nonzero()), 1)
        rows = (error * (12 * matrix.square().sum(1) / column_count).sqrt()).float()
        integers = _scale_columns(matrix, rows[:, None]).round().int().numpy()
        codes = min((_pack_integers(integers, order) for order in ORDERS), key=len)
        return cls(torch.frombuffer(bytearray(codes), dtype=torch.uint8), rows, columns)

    def to_matrix(self) -> Tensor:
        """In float64."""
        shape = (len(self.rows), len(self.columns))
        codes = self.codes.numpy()
        if codes[0] not in ORDERS or 0 in shape:
            raise ValueError(f"A rounded matrix has order {codes[0]} and shape {shape}.")
        planes = zlib.decompressobj().decompress(codes[1:].tobytes(), 4 * shape[0] * shape[1])
        folded = np.frombuffer(planes, np.uint8).reshape(4, -1).T.copy().view("<i4").reshape(shape)
        integers = (folded >> 1) ^ -(folded & 1)
        for _ in range(codes[0]):
            integers = integers.cumsum(1)
        return torch.from_numpy(integers).double() * self.rows[:, None] * self.columns.double()


def _scale_columns(matrix: Tensor, scales: Tensor) -> Tensor:
    return matrix / scales.double().where(scales > 0, torch.inf)


def _pack_integers(integers: np.ndarray, order: int) -> bytes:
    for _ in range(order):
        integers = np.diff(integers, prepend=np.int32(0))
    folded = np.ascontiguousarray((integers << 1) ^ (integers >> 31), "<i4")
    # Such numbers repeat only as runs of zeros, so a search for longer matches would gain nothing.
    packer = zlib.compressobj(strategy=zlib.Z_RLE)
    planes = folded.view(np.uint8).reshape(-1, 4).T.tobytes()
    return bytes([order]) + packer.compress(planes) + packer.flush()
