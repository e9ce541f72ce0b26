"""Decides which matrices run in chunks, along which of their axes, and with how many rows."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from dynabackend.graph.values import Computed, Read, Tensor
from dynabackend.ops.registry import Context
from dynabackend.planning.chunks.rows import Rows, ancestors, product_of
from dynabackend.planning.contraction import Contraction
from dynabackend.planning.costs import UNMASKED_SHARE, has_long_reduction, nbytes, own_work
from dynabackend.planning.decision import Choice, Decision, decide
from dynabackend.planning.dots import own_product
from dynabackend.planning.pairwise import Pairwise
from dynabackend.planning.routes import is_outer_product
from dynabackend_codegen.cost.estimate import Work, multiplying, seconds
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.ir.sizes import exact_quotient

# With fewer rows than these, a product waits for its other factor or for its running total.
_ROWS, _ROWS_ON_MATRIX_UNITS, _FEWEST_ROWS = 512, 4096, 128
_CACHES_IN_A_CHUNK = 8  # a chunk of short rows grows to this size, to be worth its launches
_WIDEST_FUSED = 256  # beyond this, matrix units compute a fused factor again for each block
_LAUNCHES = 4  # for each chunk


@dataclass(frozen=True)
class Chunks:
    rows: Rows
    step: int  # the units in a chunk
    decision: Decision


def choose_chunks(
    tensor: Tensor, tensors: Sequence[Tensor], required: Collection[Tensor], context: Context
) -> Chunks | None:
    """Return the loop that takes the place of fusion by tiles, if `tensor` is a product for one."""
    if not (found := product_of(tensor)) or 0 in found.sizes:
        return None
    read = max(found.operands, key=lambda each: each.tensor.estimated_numel)
    factor, budget = read.tensor, context.options.memory_budget
    if not isinstance(factor, Computed) or factor in required:
        return None
    if nbytes(factor) <= budget or factor.estimated_numel <= tensor.estimated_numel:
        return None

    def burden(rows: Rows) -> tuple[bool, int]:
        return rows.is_repeated, sum(map(nbytes, rows.totals))

    cuts = (next(_cuts(found, read, axis, tensors, required), None) for axis in (0, 1))
    if not (rows := min(filter(None, cuts), key=burden, default=None)):
        return None
    machine = context.machine(factor.device)
    step = _step(rows, machine, budget)
    options = _options(rows, step, machine, budget)
    if options is None:
        return None
    name = tensor.origin.name
    decision = decide(tensor.origin, f"chunks.{name}", options, context.policy)
    if decision.choice is not Choice.CHUNKS:
        return None
    units = factor.env.estimate(rows.units)
    step = context.policy(f"chunk_rows.{name}", step, lambda: range(1, min(units, 64) + 1))
    return Chunks(rows, step, decision)


def _cuts(
    found: Contraction,
    read: Read,
    axis: int,
    tensors: Sequence[Tensor],
    required: Collection[Tensor],
) -> Iterator[Rows]:
    """Yield the ways to cut a factor along its own axis or its terms: by rows, then by batches."""
    factor = read.tensor
    assert isinstance(factor, Computed)
    variables = found.total.over if axis else found.own(found.operands.index(read))
    if len(variables) != 1:
        return
    extent = variables[0].extent
    dims = tuple(n for n, index in enumerate(read.at) if variables[0] in index.free)
    cuts = [(dims, extent)]
    if dims[1:] and exact_quotient(extent, factor.shape[dims[0]]):
        cuts.append((dims[:1], factor.shape[dims[0]]))
    for dims, units in cuts:
        # A size that depends on data may be 0, and then no chunk would start the totals.
        if (factor.env.hint(units) or 0) > 1:
            rows = Rows(factor, extent, units, required).grown(dims, tensors)
            if rows and (found.tensor in rows.members or found.tensor in rows.totals):
                yield rows


def _step(rows: Rows, machine: Machine, budget: int) -> int:
    """Return the units of a chunk. A GPU may exceed the budget, and a CPU for its fewest rows."""
    factor, units = rows.factor, rows.factor.env.estimate(rows.units)
    scale = factor.env.estimate(rows.length) // units
    batch = factor.env.estimate(rows.products[0].sizes[0])
    unit_bytes = max(sum(map(nbytes, rows.factors)) // units, 1)
    wanted = _ROWS_ON_MATRIX_UNITS if machine.matrix_units else _ROWS
    step = max(max(wanted // batch, 2 * _FEWEST_ROWS) // scale, 1)
    step = max(step, min(_CACHES_IN_A_CHUNK * machine.cache_bytes, budget) // unit_bytes)
    if not machine.matrix_units:
        step = min(step, max(budget // (2 * unit_bytes), _FEWEST_ROWS // scale, 1))
    step = 1 << step.bit_length() - 1
    grain = min(step, _FEWEST_ROWS)
    return -(-units // (-(-units // step) * grain)) * grain  # so that the last is not much shorter


def _options(
    rows: Rows, step: int, machine: Machine, budget: int
) -> dict[Choice, float | str] | None:
    """Price fusion by tiles and the loop, or return None if the matrix is no pairwise one."""
    matrices = [x for x in rows.members if x in rows.matrices]
    making, products = [*filter(None, map(product_of, matrices))], rows.products
    sources = {read.tensor for x in matrices for read in x.reads} - rows.matrices
    if not making and any(map(rows.is_large, sources)):
        return None
    # Those that reduce a matrix but are no products, such as a loss.
    others = [x for x in rows.reducing if has_long_reduction(x) and not product_of(x)]
    size = rows.factor.env.estimate

    def fused(each: Contraction) -> float:
        work = own_product(each, each.operands[0].dtype, machine) * (1 + machine.fusion_loss)
        return seconds(work, machine)

    def stored(each: Contraction) -> float:
        count, dtype = math.prod(map(size, each.sizes)), each.operands[0].dtype
        library = seconds(multiplying(count, dtype, "matrix_library"), machine)
        return min(fused(each), math.inf if each.tensor.origin.replicated else library)

    formulas = (own_work(x, machine) * x.estimated_numel for x in matrices if not product_of(x))
    elements = seconds(Work(sum(formulas)), machine)
    blocks = [-(-_width(rows, x) // _WIDEST_FUSED) if machine.matrix_units else 1 for x in products]
    passes = sum(blocks) + any(x in rows.results or x in rows.totals for x in others)
    by_tiles = passes * (sum(map(fused, making)) + elements) + sum(map(fused, products))
    is_masked, is_batched = _is_masked(rows), size(products[0].sizes[0]) > 1
    by_tiles *= UNMASKED_SHARE if is_masked else 1
    trips = -(-size(rows.units) // step)
    whole = sum(map(nbytes, rows.factors))
    moved = (2 + len(products) + 2 * bool(others)) * whole
    moved += 2 * trips * sum(map(nbytes, rows.totals))
    looping = max(seconds(Work(cold_bytes=moved), machine), elements * (1 + bool(others)))
    looping += sum(map(stored, [*making, *products])) + trips * _LAUNCHES * machine.call
    options: dict[Choice, float | str] = {Choice.FUSE: by_tiles, Choice.CHUNKS: looping}

    is_large = nbytes(rows.factor) > machine.cache_bytes
    if not all(map(is_outer_product, making)):
        # A hidden layer is stored. It has no reduction along its rows, and is never recomputed.
        is_loss = any(x in rows.members or x.estimated_numel == 1 for x in others)
        if not (is_large and (is_loss or any(x.tensor.origin.replicated for x in making))):
            return None
        options[Choice.FUSE] = "its factors are too wide for tiles"
    elif (is_batched or not machine.matrix_units) and whole > budget * trips:
        options[Choice.CHUNKS] = "its fewest rows would not fit in the budget"
    elif max(blocks) == 1 and (is_masked or is_batched):
        options[Choice.FUSE] = min(by_tiles, looping)  # tiles stay in cache, or are skipped
    return options


def _width(rows: Rows, each: Contraction) -> int:
    side = each.operands[0].tensor not in rows.matrices
    return rows.factor.env.estimate(each.sizes[1 if side else 3])


def _is_masked(rows: Rows) -> bool:
    pairwise = Pairwise()
    for tensor in sorted(ancestors([rows.factor]), key=lambda each: each.serial):
        if isinstance(tensor, Computed):
            pairwise.add(tensor)
    return rows.factor in pairwise.masked
