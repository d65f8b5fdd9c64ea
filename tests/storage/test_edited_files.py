"""A saved file whose header was edited, with a checksum that matches again."""

import copy
import json
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import forward_models as fm
import ganinverse as gi

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

RELEASED = Path(__file__).parent / "version-1"
DATA = Path(__file__).parents[2] / "data"


def read_header(path):
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:-4]


def write_metadata(source, destination, **metadata):
    """Copy `source` with these entries of its metadata replaced, or removed if None."""
    header, tensor_bytes = read_header(source)
    merged = header["__metadata__"] | metadata
    header["__metadata__"] = {key: value for key, value in merged.items() if value is not None}
    text = json.dumps(header).encode()
    content = len(text).to_bytes(8, "little") + text + tensor_bytes
    destination.write_bytes(content + zlib.crc32(content).to_bytes(4, "little"))
    return destination


def read_json(path, key="tree"):
    return json.loads(read_header(path)[0]["__metadata__"][key])


def get_members(tree, names):
    """The parts or arguments of the object that the attribute `names` lead to."""
    members = tree.get("parts") or tree["arguments"]
    return get_members(members[names[0]], names[1:]) if names else members


def write_edited_file(stem, attribute_path, value, directory):
    """A copy of a released file with one attribute replaced, or removed if `value` is Ellipsis."""
    source, (*owners, name) = RELEASED / f"{stem}.safetensors", attribute_path.split(".")
    members = get_members(tree := read_json(source), owners)
    members[name] = value
    if value is ...:
        del members[name]
    return write_metadata(source, directory / "edited.safetensors", tree=json.dumps(tree))


class AllocationRecorder(TorchFunctionMode):
    max_value_count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.max_value_count = max(self.max_value_count, result.numel())
        return result


HEAT_MODEL = {
    "type": "forward_models.BackwardHeat",
    "arguments": {"shape": {"tuple": [6, 9]}, "diffusivity": 0.1},
    "weights": {"dict": []},
}
MESH_MODEL = HEAT_MODEL | {"type": "forward_models.MeshConduction", "arguments": {"mesh": "a.msh"}}
EDITS = [
    ("prior", "generator.width", 10**5),
    ("prior", "generator.width", 1500),
    ("prior", "generator.latent_dim", 10**7),
    ("prior", "generator.shape", {"tuple": [10**5, 10**5]}),
    ("prior", "latent_dim", 10**10),
    ("prior", "latent_dim", 4),
    ("prior", "scaling", None),
    ("prior", "scaling.low", ...),
    ("prior", "record", ...),
    ("prior", "record.steps", "many"),
    ("prior", "record.unknown_field", 1),
    ("prior", "example_directions", {"tensor": "absent"}),
    ("prior", "example_directions", {"tensor": "scaling.low"}),
    ("prior", "error", {"type": "Absent", "parts": {}}),
    ("prior", "decode", HEAT_MODEL),
    ("prior", "__class__", 1),
    ("prior", "_forward_hooks", {"dict": [[0, HEAT_MODEL]]}),
    ("prior", "method", {"yours": "model", "name": "x"}),
    ("gaussian", "shape", {"tuple": [9, 7]}),
    ("gaussian", "factor", {"tensor": "factor", "memory": [5, 0]}),
    ("sampler", "finish_loading", HEAT_MODEL),
    ("sampler", "layout", 3),
    ("sampler", "output_shape", {"tuple": [10**9]}),
    ("sampler", "problem.model.shape", {"tuple": [1025, 1025]}),
    ("sampler", "problem.model.shape", {"tuple": [7, 9]}),
    ("sampler", "problem.noise", HEAT_MODEL | {"type": "GaussianNoise", "arguments": {"std": 1}}),
    ("sampler", "problem.model", MESH_MODEL),
    ("vector-sampler", "generator.outputs", 10**7),
    ("surrogate", "networks.sizes.depth", 10**9),
    ("surrogate", "networks.sizes.features", 10**8),
    ("corrected", "coarse.model.shape", {"tuple": [1000, 1000]}),
    ("posterior", "draws.count", 10**12),
    ("posterior", "draws.samples", ...),
    ("posterior", "diagnostics.fit.acceptable", "no"),
    ("calibration", "levels", [0.5]),
]  # fmt: skip


@pytest.mark.parametrize(("stem", "attribute_path", "value"), EDITS)
def test_an_edit_is_refused_in_bounded_memory(stem, attribute_path, value, tmp_path):
    gi.load(RELEASED / f"{stem}.safetensors", device="cpu")  # Imports are not to be counted.
    path = write_edited_file(stem, attribute_path, value, tmp_path)
    tracemalloc.start()
    try:
        with AllocationRecorder() as recorder, pytest.raises(ValueError, match=r"edited\.safe"):
            gi.load(path, device="cpu")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert recorder.max_value_count < 10**6 and peak_bytes < 2 * 10**7


@pytest.mark.parametrize("form", ["parts", "arguments"])
def test_a_function_that_a_file_names_is_not_called(form, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(fm, "check_gradient", lambda **arguments: calls.append(arguments))
    node = {"type": "forward_models.check_gradient", form: {"model": 1}, "weights": {"dict": []}}
    with pytest.raises(ValueError, match=r"check_gradient.*unknown"):
        gi.load(write_edited_file("sampler", "problem.model", node, tmp_path))
    assert not calls


@pytest.mark.parametrize(
    ("key", "text", "cause"),
    [
        ("tree", "[" * 200_000 + "]" * 200_000, "nested"),
        ("tree", "[" * 500 + "]" * 500, "nested"),
        ("tree", "[" + "[]," * 2**21 + "0]", "limit"),
        ("tree", json.dumps([{"tensor": "factor"}] * 1000), "more than once"),
        ("tree", "{", "JSON"),
        ("tree", None, "tree"),
        ("kind", None, "kind"),
        ("rounded", "[1]", "not a valid"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_malformed_metadata_is_refused(key, text, cause, tmp_path):
    path = write_metadata(RELEASED / "gaussian.safetensors", tmp_path / "edited", **{key: text})
    with pytest.raises(ValueError, match=cause):
        gi.load(path)


@pytest.mark.parametrize(
    "change", [{"shape": [10**5, 10**5]}, {"shape": [3, 3]}, {"dtype": "save"}, {"rows": "absent"}]
)
def test_an_edited_compact_matrix_is_refused(change, tmp_path):
    source = DATA / "rectangles-prior.safetensors"
    index = read_json(source, "rounded")
    index["baseline.factor"] |= change
    with pytest.raises(ValueError, match="not a valid"):
        gi.load(write_metadata(source, tmp_path / "edited", rounded=json.dumps(index)))


def iterate_mutations(tree):
    """Each way to delete one attribute or to give it a value of another kind."""
    members = tree.get("parts") or tree.get("arguments") or {}
    for name, original in list(members.items()):
        for value in (None, "text", -1, [], {}, {"tuple": [10**9]}):
            members[name] = value
            yield name
        del members[name]
        yield name
        members[name] = original
        if isinstance(original, dict):
            yield from iterate_mutations(original)


@pytest.mark.parametrize("stem", ["gaussian", "posterior", "vector-sampler"])
def test_every_single_edit_is_refused_or_leaves_a_usable_object(stem, tmp_path):
    source, refusal_count = RELEASED / f"{stem}.safetensors", 0
    tree = read_json(source)
    for _ in iterate_mutations(tree):
        try:
            loaded = gi.load(write_metadata(source, tmp_path / "edited", tree=json.dumps(tree)))
        except ValueError:
            refusal_count += 1
            continue
        if isinstance(loaded, gi.AmortizedSampler):
            loaded = loaded.sample(np.ones(loaded.output_shape), draws=2, seed=0)
        if isinstance(loaded, gi.Posterior):
            assert loaded.diagnostics.verdict and loaded.interval()[0].shape == loaded.mean.shape
        else:
            assert loaded.sample(2, seed=0).shape == (2, *loaded.shape)
    assert refusal_count > 20


def test_an_attribute_with_a_default_may_be_absent(tmp_path):
    assert gi.load(write_edited_file("prior", "record.seconds", ..., tmp_path)).record.seconds == 0
    sampler = gi.load(write_edited_file("sampler", "problem.input_shape", ..., tmp_path))
    assert sampler.problem.input_shape is None


def test_an_attribute_that_the_user_added_is_loaded(tmp_path):
    prior = copy.deepcopy(gi.load(RELEASED / "gaussian.safetensors"))
    prior.provenance = {"site": 3}
    assert gi.load(prior.save(tmp_path / "prior")).provenance == {"site": 3}


@pytest.mark.parametrize("key", ["seed", "seconds", "entries", "inputs"])
def test_an_edited_checkpoint_is_refused(key, tmp_path):
    problem = gi.InverseProblem(torch.sinh, gi.GaussianNoise(std=1.0))
    arguments, path = (problem, gi.GaussianPrior(np.zeros(2), 1.0), [0, 0]), tmp_path / "checkpoint"
    gi.sample_posterior(*arguments, draws=4, warmup=4, checkpoint=path)
    pairs = [[name, [] if name == key else value] for name, value in read_json(path)["dict"]]
    write_metadata(path, path, tree=json.dumps({"dict": pairs}))
    with pytest.raises(ValueError, match="not a valid"):
        gi.sample_posterior(*arguments, draws=4, warmup=4, checkpoint=path)


def test_size_limits_do_not_apply_to_attributes_that_the_user_added(tmp_path):
    prior = gi.GaussianPrior(np.zeros(3), 1.0)
    prior.depth, prior.survey_shape = 1500, (4000, 4000)
    loaded = gi.load(prior.save(tmp_path / "prior"))
    assert (loaded.depth, loaded.survey_shape) == (1500, (4000, 4000))
