"""Prints kernels as formulas. The text of a canonical kernel is also its cache key."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.expr import (
    TRUE,
    Apply,
    Argument,
    Arranged,
    Check,
    Const,
    Expr,
    IsNegative,
    Load,
    Position,
    Reduce,
    Scan,
)
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.kernel import Kernel, Loop, Nest, Repeat, Store, nested

_LONGEST_INLINE = 60


def format_kernel(kernel: Kernel) -> str:
    return "\n".join(_lines(nested(zip(kernel.nests, kernel.loops, strict=True))))


def format_loop(loop: Loop) -> str:
    count = f"min({loop.count}, {loop.most})" if loop.most else loop.count
    steps = f", {loop.step} at a time" * (loop.step > 1)
    return f"for {loop.counter} < {count}{steps}{', backwards' * loop.is_reversed}:"


def _lines(body: Sequence[Nest | Repeat[Nest]]) -> Iterator[str]:
    for item in body:
        if isinstance(item, Repeat):
            yield format_loop(item.loop)
            yield from (f"  {line}" for line in _lines(item.body))
        else:
            yield from _nest_lines(item)


def fingerprint(kernel: Kernel) -> str:
    """Return text that is equal for two canonical kernels only if their code is the same."""
    buffers = [(buffer.name, buffer.dtype) for buffer in kernel.buffers]
    sizes = [(s, s.is_positive, s.is_nonnegative, kernel.hints.get(s)) for s in kernel.sizes]
    nests = [(nest.parallel, [node.dtype for node in nest.nodes]) for nest in kernel.nests]
    nodes = [node for nest in kernel.nests for node in nest.nodes]
    faults = [kernel.faults.index(node.fault) for node in nodes if isinstance(node, Check)]
    # Schedules go by the range of an index that is read from memory, which formulas do not show.
    atoms = (atom for nest in kernel.nests for _, at in nest.accesses for atom, _ in at.terms)
    ranges = [atom.bounds() for atom in atoms if atom.values]
    held = kernel.recurrence and (kernel.recurrence.state, kernel.recurrence.outputs)
    head = f"{buffers} {sizes} {len(kernel.arguments)} {nests} {faults} {ranges} {held}"
    return f"{head}\n{format_kernel(kernel)}"


def _nest_lines(nest: Nest) -> list[str]:
    users: list[Expr | Store] = [*nest.nodes, *nest.stores]
    uses = Counter(operand for user in users for operand in user.operands)
    texts: dict[Expr, str] = {}
    lines: list[str] = []
    for node in nest.nodes:
        text = _format(node, texts.__getitem__)
        is_shared = uses[node] > 1 and node.operands
        if is_shared or len(text) > _LONGEST_INLINE:
            free = ", ".join(var.name for var in nest.variables if var in node.free)
            name = f"t{len(lines)}({free})" if free else f"t{len(lines)}"
            lines.append(f"{name} = {_bare(node, text)}")
            text = name
        texts[node] = text
    for store in nest.stores:
        target = f"{store.buffer.name}[{store.index.format(texts.__getitem__)}]"
        loops = f"  for {_ranges(store.over, texts.__getitem__)}" if store.over else ""
        lines.append(f"{target} {store.mode.value} {_bare(store.value, texts[store.value])}{loops}")
    return lines


def _ranges(variables: tuple[Var, ...], text: Callable[[Expr], str]) -> str:
    def end(var: Var) -> str:
        return f"min({var.limit.format(text)}, {var.extent})" if var.limit else str(var.extent)

    return ", ".join(f"{var.name} < {end(var)}" for var in variables)


def _bare(node: Expr, text: str) -> str:
    is_infix = isinstance(node, Apply) and node.prim.symbol
    return text[1:-1] if is_infix and text.startswith("(") else text


def _format(node: Expr, text: Callable[[Expr], str]) -> str:
    def listed(args: tuple[Expr, ...]) -> str:
        return ", ".join(_bare(arg, text(arg)) for arg in args)

    match node:
        case Const():
            return str(node.value)
        case Argument(name):
            return name
        case Position(index):
            return f"({index.format(text)})"
        case IsNegative(index):
            return f"({index.format(text)} < 0)"
        case Load(buffer, index, mask):
            condition = "" if mask is TRUE else f" if {text(mask)}"
            return f"{buffer.name}[{index.format(text)}{condition}]"
        case Apply(prim, args) if prim.symbol:
            return f"({text(args[0])} {prim.symbol} {text(args[1])})"
        case Apply(prim, args, dtype):
            return f"{dtype if prim is prims.CAST else prim}({listed(args)})"
        case Check(value, ok):
            return f"check({listed((value, ok))})"
        case Arranged(reducer, over, args, at=at, length=length):
            row = f"{reducer}[{_ranges(over, text)}]({listed(args)})"
            return f"{row}[{at.format(text)} of {length}]"
        case Reduce(reducer, over, args, fixed_order, pick):
            name = f"{'fixed-order ' * fixed_order}{reducer}{f'.{pick}' * node.shares_state}"
            return f"{name}[{_ranges(over, text)}]({listed(args)})"
        case Scan(reducer, along, arg):
            return f"running {reducer}[{along.name}]({listed((arg,))})"
    raise TypeError(f"not a kernel expression: {type(node).__name__}")
