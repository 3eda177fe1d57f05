"""The package's shape: imports point one way, and what users can reach says what it does."""

import ast
import inspect
from functools import cached_property
from importlib.util import resolve_name
from pathlib import Path

import pytest

import pyig
from pyig.atlas import views
from pyig.atlas.mistakes import Mistake
from pyig.atlas.report import Report
from pyig.effects.ablation import LayerAblation
from pyig.graph.parts import Edge, Node
from pyig.network.geometry import Field
from pyig.network.listing import LayerInfo
from pyig.render.drawing import Drawing

# A part imports only those after it. The reference takes the types of its results from the ops.
PARTS = [
    "cli",
    "demo",
    "atlas",
    "render",
    "graph",
    "effects",
    "network",
    "check",
    "models",
    "reference",
    "ops",
    "store",
]
NEVER = {"network": {"models", "ops"}, "render": {"models", "ops"}}
ROOT = Path(pyig.__file__).parent


def parts_imported(source, package):
    """Name the parts that a module imports, also inside its functions. `pyig` itself counts as its highest part."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    own = [[*name.split("."), ""][1] for name in names if name.partition(".")[0] == "pyig"]
    return {part if part in PARTS else "atlas" for part in own}


def test_imports_of_every_form_are_seen():
    source = "import numpy, pyig.cli.commands\nfrom pyig import ops, fit\ndef late():\n    from ..graph import parts"
    assert parts_imported(source, "pyig.network") == {"cli", "ops", "atlas", "graph"}


def test_every_part_has_a_place():
    found = {path.relative_to(ROOT).parts[0].removesuffix(".py") for path in ROOT.rglob("*.py")}
    assert found - {"__init__", "__main__"} == set(PARTS)


@pytest.mark.parametrize("part", PARTS)
def test_imports_point_down(part):
    allowed = set(PARTS[PARTS.index(part) :]) - NEVER.get(part, set())
    for path in [*ROOT.glob(f"{part}.py"), *ROOT.glob(f"{part}/**/*.py")]:
        package = ".".join(path.parent.relative_to(ROOT.parent).parts)
        assert parts_imported(path.read_text("utf-8"), package) <= allowed, path


def reachable(value):
    """Give a public thing, and all the public functions, classes, methods and properties that pyig defines in it.

    An op's docstring serves its twin in the reference too.
    """
    yield value
    if inspect.ismodule(value):
        names = getattr(value, "__all__", None) or [name for name in vars(value) if not name.startswith("_")]
        for member in (getattr(value, name) for name in names):
            twin = value is pyig.reference and getattr(member, "__name__", "") in pyig.ops.__all__
            if (value is pyig or getattr(member, "__module__", "").startswith("pyig")) and not twin:
                yield from reachable(member)
    elif inspect.isclass(value):
        for name in (name for name in dir(value) if not name.startswith("_")):
            owner = next((base for base in value.__mro__ if name in vars(base)), object)
            member = getattr(value, name) if owner.__module__.startswith("pyig") else None
            if inspect.isroutine(member) or isinstance(member, property | cached_property):
                yield member


def is_described(value):
    text = inspect.getdoc(value) or ""
    return bool(text) and not text.startswith(f"{getattr(value, '__name__', '')}(")  # as records make up for themselves


def test_every_public_name_has_a_docstring():
    answers = [*views.View.__subclasses__(), *views._Drawn.__subclasses__(), Report, Drawing]
    records = [Edge, Field, LayerAblation, LayerInfo, Mistake, Node]
    public = [found for value in (pyig, *answers, *records) if value is not views._Drawn for found in reachable(value)]
    assert {pyig.fit, pyig.ops.assign, pyig.LayerHMM.fit, pyig.Atlas.layers} <= set(public)
    assert [getattr(value, "fget", value) for value in public if not is_described(value)] == []
