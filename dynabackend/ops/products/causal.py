"""Products of causal attention, which see a NaN or an infinity exactly where eager's kernel does.

That kernel takes keys in blocks, and skips the blocks that lie wholly in a query's future. In the
others it multiplies masked terms by zero. A mask on the terms would cost the product its register
tiles, so it takes only finite factors, and what the others add is found in linear time.
"""

from __future__ import annotations

import math

from dynabackend.graph.values import Assembled, Tensor
from dynabackend.ops.build import define, whole_write, widen
from dynabackend.ops.products.contractions import product
from dynabackend.shapes.env import ceil_divide
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.dtypes import I32
from dynabackend_codegen.ir.expr import Expr, Reduce, less, position, where
from dynabackend_codegen.ir.index import Index, Var
from dynabackend_codegen.ir.sizes import is_static, normal

BLOCK = 512


def skips_blocks(key: Tensor) -> bool:
    return key.env.less(BLOCK, key.shape[2])


def without_masked(x: Tensor) -> Tensor:
    """Put zeros in a matrix of queries by keys, wherever the key comes after the query."""
    return define(x.env, x.device, x.shape, lambda at: where(less(at[2], at[3]), 0, x.at(at)))


def without_skipped(x: Tensor) -> Tensor:
    """Put zeros in the skipped blocks of a matrix of queries by keys."""

    def formula(at: list[Index]) -> Expr:
        query, key = (position(index).to(I32) for index in at[2:])
        return where((query | BLOCK - 1) < key, 0, x.at(at))

    return define(x.env, x.device, x.shape, formula)


def _is_finite(x: Expr) -> Expr:
    return abs(widen(x)) < math.inf


def _stored(x: Tensor) -> Tensor:
    """Keep a tensor out of the product's kernel, whose loops it would slow down."""
    return Assembled(x.env, x.type, [whole_write(x.type, x.env, x.at)])


def blockwise_product(
    weights: Tensor, factor: Tensor, is_signed: bool = False, is_transposed: bool = False
) -> Tensor:
    """Build `weights @ factor` without the skipped blocks, for weights of queries by keys.

    Unless `is_signed`, the weights that are not masked are positive. Signed ones are gradients of
    scores, which are zero or NaN beside a factor that is not finite.
    """
    env, device, (*batch, terms, features) = factor.env, factor.device, factor.shape
    # Every query takes the first block of keys, so that stays in the product as it is.
    first = 0 if is_transposed else 1
    blocks, rest = normal(ceil_divide(terms, BLOCK) - first), normal(terms - first * BLOCK)
    sign = -1 if is_transposed else 1  # a term is masked if `sign * term > sign * row`

    def over_a_block(at: list[Index], is_sum: bool) -> Expr:
        step = Var(min(rest, BLOCK) if is_static(rest) else BLOCK)
        term = (at[2] + first) * BLOCK + step.index
        value = widen(factor.at([*at[:2], term, at[3]], less(term, terms)))
        is_usual = _is_finite(value) | ~less(term, terms)
        if is_sum:
            return Reduce(reducers.SUM, (step,), (where(is_usual, 0, value),), False)
        place = where(is_usual, I32.lowest, position(term * sign).to(I32))
        return Reduce(reducers.MAX, (step,), (place,), False)

    def over_the_blocks_in_reach(is_sum: bool) -> Tensor:
        each = define(env, device, [*batch, blocks, features], lambda at: over_a_block(at, is_sum))

        def formula(at: list[Index]) -> Expr:
            block = Var(blocks)
            is_skipped = less(at[2] * sign, (block.index + first) * sign)
            value = each.at([*at[:2], block.index, at[3]])
            value = where(is_skipped, 0 if is_sum else I32.lowest, value)
            return Reduce(reducers.SUM if is_sum else reducers.MAX, (block,), (value,), False)

        shape = [*batch, ceil_divide(weights.shape[2], BLOCK), features]
        return _stored(define(env, device, shape, formula))

    def kept(at: list[Index]) -> Expr:
        return where(_is_finite(factor.at(at)) | less(at[2], first * BLOCK), factor.at(at), 0)

    finite = product(weights, _stored(define(env, device, factor.shape, kept)))
    # The sum of the other factors, and the place of the one that is masked for the most rows.
    others = over_the_blocks_in_reach(is_sum=True)
    furthest = None if is_signed else over_the_blocks_in_reach(is_sum=False)

    def formula(at: list[Index]) -> Expr:
        block = [*at[:2], at[2] // BLOCK, at[3]]
        if furthest is None:
            return finite.at(at) + others.at(block) * 0
        is_masked = furthest.at(block) > position(at[2] * sign).to(I32)
        return finite.at(at) + where(is_masked, math.nan, others.at(block))

    return define(env, device, finite.shape, formula)
