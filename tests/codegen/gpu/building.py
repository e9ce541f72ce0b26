"""A short way to write kernels by hand, with data to run them on."""

import math

import numpy as np
import sympy

from dynabackend_codegen.ir import expr as ir
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.dtypes import BOOL, F32, F64
from dynabackend_codegen.ir.expr import Buffer, Reduce
from dynabackend_codegen.ir.index import Var, flatten
from dynabackend_codegen.ir.interpreter import to_storage
from dynabackend_codegen.ir.kernel import Kernel, Nest, Store, StoreMode


class Builder:
    """`tolerance` is relative to the largest value of each output; 0 asks for the same bits."""

    def __init__(self, symbolic=False, seed=0):
        self.symbolic = symbolic
        self.random = np.random.default_rng(seed)
        self.fills, self.sizes, self.arguments = {}, {}, {}
        self.nests, self.stores = [], []
        self.tolerance = 2e-6
        self.options = {}
        self._names = iter("ijklmpqrstuvw")

    def size(self, value):
        if not self.symbolic:
            return value
        symbol = sympy.Symbol(f"n{len(self.sizes)}", integer=True, nonnegative=True)
        self.sizes[symbol] = value
        return symbol

    def loops(self, *extents):
        return [Var(self.size(extent), next(self._names)) for extent in extents]

    def count(self, variables):
        return math.prod(self.sizes.get(var.extent, var.extent) for var in variables)

    def buffer(self, length, dtype=F32, values=None, prefix="in"):
        """`values` is an array, or a function from a length to one."""

        def fill():
            if callable(values):
                return values(length)
            if values is not None:
                return np.asarray(values).reshape(-1)
            if dtype.is_float:
                return self.random.standard_normal(length)
            return self.random.integers(0, 2 if dtype is BOOL else 100, length)

        number = sum(buffer.name.startswith(prefix) for buffer in self.fills)
        buffer = Buffer(f"{prefix}{number}", dtype)
        self.fills[buffer] = lambda: to_storage(fill(), dtype)
        return buffer

    def input(self, *over, dtype=F32, values=None):
        """A dense tensor with an axis for each variable, loaded at those variables."""
        return ir.load(self.buffer(self.count(over), dtype, values), dense(over))

    def argument(self, value):
        argument = ir.Argument(f"arg{len(self.arguments)}", F64)
        self.arguments[argument] = value
        return argument

    def output(self, value, *over):
        buffer = self.buffer(self.count(over), value.dtype, prefix="out")
        self.store(buffer, dense(over), value, over)
        return buffer

    def update(self, load, value, *over):
        self.store(load.buffer, load.index, value, over)

    def store(self, buffer, index, value, over, mode=StoreMode.ONCE):
        self.stores.append(Store(buffer, index, value, tuple(over), mode))

    def nest(self, *parallel):
        self.nests.append(Nest(tuple(self.stores), parallel))
        self.stores = []

    def kernel(self):
        if self.stores:
            self.nest()
        sizes, arguments = tuple(self.sizes), tuple(self.arguments)
        return Kernel(tuple(self.nests), tuple(self.fills), sizes, arguments, dict(self.sizes))

    def arrays(self):
        return [fill() for fill in self.fills.values()]


def dense(over):
    return flatten([var.index for var in over], [var.extent for var in over])


def reduce(kind, over, *args, fixed_order=False):
    return Reduce(
        kind, tuple(over) if isinstance(over, list | tuple) else (over,), args, fixed_order
    )


def total(over, value, fixed_order=False):
    return reduce(reducers.SUM, over, value, fixed_order=fixed_order)
