import meshio
import numpy as np
import pytest
import torch
from scipy.spatial import Delaunay

import forward_models as fm

RIM_TAGS = {
    "inner": lambda x, y: np.isclose(np.hypot(x, y), 1),
    "outer": lambda x, y: np.isclose(np.hypot(x, y), 2),
}
SQUARE = [[0, 0], [1, 0], [1, 1], [0, 1], [0.5, 0.5]], [[0, 1, 4], [1, 2, 4], [2, 3, 4], [3, 4, 0]]


def build_annulus(ring_count):
    circles = [
        radius
        * np.exp(2j * np.pi * np.linspace(0, 1, int(6 * ring_count * radius), endpoint=False))
        for radius in np.linspace(1, 2, ring_count + 1)
    ]
    points = np.concatenate(circles).view(float).reshape(-1, 2)
    triangles = Delaunay(points).simplices
    return points, triangles[(triangles >= len(circles[0])).any(axis=1)]


def test_converges_at_second_order_around_a_hole():
    # With k = r, u = 1/r carries a flux of 1/r outward.
    boundaries = {"inner": fm.Flux(1.0), "outer": fm.Convective(2.0, ambient=0.25)}
    errors = []
    for ring_count in (6, 12, 24):
        model = fm.MeshConduction(
            build_annulus(ring_count), source=0, tags=RIM_TAGS, boundaries=boundaries
        )
        radii = np.hypot(*model.points.T)
        errors.append(np.sqrt(np.mean((model(radii[None])[0].numpy() - 1 / radii) ** 2)))
    np.testing.assert_allclose(-np.diff(np.log2(errors)), 2, atol=0.2)


def test_sensors_read_a_linear_temperature_exactly():
    sensors = np.array([[1.0, 0.0], [-1.3, 0.4], [0.2, -1.7], [2.0, 0.0]])
    boundaries = fm.FixedTemperature(lambda x, y: 3 + x - 2 * y)
    model = fm.MeshConduction(
        build_annulus(4), (2, 2), source=0, sensors=sensors, boundaries=boundaries
    )
    np.testing.assert_allclose(model(np.ones((1, 2, 2)))[0], 3 + sensors @ (1, -2), rtol=1e-12)
    with pytest.raises(ValueError, match=r"number 5 of 5.*outside the mesh"):
        fm.MeshConduction(build_annulus(4), sensors=[*sensors, (0.0, 0.9)])


@pytest.mark.parametrize("origin", ["lower", "upper"])
def test_pixels_are_interpolated_at_their_coordinates(origin):
    def compute_conductivity(x, y):
        return 30 + 2 * x - 3 * y + x * y

    mesh = build_annulus(4)
    y = np.linspace(-2, 2.5, 7)[:: 1 if origin == "lower" else -1]
    model = fm.MeshConduction(mesh, (7, 10), extent=(-3, 2, -2, 2.5), origin=origin)
    actual = model(compute_conductivity(*np.meshgrid(np.linspace(-3, 2, 10), y))[None])
    torch.testing.assert_close(
        actual, fm.MeshConduction(mesh)(compute_conductivity(*mesh[0].T)[None])
    )


def test_gradient_with_load_cases_and_pixels():
    boundaries = {"inner": fm.FixedTemperature([1.0, lambda x, y: x])}
    options = {"tags": RIM_TAGS, "boundaries": boundaries, "elsewhere": fm.Convective(1.0)}
    model = fm.MeshConduction(build_annulus(3), (5, 7), sensors=[[1.5, 0.1], [0, -1.2]], **options)
    logarithms = torch.from_numpy(np.random.default_rng(0).uniform(0, np.log(1e4), (1, 5, 7)))
    assert model.output_shape == (2, 2)
    assert torch.autograd.gradcheck(
        lambda x: model(x.exp()), logarithms.requires_grad_(), atol=1e-8, rtol=1e-5
    )


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_accuracy_does_not_depend_on_the_units(scale):
    # Lengths and conductivities scale together, so the temperature scales once.
    points, triangles = build_annulus(4)
    fields = 10 ** np.random.default_rng(0).random((2, 5, 7))
    sensors = np.array([[1.5, 0.1], [0, -1.2]])
    expected = fm.MeshConduction((points, triangles), (5, 7), sensors=sensors)(fields)
    model = fm.MeshConduction((scale * points, triangles), (5, 7), sensors=scale * sensors)
    np.testing.assert_allclose(model(scale * fields) / scale, expected, rtol=1e-12)


def test_an_invalid_pixel_inside_the_hole_still_fails_its_row():
    fields = torch.ones(2, 15, 15)
    fields[1, 7, 7] = -1
    readings = fm.MeshConduction(build_annulus(3), (15, 15))(fields)
    assert readings[0].isfinite().all()
    assert readings[1].isnan().all()


def test_components_are_solved_and_each_needs_a_dirichlet_or_robin_boundary():
    points, triangles = build_annulus(3)
    combined_mesh = np.r_[points, points + 5], np.r_[triangles, triangles + len(points)]
    single_readings = fm.MeshConduction((points, triangles))(np.ones((1, len(points))))
    combined_readings = fm.MeshConduction(combined_mesh)(np.ones((1, 2 * len(points))))
    torch.testing.assert_close(combined_readings, single_readings.repeat(1, 2))
    with pytest.raises(ValueError, match=r"piece of the mesh at \(6, 5\)"):
        fm.MeshConduction(
            combined_mesh,
            tags=RIM_TAGS,
            boundaries={"inner": fm.Convective(1)},
            elsewhere=fm.Flux(),
        )


@pytest.mark.parametrize("binary", [False, True])
def test_reads_physical_curves_from_gmsh_and_drops_unused_points(tmp_path, binary):
    points, triangles = build_annulus(3)
    rim = np.c_[np.arange(18), np.roll(np.arange(18), 1)]
    groups = [np.full(18, 7), np.full(len(triangles), 1)]
    meshio.Mesh(
        np.pad(points, [(1, 0), (0, 1)]),
        [("line", rim + 1), ("triangle", triangles + 1)],
        cell_data={"gmsh:physical": groups, "gmsh:geometrical": groups},
        field_data={"hole": np.array([7, 1]), "plate": np.array([1, 2])},
    ).write(tmp_path / "ring.msh", file_format="gmsh22", binary=binary)
    field = np.ones((1, len(points)))
    flux = fm.Flux(4.0)
    expected = fm.MeshConduction((points, triangles), tags=RIM_TAGS, boundaries={"inner": flux})(
        field
    )
    for tag in ("hole", 7):
        model = fm.MeshConduction(tmp_path / "ring.msh", boundaries={tag: flux})
        torch.testing.assert_close(model(field), expected)


def test_reads_a_curve_in_two_groups_from_gmsh_4(tmp_path):
    (tmp_path / "square.msh").write_text(
        "$MeshFormat\n4.1 0 8\n$EndMeshFormat\n"
        '$PhysicalNames\n3\n1 1 "walls"\n1 2 "floor"\n2 3 "plate"\n$EndPhysicalNames\n'
        "$Entities\n0 1 1 0\n1 0 0 0 1 0 0 2 1 2 0\n1 0 0 0 1 1 0 1 3 0\n$EndEntities\n"
        "$Nodes\n1 4 1 4\n2 1 0 4\n1\n2\n3\n4\n0 0 0\n1 0 0\n1 1 0\n0 1 0\n$EndNodes\n"
        "$Elements\n2 3 1 3\n1 1 1 1\n1 1 2\n2 1 2 2\n2 1 2 3\n3 1 3 4\n$EndElements\n"
    )
    for tag in ("walls", "floor", 2):
        boundaries = {tag: fm.Convective(2.0, ambient=1.0)}
        model = fm.MeshConduction(
            tmp_path / "square.msh", boundaries=boundaries, elsewhere=fm.Flux()
        )
        # All 10 units of heat leave through the floor.
        assert model(np.ones((1, 4)))[0, :2].mean() == pytest.approx(1 + 10 / 2)


def test_unreadable_files_are_errors(tmp_path):
    with pytest.raises(OSError, match=r"absent\.msh"):
        fm.MeshConduction(tmp_path / "absent.msh")
    (tmp_path / "notes.msh").write_text("not a mesh\n")
    with pytest.raises(ValueError, match="not a readable Gmsh mesh"):
        fm.MeshConduction(tmp_path / "notes.msh")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": 3}, "pair"),
        ({"mesh": (SQUARE[0], np.add(SQUARE[1], 1))}, "from zero"),
        ({"mesh": (SQUARE[0], [[0, 1, 2, 3]])}, r"\(n, 3\)"),
        ({"mesh": (SQUARE[0], [[0, 4, 2], [0, 1, 2]])}, "no area"),
        ({"mesh": (SQUARE[0], SQUARE[1] * 2)}, "at most two"),
        ({"mesh": (np.c_[SQUARE[0], range(5)], SQUARE[1])}, "plane"),
        ({"mesh": meshio.Mesh(SQUARE[0], [("quad", [[0, 1, 2, 3]])])}, "quad"),
        ({"boundaries": {"left": fm.Flux()}}, "No edge"),
        ({"tags": {"cut": [[0, 2]]}}, "sides of triangles"),
        ({"tags": {"left": lambda x, y: x}}, "bool"),
        ({"tags": {1: [[0, 1]], 2: [[1, 0]]}, "boundaries": {1: fm.Flux(), 2: fm.Flux()}}, "share"),
        ({"boundaries": fm.Flux()}, "singular"),
        ({"shape": (4, 4), "extent": (0, 0.5, 0, 1)}, "mesh node"),
        ({"shape": (4, 4), "extent": (0, 1, 1, 0)}, "origin='upper'"),
        ({"extent": (0, 1, 0, 1)}, "needs shape"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        fm.MeshConduction(**{"mesh": SQUARE, **options})
