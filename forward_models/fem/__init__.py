"""Finite-element discretization on grids and triangle meshes."""
