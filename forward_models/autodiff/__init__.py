"""Derivative rules that make solvers and linear maps differentiable in torch."""
