"""The supernodal Cholesky solver, in numba."""
