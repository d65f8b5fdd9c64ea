"""Hamiltonian Monte Carlo over a batch of chains, for any differentiable log density."""

from .chains import Chains
from .diagnostics import ChainDiagnostics, diagnose
from .lbfgs import Optimum, best_starts, maximize
from .sampling import sample

__all__ = ["ChainDiagnostics", "Chains", "Optimum", "best_starts", "diagnose", "maximize", "sample"]
