"""Principal component analysis with an explicit random number generator."""

import torch
from torch import Tensor

from ..geometry import FieldSpec
from ..runtime.chunking import subsample_evenly
from ..runtime.rng import seed_global_rng

#: The exact eigendecomposition is used up to this many columns, and a randomized SVD above it.
MAX_DENSE_DIMENSION = 1024
#: Additional test vectors of the randomized SVD.
OVERSAMPLING = 8


def compute_principal_directions(rows: Tensor, rank: int, rng: torch.Generator) -> Tensor:
    """``(d, rank)`` orthonormal columns by decreasing variance, for ``(n, d)`` centered `rows`."""
    if rows.shape[1] <= min(4 * rank, MAX_DENSE_DIMENSION):
        double_rows = rows.double()
        eigenvectors = torch.linalg.eigh(double_rows.T @ double_rows).eigenvectors
        return eigenvectors.flip(1)[:, :rank].to(rows.dtype)
    with seed_global_rng(rng, rows.device):
        return torch.svd_lowrank(rows, min(rank + OVERSAMPLING, *rows.shape), niter=1)[2][:, :rank]


def compute_leading_directions(fields: Tensor, rng: torch.Generator, max_rank: int = 100) -> Tensor:
    """``(d, k)`` projection directions: the principal ones of ``(n, *shape)`` `fields`.

    k is at most `max_rank` and the numerical rank, which is determined in float64. For vectors the
    directions are not orthonormal, since each entry is divided by its standard deviation.
    """
    rows = _subsample_rows(fields, max_value_count=2**23).double()
    rows = rows - rows.mean(0)
    # A vector's entries may differ in their units, and a small unit is not rounding error.
    scale = 1.0 if FieldSpec.from_batch(fields).is_grid else rows.std(0).clamp(min=1e-300)
    rows = rows / scale
    directions = compute_principal_directions(rows, min(max_rank, *rows.shape), rng)
    singular_values = (rows @ directions).norm(dim=0)
    is_nonzero = singular_values > 1e-4 * singular_values.max()
    directions = directions[:, is_nonzero] * rows.any(0)[:, None]
    return (directions.T / scale).T.to(fields.dtype)


def compute_principal_components(
    fields: Tensor, rng: torch.Generator, max_rank: int = 100
) -> Tensor:
    """``(k, d)`` leading principal directions, each multiplied by the std of `fields` along it.

    The result F is a factor of the truncated covariance F'F.
    """
    rows = _subsample_rows(fields, max_value_count=2**22)
    rows = (rows - rows.mean(0)) * (rows.amax(0) > rows.amin(0))
    directions = compute_principal_directions(rows, min(max_rank, *rows.shape), rng)
    directions = directions * rows.any(0)[:, None]
    return (directions * (rows @ directions).std(0)).T


def _subsample_rows(fields: Tensor, max_value_count: int) -> Tensor:
    """At most 4,096 flattened fields: 128, and as many more as fit in `max_value_count`."""
    row_count = min(4096, 128 + max_value_count // fields[0].numel())
    return subsample_evenly(fields, row_count).flatten(1)
