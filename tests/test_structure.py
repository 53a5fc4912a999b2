"""What docs/architecture.md says of the modules. The order of the parts is for `make lint`."""

import ast
from collections import Counter
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import layerknn as lk

ROOT = Path(lk.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): (
        ast.parse(path.read_text("utf-8"))
    )
    for path in ROOT.rglob("*.py")
}


def imported(tree):
    """Those inside functions and under TYPE_CHECKING count too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def in_order(modules):
    graph = {name: set(imported(tree)) for name, tree in modules.items()}
    return list(TopologicalSorter(graph).static_order())


def test_no_modules_import_one_another():
    order = in_order(MODULES)
    assert order.index("layerknn.core.errors") < order.index("layerknn.run")


def test_a_cycle_inside_a_function_would_be_found():
    cycle = ast.parse("def late():\n    from layerknn.run import Run")
    with pytest.raises(CycleError):
        in_order(MODULES | {"layerknn.core.errors": cycle})


def test_no_class_name_has_two_meanings():
    nodes = (node for tree in MODULES.values() for node in tree.body)
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
    assigned = (x for tree in MODULES.values() for x in tree.body if isinstance(x, ast.Assign))
    assert {ast.unparse(node.targets[0]) for node in assigned} & names.keys() == set()
