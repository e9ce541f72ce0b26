"""Writes the lines of a Triton function, and tracks its names, loops, indices and masks."""

from __future__ import annotations

import functools
import itertools
import keyword
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from dynabackend_codegen.gpu.emit.helpers import HELPERS
from dynabackend_codegen.gpu.emit.values import (
    ATOM,
    PRODUCT,
    SUM,
    UNARY,
    Value,
    call,
    infix,
    number,
    triton_type,
)
from dynabackend_codegen.gpu.schedule.stages import ORDERED_LANES, MappingKind, Stage
from dynabackend_codegen.gpu.schedule.tiling import Hardware
from dynabackend_codegen.ir.dtypes import DType
from dynabackend_codegen.ir.expr import Expr
from dynabackend_codegen.ir.index import Atom, Index, Quotient, Var, linear
from dynabackend_codegen.ir.sizes import BlockCount, Size, is_nonnegative, is_static, normal

_RESERVED = {*keyword.kwlist, *HELPERS, "tl", "triton", "libdevice", "range", "float"}


class Writer:
    """Knows what is in scope: the variables that have a value, and the values computed so far."""

    def __init__(
        self, stage: Stage, parameters: Iterable[str], is_wide: bool, gpu: Hardware
    ) -> None:
        self.stage = stage
        self.lines: list[str] = []
        self.helpers: dict[str, str] = {}
        self.values: dict[Expr | Quotient, Value] = {}
        self.variables: dict[Var, Value] = {}
        self.is_wide = is_wide
        self.tensor_cores, self.arch = gpu.tensor_cores, gpu.arch
        self.bounds: dict[Var, tuple[Value, Value]] = {}  # of the loops that skip blocks
        self.interiors: dict[Var, tuple[Value, Value]] = {}  # where each starts, and its length
        self._masks: dict[frozenset[Var], Value] = {}
        self._block_numbers: dict[Var, Value] = {}
        self.updates: dict[str, Value] = {}  # the next value of each register that is stored to
        self._depth = 0
        self.names = {*_RESERVED, *parameters}
        self.block_names = {
            var: self.name(f"BLOCK_{var.name.upper()}") for var in stage.axes(stage.mappings)
        }

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def name(self, stem: str) -> str:
        names = itertools.chain([stem], (f"{stem}_{count}" for count in itertools.count(1)))
        name = next(name for name in names if name not in self.names)
        self.names.add(name)
        return name

    def assign(self, stem: str, value: Value) -> Value:
        name = self.name(stem)
        self.line(f"{name} = {value}")
        return Value(name, value.axes)

    def helper(self, stem: str, parameters: Sequence[str], body: Sequence[str]) -> str:
        """Add a Triton function to the module, and return its name."""
        text = f"({', '.join(parameters)}):" + "".join(f"\n    {line}" for line in body)
        name = f"{stem}_{zlib.crc32(text.encode()):08x}"
        self.helpers[name] = f"@triton.jit\ndef {name}{text}"
        return name

    def update(self, target: Value, value: Value) -> None:
        prefix = f"{target} + "
        is_sum = value.precedence == SUM and value.text.startswith(prefix)
        self.line(f"{target} += {value.text[len(prefix) :]}" if is_sum else f"{target} = {value}")

    def shape(self, axes: Sequence[Var]) -> str:
        return f"[{', '.join(self.block_names[var] for var in axes)}]"

    def full(self, axes: tuple[Var, ...], value: float, dtype: DType) -> Value:
        shape, element = self.shape(axes), triton_type(dtype)
        if value == 0 and axes:
            return Value(f"tl.zeros({shape}, {element})", axes)
        return Value(f"tl.full({shape}, {number(value, dtype)}, {element})", axes)

    def aligned(self, *values: Value) -> list[Value]:
        axes = self.stage.axes(var for value in values for var in value.axes)
        return [value.along(axes) for value in values]

    def infix(self, left: Value, operator: str, right: Value) -> Value:
        left, right = self.aligned(left, right)
        return infix(left, operator, right)

    def where(self, condition: Value | None, value: Value, otherwise: Value) -> Value:
        if condition is None:
            return value
        return call("tl.where", *self.aligned(condition, value, otherwise))

    def broadcast(self, value: Value, axes: tuple[Var, ...]) -> Value:
        """Return `value` as a tile that has all of `axes` at their full length."""
        if value.axes == axes:
            return value
        return Value(f"tl.broadcast_to({value.along(axes)}, {self.shape(axes)})", axes)

    def open_program(self, number_of_program: str) -> None:
        """Emit the values of the variables that are not looped over."""
        grid = self.stage.grid
        program = Value(number_of_program + ".to(tl.int64)" * self.is_wide)
        if len(grid) > 1:
            program = self.assign("program", program)
        # One grid dimension serves all, since the other two end at 65535.
        for var in reversed(grid):
            place, block = program, self.stage.mappings[var].block
            if var is not grid[0]:
                count = self._block_count(var)
                place, program = infix(program, "%", count), infix(program, "//", count)
            if len(grid) > 1 and block > 1:
                place = self.assign(f"{var.name}_block", place)
            start = infix(place, "*", Value(self.block_names[var])) if block > 1 else place
            self._open(var, start)
            self._block_numbers[var] = place if block > 1 else self.variables[var]
        for var, mapping in self.stage.mappings.items():
            if mapping.kind is MappingKind.WHOLE:
                self._open(var, None)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head}:")
        self._depth += 1
        yield
        self._depth -= 1

    def end(self, var: Var) -> Value:
        """Return how many values `var` takes. The last block of a split loop has fewer."""
        extent = size(var.extent)
        end = call("tl.minimum", self.index(var.limit), extent) if var.limit else extent
        return Value(f"{end}.to(tl.int32)") if var.values and not self.is_wide else end

    def stride_of_loop(self, var: Var) -> Value:
        """Return how far a program moves along `var` in one step."""
        step, part = Value(self.block_names.get(var, "1")), self.stage.mappings[var].part
        if part is None:
            return step
        return infix(size(part.extent), "*", step) if var in self.block_names else size(part.extent)

    @contextmanager
    def loop(self, var: Var, is_interior: bool = False) -> Iterator[None]:
        """Open the loop over the interior of `var`, or that over all its other blocks."""
        saved = self.values, self.variables, self._masks, self.names
        self.values = {node: v for node, v in self.values.items() if var not in node.free}
        self._masks = {key: mask for key, mask in self._masks.items() if var not in key}
        self.variables, self.names = dict(self.variables), set(self.names)

        mapping, end = self.stage.mappings[var], self.end(var)
        counter = Value(self.name(f"{var.name}_start" if mapping.block > 1 else var.name))
        first, step = Value("0"), self.stride_of_loop(var)
        if mapping.part is not None:
            first = self.variables[mapping.part]
            first = infix(first, "*", Value(self.block_names[var])) if mapping.block > 1 else first
        limits, gap = self.bounds.get(var), self.interiors.get(var)
        if gap and is_interior:
            limits, gap = (gap[0], infix(gap[0], "+", gap[1])), None
        if limits:
            start, end = limits
            first = start if mapping.part is None else infix(start, "+", first)
        elif self.is_wide:
            end = call("tl.cast", end, "tl.int64")
        end = infix(end, "-", gap[1]) if gap else end
        # Triton 3.6 serialises the products of a loop that may take no step. Where blocks are
        # masked, a further step is harmless: it has terms that were skipped, or none at all.
        is_ragged = not is_static(var.extent) or var.extent % mapping.block
        takes_step = is_ragged if gap else mapping.part is not None and not limits
        if takes_step and self.stage.pipelining and mapping.block > 1 and not var.limit:
            if gap or not is_static(var.extent):
                least = infix(first, "+", Value("1"))
                end = self.assign(f"{var.name}_end", call("tl.maximum", end, least))
            self.line(f"tl.assume({infix(first, '<', end)})")
        with ExitStack() as loops:
            if mapping.by_lanes and mapping.part is None:
                first, step = Value(self.name("lane")), Value(str(ORDERED_LANES))
                loops.enter_context(self.block(f"for {first} in range({step})"))
            bounds = (
                str(end) if (first.text, step.text) == ("0", "1") else f"{first}, {end}, {step}"
            )
            loops.enter_context(self.block(f"for {counter} in range({bounds})"))
            if gap:
                past = call("tl.where", infix(counter, "<", gap[0]), Value("0"), gap[1])
                moved = call("tl.multiple_of", infix(counter, "+", past), self.block_names[var])
                counter = self.assign(f"{var.name}_edge", moved)
            if mapping.block > 1:
                self._open(var, counter, is_interior)
            else:
                self.variables[var] = counter
            yield
        self.values, self.variables, self._masks, self.names = saved

    def mask(self, variables: Iterable[Var]) -> Value | None:
        """Return the mask of lanes where `variables` are in bounds, or None if all are."""
        ragged = [var for var in self.stage.axes(variables) if frozenset([var]) in self._masks]
        key = frozenset(ragged)
        if len(ragged) > 1 and key not in self._masks:
            both = self.all_of(self._masks[frozenset([var])] for var in ragged)
            assert both is not None
            self._masks[key] = self.assign("".join(var.name for var in ragged) + "_mask", both)
        return self._masks.get(key)

    def all_of(self, conditions: Iterable[Value | None]) -> Value | None:
        present = self.aligned(*filter(None, conditions))
        return functools.reduce(lambda a, b: infix(a, "&", b), present) if present else None

    def is_first_program(self, variables: Iterable[Var]) -> Value | None:
        """Return a test that holds in one of the programs with equal blocks of `variables`."""
        known = {*variables, *(self.stage.mappings[var].part for var in variables)}
        others = [var for var in self.stage.grid if var not in known]
        return self.all_of(infix(self._block_numbers[var], "==", Value("0")) for var in others)

    def index(self, index: Index, axes: tuple[Var, ...] | None = None) -> Value:
        """Return the value of `index` in a form that broadcasts against `axes`."""
        atoms = [self._atom(atom) for atom, _ in index.terms]
        if axes is None:
            axes = self.stage.axes(var for atom in atoms for var in atom.axes)
        terms: list[tuple[Value | None, Size]] = [
            (atom.along(axes), step) for atom, (_, step) in zip(atoms, index.terms, strict=True)
        ]
        if index.offset != 0 or not terms:
            terms.append((None, index.offset))
        total = None
        for atom, step in sorted(terms, key=lambda term: _is_negative(term[1])):
            subtracts = total is not None and _is_negative(step)
            term = size(normal(-step) if subtracts else step)
            if atom is not None:
                term = atom if term.text == "1" else infix(atom, "*", term)
            total = term if total is None else infix(total, "-" if subtracts else "+", term)
        assert total is not None
        return total

    def is_negative(self, index: Index) -> Value:
        """Return `index < 0` in a form that lets Triton prove a vector's lanes all agree."""
        variable = index - index.offset
        if not variable.terms:
            return infix(size(index.offset), "<", Value("0"))
        if all(_is_negative(step) for _, step in index.terms):
            return infix(self.index(variable * -1), ">=", size(normal(index.offset + 1)))
        falling = linear([term for term in index.terms if _is_negative(term[1])])
        return self.infix(
            self.index(variable - falling), "<", self.index(falling * -1 - index.offset)
        )

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Var):
            return self.variables[atom]
        if not isinstance(atom, Quotient):
            return self.values[atom.value]
        if atom not in self.values:
            dividend, divisor = self.index(atom.dividend), size(atom.divisor)
            bounds = atom.dividend.bounds()
            if bounds and is_nonnegative(bounds[0]):
                quotient = infix(dividend, "//", divisor)
            else:
                quotient = call("floor_divide", dividend, divisor)
            self.values[atom] = self.assign("quotient", quotient)
        return self.values[atom]

    def _block_count(self, var: Var) -> Value:
        if var not in self.block_names:
            return size(var.extent)
        return call("tl.cdiv", size(var.extent), self.block_names[var])

    def _open(self, var: Var, start: Value | None, is_full: bool = False) -> None:
        block = self.stage.mappings[var].block
        if block == 1:
            self.variables[var] = self.assign(var.name, start or Value("0"))
            return
        steps = f"tl.arange(0, {self.block_names[var]})" + ".to(tl.int64)" * self.is_wide
        lanes = Value(steps, (var,))
        value = self.assign(var.name, infix(start, "+", lanes) if start else lanes)
        self.variables[var] = value
        is_even = is_static(var.extent) and not (var.limit or var.extent % block)
        if is_full or is_even or not self.values.keys() >= set(var.values):
            return
        if start and self.stage.pipelining and self.stage.mappings[var].is_looped:
            # In this form a thread needs no register for each of its lanes.
            self._mask_lanes(var, infix(lanes, "<", infix(self.end(var), "-", start)))
        else:
            self._mask_lanes(var)

    def renew_rows(self) -> None:
        """Have later addresses computed anew. The compiler would keep earlier ones, and spill."""
        for var in self.stage.axes(self.stage.grid):
            zero = Value(f"(tl.num_programs(1) - 1) * {self.block_names[var]}", (), PRODUCT)
            self.variables[var] = self.assign(var.name, infix(self.variables[var], "+", zero))

    def _mask_lanes(self, var: Var, inside: Value | None = None) -> None:
        inside = inside or infix(self.variables[var], "<", self.end(var))
        self._masks[frozenset([var])] = self.assign(f"{self.variables[var]}_mask", inside)

    def keep_within_limit(self, var: Var) -> None:
        """Have the rest of a program keep to a limit from memory, once that has been loaded."""
        mapping = self.stage.mappings[var]
        start = self._block_numbers.get(var, Value("0"))
        start = infix(start, "*", Value(self.block_names[var])) if mapping.block > 1 else start
        if all(var in store.over for store in self.stage.nest.stores):
            self.line(f"if {infix(start, '<', self.end(var))}:")
            self._depth += 1
        if mapping.block > 1:
            self._mask_lanes(var)


def size(polynomial: Size) -> Value:
    if is_static(polynomial) or polynomial.is_Integer:
        return Value(str(polynomial), (), UNARY if polynomial < 0 else ATOM)
    if polynomial.is_Symbol:
        return Value(polynomial.name)
    if isinstance(polynomial, BlockCount):
        count, block = polynomial.args
        return Value(f"(({size(count + block - 1)}) // {block})")
    if polynomial.is_Pow:
        return Value(" * ".join([size(polynomial.base).text] * polynomial.exp), (), PRODUCT)
    if polynomial.is_Mul:
        return Value(" * ".join(size(arg).binding(PRODUCT) for arg in polynomial.args), (), PRODUCT)
    terms = " + ".join(size(term).text for term in polynomial.as_ordered_terms())
    return Value(terms.replace("+ -", "- "), (), SUM)


def _is_negative(step: Size) -> bool:
    return step < 0 if is_static(step) else step.could_extract_minus_sign()
