"""Posterior sampling with a diffusion prior; see docs/methods.md."""
