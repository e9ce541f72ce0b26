"""Puts nests in a normal form, so that equal regions give equal kernels and compile once."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import sympy

from dynabackend_codegen.ir.expr import Argument, Buffer, Expr, Load
from dynabackend_codegen.ir.index import Index, Var, as_index
from dynabackend_codegen.ir.kernel import Held, Kernel, Nest, Recurrence
from dynabackend_codegen.ir.sizes import Hints, Size, atoms, estimate, normal, product
from dynabackend_codegen.ir.traversal import Rewriter

_VARIABLE_NAMES = "ijklmpqr"
_EXACT_HINTS = 64  # a tile that does not divide an extent this short wastes much of its work


@dataclass(frozen=True)
class Invocation:
    """A canonical kernel, and what each of its parameters stands for."""

    kernel: Kernel
    buffers: list[Buffer]
    sizes: list[Size]
    arguments: list[Argument]


def canonicalize(
    nests: Sequence[Nest], hints: Hints, recurrence: Recurrence | None = None
) -> Invocation:
    # The axes of a recurrence's state stay apart, so that a target can divide them.
    nests = nests if recurrence else [merge_variables(nest) for nest in nests]
    state = recurrence.state if recurrence else {}
    written = list(dict.fromkeys(store.buffer for nest in nests for store in nest.stores))
    loaded = dict.fromkeys(node.buffer for nest in nests for node in nest.loads)
    read = [buffer for buffer in loaded if buffer not in written and buffer not in state]
    held = [buffer for buffer in state if buffer in written or buffer in loaded]
    written = [buffer for buffer in written if buffer not in state]
    buffers = {buffer: replace(buffer, name=f"in{n}") for n, buffer in enumerate(read)}
    buffers |= {buffer: replace(buffer, name=f"out{n}") for n, buffer in enumerate(written)}
    parameters = list(buffers)
    buffers |= {buffer: replace(buffer, name=f"state{n}") for n, buffer in enumerate(held)}
    floats = dict.fromkeys(x for nest in nests for x in nest.nodes if isinstance(x, Argument))
    arguments = {node: Argument(f"a{n}", node.dtype) for n, node in enumerate(floats)}
    symbols: dict[sympy.Expr, sympy.Symbol] = {}
    loops = dict.fromkeys(x for each in (recurrence.loops if recurrence else ()) for x in each)
    counters = {loop.counter: _symbol_like(loop.counter, f"s{n}") for n, loop in enumerate(loops)}

    def rename_size(size: Size) -> Size:
        if type(size) is int:
            return size
        for atom in atoms(size):
            if atom not in symbols and atom not in counters:
                symbols[atom] = _symbol_like(atom, f"n{len(symbols)}")
        return normal(size.xreplace(symbols | counters))

    def rename_leaf(node: Expr) -> Expr:
        if isinstance(node, Load):
            return Load(buffers[node.buffer], node.index, node.mask)
        return arguments[node] if isinstance(node, Argument) else node

    renamed = []
    for nest in nests:
        variables: dict[Var, Index] = {}
        for n, var in enumerate(nest.variables):
            name = _VARIABLE_NAMES[n : n + 1] or f"i{n}"
            limit = var.limit and Rewriter(variables, rename_leaf, rename_size).index(var.limit)
            variables[var] = Var(rename_size(var.extent), name, limit).index
        nest = nest.rewritten(Rewriter(variables, rename_leaf, rename_size))
        stores = (replace(store, buffer=buffers[store.buffer]) for store in nest.stores)
        renamed.append(Nest(tuple(stores), nest.parallel))
    if recurrence:
        new = {
            x: x._replace(counter=counters[x.counter], count=rename_size(x.count)) for x in loops
        }
        recurrence = Recurrence(
            tuple(tuple(map(new.__getitem__, each)) for each in recurrence.loops),
            {buffers[buffer]: Held(*map(rename_size, state[buffer])) for buffer in held},
            {buffers[buffer]: rename_size(recurrence.outputs[buffer]) for buffer in written},
        )
    likely = {symbol: _bucket(estimate(atom, hints)) for atom, symbol in symbols.items()}
    passed = tuple(buffers[buffer] for buffer in parameters), tuple(likely)
    kernel = Kernel(tuple(renamed), *passed, tuple(arguments.values()), likely, recurrence)
    return Invocation(kernel, parameters, list(symbols), list(arguments))


def _symbol_like(atom: sympy.Expr, name: str) -> sympy.Symbol:
    sign = "positive" if atom.is_positive else "nonnegative" if atom.is_nonnegative else "real"
    return sympy.Symbol(name, integer=True, **{sign: True})


def _bucket(size: int) -> int:
    """Round a size past `_EXACT_HINTS` up to a power of two, so that sizes share a kernel."""
    return size if size <= _EXACT_HINTS else 1 << (size - 1).bit_length()


def merge_variables(nest: Nest) -> Nest:
    """Coalesce adjacent loops that every index uses as if they were one loop."""
    loop_lists = [store.over for store in nest.stores]
    loop_lists += [node.over for node in nest.reductions]
    if all(len(loops) < 2 for loops in loop_lists):
        return nest
    outer = {index for node in nest.nodes for index in node.indices}
    outer.update(store.index for store in nest.stores)
    indices = outer | {quotient.dividend for index in outer for quotient in index.quotients()}
    steps = [dict(index.terms) for index in indices]
    fixed = nest.scanned.union(nest.ragged, *(x.over for x in nest.reductions if x.fixed_order))

    def walk_as_one(a: Var, b: Var) -> bool:
        if a in fixed or b in fixed or (a in nest.parallel) != (b in nest.parallel):
            return False
        return all(
            (a, b) in itertools.pairwise(loops) for loops in loop_lists if a in loops or b in loops
        ) and all(step.get(a, 0) == normal(step.get(b, 0) * b.extent) for step in steps)

    pairs = dict.fromkeys(pair for loops in loop_lists for pair in itertools.pairwise(loops))
    inner_of = {a: b for a, b in pairs if walk_as_one(a, b)}
    renames: dict[Var, Index] = {}
    for first in [var for var in inner_of if var not in inner_of.values()]:
        run = [first]
        while run[-1] in inner_of:
            run.append(inner_of[run[-1]])
        renames |= dict.fromkeys(run[:-1], as_index(0))
        renames[run[-1]] = Var(product(var.extent for var in run)).index
    return nest.rewritten(Rewriter(renames)) if renames else nest
