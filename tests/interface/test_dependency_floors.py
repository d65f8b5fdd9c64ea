"""The lower bounds exclude releases that fail on import, in both lists of dependencies."""

import re
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
#: meshio uses np.string_, which NumPy 2 lacks, and Pyro torch.jit.script, which torch 2.16 lacks.
BROKEN_RELEASES = {"meshio": "5.3.4", "pyro-ppl": "1.9.2"}


def test_releases_that_fail_on_import_are_excluded():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    environment = re.findall(r"- (\S+>=\S+)", (ROOT / "environment.yml").read_text())
    for lines in (project["dependencies"], environment):
        specifiers = {line.name: line.specifier for line in map(Requirement, lines)}
        for name, version in BROKEN_RELEASES.items():
            assert version not in specifiers[name]
