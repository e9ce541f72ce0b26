"""Says which products may use the processor's dot instructions for bfloat16 and int8.

Those for bfloat16 take subnormal numbers as zero. So they go only where eager's library uses them
too, and never to a float32 product of values that were once bfloat16. Attention is not marked
either: its schedule tests the factors first.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from dynabackend.graph.values import Tensor
from dynabackend.ops.registry import LIBRARY_OPS, Context
from dynabackend.planning.contraction import Contraction
from dynabackend_codegen.cost.estimate import Work, multiplying
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.ir.dots import CHECKED_REUSE, NARROW_DOT, NARROW_TYPES
from dynabackend_codegen.ir.dtypes import DType
from dynabackend_codegen.ir.expr import Reduce

_MOST_UNFLUSHED = 16**3  # eager keeps a product of up to so many multiply-adds from its library
_FEWEST_TERMS = 32


def _is_attention(contraction: Contraction) -> bool:
    return LIBRARY_OPS.get(contraction.tensor.origin.op) == "attention_library"


def _takes_dots(contraction: Contraction, machine: Machine) -> bool:
    total, tensor = contraction.total, contraction.tensor
    narrow = NARROW_TYPES.get(total.dtype)
    is_narrow = all(x.dtype is narrow for x in contraction.operands)
    if not (narrow and is_narrow and machine.products(narrow).dots):
        return False
    _, rows, terms, columns = sizes = [*map(tensor.env.estimate, contraction.sizes)]
    # A sum that is computed in several places must get the same bits in each.
    is_free = not (total.fixed_order or tensor.origin.replicated)
    is_large = min(rows, columns) > 1 and math.prod(sizes) > _MOST_UNFLUSHED
    is_large &= rows >= CHECKED_REUSE or not _is_attention(contraction)
    return not narrow.is_float or (is_free and is_large and terms >= _FEWEST_TERMS)


def own_product(contraction: Contraction, dtype: DType, machine: Machine) -> Work:
    """Return the work of a product's multiply-adds in a kernel of ours."""
    count = math.prod(map(contraction.tensor.env.estimate, contraction.sizes))
    return multiplying(count, dtype, "dots" if _takes_dots(contraction, machine) else "ours")


def allow_dots(tensors: Iterable[Tensor], context: Context) -> None:
    for found in filter(None, map(Contraction.of, tensors)):
        tensor, total = found.tensor, found.total
        is_plain = tensor.origin.op in LIBRARY_OPS and not _is_attention(found)
        if is_plain and _takes_dots(found, context.machine(tensor.device)):
            tensor.define(Reduce(NARROW_DOT, total.over, total.args, total.fixed_order))
