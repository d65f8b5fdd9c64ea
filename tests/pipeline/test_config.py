import sys

import numpy as np
import pytest
import torch

import forward_models as fm
import ganinverse as gi
from ganinverse.cli import BAD_INPUT, main
from ganinverse.pipeline.build import load_config

MODEL_LINE = 'name = "HeatConduction"'


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[noise]", "[nois]", "Did you mean 'noise'"),
        ("std =", "sdt =", "[noise]: unknown key 'sdt'. Did you mean 'std'"),
        ("steps =", "Steps =", "Did you mean 'steps'"),
        ("draws =", "drawz =", "Did you mean 'draws'"),
        (MODEL_LINE, 'nme = "HeatConduction"', "Did you mean 'name'"),
        (MODEL_LINE, MODEL_LINE + "\nsorce = 1", "Did you mean 'source'"),
        (MODEL_LINE, 'name = "heatconduction"', "Did you mean 'HeatConduction'"),
        (MODEL_LINE, MODEL_LINE + "\nboundaries = {lft = {flux = 0}}", "Did you mean 'left'"),
        (MODEL_LINE, 'name = "BackwardHeat"', "diffusivity"),
        (MODEL_LINE, MODEL_LINE + "\nlength = 0.5", "[model]"),
        (MODEL_LINE, 'name = "absent:model"', "ModuleNotFoundError"),
        ('"mcmc"', '"MCMC"', "Did you mean 'mcmc'"),
        ('origin = "upper"', "", 'origin = "upper"'),
        ("scale = 0.001", "values = [0, 5]", "positive conductivity"),
        ("scale = 0.001", 'scale = "0.001"', "scale must be a number"),
        ("0.003", "0,003", "line 12"),
        ("0.003", "-1", "[noise]: std must be above zero"),
        ("chains = 2", "seed = 1", "belongs at the top"),
        (MODEL_LINE, MODEL_LINE + "\nboundaries = {left = 3}", "left must be a table"),
        ('"scans"', '"scan"', "[examples]"),
        ('"sensors.csv"', '"truth.tif"\ntable = false\nkey = "a"', "[measurement]"),
        ("chains = 2", "chains = 0", "[sample]: chains"),
        ("chains = 2", "tempering = true", "[sample]: tempering"),
        ("chains = 2", "[calibrate]\ndraws = 1", "[calibrate]: draws"),
        ("chains = 2", '[report]\nexports = ["vkt"]', "Did you mean 'vtk'"),
        ("chains = 2", '[report]\ntruth = "sensors.csv"', "[report]"),
        ("chains = 2", "[report]\nlength = 1", "must be text"),
        ("steps = 4", "steps = 4.5", "[train]: steps must be an integer, not 4.5."),
        ("steps = 4", "gaps = 0.1", "[train]: unknown key 'gaps'"),
        ("steps = 4", 'objective = "variationl"', "Did you mean 'variational'"),
        ("chains = 2", 'backend = "pyro"', "[sample]: unknown key 'backend'"),
        ("chains = 2", 'generator_error = "on"', 'must be true or false or "sampled", not'),
        ("scale = 0.001", 'values = [1, "10"]', "values must be a list in brackets (each item a"),
        (MODEL_LINE, MODEL_LINE + "\nsource = true", "[model]: source must be a number or"),
        (
            MODEL_LINE,
            'name = "Radon"\nangles_deg = {step = 3}',
            "angles_deg: the key count is missing",
        ),
        ("std =", 'name = "StudentNoise"\nscale =', "Did you mean 'StudentTNoise'"),
    ],
)
def test_invalid_config_is_reported_before_training(
    write_config, capsys, monkeypatch, old, new, message
):
    monkeypatch.delattr("ganinverse.priors.generator_training.train_model")
    assert main(["run", str(write_config((old, new)))]) == BAD_INPUT
    assert message in capsys.readouterr().err


def test_template_is_valid_with_every_option_enabled(write_config, tmp_path, capsys):
    path = write_config()
    assert main(["init", str(tmp_path)]) == BAD_INPUT
    assert "--overwrite" in capsys.readouterr().err
    assert main(["init", str(tmp_path), "--overwrite"]) == 0
    (tmp_path / "scans").rename(tmp_path / "fields")
    assert load_config(path).train_options == {"minutes": 5}
    lines = [
        line[2:]
        if line.split()[2:3] == ["="] and line.split()[1] not in ("scale", "offset", "key")
        else line
        for line in path.read_text().replace('","', '"."').splitlines()
    ]
    path.write_text("\n".join(lines), encoding="utf-8-sig")
    config = load_config(path)
    assert isinstance(config.problem.noise, gi.UnknownLevel)
    assert config.examples.fields.aminmax() == pytest.approx((1, 10))


def test_boundaries_and_sensors_follow_the_origin(write_config):
    boundaries_line = (
        "\nboundaries = {top = {temperature = 3}, left = {convective = 2, ambient = 1}}"
    )
    config = load_config(write_config((MODEL_LINE, MODEL_LINE + boundaries_line)))
    field = config.examples.fields[:1]
    points = config.problem.model.sensors
    boundaries = {"top": fm.FixedTemperature(3), "left": fm.Convective(2, 1)}
    expected_model = fm.HeatConduction((9, 11), sensors=points, boundaries=boundaries)
    assert torch.allclose(config.problem.predict(field), expected_model(field.flip(1)))


def test_ct_from_a_simulated_sinogram(write_config, tmp_path, capsys):
    scanner_lines = 'name = "Radon"\nangles_deg = {step = 45, count = 4}'
    path = write_config((MODEL_LINE, scanner_lines), ("sensors.csv", "y.csv"))
    options = ["--field", str(tmp_path / "truth.tif"), "--out", str(tmp_path / "y.csv")]
    assert main(["simulate", str(path), *options]) == 0
    assert main(["simulate", str(path), *options]) == BAD_INPUT
    assert "pass --overwrite" in capsys.readouterr().err
    truth = torch.tensor(gi.read_array(tmp_path / "truth.tif") / 1000)
    noise_free = fm.Radon((9, 11), angles_deg=[0, 45, 90, 135])(truth[None])
    assert (load_config(path).measurements - noise_free).std() == pytest.approx(0.003, rel=0.3)


@pytest.mark.parametrize(
    ("code", "keys"),
    [
        ("def model(fields: NotImported, gain):\n    return gain * fields", ""),
        ("def model(field, gain):\n    return gain * field.copy()", "numpy = true\n"),
    ],
)
def test_user_function_is_interpolated_at_the_sensors(
    write_config, tmp_path, monkeypatch, code, keys
):
    monkeypatch.setattr(sys, "path", list(sys.path))
    name = f"user_{len(keys)}"
    (tmp_path / f"{name}.py").write_text(code)
    model_keys = f'name = "{name}:model"\n{keys}[model.arguments]\ngain = 2'
    config = load_config(
        write_config((MODEL_LINE, model_keys), ("draws = 6\nwarmup = 4\nchains = 2", ""))
    )
    y = np.linspace(1, 0, 9)[:, None] * np.ones(11)
    heights = config.problem.model.sensors[:, 1]
    assert torch.allclose(config.problem.predict(torch.tensor(y[None]))[0], 2 * heights)
    with pytest.raises(ValueError, match="Did you mean 'gain'"):
        load_config(write_config((MODEL_LINE, model_keys.replace("gain", "gian"))))


def test_unbatched_function_requires_the_numpy_key(write_config, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "user_sum.py").write_text(
        "def model(field):\n    return field.cumsum(0) - field.mean()"
    )
    with pytest.raises(ValueError, match="numpy = true"):
        load_config(write_config((MODEL_LINE, 'name = "user_sum:model"')))
