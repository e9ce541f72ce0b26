"""Emits vector loads and stores: contiguous, shuffled, transposed in registers, or gathered."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from dynabackend_codegen.cost.access import (
    FEWEST_TRANSPOSED,
    adjacent_variable,
    contiguous_variable,
    is_near,
)
from dynabackend_codegen.cpu.emit.accumulators import Tools
from dynabackend_codegen.cpu.emit.axes import Axes, Point, integer
from dynabackend_codegen.cpu.emit.builder import Builder, Value, constant, llvm_type, mangled
from dynabackend_codegen.cpu.emit.instructions import memory_dtype
from dynabackend_codegen.ir.dots import in_elements
from dynabackend_codegen.ir.dtypes import BOOL, I32, DType
from dynabackend_codegen.ir.expr import Buffer
from dynabackend_codegen.ir.index import Index, Var
from dynabackend_codegen.ir.kernel import Store
from dynabackend_codegen.ir.sizes import is_static

Copies = Callable[[Point], Value]  # gives a value at each copy of the open loops

_LONGEST_LOAD = 64  # in elements: a window of four vectors of 16 lanes

# LLVM takes about 10 ms for each access that branches on every lane. Further ones share a function.
_MOST_BRANCHING_ACCESSES = 32

# Before AVX-512, a masked load of elements narrower than 32 bits takes a branch for each lane.
_WHOLE_IF_POSSIBLE = """
define internal {kind} @{name}(ptr %p, {bits} %mask, {kind} %zeros) alwaysinline {{
  %on = bitcast {bits} %mask to i{lanes}
  switch i{lanes} %on, label %some [i{lanes} -1, label %all  i{lanes} 0, label %none]
all:
  %whole = load {kind}, ptr %p, align 1
  ret {kind} %whole
none:
  ret {kind} %zeros
some:
  %part = {masked}
  ret {kind} %part
}}"""


class Pointers:
    """Emits address arithmetic, and loads and stores that convert nothing."""

    def __init__(self, builder: Builder, masks_narrow: bool = True) -> None:
        self._builder = builder
        self._masks_narrow = masks_narrow  # the processor masks loads of 8 and 16 bits

    def advance(self, pointer: Value, dtype: DType, steps: Sequence[Value]) -> Value:
        for step in steps:
            if step.known != 0:
                text = f"getelementptr {llvm_type(dtype)}, {pointer}, {step}"
                lanes = max(pointer.lanes, step.lanes)
                pointer = self._builder.pure(text, None, lanes, (pointer, step))
        return pointer

    def locate(self, base: Value, dtype: DType, parts: Sequence[Value]) -> Value:
        """Add `parts` to `base`, where only the last part differs between a tile's copies.

        The freeze hides the common part from LLVM's strength reduction, which would otherwise give
        each copy a register of its own.
        """
        common = self.advance(base, dtype, parts[:-1])
        if common is not base:
            common = self._builder.pure(f"freeze {common}", None, common.lanes, (common,))
        return self.advance(common, dtype, parts[-1:])

    def read(
        self, pointer: Value, dtype: DType, lanes: int, mask: Value | None = None, floor: int = 0
    ) -> Value:
        """Emit a load. No store at depth `floor` or deeper may change it before its use."""
        builder, kind = self._builder, llvm_type(dtype, lanes)
        if mask is not None and mask.lanes == pointer.lanes == 1:
            zeros = f"internal constant [{_LONGEST_LOAD} x i64] zeroinitializer"
            builder.module.declarations["@zero"] = f"@zero = {zeros}"
            pointer, mask = builder.select(mask, pointer, Value("@zero", None)), None
        if mask is None and pointer.lanes == 1:
            text = f"load {kind}, {pointer}, align {dtype.itemsize}"
            return builder.pure(text, dtype, lanes, (pointer,), floor)
        args = (pointer, self._mask(mask, lanes), constant(0, dtype, lanes))
        name = self._intrinsic("load", "gather", pointer, dtype, lanes)
        if pointer.lanes == 1 and dtype.itemsize < 4 and not self._masks_narrow:
            own = Value("%p", None), Value("%mask", BOOL, lanes), Value("%zeros", dtype, lanes)
            masked, name = builder.call_text(name, kind, own), f"load.{mangled(dtype, lanes)}"
            builder.module.declarations[name] = _WHOLE_IF_POSSIBLE.format(
                name=name, kind=kind, bits=own[1].type, lanes=lanes, masked=masked
            )
        call = self._access(name, kind, args, pointer, dtype)
        return builder.pure(call, dtype, lanes, args, floor)

    def write(self, pointer: Value, value: Value, mask: Value | None = None) -> None:
        builder, dtype = self._builder, value.dtype
        assert dtype is not None
        if mask is not None and mask.lanes == 1:
            with builder.when(mask):
                self.write(pointer, value)
        elif mask is None and pointer.lanes == 1:
            builder.effect(f"store {value}, {pointer}, align {dtype.itemsize}")
        else:
            name = self._intrinsic("store", "scatter", pointer, dtype, value.lanes)
            args = (value, pointer, self._mask(mask, value.lanes))
            builder.effect(self._access(name, "void", args, pointer, dtype))

    def _access(
        self, name: str, result: str, args: Sequence[Value], pointer: Value, dtype: DType
    ) -> str:
        """Return the text of a call that makes a masked access, which may take a lot of code."""
        builder, module = self._builder, self._builder.module
        # No x86 gathers or scatters 8 or 16 bits, and only AVX-512 does all the rest.
        is_scattered, is_narrow = pointer.lanes > 1, dtype.itemsize < 4
        branches = is_scattered and is_narrow if self._masks_narrow else is_scattered or is_narrow
        module.branching_accesses += branches
        if not branches or module.branching_accesses <= _MOST_BRANCHING_ACCESSES:
            return builder.call_text(name, result, args)
        own = [Value(f"%a{n}", arg.dtype, arg.lanes) for n, arg in enumerate(args)]
        call, shared = builder.call_text(name, result, own), f"shared.{name}"
        body = f"{call}\n  ret void" if result == "void" else f"%r = {call}\n  ret {result} %r"
        head = f"define internal {result} @{shared}({', '.join(map(str, own))}) noinline"
        module.declarations[shared] = f"{head} {{\n  {body}\n}}"
        return builder.call_text(shared, result, args)

    def _mask(self, mask: Value | None, lanes: int) -> Value:
        """Return the mask in a form whose lanes LLVM cannot prove constant.

        Where it knows some lanes, LLVM 22 may write too many bytes for a truncating store, and with
        AVX2 may load a whole vector.
        """
        builder = self._builder
        if mask is None:
            return constant(True, BOOL, lanes)
        builder.module.declarations["@no"] = "@no = internal global i1 false"
        no = builder.pure("load volatile i1, ptr @no", BOOL, 1, ())
        return builder.binary("xor", builder.splat(mask, lanes), no)

    @staticmethod
    def _intrinsic(plain: str, scattered: str, pointer: Value, dtype: DType, lanes: int) -> str:
        if pointer.lanes == 1:
            return f"llvm.masked.{plain}.{mangled(dtype, lanes)}.p0"
        return f"llvm.masked.{scattered}.{mangled(dtype, lanes)}.v{lanes}p0"


class Memory:
    """Emits the accesses to a kernel's buffers at the current point of its loops."""

    def __init__(self, tools: Tools, axes: Axes, buffers: Mapping[Buffer, Value]) -> None:
        self._builder = builder = tools.builder
        self._instructions = tools.instructions
        self._masks_stores = tools.host.has_masked_memory
        self._integers = tools.integers
        self._axes = axes
        self._buffers = buffers
        self._pointers = Pointers(builder, tools.host.has_masked_memory)

    def load(
        self, buffer: Buffer, index: Index, point: Point, mask: Value | None, floor: int = 0
    ) -> Value:
        axes, builder, stored = self._axes, self._builder, memory_dtype(buffer.dtype)
        lane = axes.lane(index.free)
        if lane is None:
            wanted = None if mask is None else builder.any_lane(mask)
            raw = self._pointers.read(self._address(buffer, index, point), stored, 1, wanted, floor)
        else:
            lanes, mask = axes.open[lane].lanes, axes.both(mask, axes.validity([lane], point))
            pointer, picks = self._window(buffer, index, point, lane)
            if picks is None:
                raw = self._pointers.read(pointer, stored, lanes, mask, floor)
            elif mask is None and len(picks) == max(picks) + 1:  # reversed, with no gaps
                window = self._pointers.read(pointer, stored, lanes, None, floor)
                raw = builder.shuffle(window, window, picks)
            elif mask is None:
                raw = self._read_strided(pointer, stored, picks, floor)
            else:
                spread = self._spread(builder.splat(mask, lanes), picks)
                window = self._pointers.read(pointer, stored, spread.lanes, spread, floor)
                raw = builder.shuffle(window, window, picks)
        return self._instructions.from_memory(raw._replace(dtype=stored), buffer.dtype)

    def _read_strided(self, pointer: Value, dtype: DType, picks: list[int], floor: int) -> Value:
        """Read whole vectors, of which the last ends at the last pick, so that none has a mask."""
        builder, pointers, lanes = self._builder, self._pointers, len(picks)
        length, last = max(picks) // lanes * lanes, max(picks) + 1 - lanes
        head = pointers.read(pointer, dtype, length, None, floor)
        end = pointers.advance(pointer, dtype, [integer(last)])
        tail = pointers.read(end, dtype, lanes, None, floor)
        tail = builder.shuffle(tail, tail, [n % lanes for n in range(length)])
        return builder.shuffle(head, tail, [n if n < length else length + n - last for n in picks])

    def store(self, store: Store, point: Point, value: Value) -> None:
        axes, builder = self._axes, self._builder
        raw, lane = self._instructions.to_memory(value), axes.lane(store.over)
        mask = axes.validity(store.over, point)
        if lane is None:
            self._pointers.write(self._address(store.buffer, store.index, point), raw, mask)
            return
        raw = builder.splat(raw, axes.open[lane].lanes)
        pointer, picks = self._window(store.buffer, store.index, point, lane)
        if picks is None:
            self._write_along(lane, pointer, raw, mask)
        else:
            mask = self._spread(builder.splat(mask or constant(True, BOOL), raw.lanes), picks)
            self._pointers.write(pointer, self._spread(raw, picks), mask)

    def interleavable(self, index: Index) -> Var | None:
        """Find an unrolled variable whose copies fill the gaps between near lanes exactly."""
        lane, var = self._axes.lane(index.free), contiguous_variable(index)
        if lane is None or var is None or var is lane or not is_near(index.stride(lane)):
            return None
        axis = self._axes.open[var]
        return var if axis.stop is None and 1 < axis.copies == index.stride(lane) else None

    def store_interleaved(self, store: Store, point: Point, var: Var, value: Copies) -> None:
        """Merge the copies of `var` into whole vectors, which need no mask to be stored."""
        axes, builder, buffer = self._axes, self._builder, store.buffer
        lane = axes.lane(store.index.free)
        assert lane is not None
        lanes, copies = axes.open[lane].lanes, axes.open[var].copies
        parts = [self._instructions.to_memory(value({**point, var: n})) for n in range(copies)]
        parts = [builder.splat(part, lanes) for part in parts]
        while len(parts) > 2:
            pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
            parts = [builder.shuffle(a, b, range(2 * a.lanes)) for a, b in pairs]
        places = [n % copies * lanes + n // copies for n in range(lanes * copies)]
        raw = builder.shuffle(parts[0], parts[1], places)
        pointer = self._address(buffer, store.index, {**point, var: 0})
        mask = axes.validity(set(store.over) - {var}, point)
        if mask is None:
            self._pointers.write(pointer, raw)
            return
        mask = builder.splat(mask, lanes)
        for first in range(0, raw.lanes, lanes):  # a wider mask might be taken apart bit by bit
            own = range(first, first + lanes)
            part = self._pointers.advance(pointer, memory_dtype(buffer.dtype), [integer(first)])
            vector = builder.shuffle(raw, raw, own)
            valid = builder.shuffle(mask, mask, [n // copies for n in own])
            self._write_along(lane, part, vector, valid)

    def _write_along(self, lane: Var, pointer: Value, raw: Value, mask: Value | None) -> None:
        """Use a plain store if every lane is on; before AVX-512 a masked one is very slow."""
        if mask is None or self._masks_stores or is_static(lane.extent):
            return self._pointers.write(pointer, raw, mask)
        builder, true = self._builder, constant(True, BOOL)
        mask = builder.splat(mask, raw.lanes)
        is_partial = builder.any_lane(builder.binary("xor", mask, true))
        with builder.when(builder.binary("xor", is_partial, true)):
            self._pointers.write(pointer, raw)
        with builder.when(is_partial, rarely=True):
            self._pointers.write(pointer, raw, mask)

    def _address(
        self, buffer: Buffer, index: Index, point: Point, first_lane: bool = True
    ) -> Value:
        buffer, index = in_elements(buffer, index)
        parts = self._axes.parts(index, point, first_lane)
        base, dtype = self._buffers[buffer], memory_dtype(buffer.dtype)
        if index.quotients() and parts[2:]:
            # Each copy then finds its row by division. Kept whole, that takes it just one register.
            base, parts = self._pointers.locate(base, dtype, [*parts[:-2], integer(0)]), parts[-2:]
        return self._pointers.locate(base, dtype, parts)

    def _window(
        self, buffer: Buffer, index: Index, point: Point, lane: Var
    ) -> tuple[Value, list[int] | None]:
        """Return the address or addresses of a vector, and its lanes' offsets if strided."""
        stride, lanes = index.stride(lane), self._axes.open[lane].lanes
        if stride == 0 or not is_near(stride):
            return self._address(buffer, index, point, first_lane=False), None
        lowest = min(0, stride * (lanes - 1))
        picks = None if stride == 1 else [step * stride - lowest for step in range(lanes)]
        return self._address(buffer, index + lowest if lowest else index, point), picks

    def _spread(self, vector: Value, picks: Sequence[int]) -> Value:
        """Return a wider vector with these lanes at `picks` and zeros between them."""
        assert vector.dtype is not None
        lanes, places = vector.lanes, {place: lane for lane, place in enumerate(picks)}
        # LLVM takes the mask of three vectors apart bit by bit.
        window = range(max(1 << max(picks).bit_length(), lanes))
        zeros = constant(0, vector.dtype, lanes)
        return self._builder.shuffle(vector, zeros, [places.get(place, lanes) for place in window])

    def transposable(self, index: Index) -> Var | None:
        """Find an unrolled variable that is contiguous in memory while the lanes are strided."""
        lane, var = self._axes.lane(index.free), adjacent_variable(index)
        if lane is None or var is None or var is lane or index.stride(lane) is None:
            return None
        axis = self._axes.open[var]
        fits = FEWEST_TRANSPOSED <= axis.copies <= self._axes.open[lane].lanes
        # A falling run starts at its last copy, so it must fill its block.
        fits &= index.stride(var) == 1 or (axis.stop is None and axis.copies.bit_count() == 1)
        return var if fits and not is_near(index.stride(lane)) else None

    def load_transposed(
        self, buffer: Buffer, index: Index, point: Point, var: Var, masks: Sequence[Value] = ()
    ) -> list[Value]:
        """Load a block and transpose it, which gives a vector for each copy of `var`.

        Each copy may have a mask, which must be off wherever a lane or the copy is out of bounds.
        """
        builder, stored = self._builder, memory_dtype(buffer.dtype)
        pointers, side, columns = self._block(buffer, index, point, var)
        wanted: Sequence[Value | None] = [columns] * len(pointers)
        if masks:
            words = [builder.splat(builder.convert("sext", m, I32), len(pointers)) for m in masks]
            words = words[:: index.stride(var)]
            words += [constant(0, I32, len(pointers))] * (side - len(masks))
            wanted = [builder.compare("icmp slt", x, constant(0, I32)) for x in self._rows(words)]
        read = self._pointers.read
        rows = [read(at, stored, side, on) for at, on in zip(pointers, wanted, strict=True)]
        while len(rows) > side:  # each vector takes rows `side` apart, side by side
            pairs = [(rows[n], rows[n + side]) for n in range(len(rows)) if not n & side]
            rows = [builder.shuffle(a, b, range(2 * a.lanes)) for a, b in pairs]
        vectors = self._transpose(rows)[: self._axes.open[var].copies][:: index.stride(var)]
        decode = self._instructions.from_memory
        return [decode(vector._replace(dtype=stored), buffer.dtype) for vector in vectors]

    def store_transposed(self, store: Store, point: Point, var: Var, value: Copies) -> None:
        axes, builder = self._axes, self._builder
        pointers, side, columns = self._block(store.buffer, store.index, point, var)
        last = axes.open[var].copies - 1
        values = (
            value({**point, var: min(n, last)}) for n in range(side)[:: store.index.stride(var)]
        )
        raws = [*map(self._instructions.to_memory, values)]
        rows = self._rows([builder.splat(raw, len(pointers)) for raw in raws])
        valid = axes.validity(set(store.over) - {var}, point)
        for lane, (pointer, row) in enumerate(zip(pointers, rows, strict=True)):
            mask = axes.both(columns, valid and builder.lane(valid, lane))
            self._pointers.write(pointer, row, mask)

    def _rows(self, columns: list[Value]) -> list[Value]:
        """Return, for each lane, a vector of what that lane holds in each of `columns`."""
        vectors, side = self._transpose(columns), len(columns)
        firsts = range(0, columns[0].lanes, side)
        return [self._builder.shuffle(v, v, range(n, n + side)) for n in firsts for v in vectors]

    def _block(
        self, buffer: Buffer, index: Index, point: Point, var: Var
    ) -> tuple[list[Value], int, Value | None]:
        """Return a pointer to each row of a block, the rows' length, and the mask of a row."""
        axes, math = self._axes, self._integers
        lane = axes.lane(index.free)
        assert lane is not None
        lanes, copies = axes.open[lane].lanes, axes.open[var].copies
        side = 1 << (copies - 1).bit_length()
        first = 0 if index.stride(var) == 1 else copies - 1
        buffer, index = in_elements(buffer, index)
        corner = self._address(buffer, index, {**point, var: first, lane: 0})
        count, stride = axes.remaining(lane), math.size(index.stride(lane))
        pointers, stored = [], memory_dtype(buffer.dtype)
        for step in range(point.get(lane, 0) * lanes, (point.get(lane, 0) + 1) * lanes):
            row = integer(step)
            row = row if count is None else math.minimum(row, math.sub(count, integer(1)))
            pointers.append(self._pointers.advance(corner, stored, [math.mul(row, stride)]))
        length = math.minimum(axes.remaining(var) or integer(copies), integer(copies))
        return pointers, side, None if length.known == side else axes.first_lanes(length, side)

    def _transpose(self, rows: list[Value]) -> list[Value]:
        """Transposes each square block, by swapping ever smaller off-diagonal blocks."""
        rows, lanes = list(rows), rows[0].lanes
        gap = len(rows) // 2
        while gap:
            low = [lanes + n - gap if n & gap else n for n in range(lanes)]
            high = [lanes + n if n & gap else n + gap for n in range(lanes)]
            for first in (n for n in range(len(rows)) if not n & gap):
                # LLVM would spend long on merging the rounds, and gain nothing.
                a, b = map(self._builder.opaque, (rows[first], rows[first + gap]))
                rows[first] = self._builder.shuffle(a, b, low)
                rows[first + gap] = self._builder.shuffle(a, b, high)
            gap //= 2
        return rows
