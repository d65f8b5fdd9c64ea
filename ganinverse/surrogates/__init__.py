"""Conditional surrogates of stochastic and multi-fidelity systems."""
