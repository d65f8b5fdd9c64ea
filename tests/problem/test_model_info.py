import copy

import pytest
import torch
from torch import nn

import forward_models as fm
import ganinverse as gi
from ganinverse.geometry import FieldSpec, Layout
from ganinverse.problem.model_info import inspect_model
from ganinverse.storage.serialization import Placeholder


class ModuleWithCollidingNames(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)
        self.positive = nn.ReLU()
        self.fbp = nn.Identity()
        self.sensors = 3
        self.mask = torch.ones(2)


@pytest.mark.parametrize(
    "model", [torch.sin, None, Placeholder("model", "solve"), ModuleWithCollidingNames()]
)
def test_an_undeclared_model_has_the_defaults(model):
    info = inspect_model(model)
    assert info.is_differentiable
    assert not (info.is_linear or info.requires_positive_input or info.has_saved_arguments)
    assert info.field_spec is info.backproject is info.masking is info.model_error is None
    assert info.layout == Layout()


def test_a_masked_model_describes_the_model_that_it_wraps():
    radon = fm.Radon((8, 8), angles_deg=[0, 45, 90, 135])
    mask = torch.arange(radon.output_shape[0])[:, None].expand(radon.output_shape) > 0
    info = copy.deepcopy(gi.InverseProblem(fm.Masked(radon, mask), gi.GaussianNoise(1))).model_info
    assert info.is_linear
    assert info.field_spec == FieldSpec((8, 8))
    assert torch.equal(info.layout.mask, mask)
    assert torch.equal(info.masking.restore(torch.ones(info.output_shape), fill=0.0).bool(), mask)
    sinograms = radon(torch.ones(1, 8, 8))
    assert torch.equal(info.masking.full_model_info.backproject(sinograms), radon.fbp(sinograms))
