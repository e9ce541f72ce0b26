"""Chooses the route of each matrix product, convolution and attention, once its uses are known."""

from __future__ import annotations

import itertools
import math

from dynabackend.graph.graph import Node, reachable, readers_of, tensors_in
from dynabackend.graph.values import Assembled, Computed, Read, Tensor
from dynabackend.ops.registry import LIBRARY_OPS
from dynabackend.planning.contraction import Contraction
from dynabackend.planning.costs import SHORT_EXTENT, nbytes, points
from dynabackend.planning.decision import Choice, Decision, decide
from dynabackend.planning.dots import own_product
from dynabackend.planning.findings import Analysis
from dynabackend.planning.pairwise import GROWTH
from dynabackend_codegen.cost.estimate import (
    CALL,
    LAUNCH,
    NOTHING,
    Work,
    multiplying,
    reading,
    round_trip,
    seconds,
    total,
)
from dynabackend_codegen.cost.work import operation_cost
from dynabackend_codegen.ir.expr import Apply
from dynabackend_codegen.ir.sizes import is_static

# In simple vector instructions, for each element of an operand:
PACKING = 6
_LIBRARY_PACKING = 11
_MOST_UNPACKING, _MOST_PACKED_ONCE = 30, 100
_GROUPED_LIBRARY = 3  # a library's grouped convolution takes this many times as long as a dense one

EXPANSION = 4  # a product is an outer one if it is this many times the size of its operands
_WIDEST_LAYER = 256

Options = dict[Choice, float | str]


class Router:
    def __init__(self, analysis: Analysis) -> None:
        self._pairwise, self._budget = analysis.pairwise, analysis.budget
        self._context, self._stored, tensors = analysis.context, analysis.required, analysis.tensors
        self._readers = readers_of(tensors)
        self.contractions: dict[Node, list[Contraction]] = {}
        for tensor in tensors:
            found = Contraction.of(tensor)
            if found and tensor.origin.op in LIBRARY_OPS and 0 not in found.sizes:
                self.contractions.setdefault(tensor.origin, []).append(found)
                is_batched = found.sizes[0] != 1 and found.operands[0].dtype.is_half
                if is_batched and self._context.machine(tensor.device).matrix_units:
                    self._pairwise.scores.add(tensor)

    def route(self, node: Node, is_rewritten: bool) -> Decision:
        """Decide the route of a node. All tensors before it must be known to `pairwise`."""
        if is_rewritten:
            reason = "it is now the products of its tables"
            return Decision(node, Choice.GEMM, None, reason, {Choice.LIBRARY: reason})
        contractions = self.contractions[node]
        is_reduced = [self._is_reduced(each) for each in contractions]
        machine = self._context.machine(contractions[0].tensor.device)
        options: Options = {
            choice: work if isinstance(work, str) else seconds(work, machine)
            for choice, work in self._work(node, is_reduced[0]).items()
        }
        # What the other routes would store, and fusion would not.
        spared: list[Tensor] = [x.tensor for x in itertools.compress(contractions, is_reduced)]
        spared += [read.tensor for read in contractions[0].operands if self._is_streamed(read)]
        if (
            len(contractions) == 1
            and Choice.FUSE in options
            and _quickest(options) is not Choice.FUSE
            and not all(map(self._budget.allows, spared))
        ):
            reason = "the matrix that the other routes store is beyond the memory budget"
            options = {c: cost if c is Choice.FUSE else reason for c, cost in options.items()}
        return decide(node, f"route.{node.name}", options, self._context.policy)

    def is_hidden_layer(self, tensor: Tensor) -> bool:
        """Return whether a product widens a few features, for a product that stays about as wide.

        It grows only by a constant, and treating it as pairwise would repeat all later layers.
        """
        own = [each for each in self.contractions.get(tensor.origin, ()) if each.tensor is tensor]
        if not own or any(read.tensor in self._pairwise for read in own[0].operands):
            return False
        if tensor in self._pairwise.scores:
            return False
        width = min(own[0].sizes[1::2], key=self._context.env.estimate)
        if not (is_static(width) and width <= _WIDEST_LAYER):
            return False

        def is_elementwise(x: Tensor) -> bool:
            return x.estimated_numel == tensor.estimated_numel and not Contraction.of(x)

        wide = reachable([tensor], lambda x: filter(is_elementwise, self._readers[x]))
        products = filter(None, (Contraction.of(y) for x in wide for y in self._readers[x]))
        stays_wide = lambda x: x.tensor.estimated_numel * 2 >= tensor.estimated_numel
        return any(each.sizes[2] == width and stays_wide(each) for each in products)

    def _is_streamed(self, read: Read) -> bool:
        return read.tensor in self._pairwise and read.tensor not in self._stored

    def _is_reduced(self, contraction: Contraction) -> bool:
        """Return whether all that is made of a product is far smaller than it."""
        count = self._context.env.estimate(contraction.sizes[0])
        # A second product would run on tiles of this one, which are few unless it is an outer one.
        is_outer = is_outer_product(contraction)
        size = contraction.tensor.estimated_numel
        pending, seen = [contraction.tensor], set[Tensor]()
        while pending:
            tensor = pending.pop()
            if tensor in self._stored:
                return False
            for reader in {*self._readers[tensor]} - seen:
                seen.add(reader)
                if not isinstance(reader, Computed):
                    # The gradient of `topk` scatters a few elements, which can be recomputed.
                    writes = reader.writes if isinstance(reader, Assembled) else ()
                    counts = (points(tensor.env, write.over) for write in writes)
                    if max(counts, default=size) * GROWTH > size:
                        return False
                    continue
                if reader.origin in self.contractions and Contraction.of(reader):
                    if not is_outer:
                        return False
                    if count > 1 or reader.estimated_numel * EXPANSION <= size:
                        continue
                if reader.estimated_numel * GROWTH > size:
                    pending.append(reader)
        return True

    def _work(self, node: Node, is_reduced: bool) -> dict[Choice, Work | str]:
        """Return the work of each route, or the rule that bars it."""
        contractions, size = self.contractions[node], self._context.env.estimate
        first, kind = contractions[0], LIBRARY_OPS[node.op]
        machine = self._context.machine(first.tensor.device)
        dtype = tensors_in(node.args)[0].element
        products = sum(math.prod(map(size, each.sizes)) for each in contractions)
        ours = total(own_product(each, dtype, machine) for each in contractions)
        theirs = multiplying(products, dtype, kind) + CALL
        inputs = dict.fromkeys(tensor.base for tensor in tensors_in(node.args))
        computed = [x for x in inputs if isinstance(x, Computed) and x not in self._stored]
        loading = total(reading(nbytes(x)) for x in inputs if x not in computed)
        storing = {x: round_trip(nbytes(x)) + LAUNCH for x in computed}
        writing = total(round_trip(nbytes(x)) for x in tensors_in(node.result))
        moving = loading + total(storing.values()) + writing
        if kind == "attention_library":  # which stores no scores either
            fused = ours * (1 + machine.fusion_loss)
            return {Choice.FUSE: fused + moving, Choice.LIBRARY: theirs + moving}
        is_thin = any(is_static(n) and n <= SHORT_EXTENT for n in first.sizes[1:])
        is_plain = node.replicated or (is_thin and not first.is_grouped)
        if first.is_convolution and not (is_plain and len(contractions) == 1):
            if machine.matrix_units:
                reason = "only the library's convolutions use the matrix units"
                return {Choice.LIBRARY: theirs + moving, Choice.GEMM: reason}
            if machine.library_reorders_images:
                theirs *= _GROUPED_LIBRARY if first.is_grouped else 1
                theirs += total(round_trip(nbytes(x)) for x in inputs) + writing
            return {Choice.LIBRARY: theirs + moving, Choice.GEMM: ours + moving}
        count, rows, terms, columns = map(size, first.sizes)
        ours += Work(0 if is_thin else count * terms * min(rows, columns) * PACKING)
        packing = Work(count * terms * (columns + 0.1 * rows) * _LIBRARY_PACKING)
        loss = 0 if is_thin or count >= machine.fewest_tasks else machine.fusion_loss
        fused = ours * (1 + loss) + loading + (NOTHING if is_reduced else writing)
        # Fusion inlines an operand if that computes each element about once.
        fused += total(storing[x] for x in storing if not is_thin and x not in self._pairwise)
        if node.replicated:
            reason = "it is recomputed in another graph, and must have the same bits there"
            return {Choice.FUSE: fused, Choice.GEMM: reason, Choice.LIBRARY: reason}
        unpacked = self.unpacked_by(first)
        gemm = ours + loading + writing + total(storing[x] for x in storing if x not in unpacked)
        if machine.matrix_units:  # a tiled kernel then starts and loads as the library's does
            gemm += CALL + packing
        has_epilogue = any(self._readers.get(x.base) for x in tensors_in(node.result))
        library = theirs + packing + moving + writing * (has_epilogue / 2)
        if is_thin:
            return {Choice.FUSE: fused, Choice.GEMM: gemm, Choice.LIBRARY: library}
        gains = is_reduced or any(map(self._is_streamed, first.operands))
        idle = "it has nothing to gain by that"
        return {Choice.GEMM: gemm, Choice.LIBRARY: library, Choice.FUSE: fused if gains else idle}

    def unpacked_by(self, contraction: Contraction) -> list[Computed]:
        """Return the formulas that a tiled kernel computes as it packs its operands."""
        operands = [read.tensor for read in contraction.operands]
        _, rows, _, columns = map(self._context.env.estimate, contraction.sizes)
        largest, found = max(operands, key=lambda x: x.estimated_numel), []
        for operand, uses in zip(operands, (columns, rows), strict=True):
            # Beside a narrow factor, each element is packed just once.
            if uses <= _WIDEST_LAYER and not contraction.is_convolution:
                found += self._unpacking(operand, _MOST_PACKED_ONCE)
            elif operand is largest:
                found += self._unpacking(operand, _MOST_UNPACKING)
        return found

    def _unpacking(self, tensor: Tensor, most_work: float) -> list[Computed]:
        """Return the formulas that make a tensor from far fewer bytes in memory, if they do."""
        machine = self._context.machine(tensor.device)
        pending, sources, work = [tensor], set[Tensor](), 0.0
        formulas = []
        while pending and work < most_work:
            each = pending.pop()
            # A GPU hides the waits for a table's rows, so gathering each a few times already pays.
            growth = 2 if machine.matrix_units and Contraction.of(each) else GROWTH
            if (
                not isinstance(each, Computed)
                or each in self._stored
                or each.estimated_numel * growth < tensor.estimated_numel
            ):
                sources.add(each)
            elif each.reductions or each in self._pairwise:
                return []
            else:
                formulas.append(each)
                own = (x for x in each.nodes if isinstance(x, Apply) and x.free == each.body.free)
                work += sum(operation_cost(x, machine) for x in own) + 0.5
                pending += {read.tensor for read in each.reads}
        stored = sum(map(nbytes, sources))
        return formulas if not pending and stored < 0.75 * nbytes(tensor) else []


def is_outer_product(each: Contraction) -> bool:
    """Return whether a product is batched, or several times the size of its operands."""
    count, rows, terms, columns = map(each.tensor.env.estimate, each.sizes)
    return count > 1 or rows * columns >= EXPANSION * (rows + columns) * terms


def _quickest(options: Options) -> Choice:
    return min(options, key=lambda c: math.inf if isinstance(options[c], str) else options[c])
