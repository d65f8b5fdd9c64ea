import subprocess
import sys

import numpy as np
import pytest
from arviz_stats.base import array_stats

from ganinverse.exports import to_arviz


@pytest.fixture
def az():
    return pytest.importorskip("arviz")


def test_chains_and_draws_keep_their_indices(az, mcmc_posterior):
    data = to_arviz(mcmc_posterior)
    assert data.posterior["field"].dims == ("chain", "draw", "y", "x")
    np.testing.assert_array_equal(data.posterior["field"][1, 2], mcmc_posterior.samples[8 + 2])
    np.testing.assert_array_equal(data.posterior["latent"], mcmc_posterior.latent)
    np.testing.assert_array_equal(data.posterior["noise_level"], mcmc_posterior.noise_level)
    np.testing.assert_array_equal(data.sample_stats["lp"], mcmc_posterior.log_density)
    np.testing.assert_array_equal(data.observed_data["measurement"], mcmc_posterior.measurement)
    assert data.posterior.attrs["verdict"] == mcmc_posterior.diagnostics.verdict


def test_arviz_reads_the_chains_and_can_save_the_data(az, mcmc_posterior, tmp_path):
    data = to_arviz(mcmc_posterior)
    rhat = az.rhat(data, var_names=["latent"])["latent"]
    by_chain = array_stats.rhat(mcmc_posterior.latent.numpy(), chain_axis=0, draw_axis=1)
    np.testing.assert_allclose(rhat, by_chain, rtol=1e-5)
    assert len(az.summary(data, kind="stats")) == 8 + 8 + 1
    data.to_netcdf(str(tmp_path / "a.nc"))
    assert az.from_netcdf(str(tmp_path / "a.nc")).posterior.sizes["draw"] == 8


def test_independent_draws_are_one_chain(az, make_posterior):
    assert to_arviz(make_posterior([1, 2, 3])).posterior["field"].shape == (1, 12, 3)


def test_the_field_can_be_omitted(az, mcmc_posterior, make_posterior):
    assert set(to_arviz(mcmc_posterior, field=False).posterior.data_vars) == {
        "latent",
        "noise_level",
    }
    with pytest.raises(ValueError, match="field only"):
        to_arviz(make_posterior([1, 2]), field=False)


def test_without_arviz_the_error_gives_the_install_command(make_posterior, monkeypatch):
    monkeypatch.setitem(sys.modules, "xarray", None)
    with pytest.raises(ModuleNotFoundError, match="pip install arviz"):
        to_arviz(make_posterior([1, 2]))


def test_no_library_is_loaded_before_it_is_used():
    code = (
        "import sys, ganinverse.exports, ganinverse.posterior.notebook\n"
        "assert not {'matplotlib', 'arviz', 'xarray', 'h5netcdf', 'meshio'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
