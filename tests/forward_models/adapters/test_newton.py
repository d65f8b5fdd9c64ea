"""The Newton iteration behind `DolfinxModel`, on systems that need no dolfinx."""

import numpy as np
import pytest
from scipy import sparse

from forward_models.adapters.newton import solve_newton

OPTIONS = {"tolerance": 1e-10, "max_iterations": 50}


def test_damping_converges_where_full_steps_diverge():
    # Undamped Newton iteration on arctan(u - root) diverges from |u - root| > 1.4.
    root = np.array([1.0, -2.0])
    solution, factors = solve_newton(
        lambda u: np.arctan(u - root),
        lambda u: sparse.diags_array(1 / (1 + (u - root) ** 2), format="csc"),
        root + 10,
        is_linear=False,
        **OPTIONS,
    )
    np.testing.assert_allclose(solution, root, rtol=1e-12)
    # The adjoint solve needs the factors at the root, where the Jacobian is the identity.
    np.testing.assert_allclose(factors.solve(root), root, rtol=1e-9)


@pytest.mark.parametrize("corner", [3.0, 1.0], ids=["regular", "singular"])
def test_linear_system_is_factorized_once_and_fails_if_singular(corner):
    matrix = sparse.csc_array([[1.0, 1.0], [1.0, corner]])
    jacobian_calls = []

    def get_jacobian(solution):
        jacobian_calls.append(solution)
        return matrix

    result = solve_newton(
        lambda u: matrix @ u - (3, 7), get_jacobian, np.zeros(2), is_linear=True, **OPTIONS
    )
    assert len(jacobian_calls) == 1
    if corner == 1:
        assert result is None
    else:
        np.testing.assert_allclose(result[0], [1, 2])
