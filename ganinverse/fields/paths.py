"""Gaussian random functions of one variable."""

import numpy as np
import torch
from torch import Tensor

from ..runtime.ranges import validate_bounded_integer, validate_number, validate_pair
from .batch import check_value_count, generate_in_chunks, make_numpy_rng

_MAX_NODES = 2049


def pinned_paths(
    n: int,
    nodes: int = 128,
    *,
    domain: tuple[float, float] = (-7.0, 3.0),
    std: float = 0.005**0.5,
    length: float = 1.0,
    seed: int | None = None,
) -> Tensor:
    """Gaussian paths that vanish at both ends of ``domain``, as ``(n, nodes)``.

    The nodes are evenly spaced and include the ends e. With k(x, y) = std^2 exp(-(x - y)^2 /
    (2 length^2)), the mean is zero and the covariance is k(x, y) - k(x, e) k(e, e)^-1 k(e, y).
    ``length`` has the unit of ``domain``.
    """
    path_count = validate_bounded_integer(n, "n", 0)
    node_count = validate_bounded_integer(nodes, "nodes", 3, _MAX_NODES)
    check_value_count(path_count, (node_count,))
    left, right = validate_pair(domain, "domain")
    width = right - left
    if not 0 < width < np.inf:
        raise ValueError(f"domain must be (left, right) with left < right, not {domain!r}.")
    std = validate_number(std, "std", 0)
    rng = make_numpy_rng(seed)
    x = np.linspace(
        0, width / validate_number(length, "length", 1e-6 * width, 1e3 * width), node_count
    )
    # k(e, e) is nearly singular for a large `length`, so condition on one end at a time, and on
    # the first in closed form.
    covariance = -np.exp(-0.5 * (x[:, None] - x) ** 2) * np.expm1(-np.outer(x, x))
    covariance -= np.outer(covariance[-1], covariance[-1]) / covariance[-1, -1]
    eigenvalues, eigenvectors = np.linalg.eigh(covariance[1:-1, 1:-1])
    # The symmetric root does not depend on the signs of LAPACK's eigenvectors.
    covariance_root = np.pad(
        std * (eigenvectors * np.sqrt(eigenvalues.clip(0))) @ eigenvectors.T, ((0, 0), (1, 1))
    )

    def generate_chunk(row_count: int) -> Tensor:
        return torch.from_numpy(rng.standard_normal((row_count, node_count - 2)) @ covariance_root)

    return generate_in_chunks((path_count, node_count), generate_chunk)
