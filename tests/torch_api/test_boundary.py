"""Only `dynabackend/torch_api` uses torch's private API."""

import ast
import re
from pathlib import Path

import pytest
import torch

PACKAGE = Path(__file__).parents[2] / "dynabackend"
# The names of ATen's operators are public, and these are Python's own.
OPERATOR_NAMESPACES = ("aten", "prims", "quantized")
PYTHONS = {"_getframe", "_replace", "_asdict", "_fields"}
_graph = torch.fx.symbolic_trace(torch.nn.ReLU())
_samples = (torch.Tensor, _graph, _graph.graph, _graph.graph.output_node(), torch.ops.aten.add.out)
TORCHS = {name for sample in _samples for name in dir(sample)} | {"_boxed_call"}


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None and name not in PYTHONS


def may_own_private_names(owner):
    return ast.unparse(owner).rpartition(".")[2] in ("self", "cls", *OPERATOR_NAMESPACES)


def is_private_use(node):
    match node:
        case ast.Import(names) | ast.ImportFrom(_, names):
            paths = [f"{getattr(node, 'module', '')}.{x.name}".strip(".").split(".") for x in names]
            return any(path[0] == "torch" and any(map(is_private, path)) for path in paths)
        case ast.Attribute(
            ast.Attribute(_, "node"), "hint" | "expr" | "shape_env" | "is_nested_int"
        ):
            return True
        case ast.Attribute(owner, name):
            return is_private(name) and not may_own_private_names(owner)
        case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [owner, ast.Constant(name), *_]):
            is_of_symbol = isinstance(owner, ast.Attribute) and owner.attr == "node"
            return is_of_symbol or (is_private(name) and not may_own_private_names(owner))
        case ast.keyword(str(name)):
            return is_private(name)
        case ast.Constant(str(text)):  # a key of some `__dict__`, or generated code
            return (is_private(text) and text in TORCHS) or re.search(r"(?<!aten)\._[a-zA-Z]", text)
    return False


def private_uses(source):
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    docstrings = {node for node in docstrings if isinstance(node, ast.Constant)}
    return [node for node in nodes if node not in docstrings and is_private_use(node)]


def test_no_other_package_uses_private_api():
    found = [
        f"{path.relative_to(PACKAGE)}:{node.lineno}: {ast.unparse(node)}"
        for path in sorted(PACKAGE.rglob("*.py"))
        if path.parent.name != "torch_api"
        for node in private_uses(path.read_text())
    ]
    assert not found, "give these a name in dynabackend/torch_api:\n" + "\n".join(found)


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch import _C",
        "from torch.utils._pytree import tree_map",
        "torch._C.thing()",
        "self.tensor._version",
        "size.node.hint",
        "getattr(size.node, 'hint', None)",
        "getattr(op, '_anything', None)",
        "vars(module)['_parameters']",
        "table.update(_compiled_call_impl=None)",
        "code = f'{name}._is_zerotensor()'",
    ],
)
def test_each_kind_of_use_is_found(source):
    assert private_uses(source)


def test_operators_and_our_own_names_are_not_private_api():
    assert not private_uses("aten._softmax.default, self._cache, getattr(aten, '_cdist_forward')")
