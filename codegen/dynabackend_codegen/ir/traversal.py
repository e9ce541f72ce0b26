"""Traverses and rewrites expression DAGs without recursion."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from dynabackend_codegen.ir.expr import Expr
from dynabackend_codegen.ir.index import Index, Var
from dynabackend_codegen.ir.sizes import Size


def postorder(
    roots: Iterable[Expr],
    stop: Callable[[Expr], bool] | None = None,
    definitions: Mapping[Expr, Expr] | None = None,
) -> list[Expr]:
    """List every node once, operands first, skipping the subgraphs at which `stop` holds.

    A node in `definitions` is taken to have its definition as its only operand.
    """
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack: list[Expr | None] = [*reversed([*roots])]
    parents: list[Expr] = []  # each is finished when the None below its operands comes up
    while stack:
        if (node := stack.pop()) is None:
            order.append(parents.pop())
        elif node not in seen:
            seen.add(node)
            if stop is None or not stop(node):
                parents.append(node)
                if definitions and node in definitions:
                    stack += None, definitions[node]
                else:
                    stack += None, *node.operands[::-1]
    return order


class Rewriter:
    """Rebuilds expressions from the leaves up, remembering what it has done.

    `variables` replaces loop variables, bound ones too: a reduction over `k` with `k` replaced by
    `4*a + b` becomes one over `a` and `b`. `after` may replace each rebuilt node. `replaced`
    gives the results for some nodes outright, and `definitions` what to rewrite in their place.
    """

    def __init__(
        self,
        variables: Mapping[Var, Index] | None = None,
        after: Callable[[Expr], Expr] | None = None,
        size: Callable[[Size], Size] | None = None,
        replaced: Mapping[Expr, Expr] | None = None,
        definitions: Mapping[Expr, Expr] | None = None,
    ) -> None:
        self._definitions = definitions or {}
        self._variables = variables or {}
        self._after = after
        self._size = size
        self._done: dict[Expr, Expr] = dict(replaced or {})

    def expr(self, expr: Expr) -> Expr:
        done = self._done
        if expr not in done:
            for node in postorder([expr], done.__contains__, self._definitions):
                if node in self._definitions:
                    done[node] = done[self._definitions[node]]
                    continue
                rebuilt = self.rebuilt(node)
                done[node] = self._after(rebuilt) if self._after else rebuilt
        return done[expr]

    def rebuilt(self, node: Expr) -> Expr:
        """Return a node with its parts rewritten. Its operands have been already."""
        return node.rebuild(self) if node.operands or node.indices else node

    def index(self, index: Index) -> Index:
        return index.substitute(self._variables, self.expr, self._size)

    def bound(self, variables: tuple[Var, ...]) -> tuple[Var, ...]:
        loops: list[Var] = []
        for var in variables:
            index = self.index(var.index) if var.values else self._variables.get(var)
            loops += (var,) if index is None else index.digits() or ()
        return tuple(loops)
