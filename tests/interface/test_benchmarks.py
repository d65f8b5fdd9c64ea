import importlib
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

BENCHMARKS_DIRECTORY = Path(__file__).parents[2] / "benchmarks"

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="peak memory needs POSIX")


@pytest.fixture
def speed(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS_DIRECTORY)
    names = ("catalog", "measure", "table", "trial")
    return SimpleNamespace(**{name: importlib.import_module(f"speed.{name}") for name in names})


def run_suite(*arguments):
    command = [sys.executable, BENCHMARKS_DIRECTORY / "suite.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_every_case_has_a_setup_function_and_a_documented_group(speed):
    page = (BENCHMARKS_DIRECTORY.parent / "docs" / "benchmarks.md").read_text(encoding="utf-8")
    for group, cases in speed.catalog.ALL_GROUPS.items():
        assert f"`{group}`" in page
        for case in cases:
            module, function = case.setup.split(".")
            assert callable(getattr(importlib.import_module(f"speed.{module}"), function))


def test_only_a_peer_that_runs_and_agrees_gives_a_ratio(speed, monkeypatch):
    clock_times = [0.0]

    def make_run(seconds, result):
        def advance_clock():
            clock_times[0] += seconds
            return result

        return advance_clock

    def prepare_trial(size):
        peers = {
            "missing": lambda: importlib.import_module("speed.absent"),
            "broken": lambda: 1 / 0,
            "wrong": lambda: make_run(0.001, [2.0]),
            "slow": lambda: make_run(0.4, [1.0]),
            "right": lambda: make_run(0.003, [1.0]),
        }
        return speed.trial.Trial(make_run(0.001 * size**2, [1.0]), peers, tolerance=1e-9)

    monkeypatch.setitem(sys.modules, "speed.mock", SimpleNamespace(setup=prepare_trial))
    case = speed.catalog.Case("Mock", "{} rows", "mock.setup", 1)
    row = speed.table.Row(
        case, speed.measure.measure_case(case, quick=False, clock=lambda: clock_times[0])
    )
    assert row.ratio == pytest.approx(3)
    assert row.growth["time"] == pytest.approx(100)
    exclusion_labels = "*not installed*<br>*failed with ZeroDivisionError*<br>*differs by 0.5*"
    assert f"| 3 ms<br>400 ms<br>{exclusion_labels} | 3x |" in str(row)
    assert "100x the time at ten times the size" in speed.table.format_worst_shortfalls([row])


def test_a_long_case_runs_once_and_shows_its_run_count(speed, monkeypatch):
    clock_times = [0.0]
    trial = speed.trial.Trial(lambda: clock_times.append(clock_times[-1] + 7))
    monkeypatch.setitem(sys.modules, "speed.mock", SimpleNamespace(setup=lambda _: trial))
    case = speed.catalog.Case("Mock", "", "mock.setup", 1, measures_growth=False, is_long=True)
    row = speed.table.Row(
        case, speed.measure.measure_case(case, quick=False, clock=lambda: clock_times[-1])
    )
    assert clock_times == [0, 7]
    assert "| 7 s (1) | none |" in str(row)


def test_the_worst_shortfalls_are_sorted(speed):
    def make_row(name, peer_seconds):
        timing, peer_timing = (
            {"seconds": seconds, "run_count": 5} for seconds in (1.0, peer_seconds)
        )
        metrics = peer_seconds and {"timing": timing, "peers": {"peer": peer_timing}}
        return speed.table.Row(speed.catalog.Case(name, "", "mock.setup", 1), metrics)

    rows = [
        make_row("A", 1.9),
        make_row("B", 5.0),
        make_row("C", 0.5),
        make_row("D", None),
        make_row("E", 1.0),
    ]
    title, _, *lines = speed.table.format_worst_shortfalls(rows).splitlines()
    assert title.startswith("4 of 5")
    assert [line[:4] for line in lines] == ["1. D", "2. C", "3. E"]
    assert speed.table.format_worst_shortfalls(rows[1:2]).startswith("No case")


def test_an_unknown_group_is_rejected_with_the_valid_names():
    process = run_suite("condution")
    assert process.returncode == 2
    assert "condution" in process.stderr
    assert "conduction" in process.stderr


@pytest.mark.slow
def test_a_quick_run_prints_one_table_whose_peers_agree(speed):
    groups = ("heat", "reading")
    process = run_suite(*groups, "--quick")
    assert process.returncode == 0, process.stderr
    table, shortfalls = process.stdout.split("\n\n", 1)
    header, _, *rows = (line.split("|")[1:-1] for line in table.splitlines())
    assert len(rows) == sum(len(speed.catalog.GROUPS[group]) for group in groups)
    for row in rows:
        cells = dict(zip(map(str.strip, header), map(str.strip, row), strict=True))
        assert float(cells["Ratio"].removesuffix("x")) > 0
        assert 10 < float(cells["Peak, MB"].replace(",", "")) < 3000
    assert "differs" not in table
    assert "failed" not in table
    assert "fastest peer" in shortfalls
