import numpy as np
import pytest
import tifffile
import torch

import forward_models as fm
import ganinverse as gi

CONFIG = """
route = "{route}"
[examples]
path = "scans"
origin = "upper"
scale = 0.001
[measurement]
path = "sensors.csv"
[model]
name = "HeatConduction"
[noise]
std = 0.003
[train]
steps = 4
width = 4
[sample]
draws = 6
"""


@pytest.fixture
def write_config(tmp_path):
    """A function that writes 16-bit scans, a sensor table and a config, and returns its path.

    The inclusion that was measured lies at x = 0.25, y = 0.75.
    """

    def write_files(*replacements, route="mcmc", shape=(9, 11), example_count=60):
        (tmp_path / "scans").mkdir(exist_ok=True)
        fields = gi.fields.inclusions(example_count, shape, radius=(0.15, 0.3), seed=0)
        for index, field in enumerate(fields.numpy()):
            tifffile.imwrite(tmp_path / f"scans/{index}.TIF", (1000 * field).astype(np.uint16))
        y, x = np.meshgrid(*(np.linspace(0, 1, n) for n in shape), indexing="ij")
        truth = 1 + 5.0 * (np.hypot(x - 0.25, y - 0.75) < 0.2)
        tifffile.imwrite(tmp_path / "truth.tif", (1000 * truth[::-1]).astype(np.uint16))
        points = torch.cartesian_prod(*[torch.linspace(0.1, 0.9, 7).double()] * 2)
        model = fm.HeatConduction(shape, sensors=points)
        values = gi.InverseProblem(model, gi.GaussianNoise(std=0.003)).simulate(truth, seed=0)
        table = np.c_[points, values]
        np.savetxt(tmp_path / "sensors.csv", table, delimiter=",", header="x,y,T", comments="")
        text = CONFIG.format(route=route) + "warmup = 4\nchains = 2\n" * (route == "mcmc")
        for old, new in replacements:
            assert old in text
            text = text.replace(old, new)
        (tmp_path / "problem.toml").write_text(text)
        return tmp_path / "problem.toml"

    return write_files
