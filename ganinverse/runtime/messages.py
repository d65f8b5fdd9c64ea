"""Warnings that are attributed to the caller's line."""

import contextlib
import inspect
import os
import warnings
from pathlib import Path

import torch

#: Stack frames of this package and of its decorators are skipped.
_DIRECTORIES = Path(__file__).parents[1], Path(torch.__file__).parent
_INTERNAL_PREFIXES = (*(f"{directory}{os.sep}" for directory in _DIRECTORIES), contextlib.__file__)


def warn_caller(message: str, category: type[Warning] = RuntimeWarning) -> None:
    frame = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_INTERNAL_PREFIXES):
        frame = frame.f_back
        level = level + 1
    warnings.warn(message, category, stacklevel=level)
