"""Load the files that `save` writes."""

import os
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

import forward_models

from .amortized.sampler import AmortizedSampler
from .calibration.metrics import Calibration
from .geometry import Layout
from .migrations import migrate_object
from .networks import denoising, generators  # noqa: F401  # The import registers their type tags.
from .posterior.result import Posterior
from .priors import DiffusionPrior, GaussianPrior, Prior, TrainedPrior
from .priors.trained import AugmentedPrior
from .problem.noise import Noise
from .runtime.devices import Device, resolve_device
from .runtime.torch_modes import suspend_caller_modes
from .storage import checkpoint_file
from .storage.archive import Archive
from .storage.decoding import Decoder, check_shape
from .storage.fingerprint import is_close
from .storage.validation import UserCodeError, report_invalid_file
from .surrogates.discrepancy import CorrectedModel
from .surrogates.surrogate import Surrogate

LOADABLE_TYPES = (Prior, AmortizedSampler, Surrogate, CorrectedModel, Posterior, Calibration)


@suspend_caller_modes()
def load(
    path: str | os.PathLike[str],
    *,
    device: Device = None,
    model: Callable[[Tensor], Tensor] | None = None,
    noise: Noise | None = None,
    generator: Callable[[Tensor], Tensor] | None = None,
) -> Any:
    """A saved prior, amortized sampler, surrogate, corrected model, posterior or calibration.

    Files hold no code, so the last three keywords hand back any of your own that it was made with.

    Args:
        device: Where a network goes; by default the GPU if there is one.
        model: Your forward model, or a corrected model's coarse one. Without it, a corrected model
            is refused, as is a sampler whose network calls the model (a linear or masked one on a
            grid). Any other sampler still draws, and warns that it cannot check its fit.
        noise: Your subclass of `Noise`.
        generator: A `LatentPrior`'s generator. A module is copied and given the saved weights.
    """
    archive = Archive(path)
    target_device = resolve_device(device)
    if archive.kind == checkpoint_file.KIND:
        raise ValueError(f"{archive.path} is a checkpoint. Pass it as checkpoint= to its call.")
    user_code = {"model": model, "noise": noise, "generator": generator}
    supplied = {keyword: value for keyword, value in user_code.items() if value is not None}
    build_physics = partial(_build_physics, archive.max_tensor_size)
    decode = Decoder(
        archive.read_tensor, archive.read_chunked_tensor, build_physics, supplied,
        max_shape_size=archive.max_tensor_size,
    )  # fmt: skip
    with report_invalid_file(archive.path):
        try:
            loaded_object = decode(archive.tree)
        except AttributeError:
            if not (
                missing_code := [
                    placeholder
                    for placeholder in decode.placeholders
                    if placeholder.keyword not in supplied
                ]
            ):
                raise
            raise UserCodeError(missing_code[-1].request) from None
        loaded_object = migrate_object(loaded_object, archive.format_version)
        saved_outputs = archive.read_reference_output()
    if not isinstance(loaded_object, LOADABLE_TYPES):
        raise ValueError(
            f"{archive.path} holds a {type(loaded_object).__name__}, which cannot be loaded."
        )
    if unused := supplied.keys() - {placeholder.keyword for placeholder in decode.placeholders}:
        raise ValueError(f"{archive.path} needs no {unused.pop()} of your own. Leave it out.")
    is_model_optional = (
        isinstance(loaded_object, AmortizedSampler)
        and loaded_object.lacks_model
        and not loaded_object.needs_model
    )
    for placeholder in decode.placeholders:
        if placeholder.keyword not in supplied and not (
            is_model_optional and placeholder.keyword == "model"
        ):
            raise ValueError(placeholder.request)
    loaded_object = (
        loaded_object.to(target_device) if isinstance(loaded_object, nn.Module) else loaded_object
    )
    with torch.no_grad():
        current_outputs = loaded_object.probe() if supplied else None
    if (
        saved_outputs is not None
        and current_outputs is not None
        and not is_close(saved_outputs, current_outputs)
    ):
        raise ValueError(
            f"Your {' or '.join(supplied)} computes other values than the one that {archive.path} "
            "was saved with. Pass that one, or train anew."
        )
    if target_device.type != "meta":
        with report_invalid_file(archive.path), torch.no_grad():
            _check_consistency(loaded_object, target_device)
    return loaded_object


def _build_physics(max_field_size: int, name: str, arguments: dict[str, Any]) -> Any:
    """Only a forward model or a boundary condition, and only from data."""
    cls: Any = getattr(forward_models, name) if name in dir(forward_models) else None
    is_model = isinstance(cls, type) and issubclass(cls, forward_models.ForwardModel)
    if not (is_model or is_dataclass(cls)):
        raise ValueError(f"It names the model {name!r:.80}, which is unknown.")
    for key, value in arguments.items():
        if callable(value) and not isinstance(value, forward_models.ForwardModel):
            raise ValueError(f"{name}.{key} holds a callable {type(value).__name__}.")
    # A mesh is saved by its arrays. The constructor would open a string as a path.
    if isinstance(arguments.get("mesh"), str):
        raise ValueError(f"{name}.mesh names a file.")
    # A model allocates by its shape, so an edited shape is refused before it is built.
    if (field_shape := arguments.get("coefficient_shape") or arguments.get("shape")) is not None:
        check_shape([int(side) for side in field_shape], f"{name}.shape", max_field_size)
    with torch.random.fork_rng(devices=[]):
        instance = cls(**getattr(cls, "legacy_arguments", {}) | arguments)
    return instance.requires_grad_(False).eval() if is_model else instance


def _check_consistency(loaded_object: Any, device: torch.device) -> None:
    """Evaluate one row, so that parts that do not fit together fail here and not in later use."""
    match loaded_object:
        case TrainedPrior() as prior:
            prior.span.is_outlier(prior.scaling.standardize_fields(prior.scaling.reference))
            _check_equal("example_directions", len(prior.example_directions), prod(prior.shape))
            _check_prior(prior)
            _check_prior(prior.baseline)
            _check_prior(AugmentedPrior(prior, samples_additive_error=True))
        case DiffusionPrior() as prior:
            _check_equal("example_directions", len(prior.example_directions), prod(prior.shape))
            _check_equal(
                "spectra", prior.error.spectra.shape, (len(prior.error.levels), *prior.shape)
            )
            _check_equal(
                "max_rms_errors", prior.error.max_rms_errors.shape, prior.error.levels.shape
            )
            _check_equal(
                "channel_scales",
                prior.error.channel_scales.shape,
                (len(prior.error.levels), prior.field_spec.channel_count),
            )
            _check_equal("class_values", prior.class_values.ndim, 1)
            _check_prior(prior)
            _check_prior(prior.baseline)
        case GaussianPrior():
            _check_prior(loaded_object)
        case AmortizedSampler():
            _check_sampler(loaded_object, device)
        case Surrogate() as surrogate:
            surrogate.compute_expectation(torch.ones(1, sum(surrogate.widths), device=device), 1)
        case CorrectedModel() as model:
            _check_model_shapes(model.coarse.model, model.coarse.coarse_shape, None)
            _check_equal("error_std", model.error_std.shape, model.output_shape)
            _check_equal("error_factor", model.error_factor.shape[1:], model.output_shape)
            features = model.standardizer(
                torch.ones(1, len(model.standardizer.center), device=device)
            )
            correction = (
                model.surrogate.compute_expectation(features, 1).to(model.modes) @ model.modes
            )
            _check_equal("modes", correction.numel(), prod(model.output_shape))
        case Posterior(diagnostics=diagnostics, measurement=measurement) if diagnostics.fit:
            _check_equal("fit.residual", diagnostics.fit.residual.numel(), measurement.numel())
            _check_equal("fit.predicted", diagnostics.fit.predicted.numel(), measurement.numel())
        case Calibration() as calibration:
            _check_equal("levels", calibration.levels.shape, calibration.coverage_curve.shape)
            _check_equal("levels", calibration.levels.shape, calibration.tarp_curve.shape)


def _check_prior(prior: Prior) -> None:
    fields = prior.decode(torch.zeros(1, prior.latent_dim, device=prior.device))
    _check_equal("shape", prior.shape, fields.shape[1:])


def _check_sampler(sampler: AmortizedSampler, device: torch.device) -> None:
    _check_equal("layout", type(sampler.layout), Layout)
    _check_equal("gaps", sampler.gaps, min(max(sampler.gaps, 0), 1))
    _check_equal("problem_settings", type(sampler.problem_settings), dict)
    _check_equal("example_directions", len(sampler.example_directions), prod(sampler.shape))
    _check_prior(sampler.baseline)
    if (problem := sampler.problem) is not None:
        _check_model_shapes(problem.model, sampler.shape, sampler.output_shape)
        problem.nominal_noise.check(sampler.output_shape)
    conditioner = sampler.conditioner
    condition = conditioner(torch.ones(1, *sampler.output_shape, device=device))
    sampler.outlier_detector.check_conditions(condition, conditioner.estimator)
    fields = conditioner.scaling.restore_units(
        conditioner.generate_fields(sampler.generator, condition, 1, None)
    )
    _check_equal("shape", sampler.shape, fields.shape[2:])


def _check_model_shapes(
    model: object, input_shape: tuple[int, ...], output_shape: tuple[int, ...] | None
) -> None:
    if isinstance(model, forward_models.ForwardModel):
        _check_equal("model.input_shape", model.input_shape, input_shape)
        if output_shape is not None:
            _check_equal("model.output_shape", prod(model.output_shape), prod(output_shape))


def _check_equal(name: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise ValueError(f"Its {name} does not match its other parts: {actual} and {expected}.")
