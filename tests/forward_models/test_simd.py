"""The on-disk cache of the numba kernels."""

import ast
import runpy
from pathlib import Path

import forward_models

PACKAGE_DIRECTORY = Path(forward_models.__file__).parent
KERNEL_SOURCE = """
from forward_models.backends.simd import compile_kernel

@compile_kernel
def run_kernel():
    pass
"""


def test_editing_a_sibling_module_changes_the_cache_key(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNEL_SOURCE)

    def get_cache_key(tile_size):
        (tmp_path / "constants.py").write_text(f"TILE_SIZE = {tile_size}")
        return runpy.run_path(tmp_path / "kernels.py")["run_kernel"].py_func.__qualname__

    assert get_cache_key(4) == get_cache_key(4) != get_cache_key(8)


def test_kernels_inline_only_code_that_the_cache_key_covers():
    function_count = 0
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        statements = ast.parse(path.read_text()).body
        unhashed_names = {
            alias.asname or alias.name
            for node in statements
            if isinstance(node, ast.ImportFrom) and node.level
            if (node.level > 1 or "." in (node.module or "")) and node.module != "backends.simd"
            for alias in node.names
        }
        for function in statements:
            decorators = map(ast.unparse, getattr(function, "decorator_list", []))
            if any(name.endswith(("compile_kernel", "_subroutine")) for name in decorators):
                function_count += 1
                nodes = [node for statement in function.body for node in ast.walk(statement)]
                used_names = {node.id for node in nodes if isinstance(node, ast.Name)}
                assert not used_names & unhashed_names, f"{path}: {function.name}"
    assert function_count > 20
