"""Bounded parsing of a saved file's JSON, and one error type for all malformed content."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

MAX_HEADER_BYTES = 2**26
#: Parsed JSON takes up to 200 bytes for a container, and about 32 for any other value.
MAX_JSON_CONTAINERS = 2**20
MAX_JSON_VALUES = 2**22


class UserCodeError(ValueError):
    """The file is valid, but the user's code that it needs is missing or does not match it."""


@contextmanager
def report_invalid_file(path: Path) -> Iterator[None]:
    """Raise an error from interpreting the content of `path` as a ValueError that names it."""
    try:
        yield
    except OSError, UserCodeError, Warning, torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise ValueError(
            f"{path} is not a valid ganinverse file. {cause.rstrip('.'):.400}. If it was edited, "
            "restore it or save it again. If a newer ganinverse saved it, upgrade."
        ) from error


def check_json_size(text: bytes) -> None:
    if (
        len(text) > MAX_HEADER_BYTES
        or text.count(b"[") + text.count(b"{") > MAX_JSON_CONTAINERS
        or text.count(b",") > MAX_JSON_VALUES
    ):
        raise ValueError(
            f"The file's header is past the limit of {MAX_HEADER_BYTES:,} bytes, "
            f"{MAX_JSON_CONTAINERS:,} containers or {MAX_JSON_VALUES:,} values. Large data must be "
            "arrays, not lists."
        )


def parse_json(text: str | bytes) -> Any:
    check_json_size(text.encode() if isinstance(text, str) else text)
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("Its JSON is nested too deeply.") from None
