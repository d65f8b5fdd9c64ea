import importlib
import re
from pathlib import Path

import pytest
import torch

import ganinverse as gi

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
ROOT = Path(__file__).parents[2]
SCRIPTS = ("microstructure", "digits_conduction", "inclusions", "shepp_logan", "backward_heat")


@pytest.fixture(autouse=True)
def script_import_path(monkeypatch):
    for directory in ("examples", "benchmarks"):
        monkeypatch.syspath_prepend(ROOT / directory)


@pytest.fixture
def mnist_path(reference_data):
    return reference_data / "mnist" / "t10k-images-idx3-ubyte.gz"


def load_experiments(script, request, *, quick):
    """The experiments of `script`, its module, and its required command-line arguments."""
    module = importlib.import_module(script)
    if script not in ("digits_conduction", "backward_heat"):
        return module.make_experiments(quick), module, []
    path = request.getfixturevalue("mnist_path")
    return module.make_experiments(quick, path), module, ["--mnist", str(path)]


@pytest.mark.parametrize(
    ("script", "name"),
    [
        ("microstructure", "microstructure"),
        ("microstructure", "microstructure-mcmc"),
        ("digits_conduction", "digits-masked"),
        ("inclusions", "inclusions"),
        ("shepp_logan", "ct-1"),
        ("shepp_logan", "ct-1-mcmc"),
        ("backward_heat", "digits-heat-0.3"),
    ],
)
def test_the_quick_mode_beats_the_examples_mean(script, name, request, tmp_path, capsys):
    experiments, module, arguments = load_experiments(script, request, quick=True)
    module.main([name, "--quick", "--out", str(tmp_path), *arguments])
    errors = re.findall(r"RMS error, (.*): ([\d.]+)", capsys.readouterr().out)
    experiment = experiments[name]
    truth = experiment.generate_fields(1, seed=0)
    prior_mean_error = (experiment.generate_examples().mean(0) - truth).square().mean().sqrt()
    assert errors[0][0] == "Posterior mean" and float(errors[0][1]) < 0.95 * prior_mean_error
    page = (tmp_path / f"{name}.html").read_text()
    assert "Total variation" in page and "Fitted Gaussian" in page
    assert ("Filtered back-projection" in page) == (script == "shepp_logan")
    if script == "inclusions":
        assert (tmp_path / "inclusions-two-discs.html").exists()
        assert (tmp_path / "locality.png").exists()


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_noise_includes_the_discretization_error(script, request):
    for experiment in load_experiments(script, request, quick=False)[0].values():
        fields, readings = experiment.simulate_readings(8, 0)
        problem = experiment.problem
        y = experiment.simulate_measurements(readings, 0)
        scores = problem.noise.normal_scores(y.double(), problem.predict(fields).double())
        assert 0.95 < scores.square().mean().sqrt() < 1.05


@pytest.mark.parametrize("script", SCRIPTS)
def test_shipped_weights_are_small_and_fit_their_experiment(script, request):
    for experiment in load_experiments(script, request, quick=False)[0].values():
        if not experiment.has_shipped_weights:
            continue
        method = gi.load(weights_path := experiment.get_weights_path(ROOT / "data"))
        assert weights_path.stat().st_size <= 5e6
        assert method.shape == experiment.full_model.input_shape
        assert isinstance(method, gi.TrainedPrior) == (experiment.route == 1)


def test_all_shipped_weights_fit_in_30_megabytes():
    assert (
        sum(weights_path.stat().st_size for weights_path in (ROOT / "data").glob("*.safetensors"))
        <= 30e6
    )


def test_the_digit_splits_are_disjoint(mnist_path):
    experiment = importlib.import_module("digits_conduction").make_experiments(False, mnist_path)
    digits = experiment["digits-conduction"]
    all_digits = torch.cat(
        [digits.generate_examples(), *(digits.generate_fields(200, seed=seed) for seed in range(3))]
    )
    assert len(all_digits.flatten(1).unique(dim=0)) == len(all_digits)


def test_the_benchmark_fills_its_row_from_separate_runs(tmp_path, capsys):
    main = importlib.import_module("full_size").main
    shared_arguments = ["rectangles-amortized", "--quick", "--minutes", "0.05", "--width", "8"]
    shared_arguments += [f"--{name}={tmp_path / name}" for name in ("weights", "results", "cache")]
    main(["train,floor,baselines", *shared_arguments, "--cases", "4"])
    for first_case in ("0", "2", "2"):
        main(["ours", *shared_arguments, "--cases", "2", "--first", first_case])
    main(["table", *shared_arguments])
    cells = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    posterior_error, variation_error, gaussian_error, floor_error = (
        float(cell.split()[0]) for cell in cells[3:7]
    )
    assert cells[2] == "4" and all(cells)
    assert (
        floor_error < min(posterior_error, gaussian_error)
        and max(posterior_error, gaussian_error) < variation_error
    )
