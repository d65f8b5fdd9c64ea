import importlib.util
import os
import sys

import numpy as np
import pytest
import torch
from scipy.sparse.linalg import spsolve
from scipy.spatial import Delaunay, KDTree

import forward_models as fm

HAS_DOLFINX = importlib.util.find_spec("dolfinx") is not None
if HAS_DOLFINX:
    import basix.ufl
    import dolfinx
    import ufl
    from dolfinx import fem
    from mpi4py import MPI

SIDES = {
    "left": lambda x: np.isclose(x[0], 0),
    "right": lambda x: np.isclose(x[0], 2),
    "bottom": lambda x: np.isclose(x[1], 0),
    "top": lambda x: np.isclose(x[1], 1),
}


@pytest.fixture(autouse=True)
def require_dolfinx(request):
    if request.node.get_closest_marker("dolfinx") and not HAS_DOLFINX:
        skip_or_fail = pytest.fail if os.environ.get("GANINVERSE_REQUIRE_DOLFINX") else pytest.skip
        skip_or_fail("dolfinx is not installed; see environment.yml")


def evaluate_profile(x, y):
    return 1 + np.sin(2 * x) + y**2


def sample_conductivities(*shape, contrast=1e4):
    return torch.from_numpy(contrast ** np.random.default_rng(0).random(shape))


def build_rectangle(cell="triangle", cells=(9, 6)):
    cell_type = getattr(dolfinx.mesh.CellType, cell)
    return dolfinx.mesh.create_rectangle(MPI.COMM_SELF, [[0, 0], [2, 1]], cells, cell_type)


@pytest.mark.dolfinx
@pytest.mark.parametrize("degree", [1, 2])
def test_sensors_may_lie_on_a_curved_boundary(degree):
    rim = np.exp(2j * np.pi * np.arange(64) / 64)
    points = np.r_[0, rim, rim / 2].view(float).reshape(-1, 2)
    triangles = Delaunay(points).simplices.astype(np.int64)
    if degree == 2:
        sides = np.sort(triangles[:, [[1, 2], [0, 2], [0, 1]]].reshape(-1, 2))
        edges, edge_indices = np.unique(sides, axis=0, return_inverse=True)
        midpoints = points[edges].mean(axis=1)
        midpoints[((edges >= 1) & (edges <= 64)).all(axis=1)] *= 1.001  # The circle is at 1.0012.
        triangles = np.c_[triangles, len(points) + edge_indices.reshape(-1, 3)]
        points = np.r_[points, midpoints]
    element = ufl.Mesh(basix.ufl.element("Lagrange", "triangle", degree, shape=(2,)))
    mesh = dolfinx.mesh.create_mesh(MPI.COMM_SELF, cells=triangles, x=points, e=element)
    space = fem.functionspace(mesh, ("Lagrange", 1))
    u = fem.Function(space)
    k = fem.Function(space)
    v = ufl.TestFunction(space)
    residual = (k * ufl.dot(ufl.grad(u), ufl.grad(v)) - 4 * v) * ufl.dx + u * v * ufl.ds
    sensors = (rim * np.exp(0.04j)).view(float).reshape(-1, 2)
    model = fm.DolfinxModel(residual, u, k, sensors=sensors)
    np.testing.assert_allclose(model(np.ones((1, *model.input_shape))), 2, atol=0.02)
    with pytest.raises(ValueError, match="outside the mesh"):
        fm.DolfinxModel(residual, u, k, sensors=1.01 * sensors)


def build_plate_with_hole():
    points = np.stack(np.meshgrid(np.linspace(0, 2, 41), np.linspace(0, 1, 21)), -1).reshape(-1, 2)
    is_interior = ((points > 0) & (points < (2, 1))).all(axis=1)
    points[is_interior] += np.random.default_rng(0).uniform(-0.02, 0.02, (is_interior.sum(), 2))
    angles = np.linspace(0, 2 * np.pi, 30, endpoint=False)
    rim = (0.7, 0.5) + 0.25 * np.c_[np.cos(angles), np.sin(angles)]
    points = np.r_[rim, points[np.linalg.norm(points - (0.7, 0.5), axis=1) > 0.28]]
    triangles = Delaunay(points).simplices.astype(np.int64)
    element = ufl.Mesh(basix.ufl.element("Lagrange", "triangle", 1, shape=(2,)))
    return dolfinx.mesh.create_mesh(
        MPI.COMM_SELF, triangles[(triangles >= len(rim)).any(axis=1)], element, points
    )


def build_facet_tags(mesh, markers):
    facet_groups = [dolfinx.mesh.locate_entities_boundary(mesh, 1, marker) for marker in markers]
    facets = np.concatenate(facet_groups)
    values = np.repeat(range(len(facet_groups)), list(map(len, facet_groups)))
    order = np.argsort(facets)
    return dolfinx.mesh.meshtags(mesh, 1, facets[order], values[order].astype(np.int32))


def build_conduction_form(mesh, tags, conditions):
    """The steady conduction residual; `evaluate_profile` gives the source and boundary values."""
    space = fem.functionspace(mesh, ("Lagrange", 1))
    u, k, profile = (fem.Function(space) for _ in range(3))
    v = ufl.TestFunction(space)
    profile.interpolate(lambda x: evaluate_profile(x[0], x[1]))
    ds = ufl.Measure("ds", domain=mesh, subdomain_data=tags)
    form = (k * ufl.dot(ufl.grad(u), ufl.grad(v)) - profile * v) * ufl.dx
    bcs = []
    for tag, condition in enumerate(conditions):
        if isinstance(condition, fm.FixedTemperature):
            bcs.append(
                fem.dirichletbc(profile, fem.locate_dofs_topological(space, 1, tags.find(tag)))
            )
        elif isinstance(condition, fm.Flux):
            form -= profile * v * ds(tag)
        else:
            form += condition.coefficient * (u - profile) * v * ds(tag)
    return form, u, k, bcs


def assert_agrees_with_dolfinx(model, points, form, u, k, bcs):
    """Compare with a solve by dolfinx's own assembly, then the gradients of the two adjoints."""
    order = KDTree(points).query(u.function_space.tabulate_dof_coordinates()[:, :2])[1]
    field = sample_conductivities(1, len(points)).requires_grad_()
    actual = model(field.reshape(1, *model.input_shape)).flatten(1)[:, order]
    k.x.array[:] = field.detach()[0, order]
    a, load = map(fem.form, ufl.system(ufl.replace(form, {u: ufl.TrialFunction(u.function_space)})))
    right_hand_side = fem.assemble_vector(load).array
    fem.apply_lifting(right_hand_side, [a], [bcs])
    for bc in bcs:
        bc.set(right_hand_side)
    expected = spsolve(fem.assemble_matrix(a, bcs).to_scipy(), right_hand_side)
    np.testing.assert_allclose(actual.detach()[0], expected, rtol=1e-9)

    wrapped = fm.DolfinxModel(form, u, k, bcs=bcs)(field[:, order])
    np.testing.assert_allclose(wrapped.detach()[0], expected, rtol=1e-9)
    native_gradient, dolfinx_gradient = (
        torch.autograd.grad(x.square().sum(), field)[0] for x in (actual, wrapped)
    )
    torch.testing.assert_close(
        native_gradient, dolfinx_gradient, rtol=0, atol=1e-9 * dolfinx_gradient.abs().max()
    )


FIXED = fm.FixedTemperature(evaluate_profile)
FLUX = fm.Flux(evaluate_profile)
CONVECTIVE = fm.Convective(30.0, evaluate_profile)


@pytest.mark.dolfinx
@pytest.mark.parametrize(
    "conditions",
    [
        [FIXED] * 4,
        [FIXED, FLUX, FLUX, FLUX],
        [CONVECTIVE] * 4,
        [FLUX, CONVECTIVE, FIXED, CONVECTIVE],
    ],
    ids=["fixed", "flux", "convective", "mixed"],
)
def test_grid_agrees_with_dolfinx(conditions):
    mesh = build_rectangle("quadrilateral", (22, 13))
    boundaries = dict(zip(SIDES, conditions, strict=True))
    model = fm.HeatConduction(
        (14, 23), source=evaluate_profile, length=(2, 1), boundaries=boundaries
    )
    points = np.stack(np.meshgrid(np.linspace(0, 2, 23), np.linspace(0, 1, 14)), -1).reshape(-1, 2)
    problem = build_conduction_form(mesh, build_facet_tags(mesh, SIDES.values()), conditions)
    assert_agrees_with_dolfinx(model, points, *problem)


@pytest.mark.dolfinx
@pytest.mark.parametrize("hole", [FIXED, FLUX, CONVECTIVE], ids=["fixed", "flux", "convective"])
def test_mesh_with_a_hole_agrees_with_dolfinx(hole):
    mesh = build_plate_with_hole()
    conditions = [FIXED, CONVECTIVE, FLUX, FLUX, hole]
    tags = build_facet_tags(
        mesh, [*SIDES.values(), lambda x: np.hypot(x[0] - 0.7, x[1] - 0.5) < 0.26]
    )
    model = fm.MeshConduction(
        mesh, source=evaluate_profile, tags=tags, boundaries=dict(enumerate(conditions))
    )
    assert_agrees_with_dolfinx(model, model.points, *build_conduction_form(mesh, tags, conditions))


@pytest.mark.dolfinx
def test_pixels_and_sensors_agree_between_mesh_conduction_and_dolfinx_model():
    mesh = build_rectangle()
    conditions = [FIXED, CONVECTIVE, FLUX, FLUX]
    tags = build_facet_tags(mesh, SIDES.values())
    form, u, k, bcs = build_conduction_form(mesh, tags, conditions)
    options = {"shape": (5, 8), "origin": "upper", "sensors": [[0.3, 0.8], [2, 1], [1.4, 0.1]]}
    boundaries = dict(enumerate(conditions))
    native = fm.MeshConduction(
        mesh, source=evaluate_profile, tags=tags, boundaries=boundaries, **options
    )
    wrapped = fm.DolfinxModel(form, u, k, bcs=bcs, positive=True, **options)
    fields = sample_conductivities(3, 5, 8)
    fields[1, 2, 2] = -1e-3
    torch.testing.assert_close(wrapped(fields), native(fields), rtol=1e-9, atol=0, equal_nan=True)
    with pytest.raises(ValueError, match="number 2 of 2"):
        fm.DolfinxModel(form, u, k, sensors=[[1, 1], [2.1, 0.5]])
    with pytest.raises(ValueError, match="3-node triangles"):
        fm.MeshConduction(build_rectangle("quadrilateral"))


@pytest.mark.dolfinx
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_accuracy_does_not_depend_on_the_units(scale):
    mesh = build_rectangle()
    form, u, k, _ = build_conduction_form(mesh, build_facet_tags(mesh, SIDES.values()), [FIXED] * 4)
    model = fm.DolfinxModel(
        form, u, k, bcs=build_dirichlet_bcs(u.function_space, 0.0), shape=(5, 8)
    )
    fields = sample_conductivities(2, 5, 8, contrast=10)
    np.testing.assert_allclose(model(scale * fields) * scale, model(fields), rtol=1e-12)


def build_dirichlet_bcs(space, value):
    space.mesh.topology.create_connectivity(space.mesh.topology.dim - 1, space.mesh.topology.dim)
    facets = dolfinx.mesh.exterior_facet_indices(space.mesh.topology)
    dofs = fem.locate_dofs_topological(space, space.mesh.topology.dim - 1, facets)
    return [fem.dirichletbc(value, dofs, space)]


@pytest.mark.dolfinx
def test_gradient_of_a_nonlinear_unsymmetric_problem():
    mesh = build_rectangle(cells=(4, 3))
    space = fem.functionspace(mesh, ("Lagrange", 2))
    u = fem.Function(space)
    v = ufl.TestFunction(space)
    k = fem.Function(fem.functionspace(mesh, ("Lagrange", 1)))
    diffusion = ufl.exp(k) * (1 + u**2) * ufl.dot(ufl.grad(u), ufl.grad(v))
    form = (diffusion + (5 * u.dx(0) - 30 * ufl.cos(k)) * v) * ufl.dx
    model = fm.DolfinxModel(
        form, u, k, bcs=build_dirichlet_bcs(space, 0.5), shape=(3, 4), sensors=[[0.7, 0.4]]
    )
    fields = sample_conductivities(2, 3, 4, contrast=5).log().requires_grad_()
    assert torch.autograd.gradcheck(model, fields, atol=1e-8, rtol=1e-6)
    assert not u.x.array.any()
    assert not k.x.array.any()
    assert model(fields.float()).dtype == torch.float32
    with pytest.raises(NotImplementedError, match="first derivatives"):
        torch.autograd.functional.hessian(lambda x: model(x).sum(), fields)


@pytest.mark.dolfinx
def test_a_vector_solution_is_read_at_sensors():
    mesh = build_rectangle(cells=(4, 3))
    space = fem.functionspace(mesh, ("Lagrange", 1, (2,)))
    u = fem.Function(space)
    v = ufl.TestFunction(space)
    shear = fem.Function(space)
    k = fem.Function(fem.functionspace(mesh, ("DG", 0)))
    shear.interpolate(lambda x: np.array([x[1], 3 * x[0]]))
    form = k * ufl.inner(ufl.sym(ufl.grad(u)), ufl.grad(v)) * ufl.dx
    dofs = fem.locate_dofs_geometrical(space, lambda x: np.any([f(x) for f in SIDES.values()], 0))
    options = {"shape": (2, 3), "sensors": [[0.7, 0.4], [1.2, 0.9], [0.1, 0.2]]}
    model = fm.DolfinxModel(form, u, k, bcs=[fem.dirichletbc(shear, dofs)], **options)
    np.testing.assert_allclose(model(np.ones((1, 2, 3)))[0], [[0.4, 2.1], [0.9, 3.6], [0.2, 0.3]])
    assert torch.autograd.gradcheck(
        model, sample_conductivities(1, 2, 3, contrast=5).requires_grad_()
    )


@pytest.mark.dolfinx
def test_bratu_has_its_known_solution_and_fails_past_the_fold():
    # -u'' = k exp(u) on the unit interval has a solution only for k below 3.5138.
    mesh = dolfinx.mesh.create_unit_interval(MPI.COMM_SELF, 32)
    space = fem.functionspace(mesh, ("Lagrange", 2))
    u = fem.Function(space)
    k = fem.Function(space)
    v = ufl.TestFunction(space)
    form = (u.dx(0) * v.dx(0) - k * ufl.exp(u) * v) * ufl.dx
    model = fm.DolfinxModel(form, u, k, bcs=build_dirichlet_bcs(space, 0.0))
    theta = 3.0
    strengths = [4.0, theta**2 / 2 / np.cosh(theta / 4) ** 2, np.nan, 0.0]
    fields = torch.tensor(np.outer(strengths, np.ones(model.input_shape)), requires_grad=True)
    readings = model(fields)
    assert readings[1].max().item() == pytest.approx(2 * np.log(np.cosh(theta / 4)), rel=1e-6)
    assert readings[::2].isnan().all()
    assert not readings[3].any()
    readings.sum().backward()
    assert fields.grad[1::2].isfinite().all()
    assert fields.grad[::2].isnan().all()
    single_step_model = fm.DolfinxModel(
        form, u, k, bcs=build_dirichlet_bcs(space, 0.0), max_iterations=1
    )
    assert single_step_model(fields[1:2]).isnan().all()


@pytest.mark.dolfinx
def test_a_singular_problem_is_nan_and_invalid_arguments_raise():
    mesh = build_rectangle()
    form, u, k, _ = build_conduction_form(mesh, build_facet_tags(mesh, SIDES.values()), [FLUX] * 4)
    model = fm.DolfinxModel(form, u, k)
    assert model(sample_conductivities(8, *model.input_shape)).isnan().all()
    with pytest.raises(ValueError, match="no trial function"):
        fm.DolfinxModel(ufl.derivative(form, u), u, k)
    with pytest.raises(ValueError, match="appears in the residual"):
        fm.DolfinxModel(form, u, k.copy())
    with pytest.raises(ValueError, match="on the space of solution"):
        fm.DolfinxModel(
            form, u, k, bcs=build_dirichlet_bcs(fem.functionspace(mesh, ("Lagrange", 2)), 0.0)
        )


def test_without_dolfinx_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "dolfinx", None)
    monkeypatch.delitem(sys.modules, "forward_models.adapters.dolfinx_solver", raising=False)
    with pytest.raises(ImportError, match=r"environment\.yml"):
        fm.DolfinxModel(None, None, None)
