"""The example scripts run, and their tables show what the methods promise."""

import importlib
import statistics
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.fixture
def run_study(tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "surrogates")

    def run_script(script, *options, key_count=1, has_figure=True):
        importlib.import_module(script).main([*options, "--out", str(tmp_path)])
        assert (tmp_path / f"{script}.png").exists() == has_figure
        lines = capsys.readouterr().out.splitlines()
        rows = [line[2:-2].split(" | ") for line in lines if line.startswith("| ")][1:]
        return {
            " ".join(row[:key_count]): [float(cell) for cell in row[key_count:]] for row in rows
        }

    return run_script


def test_noise_cases(run_study):
    rows = run_study("noise_cases", "--steps", "5", key_count=2)
    for case in ("homoscedastic", "heteroscedastic", "non-additive"):
        coverage, crps = rows[f"{case} Surrogate"]
        assert 0.85 <= coverage <= 0.95
        assert crps < rows[f"{case} Gaussian process"][1] * (1.1 if case == "homoscedastic" else 1)


def test_multi_fidelity(run_study):
    single, multiple, guided = run_study("multi_fidelity").values()
    assert multiple[0] < single[0] / 10 and multiple[2] > 0.5
    assert guided[0] < single[0] / 100 and guided[1] < single[1] / 10
    assert guided[2] == pytest.approx(0.8, abs=0.3)


def test_burgers(run_study):
    rows = run_study("burgers", "--minutes", "0.3", "--paths", "200", "--reference", "2000")
    assert rows["Mean"][0] < 0.15 and rows["Std"][0] < 0.15


def test_the_published_objective_needs_a_moderate_entropy_weight(run_study):
    rows = run_study("sensitivity", "entropy", "--steps", "1000")
    # An untrained surrogate has a reverse KL above 20.
    assert statistics.median(rows[weight][0] for weight in ("1.2", "1.5", "1.8", "2")) < 1
    assert rows["5"][0] > 5


def test_the_published_objective_learns_faster_with_more_critic_steps(run_study):
    rows = run_study("sensitivity", "updates", "--steps", "400", has_figure=False)
    one_critic_step, _, five_critic_steps = zip(*rows.values(), strict=True)
    assert min(five_critic_steps) < min(3, min(one_critic_step) / 4)


def test_corrected_model(run_study):
    rows = run_study("corrected_model", "--nodes", "33", "--fields", "6", "--minutes", "0.3")
    assert rows["Coarse"][0] < 0.7 and 0.82 < rows["Corrected"][0] < 0.97
    assert rows["Corrected"][2] < 1.3 * rows["Fine"][2] < rows["Coarse"][2]
