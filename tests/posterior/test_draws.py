import pytest
import torch

from ganinverse.posterior.draws import FieldDraws


@pytest.mark.parametrize("kept_values", [0, 10**9])
def test_statistics_are_the_same_whether_or_not_the_draws_are_kept(kept_values):
    values = (
        torch.randn(
            2001, 3, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64
        ).exp()
        + 1e8
    )
    values[:, 0, 0] = 2.0
    draws = FieldDraws(lambda: iter(values.split(300)), kept_values)
    torch.testing.assert_close(draws.mean, values.mean(0), rtol=1e-14, atol=0)
    torch.testing.assert_close(draws.std, values.std(0))
    expected = values.quantile(torch.tensor([0.05, 0.95], dtype=torch.float64), dim=0)
    torch.testing.assert_close(draws.compute_quantiles((0.05, 0.95)), expected, atol=1e-3, rtol=0)
    assert torch.equal(draws.select_draws(torch.tensor([1999, 5])), values[[1999, 5]])
    assert torch.equal(draws.stack_all(), values)
