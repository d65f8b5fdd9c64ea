"""Type tags are registered on import, so only a new process shows a missing import."""

import subprocess
import sys

LIST_UNREGISTERED_TAGS = """
import importlib, pkgutil
import ganinverse
from ganinverse.storage.schema import SCHEMAS_BY_TAG

ganinverse.load
registered_tags = set(SCHEMAS_BY_TAG)
for module in pkgutil.walk_packages(ganinverse.__path__, "ganinverse."):
    if module.name != "ganinverse.__main__":
        importlib.import_module(module.name)
file_tags = {tag for tag, schema in SCHEMAS_BY_TAG.items() if schema.attributes is not None}
assert "GridGenerator" in file_tags
print(sorted(file_tags - registered_tags))
"""


def test_load_alone_registers_every_class_of_the_file_format():
    output = subprocess.check_output([sys.executable, "-c", LIST_UNREGISTERED_TAGS], text=True)
    assert output.strip() == "[]"
