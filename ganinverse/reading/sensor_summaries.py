"""Recognize a summary row in a sensor table by its numbers, whatever language its label is in."""

import re

import numpy as np

from .labels import describe_summary_row
from .tables import Table

#: The most summary rows that are looked for at the end of a table; pandas' describe has 8.
MAX_SUMMARY_ROWS = 8


def check_summary_statistics(table: Table, columns: list[int], numbers: np.ndarray) -> None:
    """Refuse a row without a regular id whose x, y and value are a statistic of the rows above.

    `numbers` is ``(m, 3)``, as read from `columns`.
    """
    x_values = np.ascontiguousarray(numbers[:, 0])
    for index in range(max(2, len(numbers) - MAX_SUMMARY_ROWS), len(numbers)):
        row = table.rows[index]
        previous = numbers[:index]
        has_id, previous_has_id = (
            _has_id(table, row, columns) for row in (row, table.rows[index - 1])
        )
        if has_id:
            continue
        tolerance = [_compute_rounding_error(table.get_cells(row)[column]) for column in columns]
        # Without ids only the sum and the mean count, and x alone rules them out for most rows.
        x_statistics = x_values[:index].sum() / np.array([1, index])
        is_x_close = np.isclose(x_values[index], x_statistics, atol=tolerance[0]).any()
        if not (previous_has_id or is_x_close) or not np.isfinite(previous[:, 2]).any():
            continue
        for name, statistic in _compute_statistics(previous, is_labelled=previous_has_id).items():
            if np.isclose(numbers[index], statistic, rtol=1e-9, atol=tolerance).all():
                raise describe_summary_row(row, f"equals the {name} of the rows above it")


def _compute_statistics(numbers: np.ndarray, *, is_labelled: bool) -> dict[str, np.ndarray]:
    """The statistics of ``(m, 3)`` rows that a further sensor is unlikely to equal.

    Unless the rows have ids that the next one lacks, a regular layout reproduces most statistics.
    """
    valid = np.ma.masked_invalid(numbers)
    statistics = {"sum": valid.sum(0), "mean": valid.mean(0)}
    if is_labelled:
        return statistics | {
            "standard deviation": valid.std(0),
            "sample standard deviation": valid.std(0, ddof=1),
            "median": np.ma.median(valid, 0),
            "minimum": valid.min(0),
            "maximum": valid.max(0),
        }
    lowest, highest = numbers[:, :2].min(0), numbers[:, :2].max(0)
    if np.allclose(statistics["mean"][:2], (lowest + highest) / 2):
        del statistics["mean"]  # The center of a symmetric layout.
    if ((lowest <= statistics["sum"][:2]) & (statistics["sum"][:2] <= highest)).all():
        del statistics["sum"]  # The last point of a grid that starts at or surrounds the origin.
    return statistics if len(numbers) > 2 else {}


def _has_id(table: Table, row: int, columns: list[int]) -> bool:
    """Whether a cell outside `columns` has a digit."""
    labels = (cell for column, cell in enumerate(table.get_cells(row)) if column not in columns)
    return any(re.search(r"\d", label) for label in labels)


def _compute_rounding_error(cell: str) -> float:
    """Half a unit in the last decimal of `cell`, or 0 if it has none."""
    match = re.search(r"[.,](\d+)\s*$", cell)
    return 0.5 * 10.0 ** -len(match[1]) if match else 0.0
