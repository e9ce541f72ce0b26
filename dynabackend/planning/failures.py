"""Makes a call raise wherever eager does, with its inputs updated as far as eager's would be.

A check of an index or a divisor is part of a formula, so it runs only for the elements that are
used, and as late as they are. Where a plan shows that to matter, it is made again with those checks
in small kernels of their own.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from fractions import Fraction

import torch

from dynabackend.graph.graph import Graph, Node, Route, made_by, reachable, sources_of
from dynabackend.graph.values import Assembled, Computed, Read, Tensor, Write
from dynabackend.ops.registry import Context
from dynabackend.planning.fusion.planner import Layout
from dynabackend.planning.fusion.region import Region
from dynabackend.planning.in_place import Destinations, can_fail
from dynabackend.planning.plan import Bracket, Launch, Plan
from dynabackend.shapes.types import TensorType
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.dtypes import I64
from dynabackend_codegen.ir.expr import TRUE, Check, Reduce, check, const, where
from dynabackend_codegen.ir.index import Var, in_order, linear
from dynabackend_codegen.ir.sizes import Size, product
from dynabackend_codegen.ir.traversal import postorder


@dataclass
class Failures:
    """Carries what one attempt at a plan has found out to the next."""

    apart: set[str] = field(default_factory=set)  # the nodes whose checks get kernels of their own
    updates_wait: bool = False  # inputs are written only after all that can fail
    _checks: dict[Tensor, list[Check]] = field(default_factory=dict)
    _origins: dict[Node, list[Tensor]] = field(default_factory=dict)

    def prepare(self, graph: Graph) -> None:
        """Find the checks of a graph that was just imported, and add those that run apart."""
        self._checks, self._origins, graph.checks_all = {}, {}, self.updates_wait
        for node in graph.nodes:
            for tensor in made_by(node):
                if checks := _checks_of(tensor):
                    self._checks[tensor] = checks
                    self._origins.setdefault(node, []).append(tensor)
                    if node.name in self.apart:
                        graph.checks += [_alone(tensor, each) for each in checks]

    def revise(self, plan: Plan, layout: Layout, found: Destinations, context: Context) -> bool:
        """Return whether the plan must be made again."""
        known = set(self.apart), self.updates_wait
        self.apart |= {node.name for node in self._unchecked(plan, layout)}
        self.apart |= {node.name for node in self._overtaken(plan)}
        devices = {mutation.target.device for mutation in plan.graph.mutations}
        # A fault on a GPU ends the use of that device, so nobody sees the inputs afterwards.
        is_seen = not any(context.machine(device).writes_race for device in devices)
        if is_seen and not (self.updates_wait or self._updates_in_order(plan, found)):
            self.updates_wait = True
            self.apart |= {node.name for node in self._origins}
        return known != (self.apart, self.updates_wait)

    def _unchecked(self, plan: Plan, layout: Layout) -> Iterable[Node]:
        """Yield the nodes whose checks would run for only some of their elements."""
        loops = [step for step in plan.steps if isinstance(step, Bracket)]
        regions = [*layout.regions, *(region for loop in loops for region in loop.regions)]
        copies = {x: copy for loop in loops for x, copy in loop.call.op.copies.items()}
        checked = {copies.get(x, x): checks for x, checks in self._checks.items()}
        whole = {tensor for region in regions for tensor in region.stores}
        for region in (region for region in regions if region.can_fail):
            reads = (x for x in region.definitions if isinstance(x, Read) and x.tensor in checked)
            whole.update(read.tensor for read in reads if _covers(region, read))
        # A kernel may still have lost a check, with a value that a constant made needless.
        kept = {(n.name, f) for x in plan.launches for f in x.kernel.faults for n in x.nodes}
        for node, tensors in self._origins.items():
            for tensor in (copies.get(x, x) for x in tensors if node.route is Route.LOWERED):
                own = {x.fault for x in _checks_of(tensor) if (node.name, x.fault) in kept}
                lost = [each for each in checked[tensor] if each.fault not in own]
                if tensor not in whole or any(map(_depends_on_data, lost)):
                    yield node

    def _overtaken(self, plan: Plan) -> Iterable[Node]:
        """Yield the nodes whose checks would run after a side effect that they should prevent."""
        effect = None
        for step in plan.steps:
            if isinstance(step, Node) and (
                step.op_name == "with_effects" or "c10d" in step.op_name
            ):
                effect = step
            elif effect and isinstance(step, Launch) and step.kernel.faults:
                yield from (
                    x for x in step.nodes if x in self._origins and x.serial < effect.serial
                )

    def _updates_in_order(self, plan: Plan, found: Destinations) -> bool:
        """Return whether each step that can fail leaves the inputs as eager would, or repairably.

        They are repaired by repeating the call eagerly, unless `Plan.fails_after_updating`.
        """
        targets: set[Tensor] = {mutation.target for mutation in plan.graph.mutations}
        written: set[Tensor] = set()
        for step in plan.steps:
            own: set[Tensor] = set()
            if isinstance(step, Launch):
                own = targets.intersection(step.written) - found.copied
                causes = [
                    node for node in step.nodes if node in self._origins and step.kernel.faults
                ]
            else:
                causes = [step] if isinstance(step, Node) and can_fail(step) else []
            written |= own
            if causes:
                time = min(node.serial for node in causes)
                is_due = all(found.times[target] < time for target in written - own)
                is_due &= not own or len(causes) == 1
                if not is_due or (plan.fails_after_updating and written != targets):
                    return False
        return True


def _checks_of(tensor: Tensor) -> list[Check]:
    return [node for node in getattr(tensor, "nodes", ()) if isinstance(node, Check)]


def _covers(region: Region, read: Read) -> bool:
    """Return whether a read visits every position along the dims that the checks depend on."""
    tensor = read.tensor
    assert isinstance(tensor, Computed)
    checked = {var for each in _checks_of(tensor) for var in each.ok.free}
    at = [index.substitute(region.renames) for index in read.at]
    taken: set[Var] = set()
    for var, index, size in zip(tensor.over, at, tensor.shape, strict=True):
        if var in checked:
            loops = linear(index.terms).digits()
            if loops is None or not taken.isdisjoint(loops):
                return False
            end = product(loop.extent for loop in loops) + index.offset
            if not (_at_most(tensor, index.offset, 0) and _at_most(tensor, size, end)):
                return False
            taken.update(loops)
    return read.mask is TRUE or len(taken) < 2 or taken.isdisjoint(region.live(read.mask.free))


def _depends_on_data(test: Check) -> bool:
    """Return whether a check reads memory. One that does not may have been proved and removed."""
    read = (node.tensor for node in postorder([test.ok]) if isinstance(node, Read))
    return not all(isinstance(x, Computed | Assembled) for x in reachable(read, sources_of))


def _at_most(tensor: Tensor, a: Size, b: Size) -> bool:
    same = tensor.env.representative
    return same(a) == same(b) or tensor.env.proves_nonnegative(b - a)


def _alone(tensor: Tensor, test: Check) -> Tensor:
    """Return a number whose only use is that computing it makes a check for every element."""
    term = check(where(test.ok, const(0, I64), 1), test.ok, test.fault)
    over = tuple(in_order(test.ok.free))
    total = Reduce(reducers.SUM, over, (term,), False) if over else term
    # As a write it joins no other kernel, which might have to wait for an update.
    kind = TensorType((), (), torch.int64, tensor.device)
    alone = Assembled(tensor.env, kind, [Write((), (), total)])
    alone.serial, alone.origin = tensor.serial - Fraction(1, alone.serial), tensor.origin
    return alone
