"""What planning makes of each node of a joint graph, which is what the partitioner goes by."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container

import torch
from torch import fx

from dynabackend.autodiff.joint import is_view
from dynabackend.autodiff.traced import hold_if_true, symbolic_bytes
from dynabackend.graph.graph import Graph, Node, Route, reachable, sources_of, tensors_in
from dynabackend.graph.values import Assembled, Computed, Tensor, View
from dynabackend.ops.registry import LIBRARY_OPS, Context, Form
from dynabackend.options import LIVE_MATRICES
from dynabackend.planning.analysis import Analysis
from dynabackend.planning.costs import call_work, own_work
from dynabackend.planning.pairwise import GROWTH
from dynabackend.planning.routes import EXPANSION
from dynabackend.shapes.layout import contiguous_strides
from dynabackend.torch_api.dynamo import takes_size_guards
from dynabackend_codegen.cost.estimate import Work, seconds
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.ir.sizes import estimate, is_static

_FAR = 1 << 20  # at this value of its symbols, a size shows how it grows

Analyser = Callable[[fx.GraphModule], tuple[Graph, Analysis, Context]]


class Facts:
    def __init__(self, module: fx.GraphModule, analyser: Analyser) -> None:
        graph, self._analysis, context = analyser(module)
        self.memory_budget = context.options.memory_budget
        self._machines, self.chunks = context.machine_for, self._analysis.chunks
        self._own: dict[Node, list[Tensor]] = {}
        for tensor in self._analysis.tensors:
            self._own.setdefault(tensor.origin, []).append(tensor)
        self._results = {
            node: tensors_in(graph.values.get(node.name)) for node in module.graph.nodes
        }
        self.forms = {node: self._form(node) for node in self._results}
        self._live = set(self._analysis.tensors)
        self._in_memory = self._live - self._analysis.unpacked
        self.pairwise = {
            node
            for node, results in self._results.items()
            if results and self._is_pairwise(results[0].base)
        }
        for node in filter(self._is_from_tables, self._results):
            self.forms[node] = Form.REDUCTION
            self.pairwise.add(node)
        self.may_guard = takes_size_guards()
        self._hold_products()

    def _is_from_tables(self, node: fx.Node) -> bool:
        """Return whether a product only gathers from far smaller ones, and so is soon redone."""
        results = self._results[node]
        origin = results[0].origin if results and node.target in LIBRARY_OPS else None
        if origin not in self._analysis.tabulated or not is_static(results[0].type.numel):
            return False
        products = (x for x in self._own[origin] if x in self._analysis.gemms)
        return all(x.estimated_numel * EXPANSION <= results[0].estimated_numel for x in products)

    def _hold_products(self) -> None:
        """Find the stored products that may outgrow the budget, since one cut serves all sizes.

        Dynamo traces again when one does. If it has already, or cannot, it counts as pairwise.
        """
        # An op such as `cdist` has its product inside, and a result of the same size.
        outer, budgeted = (
            {(x.origin.name, x.type.numel) for x in tensors if x.origin}
            for tensors in (self._analysis.outer_products, self._analysis.budget.allowed)
        )
        grown = {
            node: self._grown_from(node)
            for node, results in self._results.items()
            if node.target in LIBRARY_OPS and node not in self.pairwise
            if node.meta.get("partitioner_tag") != "is_backward"
            if results and not is_static(results[0].type.numel)
            if (node.name, results[0].type.numel) in outer | budgeted
        }
        # A matrix that the caller gets is as large in any case.
        grown = {node: own for node, own in grown.items() if not any(map(self._is_kept, own))}
        total = sum(map(symbolic_bytes, grown))
        excess = total * LIVE_MATRICES - self.memory_budget
        for node, own in grown.items():
            factors = sum(map(symbolic_bytes, node.all_input_nodes[-2:]))
            widening = symbolic_bytes(node) - EXPANSION * factors
            is_budgeted = (node.name, self._results[node][0].type.numel) in budgeted
            overrun = excess if is_budgeted else torch.sym_min(excess, widening)
            if not (self.may_guard and hold_if_true(overrun <= 0)):
                self.pairwise |= own

    def nodes_of(self, tensors: Container[Tensor]) -> set[fx.Node]:
        """Return the nodes that have one of the tensors, or a view of it, among their results."""
        return {n for n, own in self._results.items() if any(x.base in tensors for x in own)}

    def _is_kept(self, node: fx.Node) -> bool:
        return any(user.op == "output" for user in node.users)

    def _grown_from(self, product: fx.Node) -> set[fx.Node]:
        """Return a product, and the formulas of it that grow as it does."""
        numel = self._results[product][0].type.numel
        far = dict.fromkeys(numel.free_symbols, _FAR)

        def grows_alike(user: fx.Node) -> bool:
            results = self._results[user]
            is_formula = self.forms[user] in (Form.VIEW, Form.ELEMENTWISE, Form.REDUCTION)
            if not (is_formula and results) or user.target in LIBRARY_OPS:
                return False
            return estimate(results[0].type.numel, far) * GROWTH > estimate(numel, far)

        return set(reachable([product], lambda node: filter(grows_alike, node.users)))

    def _is_pairwise(self, tensor: Tensor) -> bool:
        """Planning never sees a result that no kernel reads, which is as large as its sources."""
        is_unread = isinstance(tensor, Computed) and tensor not in self._live
        sources = sources_of(tensor) if is_unread else []
        return any(each in self._analysis.pairwise for each in (tensor, *sources))

    def operands_in_memory(self, call: fx.Node) -> list[fx.Node]:
        """Return the operands that a call needs stored. A convolution pads a copy of its own."""
        results = self._results[call]
        own = self._own.get(results[0].base.origin, ()) if results else ()
        read = {each.tensor for x in own if x in self._analysis.gemms for each in x.reads}
        if not any(isinstance(x, Assembled) and x in own for x in read):
            # A product with gathered weights reads them where they are.
            is_read = lambda node: all(x.base in self._in_memory for x in self._results[node])
            return [*filter(is_read, call.all_input_nodes)]
        return [n for n in call.all_input_nodes if any(x.base in read for x in self._results[n])]

    def has_channels_last(self, node: fx.Node) -> bool:
        """Return whether planning gives channels last to a result that tracing did not."""
        results, moved = self._results[node], self._analysis.former_types
        is_image = len(results) == 1 and results[0].ndim == 4 and results[0] in moved
        if not (is_image and results[0].strides[1] == 1):
            return False
        return moved[results[0]].strides == contiguous_strides(results[0].shape)

    def machine(self, node: fx.Node) -> Machine | None:
        results = self._results[node]
        return self._machines(results[0].device) if results else None

    def seconds(self, node: fx.Node) -> float:
        """Estimate the time of a node's own arithmetic."""
        results, machine = self._results[node], self.machine(node)
        origin = results[0].base.origin if results else None
        is_free = node.target is operator.getitem or self.forms[node] is Form.VIEW
        if is_free or not (origin and machine):
            return 0
        if origin.route is not Route.LOWERED:
            return seconds(call_work(origin), machine)
        own = (x for x in self._own.get(origin, ()) if isinstance(x, Computed))
        return seconds(Work(sum(own_work(x, machine) * x.estimated_numel for x in own)), machine)

    def _form(self, node: fx.Node) -> Form:
        results = self._results[node]
        if is_view(node) and all(isinstance(x, View) for x in results):
            return Form.VIEW
        origin = results[0].base.origin if results else None
        if node.op != "call_function" or node.target is operator.getitem or not origin:
            return Form.STORED
        own = self._own.get(origin, [x.base for x in results])
        if origin.route is not Route.LOWERED or any(isinstance(x, Assembled) for x in own):
            return Form.STORED
        if not self._analysis.gemms.isdisjoint(own):
            return Form.PRODUCT
        return Form.REDUCTION if any(x.reductions for x in own) else Form.ELEMENTWISE
