"""How each running reduction keeps its rounding error small."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.dots import BF16_DOT
from dynabackend_codegen.ir.expr import Load, Reduce
from dynabackend_codegen.ir.sizes import is_static
from dynabackend_codegen.ir.traversal import postorder

# Long float sums add this many steps at a time, then add that to a compensated total.
SUM_BLOCK = 32
# A tile of so many results is a matrix product, which the libraries too add in long blocks.
_MATRIX_TILE = 12
_MATRIX_BLOCK = 256
# With so many steps for each lane, a branch on whether any maximum has risen is well predicted.
_STEPS_FOR_A_STEADY_MAXIMUM = 12


@dataclass(frozen=True)
class Summation:
    block: int = 0  # if not 0, a partial sum is added to the total after at most this many steps
    compensates: bool = False  # the total keeps what its additions lost
    skips_rescaling: bool = False  # an online sum branches on whether its maximum has risen

    def __str__(self) -> str:
        notes = {
            f"in blocks of {self.block}": self.block,
            "compensated": self.compensates,
            "rescaled only when needed": self.skips_rescaling,
        }
        return ", ".join(note for note, applies in notes.items() if applies)


def summation_for(node: Reduce, lanes: int, step: int, copies: int, likely: int) -> Summation:
    """A loop takes `step` terms at a time, for a tile of `copies` results of `lanes` lanes.

    `likely` estimates the number of terms.
    """
    extents = [var.extent for var in node.over]
    count = prod(extents) if all(map(is_static, extents)) else None
    steps = None if count is None else count // (1 if node.fixed_order else step)

    def in_blocks(block: int, skips_rescaling: bool = False) -> Summation:
        return Summation(block, count is None or count > 32 * block, skips_rescaling)

    if node.reducer.rescaled_by:
        return in_blocks(SUM_BLOCK, steps is None or steps >= _STEPS_FOR_A_STEADY_MAXIMUM * lanes)
    if node.reducer is BF16_DOT:  # it is always a matrix product
        return Summation(_MATRIX_BLOCK * (steps is None or steps > _MATRIX_BLOCK))
    if node.reducer not in (reducers.SUM, reducers.DOT) or not node.dtype.is_float:
        return Summation()
    block = SUM_BLOCK
    if node.reducer is reducers.DOT and (node.fixed_order or copies >= _MATRIX_TILE):
        is_plain = all(isinstance(x, Load) or not x.free >= node.free for x in node.args)
        is_plain &= not any(isinstance(x, Reduce) for x in postorder(node.args))
        block = _MATRIX_BLOCK if is_plain or node.fixed_order else 2 * SUM_BLOCK
    if steps is not None and steps <= block:
        return Summation()
    if block == _MATRIX_BLOCK and not node.fixed_order:  # no library compensates at any length
        return Summation(block, likely > 32 * block)
    # Siblings share the shortest of their blocks, which must not change a fixed order.
    return in_blocks(SUM_BLOCK if node.fixed_order else block)
