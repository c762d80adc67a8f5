"""Imports point down the table in docs/architecture.md, also those inside functions."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ORDER = [
    "recipes",
    "run",
    "causal",
    "data",
    "models",
    "weights",
    "distributed",
    "memory",
    "attention quant schedulers distill",
    "errors console files flags rng compat",
    "kernels",
]
LEVELS = {room: level for level, rooms in enumerate(ORDER) for room in rooms.split()}
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for folder in ("recipes", "common", "kernels")
    for path in (ROOT / folder).rglob("*.py")
}


def imported(source):
    """The project's modules that `source` imports. Of `from a import b`, that is a.b if it is a module, else a."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "a relative import would escape these checks"
            for alias in node.names:
                name = ".".join(filter(None, (getattr(node, "module", None), alias.name))).removeprefix("reeltune.")
                yield from [module for module in (name, name.rpartition(".")[0]) if module in SOURCES][:1]


@pytest.fixture(scope="module")
def graph():
    return {module: set(imported(path.read_text())) for module, path in SOURCES.items() if module != "common"}


def level(module):
    room = module.removeprefix("common.").partition(".")[0]
    assert room in LEVELS, f"give {module} a place in ORDER"
    return LEVELS[room]


def test_every_form_of_import_is_seen():
    source = """
import reeltune.kernels.launch, torch
from reeltune.common import data
def later():
    from reeltune.common.run import Run
"""
    assert set(imported(source)) == {"kernels.launch", "common.data", "common.run"}


def test_imports_point_down(graph):
    assert [(module, other) for module in graph for other in graph[module] if level(other) < level(module)] == []


def test_no_recipe_is_imported(graph):
    assert [(module, other) for module in graph for other in graph[module] if other.startswith("recipes")] == []


def test_there_is_no_cycle(graph):
    assert set(TopologicalSorter(graph).static_order()) == set(graph)
