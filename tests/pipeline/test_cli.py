import subprocess
import sys

import pytest

from ganinverse.cli import BAD_INPUT, main


def test_importing_loads_no_heavy_library():
    code = (
        "import sys, ganinverse as gi;"
        "gi.sample_posterior, gi.train_prior, gi.train_amortized, gi.calibrate;"
        "print(*{name.split('.')[0] for name in sys.modules})"
    )
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "torch" in process.stdout.split()
    assert not {"matplotlib", "pyro", "arviz", "arviz_stats", "dolfinx"} & set(
        process.stdout.split()
    )


def test_help_loads_no_numerical_library():
    code = "import sys, ganinverse.cli as cli; cli._build_parser(); print(*sys.modules)"
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"torch", "numpy", "msgspec"} & set(process.stdout.split())


def test_an_existing_report_is_not_overwritten(tmp_path, capsys):
    (tmp_path / "report.html").write_text("existing")
    assert main(["demo", "--out", str(tmp_path)]) == BAD_INPUT
    assert "--overwrite" in capsys.readouterr().err
    assert (tmp_path / "report.html").read_text() == "existing"


@pytest.mark.parametrize("option", [["--minutes", "0"], ["--seed", "-1"], ["--device", "abacus"]])
def test_invalid_option_is_named(tmp_path, capsys, option):
    assert main(["demo", "--out", str(tmp_path), *option]) == BAD_INPUT
    assert option[0].lstrip("-") in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("route", ["mcmc", "amortized"])
def test_the_demo_writes_the_verdict_that_it_prints(tmp_path, capsys, route):
    assert main(["demo", "--out", str(tmp_path), "--route", route, "--minutes", "0.4"]) == 0
    verdict = capsys.readouterr().out.splitlines()[1]
    assert f"<strong>{verdict}</strong>" in (tmp_path / "report.html").read_text(encoding="utf-8")
