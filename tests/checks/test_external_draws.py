import pytest
import torch

import ganinverse as gi

PROBLEM = gi.InverseProblem(lambda x: 1.0 * x, gi.GaussianNoise(1.0), input_shape=(200,))
NORMALS = torch.randn(502, 200, generator=torch.Generator().manual_seed(0))
MEASUREMENT = NORMALS[0] + NORMALS[1]
#: The exact posterior under a standard normal prior is N(y / 2, 1 / 2).
EXACT_DRAWS = MEASUREMENT / 2 + 0.5**0.5 * NORMALS[2:]


def test_exact_draws_are_trusted_and_can_be_saved(tmp_path):
    posterior = gi.build_posterior(PROBLEM, EXACT_DRAWS.numpy(), MEASUREMENT, settings={"seed": 4})
    assert posterior.diagnostics.trusted and posterior.settings["seed"] == 4
    assert posterior.diagnostics.fit.misfit == pytest.approx(1, abs=0.1)
    assert torch.equal(gi.load(posterior.save(tmp_path / "posterior")).samples, EXACT_DRAWS)


def test_a_local_error_fails_unless_the_local_test_is_off():
    draws = EXACT_DRAWS.clone()
    draws[:, 70] += 10
    with pytest.warns(gi.UntrustedWarning, match=r"lower values .* near entry \[70\]"):
        gi.build_posterior(PROBLEM, draws, MEASUREMENT)
    assert gi.build_posterior(PROBLEM, draws, MEASUREMENT, local_test=False).diagnostics.trusted


def test_the_callers_failed_check_fails_the_verdict():
    with pytest.warns(gi.UntrustedWarning, match="R-hat is 2"):
        gi.build_posterior(PROBLEM, EXACT_DRAWS, MEASUREMENT, failed_checks=["R-hat is 2."])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"draws": EXACT_DRAWS[:1]}, "at least 2"),
        ({"draws": EXACT_DRAWS.T}, r"\(200, 500\)"),
        ({"draws": EXACT_DRAWS / 0}, "draws"),
        ({"y": EXACT_DRAWS[:2]}, "one measurement"),
        ({"warnings": "text"}, "list of strings"),
    ],
)
def test_bad_input_names_its_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        gi.build_posterior(PROBLEM, **{"draws": EXACT_DRAWS, "y": MEASUREMENT} | arguments)
