"""Write docs/api.md from the packages' signatures and docstrings: python docs/make_api.py"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import forward_models
import ganinverse

PAGE_PATH = Path(__file__).with_name("api.md")
MODULES = (ganinverse, ganinverse.fields, ganinverse.mcmc, forward_models)
INTRODUCTION = """\
# API reference

`python docs/make_api.py` writes this page from the docstrings, so make any change there. Arrays may
be NumPy arrays or tensors, in physical units. Bad input raises a `ValueError`, and a missing file
an `OSError`. `ganinverse.__version__` is the version."""
#: Functions return these, so their constructors are not documented.
RESULT_CLASSES = {
    *("AmortizedSampler", "Calibration", "ChainDiagnostics", "Chains", "CorrectedModel"),
    *("Optimum", "Placement", "Posterior", "Quantity", "Surrogate", "TrainedPrior"),
    "DiffusionPrior",
}
#: The public methods and properties of each class, in the page's order. All others are internal.
#: A subclass does not repeat those that a public base class documents.
PUBLIC_MEMBERS = {
    "AmortizedSampler": "lacks_model device sample save",
    "Calibration": "loses_to_baseline too_narrow matches verdict save",
    "ChainDiagnostics": "rhat ess ess_tail mcse",
    "Chains": "diagnostics diagnose",
    "CorrectedModel": "save",
    "FanBeam": "angles_deg adjoint fbp",
    "ForwardModel": "evaluate",
    "GaussianNoise": "add_model_error",
    "GaussianPrior": "fit",
    "InverseProblem": "nominal_noise of_readings predict solve simulate",
    "Masked": "restore select",
    "Noise": (
        "check check_measurement of_readings expected linearise sample log_likelihood normal_scores"
    ),
    "Posterior": "mean std samples interval quantity exceedance save",
    "Prior": "decode device sample save",
    "Quantity": "interval",
    "Radon": "angles_deg adjoint fbp",
    "Sensors": "select",
    "Surrogate": "latent_dim output_dim forward sample mean variance quantiles encode save",
    "UnknownLevel": "of_readings factor sample level",
}


def get_exports(module: ModuleType) -> dict[str, Any]:
    """The public functions and classes of `module`, in alphabetical order."""
    exports = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    return {name: export for name, export in exports.items() if callable(export)}


def is_project_function(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith(("ganinverse", "forward_models"))


def format_link(name: str) -> str:
    return f"[`{name}`](#{name.lower()})"


def format_value(value: Any) -> str:
    """A default value or a return type, without module prefixes."""
    text = re.sub(r"<class '(.*?)'>", r"\1", repr(value))
    return re.sub(r"\b(?:[a-z_]\w*\.)+(?=[A-Za-z])", "", text) if "://" not in text else text


def format_signature(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    parameters = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parameters:
            parameters.append("*")
        if parameter.name not in ("self", "cls"):
            has_default = parameter.default is not parameter.empty
            default = f"={format_value(parameter.default)}" if has_default else ""
            parameters.append(parameter.name + default)
    return_type = signature.return_annotation
    has_return_type = return_type not in (signature.empty, None)
    suffix = " -> " + format_value(return_type).strip("'") if has_return_type else ""
    return f"{name}({', '.join(parameters)}){suffix}"


def format_prose(text: str) -> str:
    """Escape Markdown's special characters outside code, and put code in single backticks."""
    segments = re.split(r"(`[^`]*`)", text.replace("``", "`"))
    segments[::2] = [re.sub(r"([*<$~])", r"\\\1", segment) for segment in segments[::2]]
    return "".join(segments)


def render_docstring(documented: Any) -> Iterator[str]:
    """Yield the docstring's Markdown blocks, with its Args and Attributes sections as tables."""
    for block in filter(None, inspect.cleandoc(documented.__doc__ or "").split("\n\n")):
        heading, _, indented_body = block.partition("\n")
        body = textwrap.dedent(indented_body)
        if heading in ("Args:", "Attributes:"):
            column_name = "Argument" if heading == "Args:" else "Attribute"
            rows = [f"| {column_name} | Meaning |", "|---|---|"]
            for entry in re.split(r"\n(?=\S)", body):
                names, _, meaning = " ".join(entry.split()).partition(": ")
                cells = ", ".join(f"`{name}`" for name in names.split(", ")), format_prose(meaning)
                rows.append("| {} | {} |".format(*(cell.replace("|", r"\|") for cell in cells)))
            yield "\n".join(rows)
        elif heading == "Example:":
            yield f"```pycon\n{body}\n```"
        elif heading == "Returns:":
            yield format_prose(f"Returns: {body}")
        else:
            yield block if block.startswith("    ") else format_prose(block)


def render_members(cls: type, classes: list[type]) -> Iterator[str]:
    """Yield the Markdown blocks of the `PUBLIC_MEMBERS` of `cls`.

    A member that several `classes` inherit is described under the first, and the others link to it.
    """
    for name in PUBLIC_MEMBERS.get(cls.__name__, "").split():
        member = getattr(cls, name)
        display_name = "__call__" if name == "forward" else name
        label = format_signature(display_name, member) if callable(member) else name
        yield f"**`{cls.__name__}.{label}`**"
        owner = next(base for base in cls.__mro__ if name in vars(base))
        first_subclass = next(candidate for candidate in classes if owner in candidate.__mro__)
        if cls in (owner, first_subclass):
            yield from render_docstring(member)
        else:
            yield f"As for {format_link(first_subclass.__name__)}."


def render_export(name: str, export: Any, classes: list[type]) -> Iterator[str]:
    """Yield the Markdown blocks of one public function or class."""
    yield f"### {name}"
    # A class's own signature may be that of its __new__, which takes any arguments.
    function = export.__init__ if inspect.isclass(export) else export
    if name not in RESULT_CLASSES and is_project_function(function):
        # Not marked as Python, which the tests would run and ruff would reformat.
        wrapper = textwrap.TextWrapper(90, subsequent_indent="    ", break_on_hyphens=False)
        yield f"```text\n{wrapper.fill(format_signature(name, function))}\n```"
    yield from render_docstring(export)
    if inspect.isclass(export):
        if public_bases := [base for base in export.__mro__[1:] if base in classes]:
            yield f"It is a {format_link(public_bases[0].__name__)}."
        yield from render_members(export, classes)


def render_page() -> str:
    exports = [export for module in MODULES for export in get_exports(module).values()]
    classes = list(filter(inspect.isclass, exports))
    if unknown := (PUBLIC_MEMBERS.keys() | RESULT_CLASSES) - {cls.__name__ for cls in classes}:
        raise ValueError(f"These documented classes are not exported: {sorted(unknown)}.")
    index_rows = ["| Module | Names |", "|---|---|"]
    blocks = []
    for module in MODULES:
        links = ", ".join(map(format_link, get_exports(module)))
        index_rows.append(f"| `{module.__name__}` | {links} |")
        blocks += [f"## {module.__name__}", *render_docstring(module)]
        for name, export in get_exports(module).items():
            blocks += render_export(name, export, classes)
    return "\n\n".join([INTRODUCTION, "\n".join(index_rows), *blocks]) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
