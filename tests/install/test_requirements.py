"""What pyproject.toml declares, against what the source imports and what is pinned."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

CHECKOUT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
PROJECT = PYPROJECT["project"]
PACKAGES = PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]


def by_name(lines):
    return {canonicalize_name(each.name): each.specifier for each in map(Requirement, lines)}


DECLARED = by_name(PROJECT["dependencies"] + PROJECT["optional-dependencies"]["wandb"])


def imported_modules(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


def test_every_package_that_the_source_imports_is_declared():
    files = [file for package in PACKAGES for file in (CHECKOUT / package).rglob("*.py")]
    imported = {name.partition(".")[0] for file in files for name in imported_modules(file)}
    others = imported - sys.stdlib_module_names - {Path(package).name for package in PACKAGES}
    providers = packages_distributions()
    undeclared = [
        name
        for name in others
        if DECLARED.keys().isdisjoint(map(canonicalize_name, providers.get(name, [name])))
    ]
    assert "torch" in others and undeclared == []


def test_every_dependency_has_a_lower_bound_and_a_pin_within_its_bounds():
    pins = by_name((CHECKOUT / "constraints.txt").read_text().split())
    for name, bounds in DECLARED.items():
        assert ">=" in {bound.operator for bound in bounds}, name
        if name != "triton":  # which a CUDA build of torch pins
            [pin] = pins[name]
            assert pin.version in bounds, name
