import torch
from torch import nn

from ganinverse.training.optimizers import Muon


def test_muon_equalizes_the_singular_values_of_the_update():
    weight = nn.Parameter(torch.zeros(32, 48))
    bias = nn.Parameter(torch.zeros(32))
    matrix = torch.randn(32, 48, generator=torch.Generator().manual_seed(0))
    left_vectors, _, right_vectors = torch.linalg.svd(matrix, full_matrices=False)
    weight.grad = left_vectors * torch.logspace(0, -1.3, 32) @ right_vectors
    bias.grad = torch.ones(32)
    Muon([weight, bias]).step()
    singular_values = -(left_vectors.T @ weight.detach() @ right_vectors.T).diagonal()
    assert 0 < singular_values.max() < 2 * singular_values.min()
    assert (bias < 0).all()
