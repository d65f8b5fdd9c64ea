import torch

from ganinverse import mcmc


def test_rosenbrock_from_several_starts():
    def compute_log_density(x):
        return -((1 - x[:, 0]) ** 2) - 100 * (x[:, 1] - x[:, 0] ** 2) ** 2

    result = mcmc.maximize(
        compute_log_density, [[-1.2, 1.0], [2.0, -2.0], [0.0, 3.0]], tolerance=1e-16
    )
    torch.testing.assert_close(result.position, torch.ones(3, 2).double(), atol=1e-5, rtol=0)


def test_starts_keep_competing_modes_and_drop_negligible_ones():
    centers = torch.tensor([-10.0, 0.0, 10.0])
    heights = torch.tensor([0.0, -1.0, -30.0])

    def compute_log_density(x):
        return (heights - 8 * (x - centers) ** 2).logsumexp(1)

    starts = mcmc.best_starts(compute_log_density, torch.linspace(-12, 12, 9)[:, None], 9)
    assert set(starts.position.round().flatten().tolist()) == {-10.0, 0.0}
