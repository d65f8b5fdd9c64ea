"""Steady, transient and backward heat conduction."""
