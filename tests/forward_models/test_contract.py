"""The contract of every forward model. A new model needs one more entry in MODELS."""

import copy
import math
import os

import numpy as np
import pytest
import torch
from scipy.spatial import Delaunay

import forward_models as fm

SHAPE = (7, 9)
POINTS = [(0.2, 0.3), (0.5, 0.5), (0.9, 0.15), (1.0, 0.3)]
ANGLES = [0, 20, 45, 90, 133, 250]
RNG = np.random.default_rng(0)
MASK = RNG.random(SHAPE) < 0.5
NODES = np.vstack([[(0, 0), (0, 1), (1, 0), (1, 1)], RNG.uniform(0.05, 0.95, (30, 2))])
MESH = (NODES, Delaunay(NODES).simplices)
BOUNDARIES = {
    "left": fm.FixedTemperature(1.0),
    "right": fm.Flux(2.0),
    "top": fm.Convective(3.0, 0.5),
}


def build_numpy_model(**derivative_options):
    return fm.NumpyModel(
        lambda field: np.sin(field).sum(0),
        input_shape=SHAPE,
        output_shape=SHAPE[1:],
        **derivative_options,
    )


def build_dolfinx_model():
    import dolfinx
    import ufl
    from mpi4py import MPI

    mesh = dolfinx.mesh.create_unit_square(MPI.COMM_SELF, 5, 4)
    space = dolfinx.fem.functionspace(mesh, ("Lagrange", 1))
    u = dolfinx.fem.Function(space)
    k = dolfinx.fem.Function(space)
    v = ufl.TestFunction(space)
    residual = (k * (1 + u**2) * ufl.dot(ufl.grad(u), ufl.grad(v)) - 3 * v) * ufl.dx
    left = dolfinx.fem.locate_dofs_geometrical(space, lambda x: np.isclose(x[0], 0))
    bcs = [dolfinx.fem.dirichletbc(0.0, left, space)]
    return fm.DolfinxModel(residual, u, k, bcs=bcs, shape=SHAPE, sensors=POINTS, positive=True)


MODELS = {
    "conduction": lambda: fm.HeatConduction(SHAPE),
    "conduction, blocks and sensors": lambda: fm.HeatConduction(
        SHAPE, coefficient_shape=(3, 4), sensors=POINTS
    ),
    "conduction, walls and load cases": lambda: fm.HeatConduction(
        SHAPE,
        source=[1.0, lambda x, y: x - y],
        length=(2, 1),
        boundaries=BOUNDARIES,
        origin="upper",
    ),
    "mesh, nodal": lambda: fm.MeshConduction(MESH),
    "mesh, pixels and sensors": lambda: fm.MeshConduction(
        MESH, SHAPE, sensors=POINTS, boundaries=fm.Convective(2.0)
    ),
    "transient": lambda: fm.TransientHeat(SHAPE, diffusivity=lambda x, y: 0.1 + 0.1 * x),
    "dolfinx": build_dolfinx_model,
    "backward heat": lambda: fm.BackwardHeat(SHAPE, diffusivity=0.2),
    "backward heat, few modes": lambda: fm.BackwardHeat((9, 40), diffusivity=1.0),
    "burgers": lambda: fm.Burgers(17, times=[0.0, 0.1, 0.35, 2.0]),
    "radon": lambda: fm.Radon(SHAPE, angles_deg=ANGLES, center_offset=0.7),
    "fan beam": lambda: fm.FanBeam(
        SHAPE,
        angles_deg=ANGLES,
        detectors=15,
        pixel_size=0.5,
        detector_size=0.8,
        source_origin=6.0,
        source_detector=10.0,
    ),
    "numpy, gradient": lambda: build_numpy_model(
        gradient=lambda field, weights: weights * np.cos(field)
    ),
    "numpy, differences": lambda: build_numpy_model(finite_differences=True),
    "masked, linear": lambda: fm.Masked(fm.BackwardHeat(SHAPE, diffusivity=0.2), MASK),
    "masked conduction": lambda: fm.Masked(fm.HeatConduction(SHAPE), MASK),
    "sensors, linear": lambda: fm.Sensors(fm.BackwardHeat(SHAPE, diffusivity=0.2), POINTS),
    "sensors on a function": lambda: fm.Sensors(
        torch.exp, POINTS, input_shape=SHAPE, output_shape=SHAPE
    ),
}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=[pytest.mark.dolfinx] if name == "dolfinx" else [])
        for name in MODELS
    ],
)
def model(request):
    if request.param == "dolfinx" and not os.environ.get("GANINVERSE_REQUIRE_DOLFINX"):
        pytest.importorskip("dolfinx", reason="dolfinx is not installed; see environment.yml")
    return MODELS[request.param]()


def sample_values(row_count, shape, seed=0):
    """Values in [1, 2), which every model can solve."""
    generator = torch.Generator().manual_seed(seed)
    return 1 + torch.rand(row_count, *shape, dtype=torch.float64, generator=generator)


def compute_value_and_gradient(model, fields, weights):
    fields = fields.detach().requires_grad_()
    readings = model(fields)
    return readings.detach(), torch.autograd.grad(readings, fields, weights)[0]


def sample_inputs(model, row_count):
    return sample_values(row_count, model.input_shape), sample_values(
        row_count, model.output_shape, seed=1
    )


def assert_all_close(actual, expected, tolerance=1e-10):
    for actual_values, expected_values in zip(actual, expected, strict=True):
        torch.testing.assert_close(
            actual_values,
            expected_values,
            rtol=0,
            atol=tolerance * expected_values.abs().max().item(),
        )


def test_every_exported_model_is_listed():
    exported = {getattr(fm, name) for name in fm.__all__}
    model_types = {
        model_type
        for model_type in exported
        if fm.ForwardModel in getattr(model_type, "__mro__", ())[1:]
    }
    listed_types = {type(build()) for name, build in MODELS.items() if name != "dolfinx"}
    assert model_types == listed_types | {fm.DolfinxModel}


@pytest.mark.parametrize("row_count", [0, 1, 3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_shapes_and_dtypes(model, row_count, dtype):
    fields, weights = (values.to(dtype) for values in sample_inputs(model, row_count))
    readings, gradient = compute_value_and_gradient(model, fields, weights)
    assert readings.shape == (row_count, *model.output_shape)
    assert gradient.shape == fields.shape
    assert readings.dtype == gradient.dtype == dtype
    if row_count:
        expected = compute_value_and_gradient(model, fields.double(), weights.double())
        assert_all_close(
            [readings.double(), gradient.double()], expected, 10 * torch.finfo(dtype).eps
        )


def test_autocast_does_not_round_the_physics(model):
    fields = sample_values(2, model.input_shape).float()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        readings = model(fields)
    assert torch.equal(readings, model(fields))


def test_a_wrong_shape_is_rejected(model):
    for shape in (model.input_shape, (2, *model.input_shape, 1), ()):
        with pytest.raises(ValueError, match="takes a batch of shape"):
            model(torch.ones(shape))


def test_nothing_is_mutated_or_shared(model):
    fields, weights = sample_inputs(model, 2)
    rng_state = torch.get_rng_state()
    first_results = compute_value_and_gradient(model, fields, weights)
    saved_results = copy.deepcopy(first_results)
    compute_value_and_gradient(model, 2 * fields, weights)
    assert_all_close(first_results, saved_results, 0)
    assert_all_close(compute_value_and_gradient(model, fields, weights), saved_results, 0)
    assert_all_close([fields, weights], sample_inputs(model, 2), 0)
    assert torch.equal(rng_state, torch.get_rng_state())


def test_backward_is_repeatable_after_later_calls(model):
    fields, weights = sample_inputs(model, 2)
    _, expected = compute_value_and_gradient(model, fields, weights)
    readings = model(fields.requires_grad_())
    compute_value_and_gradient(model, 3 * fields, weights)
    for _ in range(2):
        assert_all_close(
            torch.autograd.grad(readings, fields, weights, retain_graph=True), [expected]
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_gradient_matches_finite_differences(model, dtype):
    fm.check_gradient(model, sample_values(1, model.input_shape)[0].to(dtype))


def test_a_batch_equals_a_loop(model):
    fields, weights = sample_inputs(model, 19)  # Above the SIMD width, and not a multiple of it.
    row_results = [
        compute_value_and_gradient(model, x[None], w[None])
        for x, w in zip(fields, weights, strict=True)
    ]
    assert_all_close(
        compute_value_and_gradient(model, fields, weights),
        map(torch.cat, zip(*row_results, strict=True)),
    )


@pytest.mark.parametrize("invalid_value", [math.nan, math.inf, -1.0, 0.0])
def test_an_invalid_row_does_not_affect_other_rows(model, invalid_value):
    fields, weights = sample_inputs(model, 5)
    valid_rows = [0, 1, 3, 4]
    expected = compute_value_and_gradient(model, fields[valid_rows], weights[valid_rows])
    fields[2].view(-1)[fields[2].numel() // 2] = invalid_value
    weights[2] = math.nan
    readings, gradient = compute_value_and_gradient(model, fields, weights)
    assert_all_close([readings[valid_rows], gradient[valid_rows]], expected)
    if model.positive:
        assert readings[2].isnan().all()
    else:
        assert readings[2].isfinite().all() == math.isfinite(invalid_value)


def test_strided_input_gives_the_same_result(model):
    fields, weights = sample_inputs(model, 3)
    strided = [
        x.movedim(0, -1).repeat_interleave(2, -1)[..., ::2].movedim(-1, 0)
        for x in (fields, weights)
    ]
    assert not strided[0].is_contiguous()
    assert_all_close(
        compute_value_and_gradient(model, *strided),
        compute_value_and_gradient(model, fields, weights),
    )
    repeated = [x[:1].expand_as(x) for x in (fields, weights)]
    copies = [x.contiguous() for x in repeated]
    assert_all_close(
        compute_value_and_gradient(model, *repeated), compute_value_and_gradient(model, *copies)
    )


def test_exactly_the_linear_models_satisfy_the_adjoint_identity(model):
    fields, weights = sample_inputs(model, 3)
    if model.linear:
        fields = fields - 1.4
        weights = weights - 1.4
    _, adjoint = compute_value_and_gradient(
        model, sample_values(3, model.input_shape, seed=2), weights
    )
    left = (model(fields) * weights).sum().item()
    right = (fields * adjoint).sum().item()
    assert math.isclose(left, right, rel_tol=1e-10) == model.linear


def test_second_derivatives_are_correct_or_raise(model):
    fields, weights = sample_inputs(model, 2)
    direction = sample_values(2, model.input_shape, seed=2) - 1.5

    def compute_loss_gradient(loss, fields):
        # The added term gives the gradient a graph even if the model's part silently has none.
        total = loss(model(fields.requires_grad_())).sum() + fields.square().sum() / 100
        return torch.autograd.grad(total, fields, create_graph=True)[0]

    for loss in (lambda readings: weights * readings, torch.square):
        try:
            (product,) = torch.autograd.grad(compute_loss_gradient(loss, fields), fields, direction)
        except NotImplementedError:
            assert not model.linear
            continue
        plus_gradient, minus_gradient = (
            compute_loss_gradient(loss, fields.detach() + h * direction) for h in (1e-5, -1e-5)
        )
        assert_all_close([product], [(plus_gradient - minus_gradient).detach() / 2e-5], 1e-6)


def test_casting_the_model_loses_no_accuracy(model):
    fields = sample_values(2, model.input_shape)
    expected = model(fields)
    assert torch.equal(model.float()(fields), expected)
    assert torch.equal(model.double()(fields), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # torch's own, in forward mode.
def test_linear_models_work_under_torch_func():
    model = MODELS["radon"]()
    field = sample_values(1, SHAPE)
    matrix = model(torch.eye(63, dtype=torch.float64).reshape(63, *SHAPE)).flatten(1).T
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        assert_all_close([jacobian(model)(field).reshape(matrix.shape)], [matrix])
