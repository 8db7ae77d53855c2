import ast
from pathlib import Path

import fmal_torchrl

PACKAGE = Path(fmal_torchrl.__file__).parent
LIBRARY = ["core", "objectives", "memory", "models", "envs", "fitting", "library", "__init__"]
ORDER = [
    *LIBRARY,
    "methods",
    "config",
    "results",
    "training",
    "tracking",
    "analysis",
    "report",
    "runs",
    "recipe",
    "cli",
]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_a_part_imports_only_those_before_it():
    imports = {
        (path.relative_to(PACKAGE).parts[0].removesuffix(".py"), name.split(".")[1])
        for path in PACKAGE.rglob("*.py")
        for name in imported(path)
        if name.startswith("fmal_torchrl.")
    }
    assert ("cli", "recipe") in imports
    assert [(part, other) for part, other in imports if ORDER.index(other) > ORDER.index(part)] == []
