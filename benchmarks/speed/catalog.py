"""Every case of the suite. It imports no large library, since a child inherits the peak memory."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Case:
    """One row of the table.

    Attributes:
        label: The size in words, where ``{}`` stands for `size`.
        setup: ``module.function`` in this package, from `size` and `options` to a `Trial`.
        size: The quantity that is multiplied by ten, if `measures_growth`.
        unit: What is counted, if the row gives a rate and not a time.
        is_long: Whether it takes seconds and compiles little, so that it needs no warm-up run.
    """

    feature: str
    label: str
    setup: str
    size: int
    options: dict[str, Any] = field(default_factory=dict)
    unit: str | None = None
    measures_growth: bool = True
    is_long: bool = False

    @property
    def interface(self) -> str:
        return "Command" if self.setup.startswith("commands.") else "API"


def _make_conduction_cases(feature: str, mesh_kind: str, *sizes: tuple[int, int]) -> list[Case]:
    """One case for each (node count, batch size). The size is the node count at batch size 1."""
    return [
        Case(
            feature,
            "{} nodes, one field",
            "conduction.prepare_single_field",
            node_count,
            {"mesh_kind": mesh_kind},
        )
        if batch_size == 1
        else Case(
            feature,
            f"{node_count:,} nodes, {{}} fields",
            "conduction.prepare_batch",
            batch_size,
            {"mesh_kind": mesh_kind, "node_count": node_count},
        )
        for node_count, batch_size in sizes
    ]


def _make_ct_case(
    feature: str, setup: str, resolution: int, view_count: int, batch_size: int, **options: Any
) -> Case:
    label = f"{resolution}x{resolution}, {{}} views, batch of {batch_size}"
    return Case(
        feature,
        label,
        f"ct.{setup}",
        view_count,
        {"resolution": resolution, "batch_size": batch_size, **options},
    )


def _make_fields_case(name: str, label: str, field_count: int) -> Case:
    return Case(
        f"`fields.{name}`",
        f"{{}} of {label}",
        "fields.prepare_generator",
        field_count,
        {"name": name},
    )


def _make_command_case(name: str, route: int = 2) -> Case:
    label = "{} TIFFs of 32x32, 10 steps"
    options = {"command": name, "route": route}
    return Case(
        f"`{name}`, route {route}", label, "commands.prepare_stage", 200, options, is_long=True
    )


def _make_output_case(feature: str, setup: str) -> Case:
    return Case(feature, "{} draws of 32x32", f"outputs.{setup}", 1000)


def _make_ess_case(feature: str, label: str, setup: str, size: int, **flags: Any) -> Case:
    return Case(feature, label, f"sampling.{setup}", size, unit="effective draws", **flags)


def _make_steps_case(route: int) -> Case:
    options = {"route": route}
    label = "32x32"
    feature = f"Training steps, route {route}"
    return Case(
        feature,
        label,
        "learning.measure_step_rates",
        32,
        options,
        unit="steps",
        measures_growth=False,
    )


def _make_draws_case(label: str, size: int, **options: Any) -> Case:
    return Case("Route 2 draws", label, "learning.prepare_draws", size, options, unit="draws")


GROUPS: dict[str, list[Case]] = {
    "conduction": [
        *_make_conduction_cases(
            "`HeatConduction`, gradient", "grid", (1024, 1), (4096, 32), (16384, 16)
        ),
        *_make_conduction_cases("`MeshConduction`, gradient", "plate", (4000, 1), (4000, 32)),
    ],
    "heat": [
        Case(
            "`BackwardHeat`, gradient",
            "{} nodes, one field",
            "heat.prepare_backward_heat",
            784,
            {"batch_size": 1},
        ),
        Case(
            "`BackwardHeat`, gradient", "{} nodes, 32 fields", "heat.prepare_backward_heat", 16384
        ),
        Case(
            "`TransientHeat`",
            "{} nodes, one field",
            "heat.prepare_transient_heat",
            1024,
            {"batch_size": 1},
        ),
        Case("`TransientHeat`", "{} nodes, 32 fields", "heat.prepare_transient_heat", 4096),
    ],
    "ct": [
        _make_ct_case("`Radon` and adjoint", "prepare_projection", 32, 32, 1),
        _make_ct_case("`Radon` and adjoint", "prepare_projection", 128, 128, 16),
        _make_ct_case("`Radon` and adjoint", "prepare_projection", 512, 72, 1),
        _make_ct_case("`FanBeam` and adjoint", "prepare_projection", 32, 32, 1, is_fan_beam=True),
        _make_ct_case(
            "`FanBeam` and adjoint", "prepare_projection", 128, 128, 16, is_fan_beam=True
        ),
        _make_ct_case("`fbp`", "prepare_reconstruction", 65, 90, 1),
        _make_ct_case("`fbp`", "prepare_reconstruction", 257, 180, 4),
    ],
    "burgers": [
        Case("`Burgers`", "batch of {}, 128 nodes", "burgers.prepare_paths", 1),
        Case("`Burgers`", "batch of {}, 128 nodes", "burgers.prepare_paths", 16),
    ],
    "fields": [
        _make_fields_case("inclusions", "64x64", 1000),
        _make_fields_case("gaussian_random_fields", "64x64", 500),
        _make_fields_case("patches", "64x64", 1000),
        _make_fields_case("cahn_hilliard", "64x64", 100),
        _make_fields_case("shepp_logan", "128x128", 200),
    ],
    "sampling": [
        _make_ess_case(
            "`mcmc.sample`",
            "40 latents, {} readings",
            "prepare_log_density",
            200,
            measures_growth=False,
        ),
        _make_ess_case(
            "Route 1, mildly nonlinear", "40 latents, {} readings", "prepare_mildly_nonlinear", 200
        ),
        _make_ess_case("Route 1, conduction", "36 latents, {} nodes", "prepare_conduction", 400),
        Case(
            "Route 1, trained prior",
            "32x32, {} gradients",
            "sampling.prepare_trained_prior",
            2000,
            is_long=True,
        ),
        Case(
            "Route 1, mean and interval",
            "{} draws of 128x128",
            "sampling.prepare_streamed_statistics",
            320,
        ),
    ],
    "laplace": [
        Case("Laplace, linear", "1,024 latents, {} readings", "laplace.prepare_linear", 200),
        Case(
            "Laplace, mildly nonlinear",
            "40 latents, {} readings",
            "laplace.prepare_mildly_nonlinear",
            200,
        ),
    ],
    "training": [
        _make_steps_case(1),
        _make_steps_case(2),
        Case(
            "`train_prior`",
            "{} of 32x32, 10 steps",
            "learning.prepare_prior_training",
            500,
            is_long=True,
        ),
        Case(
            "`train_amortized`",
            "{} of 32x32, 10 steps",
            "learning.prepare_amortized_training",
            500,
            is_long=True,
        ),
    ],
    "amortized": [
        _make_draws_case("32x32, {} draws", 1000),
        _make_draws_case("32x32, {} draws of 20 posteriors", 50, posteriors=20),
        Case(
            "`calibrate`, route 2",
            "{} fields, 100 draws",
            "learning.prepare_calibration",
            4,
            is_long=True,
        ),
    ],
    "surrogates": [
        Case("`train_surrogate`", "{} pairs", "surrogates.prepare_training", 1000),
        Case("Surrogate draws", "100 draws at {} inputs", "surrogates.prepare_draws", 1000),
        Case(
            "`train_discrepancy`",
            "{} of 33x33, 20 steps",
            "surrogates.prepare_discrepancy",
            200,
            is_long=True,
        ),
    ],
    "reading": [
        Case("`read_array`, NumPy", "{} of 64x64", "reading.prepare_npy", 1000),
        Case("`read_fields`, TIFF", "{} files of 64x64", "reading.prepare_tiffs", 200),
        Case("`read_array`, CSV", "{} rows of 64", "reading.prepare_matrix", 2000),
        Case("`read_sensors`", "{} rows", "reading.prepare_sensors", 10_000),
    ],
    "outputs": [
        _make_output_case("`save`, posterior", "prepare_save"),
        _make_output_case("`load`, posterior", "prepare_load"),
        Case(
            "`save` and `load`, sampler",
            "32x32",
            "outputs.prepare_sampler_round_trip",
            1,
            measures_growth=False,
        ),
        _make_output_case("`write_report`", "prepare_report"),
        _make_output_case("`write_netcdf`", "prepare_netcdf"),
        _make_output_case("`write_vtk`", "prepare_vtk"),
        _make_output_case("`write_summary`", "prepare_summary"),
    ],
    "commands": [
        Case("`--help`", "", "commands.prepare_help", 1, measures_growth=False),
        Case("`init`", "", "commands.prepare_init", 1, measures_growth=False),
        Case("`simulate`", "{} TIFFs of 32x32", "commands.prepare_simulate", 200, is_long=True),
        *map(_make_command_case, ("train", "sample", "calibrate", "report")),
        _make_command_case("run", route=1),
    ],
}

#: Their peers take minutes, so these run only when they are named.
OPTIONAL_GROUPS: dict[str, list[Case]] = {
    "sampling-convolutional": [
        _make_ess_case(
            "Route 1, exact generator",
            "28x28",
            "prepare_convolutional",
            1,
            measures_growth=False,
            is_long=True,
        )
    ],
    "sampling-dolfinx": [
        _make_ess_case(
            "Route 1, conduction",
            "36 latents, 4,096 nodes",
            "prepare_dolfinx_comparison",
            4096,
            measures_growth=False,
        )
    ],
    "amortized-peers": [
        Case(
            "Route 2 draws",
            "28x28, {} draws",
            "learning.prepare_flow_comparison",
            500,
            unit="draws",
        )
    ],
}
ALL_GROUPS = GROUPS | OPTIONAL_GROUPS

#: The peers of these use one thread, so both sides get one.
SINGLE_THREAD_GROUPS = {"conduction", "heat", "ct", "burgers", "fields"}
DOLFINX_GROUPS = {"conduction", "sampling-dolfinx"}
