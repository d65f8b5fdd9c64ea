import copy
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch

import forward_models as fm

SHAPES = {"input_shape": (3,), "output_shape": (3,)}
FIELDS = torch.tensor([[1.0, 2, 3], [-1, 5, 6], [7, 8, 9]], dtype=torch.float64)


def simulate_square(field):
    if field[0] < 0:
        raise RuntimeError("did not converge")
    field **= 2  # In place, which must not reach the caller.
    return field


def compute_square_gradient(field, weights):
    weights *= 2 * field
    return weights


def compute_gradient(model, fields):
    fields = fields.clone().requires_grad_()
    return torch.autograd.grad(model(fields).sum(), fields)[0]


@pytest.mark.parametrize(
    "derivative_options", [{"gradient": compute_square_gradient}, {"finite_differences": True}]
)
def test_a_failed_row_is_nan_and_is_reported_once(derivative_options):
    fields = FIELDS.clone()
    with ThreadPoolExecutor(2) as pool:
        model = fm.NumpyModel(simulate_square, executor=pool, **SHAPES, **derivative_options)
        with pytest.warns(UserWarning, match="did not converge") as caught:
            readings = model(fields)
            gradient = compute_gradient(model, fields)
        assert torch.equal(copy.deepcopy(model)(fields[:1]), readings[:1])
    assert len(caught) == 1
    assert caught[0].filename == __file__
    assert model.differentiable
    assert torch.equal(fields, FIELDS)
    assert readings[1].isnan().all()
    assert gradient[1].isnan().all()
    torch.testing.assert_close(readings[::2], FIELDS[::2] ** 2)
    torch.testing.assert_close(gradient[::2], 2 * FIELDS[::2])


def test_rows_run_concurrently_in_a_thread_pool():
    barrier = threading.Barrier(3, timeout=20)

    def wait_at_barrier(field):
        barrier.wait()
        return field

    with ThreadPoolExecutor(3) as pool:
        model = fm.NumpyModel(wait_at_barrier, executor=pool, failures=(), **SHAPES)
        assert torch.equal(model(FIELDS), FIELDS)


def test_a_process_pool_gives_values_gradients_and_failures():
    # A fresh process cannot import a test module, so the simulator is one of NumPy's functions.
    matrices = torch.tensor([[[2.0, 1], [0, 3]], [[1, 1], [1, 1]]], dtype=torch.float64)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        model = fm.NumpyModel(
            np.linalg.inv,
            input_shape=(2, 2),
            output_shape=(2, 2),
            finite_differences=True,
            executor=pool,
        )
        with pytest.warns(UserWarning, match="Singular"):
            inverses = model(matrices)
            gradient = compute_gradient(model, matrices)
    torch.testing.assert_close(inverses[0], matrices[0].inverse())
    torch.testing.assert_close(gradient[:1], compute_gradient(torch.inverse, matrices[:1]))
    assert inverses[1].isnan().all()


@pytest.mark.parametrize(
    ("simulate", "error_type", "message"),
    [
        (lambda field: field.sume(), AttributeError, "sume"),
        (lambda field: field + np.ones(2), ValueError, "broadcast"),
        (lambda field: field[:, None], ValueError, r"\(3,\).*\(3, 1\)"),
        (lambda field: field.sum(), ValueError, r"\(3,\).*\(\)"),
        (lambda field: None, ValueError, "returned None"),
        (lambda field: 1j * field, ValueError, "complex"),
    ],
)
def test_a_programming_error_is_raised(simulate, error_type, message):
    with ThreadPoolExecutor(2) as pool, pytest.raises(error_type, match=message):
        fm.NumpyModel(simulate, executor=pool, **SHAPES)(FIELDS)


def test_a_simulator_may_reuse_its_output_array():
    output_buffer = np.empty(3)
    assert torch.equal(
        fm.NumpyModel(lambda x: np.negative(x, output_buffer), **SHAPES)(FIELDS), -FIELDS
    )


def test_without_a_gradient_differentiating_names_the_remedies():
    model = fm.NumpyModel(np.sin, **SHAPES)
    assert not model.differentiable
    assert not fm.Masked(model, [1, 0, 1]).differentiable
    with pytest.raises(ValueError, match=r"gradient=.*finite_differences=True.*train_amortized"):
        compute_gradient(model, FIELDS)


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_finite_differences_are_scale_invariant_and_preserve_positivity(unit):
    fields = unit * torch.tensor([[1e-8, 1.0, 1e3]], dtype=torch.float64)
    model = fm.NumpyModel(np.log, finite_differences=True, positive=True, **SHAPES)
    torch.testing.assert_close(compute_gradient(model, fields), 1 / fields, rtol=1e-7, atol=0)


@pytest.mark.parametrize(
    "change",
    [
        {"gradient": np.multiply, "finite_differences": True},
        {"executor": ThreadPoolExecutor},
        {"failures": ValueError},
        {"input_shape": (0,)},
        {"extent": (1, 0, 0, 1)},
    ],
)
def test_invalid_arguments_raise(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        fm.NumpyModel(np.sin, **{**SHAPES, **change})
