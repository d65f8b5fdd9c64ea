"""Masks and sparse matrices in arrays that are passed from Python."""

import h5py
import netCDF4
import numpy as np
import pytest
import scipy.sparse
import torch
import xarray as xr
from numpy import nan
from numpy.testing import assert_array_equal

import ganinverse as gi
from ganinverse.problem.inverse_problem import as_measurements
from ganinverse.runtime.validation import as_examples, as_tensor

MASKED = np.ma.masked_equal([[4, -9999, 6], [7, 5, 9]], -9999)
EXPECTED = [[4, nan, 6], [7, 5, 9]]
COVARIANCE = np.array([[2.0, 1, 0], [1, 2, 0], [0, 0, 3]])


def assert_entry_is_missing(values):
    assert_array_equal(as_measurements(values, (3,))[0], EXPECTED)
    with pytest.raises(ValueError, match=r"index \(0, 1\).*Masked"):
        as_examples(values, 2)


@pytest.mark.parametrize(
    "values",
    [MASKED, list(MASKED), [list(row) for row in MASKED], (MASKED[0], torch.tensor([7, 5, 9]))],
)
def test_masked_entries_are_missing(values):
    assert_entry_is_missing(values)


@pytest.mark.parametrize(
    "open_file",
    [
        netCDF4.Dataset,
        h5py.File,
        xr.open_dataset,
        lambda path: xr.open_dataset(path, decode_cf=False),
    ],
)
def test_fill_values_of_file_variable_are_missing(tmp_path, open_file):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("y", 2)
        file.createDimension("x", 3)
        variable = file.createVariable("k", "i2", ("y", "x"), fill_value=-9999)
        variable.setncatts({"scale_factor": 0.25, "valid_range": np.int16([10, 40])})
        variable[...] = MASKED
    with open_file(tmp_path / "a.nc") as file:
        assert_entry_is_missing(file["k"])
        assert_array_equal(as_tensor([file["k"]], "y"), [EXPECTED])


@pytest.mark.parametrize(
    "to_sparse",
    [
        scipy.sparse.csr_array,
        scipy.sparse.dia_matrix,
        lambda dense: torch.tensor(dense).to_sparse(),
    ],
)
def test_sparse_covariance_equals_dense(to_sparse):
    sparse_prior, dense_prior = (
        gi.GaussianPrior(np.zeros(3), covariance)
        for covariance in (to_sparse(COVARIANCE), COVARIANCE)
    )
    assert torch.equal(sparse_prior.sample(5, seed=0), dense_prior.sample(5, seed=0))
    sparse_y, dense_y = (
        gi.InverseProblem(
            torch.sin, gi.GaussianNoise(covariance=covariance), input_shape=(3,)
        ).simulate(np.ones((1, 3)), seed=0)
        for covariance in (to_sparse(COVARIANCE), COVARIANCE)
    )
    assert torch.equal(sparse_y, dense_y)


def test_oversized_sparse_covariance_is_not_densified():
    with pytest.raises(ValueError, match=r"sparse with shape \(40000, 40000\)"):
        gi.GaussianNoise(covariance=scipy.sparse.eye_array(40_000))


def test_valid_range_does_not_silently_mask_a_rescaled_data_array():
    kelvin = xr.DataArray([280.0, 300.0], attrs={"valid_range": [185.0, 330.0]})
    with xr.set_options(keep_attrs=True):
        celsius = kelvin - 273
        partly_outside = kelvin + 40
    assert as_tensor(kelvin, "y").tolist() == [280, 300]
    assert as_tensor(celsius, "y").tolist() == [7, 27]
    with pytest.raises(ValueError, match=r"y has 1 values outside.*drop_attrs"):
        as_tensor(partly_outside, "y")
    assert as_tensor(partly_outside.drop_attrs(), "y").tolist() == [320, 340]
