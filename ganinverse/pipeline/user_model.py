"""Import a user's forward model, which a config names as "module:function"."""

import inspect
import pkgutil
import sys
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import forward_models as fm

from ..problem.inverse_problem import InverseProblem
from ..problem.noise import Noise
from .config import Section
from .schema import UserModelSection

#: The change in a row's output with the batch, relative to the largest output, that is attributed
#: to rounding. Heuristic.
BATCH_TOLERANCE = 1e-3
_BATCH_HINT = (
    " It is given a batch of fields as a torch tensor, and must return a row for each. If it takes "
    "one field as a NumPy array, add numpy = true."
)


class FunctionModel(fm.ForwardModel):
    """A batched function as a `ForwardModel`. Its shapes are inferred from two example `fields`."""

    def __init__(self, function: Callable[[Tensor], Tensor], fields: Tensor) -> None:
        super().__init__()
        self.input_shape = tuple(fields.shape[1:])
        self._predict = InverseProblem(function, Noise()).predict
        with torch.no_grad():
            batch_outputs = self._predict(fields)
            single_outputs = self._predict(fields[:1])
        tolerance = BATCH_TOLERANCE * batch_outputs.abs().max()
        if (
            single_outputs.shape[1:] != batch_outputs.shape[1:]
            or (single_outputs[0] - batch_outputs[0]).abs().max() > tolerance
        ):
            raise ValueError("a field's readings depend on the other fields of its batch")
        self.output_shape = tuple(batch_outputs.shape[1:])

    def evaluate(self, fields: Tensor) -> Tensor:
        return self._predict(fields)


def build_user_model(
    section: Section,
    settings: UserModelSection,
    fields: Tensor,
    origin: Any,
    points: np.ndarray | None,
) -> fm.ForwardModel:
    """Import the model, evaluate it on two example `fields`, and read it at any sensor `points`."""
    function = _import_callable(section, settings.name)
    arguments = _collect_arguments(section.get_table("arguments"), function, points)
    if not settings.numpy and section.select_values(("gradient", "finite_differences")):
        raise section.create_error("gradient and finite_differences need numpy = true.")
    derivative_options: dict[str, Any] = {"finite_differences": settings.finite_differences}
    if settings.gradient is not None:
        gradient = _import_callable(section, settings.gradient)
        derivative_options["gradient"] = partial(gradient, **arguments)

    model: fm.ForwardModel
    with _report_user_errors(section, "" if settings.numpy else _BATCH_HINT):
        if inspect.isclass(function):
            function = function(**arguments)
        elif arguments:
            function = partial(function, **arguments)
        if isinstance(function, fm.ForwardModel):
            model = function
        elif settings.numpy:
            model = fm.NumpyModel(
                function,
                input_shape=tuple(fields.shape[1:]),
                output_shape=np.shape(function(fields[0].double().numpy().copy())),
                **derivative_options,
            )
        else:
            model = FunctionModel(function, fields)
    with section.prefix_errors():
        if model is not function:
            _set_attributes(model, settings, origin)
        elif points is not None and model.origin != origin:
            raise ValueError(f"its origin is {model.origin!r}, but the examples' is {origin!r}.")
        return model if points is None else _add_sensors(model, points)


def read_module_sources(section: Section) -> str:
    """The content of the modules that [model] names, in hexadecimal, for a fingerprint."""
    names = (section.values.get(key, "") for key in ("name", "gradient"))
    modules = (sys.modules[_parse_module_name(name)] for name in names if ":" in name)
    files = (getattr(module, "__file__", None) for module in modules)
    return "".join(Path(file).read_bytes().hex() for file in files if file)


def _collect_arguments(table: Section, function: Any, points: np.ndarray | None) -> dict[str, Any]:
    """The keywords in [model.arguments], and `points` if `function` has a parameter `sensors`."""
    parameters = _get_parameters(function)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        table.check_keys(list(parameters)[1:])
    arguments = dict(table.values)
    if points is not None and "sensors" in parameters:
        arguments["sensors"] = points
    return arguments


def _get_parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    """The parameters of a function, a module or a class. The first is the field, or `self`."""
    if isinstance(function, torch.nn.Module):
        function = function.forward
    elif inspect.isclass(function):
        function = function.__init__
    # Annotations may name what only a type checker imports, so none is evaluated.
    return inspect.signature(function, annotation_format=Format.STRING).parameters


def _set_attributes(model: fm.ForwardModel, settings: UserModelSection, origin: Any) -> None:
    """Set the attributes of a wrapped function from the config."""
    model.origin = origin
    model.positive = settings.positive
    model.gridded_output = model.output_shape[-2:] == model.input_shape
    model.__name__ = settings.name  # type: ignore[assignment]
    if settings.extent is not None:
        left, right, bottom, top = map(float, settings.extent)
        model.extent = left, right, bottom, top


def _add_sensors(model: fm.ForwardModel, points: np.ndarray) -> fm.ForwardModel:
    """Interpolate a gridded output at `points`. Any other output must be the readings there."""
    if model.sensors is None and len(model.output_shape) >= 2:
        return fm.Sensors(model, points, extent=model.extent)
    if model.sensors is None:
        model.sensors = torch.from_numpy(points)
    elif model.sensors.shape != points.shape or not np.allclose(model.sensors, points):
        raise ValueError("its sensors differ from those of the measurement's table.")
    return model


def _parse_module_name(name: str) -> str:
    return name.partition(":")[0].removesuffix(".py").replace("/", ".")


def _import_callable(section: Section, name: str) -> Any:
    if str(section.directory) not in sys.path:
        sys.path.insert(0, str(section.directory))
    with _report_user_errors(section, f" Its module is searched for in {section.directory} first."):
        function = pkgutil.resolve_name(f"{_parse_module_name(name)}:{name.partition(':')[2]}")
        if not callable(function):
            raise TypeError(f"{name} is not a function")
        return function


@contextmanager
def _report_user_errors(section: Section, hint: str) -> Iterator[None]:
    """Raise any exception of the user's code as a `ConfigError` that ends with `hint`."""
    try:
        yield
    except Exception as error:
        raise section.create_error(
            f"{section.values['name']} failed with {type(error).__name__}: "
            f"{str(error).rstrip('.')}.{hint}"
        ) from error
