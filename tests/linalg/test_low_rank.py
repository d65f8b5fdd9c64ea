import pytest
import torch
from torch.testing import assert_close

from ganinverse.linalg.low_rank import LowRankCovariance, decompose_factor

DIMENSION = 6
IDENTITY = torch.eye(DIMENSION, dtype=torch.float64)


def sample_normal(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def make_covariance(rank, seed=0):
    std = torch.linspace(0.2, 1, DIMENSION, dtype=torch.float64)
    return LowRankCovariance(sample_normal(rank, DIMENSION, seed=seed), std)


def to_dense(covariance):
    """The covariance that `transform_latents` gives standard normal latents."""
    latents = torch.eye(covariance.latent_dim, dtype=torch.float64)
    rows = covariance.transform_latents(latents, latents.new_zeros(covariance.factor.shape[1]))
    return rows.T @ rows


@pytest.mark.parametrize("rank", [0, 2, 9])
def test_operations_match_the_dense_covariance(rank):
    covariance = make_covariance(rank)
    expected = covariance.factor.T @ covariance.factor + covariance.independent_std.square().diag()
    assert_close(to_dense(covariance), expected)
    assert_close(covariance.compute_variances(), expected.diagonal())
    indices = torch.tensor([4, 1])
    assert_close(to_dense(covariance.select_entries(indices)), expected[indices][:, indices])
    other = make_covariance(1, seed=1)
    assert_close(to_dense(covariance.add_covariance(other)), expected + to_dense(other))

    square_root = covariance.compute_square_root()
    matrix = square_root.unwhiten(IDENTITY).T
    assert_close(matrix @ matrix.T, expected)
    assert_close(square_root.whiten(matrix.T), IDENTITY)
    assert_close(square_root.whiten_gradient(IDENTITY), matrix)
    assert 2 * square_root.compute_log_determinant() == pytest.approx(float(expected.logdet()))


def test_directions_below_min_std_are_dropped():
    factor = IDENTITY[:2] * torch.tensor([[3.0], [0.05]])
    directions, singular_values = decompose_factor(factor, min_std=0.1)
    assert_close(directions.abs(), IDENTITY[:, :1])
    assert singular_values.tolist() == pytest.approx([10**0.5])


@pytest.mark.parametrize("shrinkage", [0.0, 0.25])
def test_from_directions_measures_second_moments(shrinkage):
    rows = 1 + sample_normal(50, DIMENSION)
    moments = rows.square().mean(0)
    residual_moments = moments * (torch.arange(DIMENSION) >= 2)
    covariance = LowRankCovariance.from_directions(IDENTITY[:, :2], rows, shrinkage=shrinkage)
    expected = moments + shrinkage * (residual_moments.mean() - residual_moments)
    assert_close(to_dense(covariance), expected.diag())


@pytest.mark.parametrize("row_count", [4, 30])
def test_from_samples_adds_the_leave_one_out_residual_variance(row_count):
    rows = sample_normal(row_count, DIMENSION)
    std = rows.std(0)
    squared_distance = 0.0
    for index, row in enumerate(rows / std):
        offsets = (rows / std)[torch.arange(row_count) != index]
        span = (offsets[1:] - offsets[0]).T
        residual = (IDENTITY - span @ span.pinverse()) @ (row - offsets[0])
        squared_distance += residual.square().sum() / row_count
    expected = rows.T.cov() + (std.square() * squared_distance / DIMENSION).diag()
    assert_close(to_dense(LowRankCovariance.from_samples(rows - rows.mean(0), std)), expected)
