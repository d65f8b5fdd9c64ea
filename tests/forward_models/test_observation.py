import numpy as np
import pytest
import torch

import forward_models as fm

HEAT_MODEL = fm.BackwardHeat((7, 9), diffusivity=0.2, length=2.0, origin="upper")
FIELDS = torch.rand(2, 7, 9, generator=torch.Generator().manual_seed(0))
MASK = np.random.default_rng(0).random((7, 9)) < 0.5
SHAPES = {"input_shape": (7, 9), "output_shape": (7, 9)}


def test_masked_keeps_selects_and_restores_the_same_readings():
    model = fm.Masked(HEAT_MODEL, MASK)
    full_output = HEAT_MODEL(FIELDS)
    assert model.output_shape == (MASK.sum(),)
    assert torch.equal(model(FIELDS), full_output[:, MASK])
    restored = model.restore(model(FIELDS))
    assert torch.equal(restored.isnan(), ~model.mask.expand(2, 7, 9))
    assert torch.equal(model.select(restored[0].numpy()), full_output[0, MASK])
    with pytest.raises(ValueError, match=r"\(7, 9\).*\(9, 7\)"):
        model.select(full_output[0].T)


@pytest.mark.parametrize(
    "model", [fm.Masked(HEAT_MODEL, MASK), fm.Sensors(HEAT_MODEL, [(0.5, 1.5)])]
)
def test_wrappers_copy_the_model_attributes(model):
    assert (model.linear, model.positive, model.origin) == (True, False, "upper")
    assert model.extent == (0, 2, 0, 2)
    assert not model.gridded_output


def test_pixels_and_blocks_are_cell_centred_through_any_wrapper():
    blocks = fm.HeatConduction((7, 9), coefficient_shape=(2, 3))
    nodal = fm.HeatConduction((7, 9))
    for model, expected in ((blocks, True), (nodal, False)):
        assert fm.Masked(model, MASK).cell_centred == expected
    assert fm.Sensors(blocks, [(0.5, 0.5)]).cell_centred
    assert not fm.Sensors(HEAT_MODEL, [(0.5, 0.5)]).cell_centred
    assert fm.Radon((8, 8), angles_deg=[0, 90]).cell_centred


@pytest.mark.parametrize("origin", ["lower", "upper"])
def test_sensors_read_a_bilinear_function_exactly(origin):
    def evaluate_bilinear(x, y):
        return 1 + 2 * x - 3 * y + x * y

    grid = evaluate_bilinear(np.linspace(-1, 3, 9), np.linspace(0, 2, 7)[:, None])
    points = np.array([(-1, 0), (3, 2), (3, 0.3), (0.123, 1.7)])
    model = fm.Sensors(torch.clone, points, extent=(-1, 3, 0, 2), origin=origin, **SHAPES)
    readings = model(torch.from_numpy(grid[:: 1 if origin == "lower" else -1].copy())[None])
    np.testing.assert_allclose(readings[0], evaluate_bilinear(*points.T), atol=1e-13)


def test_sensors_keep_leading_axes_and_a_mask_drops_unused_sensors():
    points = [(0, 0), (1, 1), (1, 0.5)]
    model = fm.Sensors(
        lambda x: torch.stack([x, 2 * x], 1), points, input_shape=(7, 9), output_shape=(2, 7, 9)
    )
    torch.testing.assert_close(model(FIELDS)[:, 1], 2 * FIELDS[:, [0, 6, 3], [0, 8, 8]])
    assert fm.Masked(model, [[1, 0, 1], [1, 0, 0]]).sensors.tolist() == [[0, 0], [1, 0.5]]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fm.Masked(HEAT_MODEL, MASK.T), r"\(7, 9\).*\(9, 7\)"),
        (lambda: fm.Masked(HEAT_MODEL, MASK[0]), r"\(7, 9\).*\(9,\)"),
        (lambda: fm.Masked(HEAT_MODEL, 0.5 * MASK), "true and false"),
        (lambda: fm.Masked(HEAT_MODEL, 0 * MASK), "no reading"),
        (lambda: fm.Masked(torch.exp, MASK), "input_shape="),
        (lambda: fm.Masked(torch.exp, MASK.T, input_shape=(7, 9))(FIELDS), "returned"),
        (lambda: fm.Sensors(torch.exp, [(0, 0)], input_shape=(7, 9)), "output_shape="),
        (lambda: fm.Sensors(torch.exp, [(0, 0), (1.2, 0.5)], **SHAPES), r"index 1.*1\.2"),
        (lambda: fm.Sensors(fm.Radon((8, 8), angles_deg=[0, 90]), [(0, 0)]), "use Masked"),
    ],
)
def test_invalid_arguments_raise(build, message):
    with pytest.raises(ValueError, match=message):
        build()
