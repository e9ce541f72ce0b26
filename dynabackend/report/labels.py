"""Names each step as its user knows it: by module, ops, shape and source line."""

from __future__ import annotations

import math
import re

from dynabackend.graph.graph import Node, made_by
from dynabackend.graph.source_lines import source_lines
from dynabackend.graph.values import Computed, Tensor
from dynabackend.ops.registry import LIBRARY_OPS
from dynabackend.planning.costs import nbytes, points
from dynabackend.planning.plan import Launch
from dynabackend.report.findings import Label, Layer
from dynabackend.report.traffic import nodes_of, results_of, sizes_of
from dynabackend.torch_api import core
from dynabackend_codegen.ir.expr import Expr, Reduce, loops_of
from dynabackend_codegen.ir.sizes import estimate

_REDUCTION_WEIGHT = 4  # a reduction sets a kernel's loops, so it counts for more than an addition
# These parts of an op's name only say which of ATen's variants it is.
_VARIANT = re.compile(r"^_?(native_)?|_(legit\w*|flash|efficient|cudnn|for_cpu)")


def label_of(step: Launch | Node) -> Label:
    """Return the label of a step. A kernel takes the module and the line of its heaviest op."""
    nodes, results = nodes_of(step), results_of(step)
    largest = max(results, key=nbytes, default=None)
    shape = str(largest.type) if largest else ""
    if not nodes:
        return Label("copy", shape)
    names = {node: short_name(node) for node in nodes}
    main = nodes[0]
    if isinstance(step, Launch):
        most = _largest_loop(step)
        work = {node: _work(node, most) for node in nodes}
        main = max(nodes, key=lambda node: sum(work[node].values()))
        for node in nodes:
            if node.op in LIBRARY_OPS and not any(isinstance(x, Reduce) for x in work[node]):
                # Another kernel does the product itself.
                is_copy = _is_operand(results, node)
                names[node] = f"{'packing for' if is_copy else 'bias of'} {names[node]}"
    ops = ", ".join(dict.fromkeys(names[node] for node in (main, *nodes)))
    stack = [(_module_path(source), kind) for source, kind in main.modules]
    numbered = (
        Layer(path, getattr(kind, "__name__", str(kind)))
        for path, kind in stack
        if path.rpartition(".")[2].isdigit()
    )
    line = next(iter(source_lines([main, *nodes])), None)
    return Label(ops, shape, stack[-1][0] if stack else "", next(numbered, None), line)


def short_name(node: Node) -> str:
    """Return the name of a node's op without its namespace or overload."""
    parts = node.op_name.split(".")
    return _VARIANT.sub("", parts[min(1, len(parts) - 1)])


def as_written(source: str) -> str:
    """Turn Dynamo's text for where a value comes from into the user's own."""
    text = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", source)
    return re.sub(
        rf"\.(?:{core.SUBMODULES}|{core.PARAMETERS}|{core.BUFFERS})\['([^']*)'\]", r".\1", text
    )


def _module_path(source: str) -> str:
    """Return a path as `named_modules` gives it. In wrappers, the root is `fn` or `args[0]`."""
    dotted = re.sub(r"\[(\d+)\]", r".\1", as_written(source))
    return re.sub(r"^(self|fn|args\.0)(\.|$)", "", dotted)


def _is_operand(tensors: list[Tensor], node: Node) -> bool:
    """Return whether one of the tensors is a copy that the node's reduction reads."""
    reducing = (x for x in made_by(node) if isinstance(x, Computed) and x.reductions)
    return any(read.tensor in tensors for x in reducing for read in x.reads)


def _largest_loop(launch: Launch) -> int:
    """Return how often a kernel evaluates its innermost expression."""
    kernel, sizes = launch.kernel, sizes_of(launch)
    loops = [loops_of(node) for nest in kernel.nests for node in nest.nodes]
    return max((math.prod(estimate(var.extent, sizes) for var in x) for x in loops), default=0)


def _work(node: Node, most: int) -> dict[Expr, int]:
    """Count the evaluations of a node's expressions. Those beyond `most` are another kernel's."""
    counts = {x: points(t.env, loops_of(x)) for t in made_by(node) for x in t.nodes}
    weight = lambda x: _REDUCTION_WEIGHT if isinstance(x, Reduce) else 1
    return {x: count * weight(x) for x, count in counts.items() if count <= most}
