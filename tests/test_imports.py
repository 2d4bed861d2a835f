"""Imports run one way, so that each part can be read without those above it."""

import ast
import graphlib
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("adapters", "replay", "streamer")

# A part of `streamer` may import only from the rows above its own.
LAYERS = (
    ("clock", "errors", "priority", "processes"),
    ("logs", "schedule"),
    ("settings",),
    ("engine",),
    ("store",),
    ("evaluation",),
    ("sources.recording",),
    ("daemon",),
    ("adapt",),
    ("web",),
    ("sources",),
    ("launch",),
    ("api", "demo", "paper"),
    ("export",),
    ("cli",),
    ("__main__",),
)


@cache
def imports():
    """The project's modules that each module imports, inside functions too."""
    paths = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    modules = {module_name(path): path for path in paths}
    return {name: set(imported(path, modules)) - {name} for name, path in modules.items()}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imported(path, modules):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in modules)
        elif isinstance(node, ast.ImportFrom) and node.module in modules:
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in modules else node.module


def part_of(module):
    """The row and the name of the part of `streamer` that holds the module."""
    for row, parts in enumerate(LAYERS):
        for part in parts:
            if f"{module}.".startswith(f"streamer.{part}."):
                return row, part
    raise AssertionError(f"{module} has no place in LAYERS")


@pytest.mark.parametrize("package", ["adapters", "replay"])
def test_the_lower_packages_import_neither_the_daemon_nor_each_other(package):
    used = {
        other.partition(".")[0]
        for module, others in imports().items()
        if module.startswith(package)
        for other in others
    }
    assert used == {package}


def test_each_part_of_the_daemon_imports_only_the_parts_below_it():
    upwards = []
    for module, others in imports().items():
        if module.startswith("streamer."):
            row, part = part_of(module)
            for other in (each for each in others if each.startswith("streamer.")):
                other_row, other_part = part_of(other)
                if other_part != part and other_row >= row:
                    upwards.append(f"{module} imports {other}")
    assert upwards == []


def test_no_modules_import_each_other_in_a_circle():
    order = graphlib.TopologicalSorter(imports()).static_order()  # raises, naming the circle
    assert set(order) == set(imports())


def test_the_command_line_imports_nothing_slow():
    slow = {"numpy", "numba", "pyarrow", "torch", "fastapi"}
    script = f"import sys, streamer.cli; print({slow} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
