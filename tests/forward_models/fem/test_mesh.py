"""Gmsh files, seams and curved boundaries.

Gmsh 5.0 wrote meshes/groups_*.msh from one unit square with an embedded point and curve. Its sides
1 to 4 are the bottom, right, top and left, in the physical curves 5 "wall" = {1, 2, -3, -4},
6 "top side" = {-3} and 7 = {1, -4}. The surface is in two groups, one of them also named "wall".
"""

from pathlib import Path

import meshio
import numpy as np
import pytest
from scipy.spatial import Delaunay

import forward_models as fm

MESH_DIRECTORY = Path(__file__).with_name("meshes")
GROUP_FILES = sorted(path.name for path in MESH_DIRECTORY.glob("groups_*.msh"))
WALL_BOUNDARIES = {"wall": fm.FixedTemperature(100)}


def solve_uniform(mesh, **options):
    model = fm.MeshConduction(mesh, **options)
    return model(np.ones((1, *model.input_shape)))[0].numpy()


def write_edited_mesh(directory, original, replacement, name="groups_v42.msh"):
    content = (MESH_DIRECTORY / name).read_bytes()
    assert original in content
    (directory / name).write_bytes(content.replace(original, replacement))
    return directory / name


@pytest.mark.parametrize(
    "name", ["signed_curves.msh", "gmsh5_default.msh", "save_all.msh", *GROUP_FILES]
)
def test_wall_condition_covers_every_curve(name):
    temperatures = solve_uniform(MESH_DIRECTORY / name, source=0, boundaries=WALL_BOUNDARIES)
    np.testing.assert_allclose(temperatures, 100, rtol=1e-12)


def test_meshio_mesh_keeps_signed_curves():
    mesh = meshio.gmsh.read(MESH_DIRECTORY / "signed_curves.msh")
    np.testing.assert_allclose(
        solve_uniform(mesh, source=0, boundaries=WALL_BOUNDARIES), 100, rtol=1e-12
    )


@pytest.mark.parametrize("name", GROUP_FILES)
def test_curves_belong_to_all_their_groups(name):
    model = fm.MeshConduction(MESH_DIRECTORY / name)
    midpoints = {
        tag: set(map(tuple, model.points[edges].mean(axis=1).tolist()))
        for tag, edges in model.arguments["tags"].items()
    }
    top = {(0.5, 1)}
    bottom_left = {(0.5, 0), (0, 0.5)}
    wall = top | bottom_left | {(1, 0.5)}
    assert midpoints == {5: wall, "wall": wall, 6: top, "top side": top, 7: bottom_left}
    assert len(model.triangles) == 8


@pytest.mark.parametrize(
    ("original", "replacement"),
    [(b"\n", b"\r\n"), (b"$MeshFormat", b"$Comments\n$Nodes\n$EndComments\n\n$MeshFormat")],
)
def test_line_endings_and_comments_are_ignored(original, replacement, tmp_path):
    path = write_edited_mesh(tmp_path, original, replacement)
    np.testing.assert_allclose(
        solve_uniform(path, source=0, boundaries=WALL_BOUNDARIES), 100, rtol=1e-12
    )


def test_node_tags_may_be_sparse_and_unordered(tmp_path):
    (tmp_path / "sparse.msh").write_text(
        "$MeshFormat\n4.1 0 8\n$EndMeshFormat\n$Nodes\n1 3 2 9000000000000\n2 1 0 3\n"
        "9000000000000 2 7\n0 0 0\n1 0 0\n0 2 0\n$EndNodes\n"
        "$Elements\n1 1 1 1\n2 1 2 1\n1 7 9000000000000 2\n$EndElements\n"
    )
    model = fm.MeshConduction(tmp_path / "sparse.msh", boundaries=fm.Convective(1))
    assert model.points[model.triangles].tolist() == [[[0, 2], [0, 0], [1, 0]]]


def test_detached_curve_is_an_error_only_with_a_condition(tmp_path):
    path = write_edited_mesh(tmp_path, b"1 3 1 1\n3 4 3", b"1 3 1 1\n3 1 3")
    temperatures = solve_uniform(
        path, source=0, boundaries={7: fm.FixedTemperature(100)}, elsewhere=fm.Flux()
    )
    np.testing.assert_allclose(temperatures, 100, rtol=1e-12)
    with pytest.raises(ValueError, match=r"'wall' has segments.*embed"):
        fm.MeshConduction(path, boundaries=WALL_BOUNDARIES)


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        (b"4.2 0 8", b"4.3 0 8", "version 4.3"),
        (b"4.2 0 8", b"4.1 0 8", "not a readable Gmsh mesh"),
        (b"$EndElements", b"", "truncated"),
        (b"2 1 2 8", b"2 1 2 8000000000000", "less data"),
        (b"2 1 2 8", b"2 1 2 7", "more data"),
        (b"2 1 2 8", b"2 1 2 7.5", "not an integer"),
        (b"2 1 2 8", b"2 1 2 x", "not a readable Gmsh mesh"),
        (b"2 1 2 8", b"2 1 9 8", "3-node triangles.*triangle6"),
        (b"1 3 1 1\n3 4 3", b"1 3 1 1\n3 4 99", "unknown node 99"),
    ],
)
def test_damaged_or_unsupported_file_raises(original, replacement, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        fm.MeshConduction(write_edited_mesh(tmp_path, original, replacement))


def test_gmsh_scripts_are_not_executed(tmp_path):
    marker = tmp_path / "executed.txt"
    script = f'Printf("executed") > "{marker.as_posix()}";\n'
    (tmp_path / "script.msh").write_text(script)
    with pytest.raises(ValueError, match="not a readable Gmsh mesh"):
        fm.MeshConduction(tmp_path / "script.msh")
    path = write_edited_mesh(tmp_path, b"wall", b"wall")
    path.with_suffix(".msh.opt").write_text(script)
    fm.MeshConduction(path)
    assert not marker.exists()


def build_half_squares(gap=0.0, right_row_count=5):
    """[0, 0.5] and [0.5 + gap, 1 + gap] by [0, 1], each with its own nodes on the seam."""
    left, right = (
        np.stack(np.meshgrid(np.linspace(0, 0.5, 3), np.linspace(0, 1, count)), -1).reshape(-1, 2)
        for count in (5, right_row_count)
    )
    triangles = np.r_[Delaunay(left).simplices, Delaunay(right).simplices + len(left)]
    return np.r_[left, right + np.array([0.5 + gap, 0])], triangles


def merge_coincident_nodes(points, triangles):
    points, indices = np.unique(points, axis=0, return_inverse=True)
    return points, indices[triangles]


LINEAR_PROFILE_OPTIONS = {
    "source": 0,
    "tags": {"left": lambda x, y: x < 0.01, "right": lambda x, y: x > 0.99},
    "boundaries": {"left": fm.FixedTemperature(100), "right": fm.FixedTemperature(20)},
    "elsewhere": fm.Flux(),
    "sensors": [(0.25, 0.5), (0.75, 0.5)],
}


@pytest.mark.parametrize("gap", [0, 1e-13, 1e-7, -1e-7])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_coincident_nodes_raise(gap, scale):
    points, triangles = build_half_squares(gap)
    with pytest.raises(ValueError, match=r"Nodes \d+ and \d+ are coincident at .* 10 nodes"):
        fm.MeshConduction((scale * points, triangles))


def test_hanging_and_overlapping_nodes_raise():
    hanging = merge_coincident_nodes(*build_half_squares(right_row_count=4))
    for mesh in (hanging, build_half_squares(gap=-0.1, right_row_count=4)):
        with pytest.raises(ValueError, match=r"touches triangle.*allow_nonconforming"):
            fm.MeshConduction(mesh)


def test_shared_seam_conducts_and_crack_insulates():
    mesh = build_half_squares()
    np.testing.assert_allclose(
        solve_uniform(merge_coincident_nodes(*mesh), **LINEAR_PROFILE_OPTIONS), [80, 40]
    )
    crack = solve_uniform(mesh, allow_nonconforming=True, **LINEAR_PROFILE_OPTIONS)
    np.testing.assert_allclose(crack, [100, 20])
    np.testing.assert_allclose(
        solve_uniform(build_half_squares(1e-4), **LINEAR_PROFILE_OPTIONS), [100, 20]
    )


def test_strongly_graded_mesh_is_conforming():
    points = np.stack(np.meshgrid([0, 1e-9, 1e-6, 1e-3, 1], [0, 0.5, 1]), -1).reshape(-1, 2)
    cells = np.arange(15).reshape(3, 5)[:-1, :-1].reshape(-1, 1)
    triangles = np.r_[np.add(cells, [0, 1, 6]), np.add(cells, [0, 6, 5])]
    temperatures = solve_uniform((points, triangles), source=0, boundaries=WALL_BOUNDARIES["wall"])
    np.testing.assert_allclose(temperatures, 100)


def as_points(positions):
    return np.c_[positions.real, positions.imag]


def build_fan_mesh(rim):
    points = as_points(np.r_[rim.mean(), rim, (rim + rim.mean()) / 2])
    return points, Delaunay(points).simplices


@pytest.mark.parametrize("is_clockwise", [False, True])
def test_sensors_on_the_true_circle_read_the_boundary(is_clockwise):
    points, triangles = build_fan_mesh(np.exp(2j * np.pi * np.arange(64) / 64))
    mesh = points, triangles[:, ::-1] if is_clockwise else triangles
    sensors = as_points(np.exp(1j * np.linspace(0, 6, 50))).round(4)
    readings = solve_uniform(mesh, source=4, boundaries=fm.Convective(1), sensors=sensors)
    np.testing.assert_allclose(readings, 2, atol=0.02)
    with pytest.raises(ValueError, match="outside the mesh; 50 in all"):
        fm.MeshConduction(mesh, sensors=1.003 * sensors)


@pytest.mark.parametrize(
    ("angles", "aspect_ratio"),
    [
        (np.linspace(0, 2 * np.pi, 8), 1),
        (np.linspace(0, 2 * np.pi, 25), 3),
        (np.linspace(0, 2 * np.pi, 13), 3),  # The tips turn by 78 degrees.
        (2 * np.pi * np.linspace(0, 1, 30) ** 1.5, 1),
        (np.linspace(0, np.pi, 9), 1),  # The arc ends in two corners.
    ],
)
def test_sensors_on_coarse_and_uneven_arcs_read_the_nearest_point(angles, aspect_ratio):
    def trace_curve(angles):
        return aspect_ratio * np.cos(angles) + 1j * np.sin(angles)

    rim = trace_curve(angles[angles < 2 * np.pi])
    positions = trace_curve((angles[1:] + angles[:-1]) / 2)
    starts = trace_curve(angles[:-1])
    chords = np.diff(trace_curve(angles))
    sensors = as_points(positions)
    projections = starts + chords * ((positions - starts) / chords).real
    wall = fm.FixedTemperature(lambda x, y: y)
    readings = solve_uniform(build_fan_mesh(rim), source=0, boundaries=wall, sensors=sensors)
    np.testing.assert_allclose(readings, projections.imag, atol=1e-12)


@pytest.mark.parametrize(("corner_count", "edges_per_side"), [(4, 1), (4, 4), (8, 2), (12, 3)])
def test_sensors_outside_straight_sides_raise(corner_count, edges_per_side):
    corners = np.exp(2j * np.pi * np.arange(corner_count) / corner_count)
    fractions = np.arange(edges_per_side)[:, None] / edges_per_side
    rim = (corners + fractions * (np.roll(corners, 1) - corners)).ravel()
    sensor = 1.001 * (0.9 * corners[:1] + 0.1 * corners[1])
    points, triangles = build_fan_mesh(rim)
    sides = points[triangles[:, 1:]] - points[triangles[:, :1]]
    with pytest.raises(ValueError, match="outside the mesh"):
        fm.MeshConduction(
            (points, triangles[np.abs(np.linalg.det(sides)) > 1e-9]), sensors=as_points(sensor)
        )
