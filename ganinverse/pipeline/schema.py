"""The keys of problem.toml and their types. A key is released once it is declared here.

TOML has no null, so a default of None means that the key is absent. Such a key is not passed on,
and the function's own default applies. That function also validates the range of each value.
"""

from typing import Any, Literal

from msgspec import Struct

#: Unlike `float`, this does not convert an integer, which would change a stage's fingerprint.
type Number = int | float
#: A number, a list of any depth, or the name of an array file.
type ArrayOrFile = int | float | list[Any] | str
#: One number, or one for each load case or axis.
type Numbers = int | float | list[Any]
#: A table whose schema depends on other keys.
type Table = dict[str, Any]


class Schema(Struct, forbid_unknown_fields=True):
    """The keys of one table."""


class TopLevelKeys(Schema):
    """The keys above the first section."""

    route: Literal["mcmc", "amortized"] = "mcmc"
    out: str = "results"
    seed: int = 0
    device: str | None = None


class ProblemFile(TopLevelKeys):
    """The whole file."""

    examples: Table | None = None
    measurement: Table | None = None
    model: Table | None = None
    noise: Table | None = None
    train: Table | None = None
    sample: Table | None = None
    calibrate: Table | None = None
    report: Table | None = None


# [examples] and [measurement]


class TextFormatKeys(Schema):
    """Keywords of `is_sensor_table`."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    skip_rows: int | None = None


class SensorFileKeys(TextFormatKeys):
    """Keywords of `read_sensors`."""

    columns: str | int | list[str | int] | None = None


class ArrayFileKeys(SensorFileKeys):
    """Keywords of `read_array`."""

    key: str | int | None = None
    skip_columns: int | None = None
    empty_rows: Literal["skip", "missing"] | None = None


class FieldFileKeys(ArrayFileKeys):
    """Keywords of `read_fields`."""

    stack_axis: int | None = None


class ExamplesSection(FieldFileKeys, kw_only=True):
    path: str
    origin: Literal["upper", "lower"] | None = None
    values: list[Number] | None = None
    scale: Number = 1.0
    offset: Number = 0.0


class MeasurementSection(ArrayFileKeys):
    path: str | None = None
    table: bool | None = None
    scale: Number = 1.0
    offset: Number = 0.0


# [model]

#: The keys that the pipeline interprets. All others are keywords of the model's constructor.
PIPELINE_MODEL_KEYS = ("name", "sensors", "nodes")


class ModelSection(Schema, kw_only=True):
    name: str
    sensors: list[Any] | str | None = None


class HeatConductionSection(ModelSection, kw_only=True):
    source: ArrayOrFile | None = None
    length: Numbers | None = None
    boundaries: Table | None = None
    nodes: list[int] | None = None


class MeshConductionSection(ModelSection, kw_only=True):
    mesh: str
    source: ArrayOrFile | None = None
    boundaries: Table | None = None
    elsewhere: Table | None = None
    extent: list[Number] | None = None
    allow_nonconforming: bool | None = None


class BackwardHeatSection(ModelSection, kw_only=True):
    diffusivity: ArrayOrFile
    time: Number | None = None
    length: Numbers | None = None


class TransientHeatSection(BackwardHeatSection, kw_only=True):
    steps: int | None = None


class RadonSection(ModelSection, kw_only=True):
    angles_deg: ArrayOrFile | Table
    detectors: int | None = None
    center_offset: Number | None = None
    allow_narrow_scan: bool | None = None
    offset_weighting: bool | None = None


class FanBeamSection(RadonSection, kw_only=True):
    detectors: int
    pixel_size: Number
    detector_size: Number
    source_origin: Number
    source_detector: Number


class UserModelSection(ModelSection, kw_only=True):
    """For a `name` of the form "module:function". Its signature gives the keys of `arguments`."""

    arguments: Table | None = None
    numpy: bool = False
    gradient: str | None = None
    finite_differences: bool = False
    positive: bool = False
    extent: list[Number] | None = None


class AngleRange(Schema, kw_only=True):
    """The angles ``start + step * arange(count)``, in degrees."""

    start: Number = 0
    step: Number
    count: int


class BoundaryCondition(Schema):
    """One of `temperature`, `flux`, or `convective` with `ambient`."""

    temperature: Numbers | None = None
    flux: Numbers | None = None
    convective: Number | None = None
    ambient: Numbers = 0.0


# [noise]


class NoiseSection(Schema):
    """The keys that the pipeline interprets. A subclass adds those of the noise's constructor."""

    name: str = "GaussianNoise"
    unknown: bool | None = None
    within: Number | None = None


class GaussianNoiseSection(NoiseSection):
    std: ArrayOrFile | None = None
    covariance: ArrayOrFile | None = None


class StudentTNoiseSection(NoiseSection, kw_only=True):
    scale: ArrayOrFile
    df: Number | None = None


class PoissonNoiseSection(NoiseSection, kw_only=True):
    photons: ArrayOrFile
    attenuation: Number | None = None
    dark: Number | None = None


# [train] and [sample]


class TrainSection(Schema):
    """The keywords that the training functions of all routes share."""

    minutes: Number | None = None
    steps: int | None = None
    width: int | None = None
    batch_size: int | None = None
    learning_rate: Number | None = None


class PriorTrainSection(TrainSection):
    """Keywords of `train_prior`."""

    objective: Literal["wasserstein", "variational", "diffusion"] | None = None
    latent_dim: int | None = None
    critic_steps: int | None = None


class AmortizedTrainSection(TrainSection):
    """Keywords of `train_amortized`."""

    objective: Literal["scored", "plain", "regression"] | None = None
    gaps: Number | None = None
    critic_weight: Number | None = None
    components: int | None = None


class MCMCSampleSection(Schema):
    """Keywords of `sample_posterior`."""

    ess: int | None = None
    budget: int | None = None
    minutes: Number | None = None
    generator_error: bool | Literal["sampled"] | None = None
    tempering: bool | None = None
    kernel: Literal["hmc", "nuts"] | None = None
    chains: int | None = None
    draws: int | None = None
    warmup: int | None = None
    target_acceptance: Number | None = None
    max_steps: int | None = None


class AmortizedSampleSection(Schema):
    """Keywords of `AmortizedSampler.sample`."""

    draws: int | None = None
    refine: bool | None = None


# [calibrate] and [report]


class CalibrateKeys(Schema):
    """Keywords of `calibrate`."""

    draws: int | None = None
    baseline: bool | None = None


#: The keys of [sample] that are also passed to `calibrate`, in the order of its fingerprint.
CALIBRATE_SAMPLE_KEYS = ("budget", "generator_error", "minutes", "refine")


class CalibrateSection(CalibrateKeys):
    fields: int = 50
    always: bool | None = None


class LabelKeys(Schema):
    """Keys of the `labels` of reports and exports."""

    field: str | None = None
    measurement: str | None = None
    length: str | None = None


class ReportSection(LabelKeys):
    title: str | None = None
    truth: str | None = None
    exports: tuple[str, ...] = ()


def get_keys(schema: type[Schema]) -> tuple[str, ...]:
    return schema.__struct_fields__
