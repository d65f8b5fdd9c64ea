import json
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from scipy.spatial import Delaunay
from torch import nn

import forward_models as fm
import ganinverse as gi
from ganinverse.posterior import draws as draws_module
from ganinverse.storage import archive
from ganinverse.storage.decoding import Decoder
from ganinverse.storage.serialization import encode_value

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SHAPE = (10, 12)
FIELDS = gi.fields.inclusions(80, SHAPE, seed=0)
NOISE = gi.GaussianNoise(std=0.05)
POINTS = np.random.default_rng(0).uniform(0.1, 0.9, (20, 2))
NODES = np.vstack([[(0, 0), (0, 1), (1, 0), (1, 1)], POINTS])
MODELS = {
    "conduction": lambda: fm.HeatConduction(
        SHAPE, source=np.ones(SHAPE), boundaries={"left": fm.Convective(np.float32(2), 1.0)}
    ),
    "sensors": lambda: fm.Sensors(fm.BackwardHeat(SHAPE, diffusivity=0.1), POINTS),
    "masked CT": lambda: fm.Masked(
        fm.Radon(SHAPE, angles_deg=range(0, 180, 30)), torch.arange(96).view(6, 16) % 5 > 0
    ),
    "mesh": lambda: fm.MeshConduction(
        (NODES, Delaunay(NODES).simplices),
        SHAPE,
        tags={"left": lambda x, y: x < 1e-9},
        boundaries={"left": fm.Flux(1.0)},
    ),
}


def save_and_load(saved_object, directory, **keywords):
    return gi.load(saved_object.save(directory / "saved.safetensors", overwrite=True), **keywords)


def train_sampler(model, noise=NOISE, **options):
    problem = gi.InverseProblem(model, noise, input_shape=SHAPE)
    sampler = gi.train_amortized(FIELDS, problem=problem, steps=3, width=4, seed=0, **options)
    return sampler, problem.simulate(FIELDS[0], seed=0)


@pytest.fixture(scope="module")
def prior():
    return gi.train_prior(FIELDS, steps=3, width=4, latent_dim=4, seed=0)


@pytest.fixture(scope="module")
def posterior():
    prior = gi.GaussianPrior(np.zeros((3, 4)), 1.0)
    problem = gi.InverseProblem(lambda x: x.flatten(1)[:, :5], gi.UnknownLevel(NOISE, within=2))
    return gi.sample_posterior(problem, prior, np.ones(5), draws=40, chains=4, warmup=20, seed=0)


def test_a_loaded_prior_gives_the_same_posterior(prior, tmp_path):
    state = torch.get_rng_state()
    loaded = save_and_load(prior, tmp_path)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(loaded.sample(5, seed=1), prior.sample(5, seed=1))
    problem = gi.InverseProblem(fm.BackwardHeat(SHAPE, diffusivity=0.1), NOISE)
    y = problem.simulate(FIELDS[0], seed=0)
    original, restored = (
        gi.laplace_posterior(problem, p, y, draws=8, seed=0) for p in (prior, loaded)
    )
    assert torch.equal(original.samples, restored.samples)
    assert loaded.record == prior.record


@pytest.mark.parametrize("kind", ["vector", "log-Gaussian"])
def test_other_priors(kind, tmp_path):
    vectors = FIELDS[:, 5].double()
    original = (
        gi.train_prior(vectors, steps=2, width=2, seed=0)
        if kind == "vector"
        else gi.GaussianPrior.fit(vectors, transform="log")
    )
    assert torch.equal(
        save_and_load(original, tmp_path).sample(3, seed=0), original.sample(3, seed=0)
    )


def test_a_users_generator_gets_its_weights_back(tmp_path):
    original, fresh = gi.LatentPrior(nn.Linear(2, 3), 2), nn.Linear(2, 3)
    before = fresh.weight.clone()
    loaded = save_and_load(original, tmp_path, generator=fresh)
    assert torch.equal(loaded.sample(3, seed=0), original.sample(3, seed=0))
    assert torch.equal(fresh.weight, before)
    with pytest.raises(ValueError, match=r"Linear.*generator=\.\.\."):
        save_and_load(original, tmp_path)
    with pytest.raises(ValueError, match="do not fit"):
        save_and_load(original, tmp_path, generator=nn.Linear(2, 4))


@pytest.mark.parametrize("name", MODELS)
def test_a_sampler_brings_its_built_in_model(name, tmp_path):
    sampler, y = train_sampler(MODELS[name](), gaps=0.2)
    y.view(-1)[1] = np.nan
    original, restored = (
        s.sample(y, draws=6, seed=0) for s in (sampler, save_and_load(sampler, tmp_path))
    )
    assert torch.equal(original.samples, restored.samples)
    assert torch.equal(original.diagnostics.fit.predicted, restored.diagnostics.fit.predicted)
    assert original.layout.extent == restored.layout.extent


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(4, 2, 3, 3), (4, 1, 3, 3), (1, 4, 3, 3), (4, 3, 1, 1)])
def test_a_tensor_keeps_its_order_in_memory(shape, order):
    tensor, tensors = torch.empty(shape, memory_format=order).fill_(1), {}
    tree = encode_value(tensor, "weight", tensors)
    decoder = Decoder(lambda name: tensors[name].flatten().view(shape), None)
    assert decoder(tree).stride() == tensor.stride()


def test_a_model_keeps_the_arguments_that_it_was_made_with(tmp_path):
    points = POINTS.copy()
    sampler, _ = train_sampler(fm.HeatConduction(SHAPE, sensors=points))
    points[:] = 0.5
    model = save_and_load(sampler, tmp_path).problem.model
    assert torch.equal(model(FIELDS[:2]), sampler.problem.model(FIELDS[:2]))


def test_a_sampler_with_a_users_model_draws_without_it_and_says_so(tmp_path):
    def blur_fields(fields):
        return (fields + fields.roll(1, 1)) / 20

    sampler, y = train_sampler(blur_fields, gi.PoissonNoise(1000))
    expected = sampler.sample(y, draws=6, seed=0)
    bare = save_and_load(sampler, tmp_path).sample(y, draws=6, seed=0)
    assert torch.equal(bare.samples, expected.samples)
    assert any("model=" in text for text in bare.diagnostics.warnings)
    content = save_and_load(sampler, tmp_path, model=blur_fields).sample(y, draws=6, seed=0)
    assert content.diagnostics.fit.misfit == expected.diagnostics.fit.misfit
    with pytest.raises(ValueError, match="computes other values"):
        save_and_load(sampler, tmp_path, model=lambda fields: 1.01 * blur_fields(fields))


def test_a_network_that_calls_a_users_model_is_not_loaded_without_it(tmp_path):
    model = fm.Masked(lambda x: 2 * x, torch.rand(SHAPE) < 0.7, input_shape=SHAPE)
    sampler, y = train_sampler(model)
    with pytest.raises(ValueError, match=r"model=\.\.\."):
        save_and_load(sampler, tmp_path)
    loaded = save_and_load(sampler, tmp_path, model=model)
    assert torch.equal(*(s.sample(y, draws=4, seed=0).samples for s in (sampler, loaded)))


def test_a_posterior_comes_back_whole(posterior, tmp_path):
    loaded = save_and_load(posterior, tmp_path)
    for name in ("samples", "mean", "std", "latent", "map", "noise_level", "measurement"):
        assert torch.equal(getattr(loaded, name), getattr(posterior, name))
    assert torch.equal(loaded.diagnostics.chains.rhat, posterior.diagnostics.chains.rhat)
    assert loaded.diagnostics.warnings == posterior.diagnostics.warnings
    assert loaded.settings == posterior.settings
    assert torch.equal(load_file(tmp_path / "saved.safetensors")["draws.samples"], loaded.samples)


def test_many_draws_stay_in_their_file_even_if_it_is_replaced(posterior, tmp_path, monkeypatch):
    monkeypatch.setattr(draws_module, "MAX_STORED_VALUES", 10)
    monkeypatch.setattr(archive, "get_chunk_size", lambda size: 7)
    loaded = save_and_load(posterior, tmp_path)
    assert max(map(len, loaded.draws.iterate_chunks())) == 7
    loaded.save(tmp_path / "saved.safetensors", overwrite=True)
    assert torch.equal(loaded.samples, posterior.samples)


def test_pitfall_20_scalings_move_with_the_network(prior, tmp_path):
    sampler, y = train_sampler(MODELS["conduction"]())
    for saved_object in (prior, sampler):
        moved = save_and_load(saved_object, tmp_path, device="meta")
        assert {tensor.device.type for tensor in moved.state_dict().values()} == {"meta"}
    wide = save_and_load(prior, tmp_path).to(torch.float64)
    assert wide.sample(3, seed=0).dtype == torch.float64
    assert torch.allclose(wide.sample(3, seed=0).float(), prior.sample(3, seed=0), atol=1e-4)
    draws = save_and_load(sampler, tmp_path).to(torch.float64).sample(y, draws=400, seed=0)
    expected = sampler.sample(y, draws=400, seed=0)
    assert draws.mean.dtype == torch.float64
    assert ((draws.mean - expected.mean).abs() <= 0.5 * expected.std + 1e-3).all()


def test_pitfall_20_a_file_from_a_gpu_opens_on_a_cpu(prior, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    path = prior.save(tmp_path / "prior.safetensors")
    monkeypatch.undo()
    replace_content(path, lambda data: data.replace(b'\\"cpu\\"', b'\\"xpu\\"'))
    assert b"xpu" in path.read_bytes()
    assert torch.equal(gi.load(path, device="cpu").sample(2, seed=0), prior.sample(2, seed=0))


def test_pitfall_21_numpy_scalars_and_paths_are_stored_as_plain_values():
    config = {"rate": np.float32(0.5), "steps": np.int64(3), "out": Path("a"), 2: float("inf")}
    tree = json.loads(json.dumps(encode_value(config, "", {}), allow_nan=False))
    assert Decoder(None, None)(tree) == {"rate": 0.5, "steps": 3, "out": "a", 2: float("inf")}


def replace_content(path, change):
    data = change(path.read_bytes()[:-4])
    path.write_bytes(data + zlib.crc32(data).to_bytes(4, "little"))


def test_bad_files_get_clear_errors(prior, tmp_path):
    path = prior.save(tmp_path / "prior.safetensors")
    content = path.read_bytes()
    for length in (0, 5, 300, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="truncated"):
            gi.load(path)
    path.write_bytes(content[:-50] + bytes([content[-50] ^ 1]) + content[-49:])
    with pytest.raises(ValueError, match="damaged"):
        gi.load(path)
    path.write_bytes(content.replace(b'"format_version": "2"', b'"format_version": "3"'))
    with pytest.raises(ValueError, match=r"newer.*Upgrade"):
        gi.load(path)
    save_file({"weights": torch.ones(2)}, path)
    with pytest.raises(ValueError, match="did not save it"):
        gi.load(path)
    torch.save(prior.state_dict(), path)
    with pytest.raises(ValueError, match="not a file that ganinverse saved"):
        gi.load(path)
    with pytest.raises(FileNotFoundError):
        gi.load(tmp_path / "absent")


def test_a_file_is_not_replaced_unasked_nor_by_a_failed_write(
    prior, posterior, tmp_path, monkeypatch
):
    path = prior.save(tmp_path / "result.safetensors")
    before = path.read_bytes()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        posterior.save(path)

    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        posterior.save(path, overwrite=True)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]
    with safe_open(path, "pt") as file:
        assert file.metadata()["kind"] == "TrainedPrior"


def test_a_large_loaded_posterior_does_not_block_its_file_on_windows(
    posterior, tmp_path, monkeypatch
):
    opened_files, open_path, replace = [], Path.open, os.replace

    def record_open(path, *arguments, **keywords):
        opened_files.append(open_path(path, *arguments, **keywords))
        return opened_files[-1]

    def replace_unless_open(source, destination):
        if any(not file.closed and Path(file.name) == destination for file in opened_files):
            raise PermissionError(13, "Access is denied")
        replace(source, destination)

    monkeypatch.setattr(draws_module, "MAX_STORED_VALUES", 10)
    monkeypatch.setattr(Path, "open", record_open)
    monkeypatch.setattr(os, "replace", replace_unless_open)
    first = save_and_load(posterior, tmp_path)
    second = save_and_load(first, tmp_path)
    gi.GaussianPrior(np.zeros(2), 1.0).save(tmp_path / "saved.safetensors", overwrite=True)
    assert torch.equal(first.samples, posterior.samples)
    assert torch.equal(second.samples, posterior.samples)
    assert [path.name for path in tmp_path.iterdir()] == ["saved.safetensors"]
