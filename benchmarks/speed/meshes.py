"""Meshes of the unit square with about a given number of nodes, shared with the peers."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.spatial import Delaunay

import forward_models as fm


@dataclass
class Mesh:
    """Cells are triangles, or a grid's squares with their corners row by row."""

    points: np.ndarray
    cells: np.ndarray
    boundary_mask: np.ndarray

    @property
    def is_grid(self) -> bool:
        return self.cells.shape[1] == 4

    @property
    def side(self) -> int:
        return math.isqrt(len(self.points))

    def make_conduction_model(self) -> fm.ForwardModel:
        if self.is_grid:
            return fm.HeatConduction((self.side, self.side))
        return fm.MeshConduction((self.points, self.cells))


def make_grid(node_count: int) -> Mesh:
    side = round(node_count**0.5)
    axis = np.linspace(0, 1, side)
    points = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    corners = np.arange(side**2).reshape(side, side)[:-1, :-1].reshape(-1, 1)
    cells = corners + np.array([0, 1, side, side + 1])
    return Mesh(points, cells, ((points == 0) | (points == 1)).any(axis=1))


def make_plate(node_count: int) -> Mesh:
    """A Delaunay mesh of scattered points, less a disc."""
    radius = 0.2
    square = make_grid(round(node_count / (1 - math.pi * radius**2)))
    points = square.points
    spacing = 1 / (square.side - 1)
    is_interior = ~square.boundary_mask
    points[is_interior] += (
        np.random.default_rng(0).uniform(-0.4, 0.4, (is_interior.sum(), 2)) * spacing
    )
    angles = np.linspace(0, 2 * np.pi, round(2 * np.pi * radius / spacing), endpoint=False)
    rim = 0.5 + radius * np.c_[np.cos(angles), np.sin(angles)]
    is_outside_hole = np.linalg.norm(points - 0.5, axis=1) > radius + 0.7 * spacing
    points = np.r_[rim, points[is_outside_hole]]
    boundary_mask = np.r_[np.ones(len(rim), bool), square.boundary_mask[is_outside_hole]]
    triangles = Delaunay(points).simplices
    return Mesh(
        points, triangles[(triangles >= len(rim)).any(axis=1)].astype(np.int64), boundary_mask
    )


MESH_BUILDERS = {"grid": make_grid, "plate": make_plate}
