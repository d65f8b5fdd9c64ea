"""Batched, differentiable forward models: each maps ``(batch, *input_shape)`` to its readings."""

import lazy_loader

# The names are listed in __init__.pyi; a model's compiled kernels load only when it is used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
