"""Batched sparse direct solvers, independent of the physics and of the discretization."""
