import meshio
import numpy as np
import pytest

import forward_models as fm
from ganinverse.exports import write_vtk
from ganinverse.geometry import Layout

POINTS = np.array([[0, 0], [2, 0], [2, 1], [0, 1], [0.5, 0.5]])
TRIANGLES = np.array([[0, 1, 4], [1, 2, 4], [2, 3, 4], [3, 0, 4]])


def find_maximum(path):
    """The (x, y) of the largest mean in a VTK file, and whether the mean is point data."""
    mesh = meshio.read(path)
    if mesh.point_data:
        return [*mesh.points[mesh.point_data["mean"].argmax(), :2], True]
    corners = mesh.points[mesh.cells[0].data[mesh.cell_data["mean"][0].argmax()]]
    return [*corners.mean(0)[:2], False]


@pytest.mark.parametrize("name", ["p.vtu", "p.VTK"])
@pytest.mark.parametrize(
    ("layout", "expected_location"),
    [
        (Layout("lower", (0.0, 2.0, 0.0, 0.6)), [1.5, 0.0, True]),
        (Layout("upper", (0.0, 2.0, 0.0, 0.6)), [1.5, 0.6, True]),
        (Layout("lower", (0.0, 2.0, 0.0, 0.6), cell_centred=True), [1.4, 0.1, False]),
        (Layout("upper", (0.0, 2.0, 0.0, 0.6), cell_centred=True), [1.4, 0.5, False]),
        (Layout("upper"), [3, 2, True]),
    ],
)
def test_an_off_center_inclusion_is_not_mirrored(
    make_posterior, tmp_path, layout, expected_location, name
):
    field = np.zeros((3, 5))
    field[0, 3] = 1
    path = write_vtk(make_posterior(field, layout), tmp_path / name)
    assert find_maximum(path) == pytest.approx(expected_location)
    mesh = meshio.read(path)
    a, b, c, _ = mesh.points[mesh.cells[0].data].swapaxes(0, 1)
    assert (np.cross(b - a, c - b)[:, 2] > 0).all()


def test_every_map_is_written(mcmc_posterior, tmp_path):
    point_data = meshio.read(write_vtk(mcmc_posterior, tmp_path / "p.vtu", level=0.5)).point_data
    assert list(point_data) == ["mean", "std", "lower", "upper", "map"]
    expected = (
        mcmc_posterior.mean,
        mcmc_posterior.std,
        *mcmc_posterior.interval(0.5),
        mcmc_posterior.map,
    )
    for values, expected_values in zip(point_data.values(), expected, strict=True):
        np.testing.assert_array_equal(values, expected_values.flatten())


def test_a_vector_lies_on_the_nodes_or_triangles_of_its_mesh(make_posterior, tmp_path):
    model = fm.MeshConduction((POINTS, TRIANGLES))
    nodal = write_vtk(make_posterior([0, 0, 1, 0, 0]), tmp_path / "n.vtu", mesh=model)
    assert find_maximum(nodal) == [2, 1, True]
    cells = write_vtk(make_posterior([0, 1, 0, 0]), tmp_path / "c.vtu", mesh=(POINTS, TRIANGLES))
    assert find_maximum(cells) == [1.5, 0.5, False]


@pytest.mark.parametrize(
    ("shape", "name", "mesh", "message"),
    [
        ((2, 2), "p.csv", None, r"\.vtu or \.vtk"),
        ((5,), "p.vtu", None, "without a mesh"),
        ((2, 2), "p.vtu", (POINTS, TRIANGLES), "with a mesh"),
        ((6,), "p.vtu", (POINTS, TRIANGLES), "6 entries.*5 nodes"),
        ((5,), "p.vtu", (POINTS, TRIANGLES + 1), "from 0 to 4"),
        ((5,), "p.vtu", (POINTS.T, TRIANGLES), r"\(2, 5\)"),
        ((5,), "p.vtu", "plate.msh", "not a str"),
    ],
)
def test_invalid_arguments_raise(make_posterior, tmp_path, shape, name, mesh, message):
    with pytest.raises(ValueError, match=message):
        write_vtk(make_posterior(np.ones(shape)), tmp_path / name, mesh=mesh)
