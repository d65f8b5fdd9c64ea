"""The cases' metrics as one Markdown table, and the largest shortfalls from the targets."""

import math
from dataclasses import dataclass
from typing import Any

from .catalog import Case
from .measure import RUN_COUNT

TARGET_SPEEDUP = 2.0
#: Memory increases below this many MB come from the allocator, and do not measure growth.
MIN_MEMORY_MEGABYTES = 10.0
TABLE_HEADER = (
    "| Feature | Interface | Size | Ours | Peer | Its time | Ratio | Peak, MB "
    "| Time at 10x | Memory at 10x |\n|---|---|---|--:|---|--:|--:|--:|--:|--:|"
)


@dataclass
class Row:
    """A case and its metrics from `measure_case`, which are None if it failed."""

    case: Case
    metrics: dict[str, Any] | None

    @property
    def size(self) -> str:
        number = f"{self.case.size:,}"
        return self.case.label.format(f"**{number}**" if self.case.measures_growth else number)

    @property
    def peers(self) -> list[tuple[str, Any]]:
        """The fastest first, and last those that have no timing."""
        return sorted(self.metrics["peers"].items(), key=lambda peer: _get_seconds(peer[1]))

    @property
    def ratio(self) -> float | None:
        if not self.peers or math.isinf(fastest := _get_seconds(self.peers[0][1])):
            return None
        return fastest / _get_seconds(self.metrics["timing"])

    @property
    def growth(self) -> dict[str, float]:
        """The factors by which time and memory rise at ten times the size."""
        if "larger" not in self.metrics:
            return {}
        timing = self.metrics["timing"]
        larger = self.metrics["larger"]
        library_memory = self.metrics["library_memory"]
        memory = max(self.metrics["peak"] - library_memory, MIN_MEMORY_MEGABYTES)
        larger_memory = max(larger["peak"] - library_memory, MIN_MEMORY_MEGABYTES)
        # The timing is for one draw, and there are ten times as many.
        draw_factor = 10 if self.case.unit == "draws" else 1
        return {
            "time": draw_factor * _get_seconds(larger) / _get_seconds(timing),
            "memory": larger_memory / memory,
        }

    def compute_shortfall(self) -> tuple[float, str]:
        """The factor by which the case misses `TARGET_SPEEDUP` or linear growth, and why."""
        if self.metrics is None or math.isinf(_get_seconds(self.metrics["timing"])):
            return math.inf, "failed" if self.metrics is None else "did not converge"
        shortfalls = [
            (factor / 10, f"{_format_factor(factor)} the {name} at ten times the size")
            for name, factor in self.growth.items()
        ]
        if self.ratio is not None:
            shortfalls.append(
                (
                    TARGET_SPEEDUP / self.ratio,
                    f"{_format_factor(self.ratio)} as fast as {self.peers[0][0]}",
                )
            )
        return max(shortfalls, default=(0.0, ""))

    def __str__(self) -> str:
        cells = [self.case.feature, self.case.interface, self.size]
        cells += ["failed", *[""] * 6] if self.metrics is None else self._format_metric_cells()
        return f"| {' | '.join(cells)} |"

    def _format_metric_cells(self) -> list[str]:
        cells = [
            self._format_timing(self.metrics["timing"]),
            "<br>".join(name for name, _ in self.peers) or "none",
            "<br>".join(self._format_timing(timing) for _, timing in self.peers),
            "" if self.ratio is None else _format_factor(self.ratio),
            f"{self.metrics['peak']:,.0f}" if "peak" in self.metrics else "",
        ]
        if not (growth := self.growth):
            return [*cells, "", ""]
        larger = self.metrics["larger"]
        memory = f"{_format_factor(growth['memory'])}, {larger['peak']:,.0f} MB"
        return [*cells, _format_factor(growth["time"]) + _format_run_count(larger), memory]

    def _format_timing(self, timing: dict[str, float] | str) -> str:
        if isinstance(timing, str):
            return f"*{timing}*"
        if math.isinf(seconds := timing["seconds"]):
            return "*not converged*"
        if self.case.unit:
            return f"{_format_number(1 / seconds)} {self.case.unit}/s{_format_run_count(timing)}"
        value = (
            f"{_format_number(seconds)} s"
            if seconds >= 1
            else f"{_format_number(1e3 * seconds)} ms"
        )
        return value + _format_run_count(timing)


def format_worst_shortfalls(rows: list[Row], max_count: int = 3) -> str:
    failing_rows = [row for row in rows if row.compute_shortfall()[0] > 1]
    if not failing_rows:
        return (
            f"No case is under {TARGET_SPEEDUP:g}x its fastest peer, or grows faster than its size."
        )
    failing_rows.sort(key=lambda row: row.compute_shortfall()[0], reverse=True)
    lines = []
    for rank, row in enumerate(failing_rows[:max_count], 1):
        _, reason = row.compute_shortfall()
        lines.append(f"{rank}. {row.case.feature} ({row.size or row.case.interface}): {reason}.")
    title = (
        f"{len(failing_rows)} of {len(rows)} cases miss {TARGET_SPEEDUP:g}x their fastest peer or "
        "linear growth."
    )
    return "\n".join([f"{title} The worst gaps:", "", *lines])


def _get_seconds(timing: dict[str, float] | str) -> float:
    return math.inf if isinstance(timing, str) else timing["seconds"]


def _format_run_count(timing: dict[str, float]) -> str:
    return "" if timing["run_count"] == RUN_COUNT else f" ({timing['run_count']})"


def _format_number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def _format_factor(value: float) -> str:
    return f"{value:,.0f}x" if value >= 10 else f"{value:.2g}x"
