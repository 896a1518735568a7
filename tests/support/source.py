"""The package's own source files, for the tests that hold a rule over all of them."""

import ast
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]


@cache
def syntax_trees():
    """Each module's tree, by its path in the checkout."""
    paths = [path for top in ("collectors", "dashboard", "sglscope") for path in (ROOT / top).rglob("*.py")]
    return {
        path.resolve().relative_to(ROOT.resolve()).as_posix(): ast.parse(path.read_bytes()) for path in paths
    }


def imported_names(tree):
    """The dotted name of everything that is imported, in functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
