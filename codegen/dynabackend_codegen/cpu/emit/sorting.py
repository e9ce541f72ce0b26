"""The routines that sort a row of signed integers: a quicksort by vectors, ending in registers.

Each pass partitions keys from one buffer into another, so it needs no care for those that it has
yet to read. A part that holds none of the wanted ranks is left as it is.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from dynabackend_codegen.cpu.emit.axes import Integers, integer
from dynabackend_codegen.cpu.emit.builder import Builder, Value, constant, constant_vector
from dynabackend_codegen.cpu.emit.memory import Pointers
from dynabackend_codegen.cpu.host import Host
from dynabackend_codegen.ir.dtypes import I32, I64, U8, DType

# Past this depth a pivot halves the range of values, which bounds the time for any order of keys.
_DEEPEST_SAMPLED = 48
_FEW_WANTED = 16  # if a part is this many times longer than its wanted start, a low pivot is taken
_EXTREMES: dict[Any, str] = {min: "llvm.smin", max: "llvm.smax"}

Wires = tuple[Value, list[int]]  # a vector, and the place in the network of each of its lanes


def _outlined(body: Callable[..., Value]) -> Callable[..., Value]:
    """Have a method write a function of the module, and call that. Each int makes another."""

    def call(self: Routines, caller: Builder, *args: Any) -> Value:
        fixed = [arg for arg in args if isinstance(arg, int)]
        name = ".".join(map(str, (body.__name__.strip("_"), *fixed, self._dtype)))
        write = lambda builder, *own: body(self, builder, *fixed, *own)
        return caller.here(caller.outlined(name, "i64", args[len(fixed) :], write, ""), I64)

    return call


class Routines:
    """Adds routines to a module as they are called. Each takes rows, and positions within them."""

    def __init__(self, host: Host, dtype: DType) -> None:
        self._host, self._dtype = host, dtype
        self._lanes = host.vector_bits // dtype.bits
        self._counts = [2 << n for n in range(host.vector_registers.bit_length() - 2)]  # of vectors

    def sort(self, caller: Builder, *args: Value) -> Value:
        """Put the wanted ranks of `source[low:high]` in `home`, which is `source` or `spare`."""
        source, _, home, low, high, *_ = args
        if low.known == 0 and high.known is not None and high.known <= self._longest:
            count = next(n for n in self._counts if high.known <= n * self._lanes)
            self._network(caller, count, source, home, high)
        else:
            bounds = (constant(x, self._dtype) for x in (self._dtype.lowest, self._dtype.highest))
            falls = self._first_fall(caller, source, low, high)
            with caller.when(caller.compare("icmp slt", falls, high)):
                self._quicksort(caller, *args, *bounds, integer(0))
            with caller.when(caller.compare("icmp sge", falls, high)):
                self.move(caller, source, home, low, low, caller.binary("sub", high, low))
        return high

    def move(self, caller: Builder, *args: Value) -> Value:
        source, target, start, place, count = args
        ends = self._at(caller, target, place), self._at(caller, source, start)
        length = caller.binary("mul", count, integer(self._dtype.itemsize))
        caller.effect(caller.call_text("memmove", "ptr", (*ends, length)))
        return count

    @_outlined
    def partition(self, builder: Builder, *args: Value) -> Value:
        """Copy `source[low:high]` with the keys up to `pivot` first, and return where those end."""
        source, target, low, high, pivot = args
        math, pointers = Integers(builder, {}), Pointers(builder)
        left, right = builder.variable(low), builder.variable(high)
        width = self._lanes if self._host.is_x86 and self._host.vector_bits > 128 else 1
        whole = math.add(low, builder.binary("and", math.sub(high, low), integer(width - 1)))
        # The gap between both ends stays a multiple of the width. So a whole vector can be
        # written at each, and its lanes that belong at the other end fall into the gap.
        for start, stop, lanes in ((low, whole, 1), (whole, high, width)):
            with builder.loop(start, stop, lanes) as place:
                keys = self._read(builder, source, place, lanes)
                keys, count = self._packed(builder, keys, pivot)
                ends = left.get(), math.sub(right.get(), integer(lanes))
                for variable, end in zip((left, right), ends, strict=True):
                    pointers.write(self._at(builder, target, end), keys)
                    variable.set(math.add(end, count))
        return left.get()

    @property
    def _longest(self) -> int:
        return self._counts[-1] * self._lanes

    @_outlined
    def _first_fall(self, builder: Builder, source: Value, low: Value, high: Value) -> Value:
        """Return `high` if the keys are in order already, and else a lower place."""
        math, lanes = Integers(builder, {}), self._lanes
        last = math.sub(high, integer(lanes + 1))
        with builder.when(builder.compare("icmp sgt", low, last)):
            builder.leave(low)
        with builder.loop(low, math.add(last, integer(lanes)), lanes) as place:
            places = (math.add(math.minimum(place, last), integer(n)) for n in (0, 1))
            keys = (self._read(builder, source, n, lanes) for n in places)
            with builder.when(builder.any_lane(builder.compare("icmp sgt", *keys))):
                builder.leave(low)
        return high

    def _packed(self, builder: Builder, keys: Value, pivot: Value) -> tuple[Value, Value]:
        """Return a vector with its keys up to `pivot` in the first lanes, and their number."""
        lanes, is_low = keys.lanes, builder.compare("icmp sle", keys, pivot)
        if lanes == 1:
            return keys, builder.convert("zext", is_low, I64)
        bits = builder.pure(f"bitcast {is_low} to i{lanes}", None, 1, [is_low])
        mask = builder.pure(f"zext i{lanes} {bits.ref} to i64", I64, 1, [bits])
        count = builder.call("llvm.ctpop.i64", I64, 1, mask)
        if self._host.vector_bits == 512:
            name = f"llvm.x86.avx512.mask.compress.v{lanes}i{self._dtype.bits}"
            compress = functools.partial(builder.call, name, self._dtype, lanes, keys)
            others = compress(keys, builder.compare("icmp sgt", keys, pivot))
            return compress(builder.shuffle(others, others, range(lanes)[::-1]), is_low), count
        # AVX2 looks up the order of the eight words for each mask.
        words, table = 8 // lanes, f"@orders{lanes}"
        orders = (sorted(range(8), key=lambda n: ~m >> n // words & 1) for m in range(1 << lanes))
        text = "".join(f"\\{word:02x}" for order in orders for word in order)
        constants = f'internal constant [{8 << lanes} x i8] c"{text}"'
        builder.module.declarations[table] = f"{table} = {constants}"
        pointers = Pointers(builder)
        order = pointers.read(pointers.advance(Value(table, None), I64, [mask]), U8, 8)
        plain = builder.pure(f"bitcast {keys} to <8 x i32>", I32, 8, [keys])
        order = builder.convert("zext", order, I32)
        moved = builder.call("llvm.x86.avx2.permd", I32, 8, plain, order)
        return builder.pure(f"bitcast {moved} to {keys.type}", keys.dtype, lanes, [moved]), count

    @_outlined
    def _quicksort(self, builder: Builder, *args: Value) -> Value:
        source, spare, home, low, high, first, stop, least, greatest, depth = args
        math, is_below = Integers(builder, {}), functools.partial(builder.compare, "icmp slt")
        wanted = math.maximum(low, first), math.minimum(high, stop)
        with builder.when(builder.compare("icmp sge", *wanted)):
            builder.leave(high)
        count = math.sub(high, low)
        for vectors in self._counts:
            with builder.when(is_below(count, integer(vectors * self._lanes + 1))):
                starts = (self._at(builder, row, low) for row in (source, home))
                builder.leave(self._network(builder, vectors, *starts, count))
        with builder.when(builder.compare("icmp eq", least, greatest)):
            builder.leave(self.move(builder, source, home, low, low, count))
        pivot = self._pivot(builder, args)
        middle = self.partition(builder, source, spare, low, high, pivot)
        above = builder.binary("add", pivot, constant(1, self._dtype))
        rows, deeper = (spare, source, home), math.add(depth, integer(1))
        self._quicksort(builder, *rows, low, middle, first, stop, least, pivot, deeper)
        return self._quicksort(builder, *rows, middle, high, first, stop, above, greatest, deeper)

    def _pivot(self, builder: Builder, own: Sequence[Value]) -> Value:
        """Return a value from `least` up to below `greatest`, so that each part's bounds shrink."""
        source, _, _, low, high, _, stop, least, greatest, depth = own
        math, one = Integers(builder, {}), constant(1, self._dtype)
        lesser, greater = (functools.partial(builder.intrinsic, x) for x in _EXTREMES.values())
        middle = lambda a, b, c: greater(lesser(a, b), lesser(greater(a, b), c))
        count = math.sub(high, low)
        step = math.divide(count, integer(18))
        places = (math.add(low, math.mul(step, integer(n))) for n in range(1, 18, 2))
        keys = [self._read(builder, source, place, 1) for place in places]
        pivot = middle(*(middle(*keys[n::3]) for n in range(3)))
        wanted = math.mul(math.sub(stop, low), integer(_FEW_WANTED))
        is_few = builder.compare("icmp slt", wanted, count)
        pivot = builder.select(is_few, functools.reduce(lesser, keys), pivot)
        half = builder.binary("lshr", builder.binary("sub", greatest, least), one)
        is_deep = builder.compare("icmp sgt", depth, integer(_DEEPEST_SAMPLED))
        pivot = builder.select(is_deep, builder.binary("add", least, half), pivot)
        return lesser(pivot, builder.binary("sub", greatest, one))

    @_outlined
    def _network(self, builder: Builder, count: int, *args: Value) -> Value:
        """Sort keys that fill more than half of `count` vectors, or any number that two hold."""
        (source, home, length), lanes, dtype = args, self._lanes, self._dtype
        pointers = Pointers(builder, self._host.has_masked_memory)
        stop, last = builder.convert("trunc", length, I32), constant(dtype.highest, dtype)
        starts, masks, vectors = range(0, count * lanes, lanes), list[Value | None](), []
        for start in starts:
            places = constant_vector(range(start, start + lanes), I32)
            is_full = count > 2 and 2 * start < count * lanes
            masks.append(mask := None if is_full else builder.compare("icmp slt", places, stop))
            keys = pointers.read(self._at(builder, source, integer(start)), dtype, lanes, mask)
            vectors.append(builder.select(mask, keys, last) if mask else keys)
        for start, mask, keys in zip(starts, masks, self._bitonic(builder, vectors), strict=True):
            pointers.write(self._at(builder, home, integer(start)), keys, mask)
        return length

    def _bitonic(self, builder: Builder, vectors: list[Value]) -> list[Value]:
        """Sort the lanes of all vectors. Until the end they stay where each step leaves them."""
        count, lanes = len(vectors), self._lanes
        held = [(keys, [*range(n, count * lanes, count)]) for n, keys in enumerate(vectors)]
        bits = [1 << n for n in range((count * lanes).bit_length() - 1)]

        def picked(a: Wires, b: Wires, wires: list[int]) -> Wires:
            return builder.shuffle(a[0], b[0], [*map((a[1] + b[1]).index, wires)]), wires

        def pairs(flip: int) -> list[tuple[Wires, Wires]]:
            """Pair the vectors whose wires differ by `flip`, unless they share a vector."""
            owner = {wire: n for n, (_, wires) in enumerate(held) for wire in wires}
            partners = enumerate(owner[wires[0] ^ flip] for _, wires in held)
            return [(held[n], held[other]) for n, other in partners if n < other]

        for level, top in enumerate(bits):
            for flip in (2 * top - 1, *reversed(bits[:level])):
                apart = pairs(flip)
                paired, held = apart or next(filter(None, map(pairs, reversed(bits)))), []
                for a, b in paired:
                    ours = a[1] if apart else [wire for wire in a[1] + b[1] if wire < wire ^ flip]
                    x, y = picked(a, b, ours), picked(a, b, [wire ^ flip for wire in ours])
                    for end, name in _EXTREMES.items():
                        keys = builder.intrinsic(name, x[0], y[0])
                        held.append((keys, [*map(end, x[1], y[1])]))
        for bit in bits[: lanes.bit_length() - 1]:
            halves = (slice(lanes), slice(lanes, None))
            moved = [picked(a, b, sorted(a[1] + b[1])[h]) for a, b in pairs(bit) for h in halves]
            held = moved or held
        return [picked(x, x, sorted(x[1]))[0] for x in sorted(held, key=lambda x: min(x[1]))]

    def _at(self, builder: Builder, row: Value, place: Value) -> Value:
        return Pointers(builder).advance(row, self._dtype, [place])

    def _read(self, builder: Builder, row: Value, place: Value, lanes: int) -> Value:
        return Pointers(builder).read(self._at(builder, row, place), self._dtype, lanes)
