"""A saved model is rebuilt as it was, also from a file that lacks the newer keywords."""

import pytest
import torch

import forward_models as fm
import ganinverse as gi

SHAPE = (8, 8)
OFFSET_SCAN = {"angles_deg": range(0, 360, 30), "detectors": 9, "center_offset": -3}
CRACKED_SQUARE = [[0, 0], [1, 0], [1, 1], [0, 0], [1, 1], [0, 1]], [[0, 1, 2], [3, 4, 5]]
# The files of these models have none of the keywords in `legacy_arguments`.
LEGACY_MODELS = {
    "narrow scan": lambda: fm.Radon(SHAPE, angles_deg=[0, 1, 3], allow_narrow_scan=True),
    "unweighted offset": lambda: fm.Radon(SHAPE, **OFFSET_SCAN, offset_weighting=False),
    "centred scan": lambda: fm.Radon(SHAPE, angles_deg=[0, 90]),
    "crack": lambda: fm.MeshConduction(
        CRACKED_SQUARE, SHAPE, boundaries=fm.Convective(1), allow_nonconforming=True
    ),
}
MODELS = LEGACY_MODELS | {"weighted offset": lambda: fm.Radon(SHAPE, **OFFSET_SCAN)}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The sampler is almost untrained.
@pytest.mark.parametrize("name", MODELS)
def test_saved_sampler_keeps_its_model(name, tmp_path):
    model = MODELS[name]()
    assert model.arguments.keys().isdisjoint(model.legacy_arguments) == (name in LEGACY_MODELS)
    problem = gi.InverseProblem(model, gi.GaussianNoise(std=0.1))
    fields = gi.fields.inclusions(60, SHAPE, radius=(0.2, 0.4), seed=0)
    sampler = gi.train_amortized(fields, problem=problem, width=2, steps=1, seed=0, device="cpu")
    sampler.save(tmp_path / "sampler.safetensors")
    loaded_model = gi.load(tmp_path / "sampler.safetensors", device="cpu").problem.model
    readings = model(fields[:2])
    assert torch.equal(loaded_model(fields[:2]), readings)
    if hasattr(model, "fbp"):
        assert torch.equal(loaded_model.fbp(readings), model.fbp(readings))
