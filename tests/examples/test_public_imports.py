"""The examples use only the names that the API reference documents."""

import ast
from pathlib import Path

import pytest

import forward_models as fm
import ganinverse as gi

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
PUBLIC_NAMES = {module.__name__: module.__all__ for module in (gi, gi.fields, gi.mcmc, fm)}


def find_private_names(source):
    """The packages' undocumented names that `source` imports, or reads from an imported module."""
    nodes = list(ast.walk(ast.parse(source)))
    used_names = set()
    imported_names = {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                used_names.add(prefix + alias.name)
                imported_names[alias.asname or alias.name] = prefix + alias.name
    for node in nodes:
        if isinstance(node, ast.Attribute):
            root, _, attributes = ast.unparse(node).partition(".")
            name = f"{imported_names.get(root)}.{attributes}"
            if name.rpartition(".")[0] in PUBLIC_NAMES:
                used_names.add(name)
    public_names = {f"{module}.{name}" for module, names in PUBLIC_NAMES.items() for name in names}
    package_names = {name for name in used_names if name.partition(".")[0] in PUBLIC_NAMES}
    return package_names - public_names - PUBLIC_NAMES.keys()


def test_examples_use_only_public_names():
    paths = sorted(EXAMPLES_DIRECTORY.rglob("*.py"))
    private_names = {path: find_private_names(path.read_text(encoding="utf-8")) for path in paths}
    assert len(paths) > 20
    assert {path: names for path, names in private_names.items() if names} == {}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from ganinverse.mcmc.lbfgs import maximize", {"ganinverse.mcmc.lbfgs.maximize"}),
        ("import forward_models.base", {"forward_models.base"}),
        ("import ganinverse as gi; gi.runtime.rng", {"ganinverse.runtime"}),
        ("from ganinverse import mcmc; mcmc.lbfgs", {"ganinverse.mcmc.lbfgs"}),
        ("import ganinverse as gi; gi.mcmc.maximize; gi.GaussianPrior.fit", set()),
    ],
)
def test_private_names_are_detected(source, expected):
    assert find_private_names(source) == expected
