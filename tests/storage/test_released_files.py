"""Files of each released format must open, whole, for good.

If `test_todays_files_have_the_latest_format` fails, the format has changed: raise its version, add
a migration, and run this file as a script to write the files that the version's directory lacks.
"""

import json
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

import forward_models as fm
import ganinverse as gi
from ganinverse.networks.texture import TextureGenerator
from ganinverse.storage.archive import FORMAT_VERSION
from ganinverse.storage.decoding import Decoder
from ganinverse.storage.schema import SCHEMAS_BY_TAG, register_type
from ganinverse.storage.serialization import encode_value

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DIRECTORY = Path(__file__).parent
LATEST = DIRECTORY / f"version-{FORMAT_VERSION}"
SHAPE = (6, 9)
#: Keys that only a sampler with more components than these small ones has.
OPTIONAL_KEYS = {"validation_factor"}


def make_saved_objects():
    fields = gi.fields.inclusions(60, SHAPE, radius=(0.2, 0.4), seed=0)
    vectors, options = fields[:, 3, 3:6], {"steps": 3, "seed": 0, "device": "cpu"}
    sensors = [(0.3, 0.4), (0.7, 0.5), (0.5, 0.8)]
    fine, coarse = (fm.HeatConduction(shape, sensors=sensors) for shape in (SHAPE, (4, 4)))
    problem = gi.InverseProblem(fine, gi.UnknownLevel(gi.StudentTNoise(0.1), within=2))
    walls = fm.HeatConduction(SHAPE, boundaries={"left": fm.Flux(1.0)})
    gridded = gi.InverseProblem(walls, gi.GaussianNoise(std=0.1))
    gaussian = gi.GaussianPrior.fit(fields[:6], transform="log")
    sampler = gi.train_amortized(fields, problem=gridded, width=2, gaps=0.1, **options)
    sampler.record.bfloat16 = False  # Not every processor has it.
    y = problem.simulate(fields[0], seed=0)
    linear = gi.InverseProblem(lambda x: 1.0 * x, gi.GaussianNoise(std=0.1))
    diffusion = gi.train_prior(vectors, objective="diffusion", width=1, **options)
    return {
        "gaussian": gaussian,
        "prior": gi.train_prior(fields, width=2, latent_dim=3, **options),
        "vector-prior": gi.train_prior(vectors, width=1, **options),
        "sampler": sampler,
        "vector-sampler": gi.train_amortized(
            vectors, measurements=vectors.cumsum(1), width=2, **options
        ),
        "surrogate": gi.train_surrogate(
            vectors[:20], fields[:20, 2], gridded=True, width=4, **options
        ),
        "corrected": gi.train_discrepancy(fields, coarse=coarse, fine=fine, **options),
        "posterior": gi.sample_posterior(problem, gaussian, y, draws=5, warmup=5, chains=2, seed=0),
        "calibration": gi.calibrate(sampler, gridded, fields[:4], draws=5, seed=0),
        **make_noise_samplers(fields, options),
        "laplace-posterior": gi.laplace_posterior(
            linear, gi.GaussianPrior.fit(vectors), vectors[0], draws=5, seed=0
        ),
        "latent-prior": gi.LatentPrior(make_generator(), 2),
        "variational-prior": gi.train_prior(
            fields, objective="variational", width=1, latent_dim=2, **options
        ),
        "texture-prior": make_texture_prior(fields, options),
        "diffusion-prior": gi.train_prior(fields, objective="diffusion", width=1, **options),
        "vector-diffusion-prior": diffusion,
        "diffusion-posterior": gi.sample_posterior(
            linear, diffusion, vectors[0], draws=5, budget=100, seed=0
        ),
    }


def make_texture_prior(fields, options):
    """A grid that is large enough to select this generator would give a file of a megabyte."""
    prior = gi.train_prior(fields, width=1, latent_dim=2, **options)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        prior.generator = TextureGenerator(SHAPE, 2, 1).requires_grad_(False)
    prior.latent_dim = prior.generator.latent_dim
    return prior


def make_generator():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return torch.nn.Linear(2, 3)


def make_noise_samplers(fields, options):
    """A small sampler for each noise model, with as many different forward models as possible."""
    fields, shape = fields[:, :4, :5], (4, 5)
    gaussian, angles, points = gi.GaussianNoise(0.1), [0.0, 60.0, 120.0], [(0.3, 0.4), (0.7, 0.5)]
    walls = {"left": fm.Convective(2.0), "right": fm.FixedTemperature(1.0)}
    fine, coarse = (
        fm.HeatConduction(size, sensors=points, boundaries=walls) for size in (shape, (3, 3))
    )
    heat = fm.BackwardHeat(shape, diffusivity=0.1)
    problems = {
        "poisson": (
            fm.Radon(shape, angles_deg=angles),
            gi.PoissonNoise(50, attenuation=0.05, dark=1),
        ),
        "student": (
            fm.Masked(heat, torch.arange(20).view(shape) % 5 == 1),
            gi.StudentTNoise(0.1, df=5),
        ),
        "unknown-level": (
            fm.Sensors(heat, points),
            gi.UnknownLevel(gi.GaussianNoise(covariance=[[0.2, 0.1], [0.1, 0.2]]), within=2),
        ),
        "model-error": (
            gi.train_discrepancy(fields, coarse=coarse, fine=fine, **options),
            gaussian,
        ),
    }
    samplers = {
        f"{name}-sampler": gi.train_amortized(
            fields, problem=gi.InverseProblem(*problem), width=1, **options
        )
        for name, problem in problems.items()
    }
    parameters = torch.randn(400, 1, generator=torch.Generator().manual_seed(0))
    samplers["heavy-tail-sampler"] = gi.train_amortized(
        parameters, measurements=(3 * parameters).exp(), width=1, **options
    )
    return samplers


def compute_outputs(saved_object):
    if isinstance(saved_object, gi.Posterior):
        details = (
            torch.tensor(saved_object.evidence or [saved_object.diagnostics.converged])
            if saved_object.latent is None
            else saved_object.latent
        )
        parts = (
            saved_object.samples,
            saved_object.std,
            details,
            saved_object.diagnostics.fit.residual,
        )
    elif isinstance(saved_object, gi.Calibration):
        parts = saved_object.coverage_curve, saved_object.baseline.rank_histogram
    elif isinstance(saved_object, gi.AmortizedSampler):
        has_counts = saved_object.problem is not None and isinstance(
            saved_object.problem.noise, gi.PoissonNoise
        )
        y = torch.full(saved_object.output_shape, 30.0 if has_counts else 0.5)
        parts = [saved_object.sample(y, draws=3, refine=False, seed=0).samples]
        if (
            saved_object.problem is not None
            and len(saved_object.shape) == 2
            and saved_object.shape != SHAPE
        ):
            parts += [saved_object.problem.simulate(torch.full(saved_object.shape, 2.0), seed=0)]
    elif isinstance(saved_object, gi.Surrogate):
        parts = [saved_object.sample([[1.0, 1.0, 1.0]], draws=3, seed=0)]
    elif isinstance(saved_object, gi.CorrectedModel):
        parts = saved_object(torch.full((1, *SHAPE), 2.0)), saved_object.error_factor
    else:
        parts = [saved_object(torch.linspace(-1, 1, saved_object.latent_dim)[None])]
    return torch.cat([part.flatten().double() for part in parts]).numpy()


def read_saved_keys(path):
    """Each class in a file, with the names of what is saved of it."""
    entries = set()

    def record_node(node):
        if "type" in node:
            names = [*node.get("parts", ()), *node.get("arguments", ())]
            names += [f"weights.{name}" for name, _ in node.get("weights", {}).get("dict", ())]
            entries.add((node["type"], frozenset(names)))
        return node

    with safe_open(path, "pt") as file:
        json.loads(file.metadata()["tree"], object_hook=record_node)
    return entries


@pytest.mark.parametrize(
    "path",
    sorted(DIRECTORY.glob("version-*/*.safetensors")),
    ids=lambda p: f"{p.parent.name}/{p.stem}",
)
def test_a_released_file_behaves_as_when_it_was_saved(path):
    expected = np.load(path.parent / "behaviour.npz")[path.stem]
    code = {"generator": torch.nn.Linear(2, 3)} if path.stem == "latent-prior" else {}
    assert compute_outputs(gi.load(path, device="cpu", **code)) == pytest.approx(
        expected, rel=1e-3, abs=1e-5
    )


def test_todays_files_have_the_latest_format(tmp_path):
    for name, saved_object in make_saved_objects().items():
        assert read_saved_keys(saved_object.save(tmp_path / name)) == read_saved_keys(
            LATEST / f"{name}.safetensors"
        )


def test_the_schema_declares_exactly_the_released_tags_and_keys():
    assert gi.load  # Importing it registers every class.
    released_keys = defaultdict(set)
    for path in LATEST.glob("*.safetensors"):
        for tag, names in read_saved_keys(path):
            released_keys[tag] |= {name for name in names if "." not in name}
    for tag, schema in SCHEMAS_BY_TAG.items():
        if schema.attributes is not None:
            assert released_keys[tag] == schema.attributes.keys() - OPTIONAL_KEYS, tag


def test_a_renamed_attribute_keeps_its_key():
    @register_type("Sample", "unit", share="fraction")
    @dataclass
    class Renamed:
        unit: str
        fraction: float

    try:
        tree = encode_value(Renamed("m", 0.5), "", {})
        assert tree == {"type": "Sample", "parts": {"unit": "m", "share": 0.5}}
        assert Decoder(None, None)(tree) == Renamed("m", 0.5)
    finally:
        del SCHEMAS_BY_TAG["Sample"]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    LATEST.mkdir(exist_ok=True)
    outputs = dict(np.load(file)) if (file := LATEST / "behaviour.npz").exists() else {}
    for name, saved_object in make_saved_objects().items():
        if name not in outputs:
            saved_object.save(LATEST / f"{name}.safetensors")
            outputs[name] = compute_outputs(saved_object)
    np.savez(file, **outputs)
