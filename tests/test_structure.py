"""Imports form no circle, and the public methods are documented."""

import ast
import graphlib
import inspect
import re
from pathlib import Path

import skorch_keras_accel
from skorch_keras_accel import callbacks

import pytest

PACKAGE = Path(skorch_keras_accel.__file__).parent
TREES = {
    path.relative_to(PACKAGE).with_suffix("").parts: ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}
PUBLIC_CLASSES = [
    each
    for module in (skorch_keras_accel, callbacks)
    for name in module.__all__
    if isinstance(each := getattr(module, name), type)
]


def imports_of(module):
    """Return the modules of the package that one imports anywhere, also in a function."""
    found = set()
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = (*module[: -node.level], *(node.module.split(".") if node.module else ()))
            for alias in node.names:
                named = (*base, alias.name)
                candidates = [named, (*named, "__init__"), base, (*base, "__init__")]
                found.add(next(each for each in candidates if each in TREES))
    return found


def test_no_imports_form_a_circle():
    graph = {module: imports_of(module) for module in TREES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(TREES)


@pytest.mark.parametrize("cls", PUBLIC_CLASSES)
def test_each_public_method_documents_its_parameters_and_its_result(cls):
    methods = {k: getattr(v, "__func__", v) for k, v in vars(cls).items() if k[0] != "_"}
    for name, method in methods.items():
        if inspect.isfunction(method):
            doc, signature = inspect.getdoc(method) or "", inspect.signature(method)
            described = set(re.findall(r"\w+", doc.partition("Parameters\n---")[2]))
            assert doc, name
            assert signature.parameters.keys() - {"self", "cls"} <= described, name
            has_result = signature.return_annotation is not None
            assert has_result == bool(re.search(r"(Returns|Yields)\n---", doc)), name
