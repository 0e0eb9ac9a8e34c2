"""The layout of trl/fork/, and of its tests."""

import ast
import importlib.util

import pytest

from scripts.series.project import Project


pytestmark = pytest.mark.quick

LAYERS = "common data tokens compute adapters checks evaluation checkpoints hooks ppo commands".split()
PROJECT = Project()


def imported_by(path, package):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_every_package_is_a_layer():
    assert {path.parent.name for path in PROJECT.package.glob("*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_package_imports_only_those_before_it(layer):
    later = tuple(f"trl.fork.{name}." for name in LAYERS[LAYERS.index(layer) + 1 :])
    for path in (PROJECT.package / layer).rglob("*.py"):
        package = ".".join(("trl.fork", *path.parent.relative_to(PROJECT.package).parts))
        assert not [name for name in imported_by(path, package) if f"{name}.".startswith(later)], path


@pytest.mark.parametrize("layer", LAYERS)
def test_the_quick_tests_touch_every_package(layer):
    assert any("pytest.mark.quick" in path.read_text() for path in (PROJECT.root / "tests" / layer).glob("test_*.py"))


def test_no_test_file_imports_another():
    for path in (PROJECT.root / "tests").rglob("*.py"):
        names = imported_by(path, ".".join(path.parent.relative_to(PROJECT.root).parts))
        assert not [name for name in names if name.startswith("tests.") and ".test_" in name], path
