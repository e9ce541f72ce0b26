"""Emits the reductions that go through `tl.dot`, and the online softmax, whose sums may."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dynabackend_codegen.gpu.emit.accumulators import Accumulator
from dynabackend_codegen.gpu.emit.rounding import hardware_exp
from dynabackend_codegen.gpu.emit.values import Value, call, constant, convert
from dynabackend_codegen.gpu.schedule.products import Precision, factors, precision_of
from dynabackend_codegen.ir import expr as ir
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.dtypes import F32
from dynabackend_codegen.ir.expr import Expr, Load, Reduce, loops_of
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.reducers import running_max_of
from dynabackend_codegen.staging.softmax import share

_SCALAR_ROWS = "64"


def _oriented(factor: Value, summed: Var, place: int) -> str:
    return factor.text if factor.axes.index(summed) == place else f"tl.trans({factor})"


class _WithFactors(Accumulator):
    def _dot(self, node: Reduce, left: str, right: str, addend: Value | None) -> str:
        precision, operands = precision_of(node, self._writer.tensor_cores), [left, right]
        is_tf32 = precision is Precision.TF32
        if is_tf32:
            operands = [f"round_to_tf32({x})" for x in operands]
        elif precision is Precision.IEEE and factors(node)[1].dtype.is_half:
            operands = [f"{x}.to(tl.float32)" for x in operands]  # Triton's own widening spills
        operands += [addend.text] if addend else []
        operands.append(f'input_precision="{"tf32" if is_tf32 else "ieee"}"')
        if addend is None:  # Triton would otherwise start the sum from whatever is added to it
            operands.append("max_num_imprecise_acc=1")
        return f"tl.dot({', '.join(operands)})"

    def _factor(self, factor: Expr) -> Value:
        """Return the tile of a factor, with zeros past the end of the terms."""
        writer, value = self._writer, self._writer.values[factor]
        is_padded = isinstance(factor, Load) and self._node.over[0] in factor.free
        value = value if is_padded else self._term(value, factor.dtype, 0)
        return writer.broadcast(value, writer.stage.axes({*factor.free, *self._node.over}))

    def _product(self, node: Reduce, left: Value, right: Value, addend: Value | None) -> Value:
        (summed,) = self._node.over
        axes = self._writer.stage.axes({*left.axes, *right.axes} - {summed})
        if axes[0] not in left.axes:
            left, right = right, left
        operands = _oriented(left, summed, 1), _oriented(right, summed, 0)
        return Value(self._dot(node, *operands, addend), axes)


class MatrixProduct(_WithFactors):
    def start(self) -> None:
        if self.loops:
            axes = self._writer.stage.axes(self._node.free)
            self._state = self._filled("dot", axes, 0, self._dtype)

    def add(self) -> None:
        left, right = map(self._factor, self.operands)
        if self.loops:
            self._writer.update(self._state, self._product(self._node, left, right, self._state))
        else:
            self._state = self._writer.assign("dot", self._product(self._node, left, right, None))

    def finish(self) -> None:
        self._writer.values[self._node] = self._state

    def _operands(self, node: Reduce) -> Sequence[Expr]:
        return factors(node)


class MatrixElements(MatrixProduct):
    """Computes scattered elements of a product as a tile's diagonal, for the same bits."""

    def start(self) -> None:
        writer = self._writer
        self._rows = writer.stage.axes(self._node.free)
        self._side = writer.block_names[self._rows[0]] if self._rows else _SCALAR_ROWS
        zeros = Value(f"tl.zeros([{self._side}, {self._side}], tl.float32)")
        self._state = writer.assign("dot", zeros)

    def add(self) -> None:
        writer, (summed,) = self._writer, self._node.over
        operands = []
        for place, factor in zip((1, 0), map(self._factor, self.operands), strict=True):
            shape = [self._side, self._side]
            shape[place] = writer.block_names[summed]
            if len(factor.axes) == 2:
                operands.append(_oriented(factor, summed, place))
            else:
                operands.append(
                    f"tl.broadcast_to(tl.expand_dims({factor}, {1 - place}), [{', '.join(shape)}])"
                )
        left, right = operands
        writer.update(self._state, Value(self._dot(self._node, left, right, self._state)))

    def finish(self) -> None:
        writer = self._writer
        steps = writer.assign("steps", Value(f"tl.arange(0, {self._side})"))
        text = f"tl.sum(tl.where({steps}[:, None] == {steps}[None, :], {self._state}, 0.0), 1)"
        if not self._rows:
            text = f"tl.sum(tl.where({steps} == 0, {text}, 0.0))"  # see `reduced_axis`
        writer.values[self._node] = writer.assign("diagonal", Value(text, self._rows))


class Online(_WithFactors):
    """Accumulates an online softmax: a running max, and sums that are rescaled as it rises."""

    def start(self) -> None:
        stage, dtype = self._writer.stage, self._dtype
        self._sums: dict[Reduce, Value] = {}
        if self._axes and (last := self._axes[-1]) not in self._node.over:
            # Where the last axis spans all threads, each has all the terms of its rows.
            threads = stage.warps * self._writer.arch.warp_size
            self._keeps_lanes &= stage.mappings[last].block < 4 * threads
        if self.loops:
            axes = stage.axes(running_max_of(self._node).free)
            self._max = self._filled("running_max", axes, -dtype.largest_finite, dtype)
        for node in self.nodes:
            if node.reducer.rescaled_by:
                has_lanes = self._keeps_lanes and not stage.is_matrix_product(node)
                axes = stage.axes(loops_of(node) if has_lanes else node.free)
                self._sums[node] = self._filled("exp_total_so_far", axes, 0, dtype)

    def add(self) -> None:
        writer, dtype = self._writer, self._dtype
        exponent = self._term(writer.values[self._node.args[0]], dtype, -math.inf)
        exponent = exponent if exponent.text.isidentifier() else writer.assign("logit", exponent)
        lowest, highest = (constant(s * dtype.largest_finite, dtype) for s in (-1, 1))
        # These maxima pass over NaN.
        top = self._across_lanes(running_max_of(self._node).reducer, exponent)
        top = call("tl.maximum", top, self._max if self.loops else lowest)
        new_max = writer.assign("new_max", call("tl.minimum", top, highest))
        if not self.loops:
            self._max = new_max
            return
        if self._sums:
            exp = lambda x: self._exp(writer.infix(x, "-", new_max))
            rescale = writer.assign("rescale", exp(self._max))
            power = writer.assign("power", exp(exponent))
            for node, total in self._sums.items():
                self._add_powers(node, total, power, rescale)
        writer.update(self._max, new_max)

    def finish(self) -> None:
        writer = self._writer
        writer.values[running_max_of(self._node)] = self._max
        for node, total in self._sums.items():
            if self._keeps_lanes and not writer.stage.is_matrix_product(node):
                total = writer.assign("exp_total", self._across_lanes(reducers.SUM, total))
            writer.values[node] = total

    def _operands(self, node: Reduce) -> Sequence[Expr]:
        return factors(node) if self._writer.stage.is_matrix_product(node) else node.args

    def _exp(self, shifted: Value) -> Value:
        """Take the hardware's exponential where no weight can magnify its error in tiny terms."""
        one = ir.const(1, self._dtype)
        is_weighted = any(not x.reducer.rounds_powers and x.args[1] is not one for x in self._sums)
        if is_weighted or self._dtype is not F32:
            return call("libdevice.exp", shifted)
        return hardware_exp(self._writer, shifted)

    def _add_powers(self, node: Reduce, total: Value, power: Value, rescale: Value) -> None:
        writer, dtype = self._writer, self._dtype
        if writer.stage.is_matrix_product(node):
            exponent, weight = factors(node)
            if share(node) != 1:
                power = writer.infix(power, "*", constant(share(node), dtype))
            powers = writer.broadcast(power, writer.stage.axes({*exponent.free, *node.over}))
            if weight.dtype is not dtype:
                powers = convert(powers, dtype, weight.dtype)
            rescaled = writer.infix(total, "*", rescale)
            powers = writer.assign("powers", powers)
            writer.update(total, self._product(node, powers, self._factor(weight), rescaled))
            return
        term = power  # it is zero past the end
        if node.args[1] is not ir.const(1, dtype):
            term = self._term(writer.infix(power, "*", writer.values[node.args[1]]), dtype, 0)
        if not self._keeps_lanes:
            term = self._across_lanes(reducers.SUM, term)
        writer.update(total, call("tl.fma", *writer.aligned(total, rescale, term)))
