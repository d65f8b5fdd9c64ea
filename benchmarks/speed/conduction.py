"""Steady conduction in float64: the temperatures, and the gradient of half their squared norm."""

from functools import partial

import numpy as np
import torch

import forward_models as fm

from . import meshes
from .scipy_peer import FACTORIZATIONS, StiffnessSystem
from .trial import Run, Trial


def make_gradient_run(model: fm.ForwardModel, fields: np.ndarray) -> Run:
    """A run that returns the readings r and the gradient of |r|^2 / 2, which is J' r."""
    inputs = torch.from_numpy(fields).reshape(-1, *model.input_shape).requires_grad_()

    def compute_gradient() -> tuple[torch.Tensor, torch.Tensor]:
        readings = model(inputs)
        return readings.detach(), torch.autograd.grad(readings, inputs, readings.detach())[0]

    return compute_gradient


def prepare_batch(batch_size: int, *, mesh_kind: str, node_count: int) -> Trial:
    mesh = meshes.MESH_BUILDERS[mesh_kind](node_count)
    fields = np.exp(np.random.default_rng(0).normal(size=(batch_size, len(mesh.points))))

    def build_dolfinx_peer() -> Run:
        from .dolfinx_peer import DolfinxSolver

        peer = DolfinxSolver(mesh)
        peer_fields = np.ascontiguousarray(fields[:, peer.node_order])
        inverse_order = np.argsort(peer.node_order)
        return lambda: peer(peer_fields)[1].take(inverse_order, axis=1)

    def build_scipy_peer(factorize) -> Run:
        return partial(StiffnessSystem(mesh).compute_gradients, fields, factorize)

    run = make_gradient_run(mesh.make_conduction_model(), fields)
    peers = {
        name: partial(build_scipy_peer, factorize) for name, factorize in FACTORIZATIONS.items()
    }
    return Trial(lambda: run()[1], {"dolfinx": build_dolfinx_peer} | peers, tolerance=1e-9)


def prepare_single_field(node_count: int, *, mesh_kind: str) -> Trial:
    return prepare_batch(1, mesh_kind=mesh_kind, node_count=node_count)
