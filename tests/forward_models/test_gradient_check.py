import pytest
import torch

import forward_models as fm

DTYPES = [torch.float32, torch.float64]


def sample_field(dtype):
    return torch.randn(6, 6, generator=torch.Generator().manual_seed(1), dtype=dtype)


def evaluate_model(fields):
    return torch.sin(fields).cumsum(1) * fields.mT


def replace_gradient(gradient_model):
    return lambda fields: (
        evaluate_model(fields).detach() + (gradient_model(fields) - gradient_model(fields).detach())
    )


def evaluate_with_detached_entry(fields):
    is_detached = torch.arange(36).reshape(6, 6) == 8
    return evaluate_model(torch.where(is_detached, fields.detach(), fields))


WRONG_GRADIENT_MODELS = {
    "two percent large": lambda fields: 1.02 * evaluate_model(fields),
    "transposed": lambda fields: evaluate_model(fields.mT),
    "zero": lambda fields: 0 * fields,
    "one entry missing": evaluate_with_detached_entry,
    "rows mixed": lambda fields: evaluate_model(fields.flip(0)),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("unit_in", "unit_out"), [(1, 1), (1e-9, 1e9), (1e9, 1e-9)])
def test_correct_gradient_passes_and_wrong_gradient_fails_in_any_unit(dtype, unit_in, unit_out):
    def check_scaled_gradient(model):
        return fm.check_gradient(lambda x: unit_out * model(x / unit_in), unit_in * field)

    field = sample_field(dtype)
    assert check_scaled_gradient(evaluate_model) < (1e-3 if dtype == torch.float32 else 1e-8)
    for gradient_model in WRONG_GRADIENT_MODELS.values():
        with pytest.raises(ValueError, match="differs from finite differences"):
            check_scaled_gradient(replace_gradient(gradient_model))


@pytest.mark.parametrize("dtype", DTYPES)
def test_correct_gradients_pass_in_edge_cases(dtype):
    field = sample_field(dtype)
    rng_state = torch.get_rng_state()
    fm.check_gradient(torch.log, torch.exp(6 * field))
    fm.check_gradient(lambda x: 300 + torch.tanh(x), field)
    fm.check_gradient(lambda x: x.mul_(2).sum((1, 2)), field)
    fm.check_gradient(lambda x: x**3, 0 * field)
    with torch.no_grad():
        fm.check_gradient(torch.exp, (0 * field).numpy())
    assert torch.equal(field, sample_field(dtype))
    assert torch.equal(rng_state, torch.get_rng_state())


def test_a_step_below_rounding_error_does_not_confirm_a_zero_gradient():
    with pytest.raises(ValueError, match="differs"):
        fm.check_gradient(lambda x: x.detach().half() + 0 * x, sample_field(torch.float64))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (torch.detach, "no gradient"),
        (torch.log, "returns NaN"),
        (torch.sum, "one row for each"),
        (lambda x: (0 * x).sqrt(), "gradient has NaN"),
        (fm.BackwardHeat((6, 7), diffusivity=1), r"\(6, 7\).*\(6, 6\)"),
    ],
)
def test_a_model_that_cannot_be_checked_raises(model, message):
    with pytest.raises(ValueError, match=message):
        fm.check_gradient(model, sample_field(torch.float64))
