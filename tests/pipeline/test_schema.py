"""The declared keys of problem.toml, against the functions that they are passed to."""

import inspect
from annotationlib import Format

import msgspec
import pytest

import forward_models as fm
import ganinverse as gi
from ganinverse.exports.arguments import Labels
from ganinverse.pipeline import schema
from ganinverse.pipeline.build import load_config
from ganinverse.pipeline.config import ConfigError, Section
from ganinverse.pipeline.models import MODELS, NOISE_MODELS
from ganinverse.pipeline.routes import ROUTES
from ganinverse.pipeline.schema import get_keys
from ganinverse.reading import is_sensor_table
from ganinverse.storage.fingerprint import compute_fingerprint

#: Each function, the schema of its keywords, and the keys of that schema that it is not given.
CONSUMERS = [
    (is_sensor_table, schema.TextFormatKeys, ()),
    (gi.read_sensors, schema.SensorFileKeys, ()),
    (gi.read_array, schema.ArrayFileKeys, ()),
    (gi.read_fields, schema.FieldFileKeys, ()),
    (gi.train_prior, ROUTES["mcmc"].train_schema, ()),
    (gi.sample_posterior, ROUTES["mcmc"].sample_schema, ()),
    (gi.train_amortized, ROUTES["amortized"].train_schema, ()),
    (gi.AmortizedSampler.sample, ROUTES["amortized"].sample_schema, ()),
    (gi.calibrate, schema.CalibrateKeys, ()),
    (Labels, schema.LabelKeys, ()),
    (gi.UnknownLevel, schema.NoiseSection, ("name", "unknown")),
    *[(*noise, get_keys(schema.NoiseSection)) for noise in NOISE_MODELS.values()],
    *[
        (model.model_class.__init__, model.section_schema, schema.PIPELINE_MODEL_KEYS)
        for model in MODELS.values()
    ],
]


def get_parameters(function):
    return inspect.signature(function, annotation_format=Format.STRING).parameters


@pytest.mark.parametrize(("function", "section_schema", "excluded_keys"), CONSUMERS)
def test_declared_keys_are_parameters(function, section_schema, excluded_keys):
    parameters = get_parameters(function)
    for field in msgspec.structs.fields(section_schema):
        if field.name not in excluded_keys:
            assert field.name in parameters
            assert field.required == (parameters[field.name].default is inspect.Parameter.empty)


def test_keys_with_a_second_consumer_are_its_parameters():
    sample_keys = {key for route in ROUTES.values() for key in get_keys(route.sample_schema)}
    assert set(schema.CALIBRATE_SAMPLE_KEYS) <= sample_keys
    assert set(schema.CALIBRATE_SAMPLE_KEYS) <= set(get_parameters(gi.calibrate))
    assert {"gradient", "finite_differences"} <= set(get_parameters(fm.NumpyModel.__init__))
    assert {"title", "truth"} <= set(get_parameters(gi.write_report))


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_model_table_matches_constructors(model):
    parameters = get_parameters(model.model_class.__init__)
    assert model.takes_origin == ("origin" in parameters)
    assert model.takes_sensors == ("sensors" in parameters)


def test_wrong_type_is_described_for_every_key(tmp_path):
    schemas = [
        value
        for value in vars(schema).values()
        if inspect.isclass(value) and issubclass(value, schema.Schema)
    ]
    for section_schema in schemas:
        for field in msgspec.structs.fields(section_schema):
            section = Section("label", {field.name: object()}, tmp_path)
            with pytest.raises(ConfigError, match=f"^label: {field.name} must be .+, not <object"):
                section.require_value(field.name, field.type)


def test_fingerprinted_options_are_as_written(write_config):
    """A default, another order or 2.0 for 2 would outdate the results that users have."""
    sections = "minutes = 2\nbudget = 900\n[calibrate]\nfields = 5\nbaseline = true\ndraws = 9"
    config = load_config(
        write_config(("steps = 4\nwidth = 4", "width = 4\nminutes = 1"), ("chains = 2", sections))
    )
    for options, expected in (
        (config.train_options, {"width": 4, "minutes": 1}),
        (config.sample_options, {"draws": 6, "warmup": 4, "minutes": 2, "budget": 900}),
        (config.calibrate_options, {"baseline": True, "draws": 9, "budget": 900, "minutes": 2}),
    ):
        assert compute_fingerprint(options) == compute_fingerprint(expected)
