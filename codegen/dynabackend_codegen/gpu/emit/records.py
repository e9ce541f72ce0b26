"""Moves the fields of a record with one access, while each thread keeps whole records.

Triton's compile time grows with the number of accesses times the square of a kernel's length, which
came to half a minute for an inverse of 8 x 8.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from dynabackend_codegen.gpu.emit.values import Value, typed
from dynabackend_codegen.gpu.emit.writer import Writer
from dynabackend_codegen.ir.expr import Buffer, Load
from dynabackend_codegen.ir.index import Index, Var
from dynabackend_codegen.ir.kernel import Store
from dynabackend_codegen.ir.sizes import exact_quotient
from dynabackend_codegen.staging.records import Access, plain_loads, records

_SHORTEST_BLOCK, _LONGEST_BLOCK = 4, 64
_VECTOR_BYTES = 16

Address = Callable[[Buffer, Index, tuple[Var, ...]], str]


class Records:
    def __init__(self, writer: Writer, address: Address) -> None:
        self._writer, self._address = writer, address
        self._axes = writer.stage.axes(writer.stage.mappings)
        self._loads = {
            run[field]: (run, block)
            for run in records(plain_loads(writer.stage.nodes))
            for block in self._blocks(run)
            for field in run.keys() & block
        }

    def _blocks(self, run: Mapping[int, Access]) -> Iterator[range]:
        first, start, stop = run[min(run)], min(run), max(run) + 1
        stage = self._writer.stage
        if len(self._axes) == 1 and (first.buffer, first.index) not in stage.registers:
            while first.index.stride(self._axes[0]) not in (None, 0, 1, -1):
                length = min(1 << max(stop - start, 1).bit_length() - 1, _LONGEST_BLOCK)
                if length < _SHORTEST_BLOCK:
                    return
                yield range(start, start + length)
                start += length

    def _operands(self, run: Mapping[int, Access], block: range) -> tuple[str, str, int]:
        """Return the pointers and the mask of a block, and the width of its vectors.

        A tile's axes are its vectors, its records and the fields of a vector. The vectors fall,
        since Triton would spread any axis that it knew to be contiguous across the threads.
        """
        first, width = run[min(run)], _VECTOR_BYTES // max(run[min(run)].buffer.dtype.itemsize, 4)
        index: Index = first.index + (block.start - min(run))
        if any(
            exact_quotient(n, width) is None for n in (index.offset, *dict(index.terms).values())
        ):
            width = 1
        last = len(block) // width - 1
        fields = f"({last} - tl.arange(0, {last + 1}))[:, None, None] * {width}"
        start = f"({self._address(first.buffer, index, self._axes)})[None, :, None]"
        writer, over = self._writer, first.over if isinstance(first, Store) else first.free
        is_first = writer.is_first_program(over) if isinstance(first, Store) else None
        mask = writer.all_of([writer.mask(over), is_first])
        masking = f", mask=({writer.broadcast(mask, self._axes)})[None, :, None]" if mask else ""
        return f"{start} + {fields} + tl.arange(0, {width})[None, None, :]", masking, width

    def load(self, node: Load) -> Value | None:
        """Return the value of a load that is a field of a record, and define those beside it."""
        if node not in self._loads:
            return None
        writer, (run, block) = self._writer, self._loads[node]
        pointers, masking, width = self._operands(run, block)
        halves = [writer.block_names[self._axes[0]], *"2" * (len(block).bit_length() - 1)]
        tile = f"tl.permute(tl.load({pointers}{masking}), 1, 0, 2)"
        pending = [(f"tl.reshape({tile}, {', '.join(halves)})", _in_tile(block, width))]
        while pending:
            tile, fields = pending.pop()
            if len(fields) == 1:
                writer.values[run[fields[0]]] = Value(tile, self._axes)
                continue
            names = [writer.name(node.buffer.name) for _ in range(2)]
            writer.line(f"{', '.join(names)} = tl.split({tile})")
            parts = zip(names, (fields[::2], fields[1::2]), strict=True)
            pending += [part for part in parts if not run.keys().isdisjoint(part[1])]
        return writer.values[node]

    def store(self, stores: Sequence[Store]) -> list[Store]:
        """Emit the stores that are fields of records, and return the others."""
        writer, left = self._writer, dict.fromkeys(stores)

        def joined(own: list[Store]) -> str:
            if len(own) > 1:
                return str(
                    writer.assign(
                        "fields", Value(f"tl.join({joined(own[::2])}, {joined(own[1::2])})")
                    )
                )
            del left[own[0]]
            value = typed(writer.values[own[0].value], own[0].value.dtype)
            return str(writer.broadcast(value, self._axes))

        for run in records(stores):
            for block in self._blocks(run):
                pointers, masking, width = self._operands(run, block)
                tile = joined([run[field] for field in _in_tile(block, width)])
                shape = f"{writer.block_names[self._axes[0]]}, {len(block) // width}, {width}"
                tile = f"tl.permute(tl.reshape({tile}, {shape}), 1, 0, 2)"
                writer.line(f"tl.store({pointers}, {tile}{masking})")
        return [*left]


def _in_tile(block: range, width: int) -> list[int]:
    return [start + n for start in reversed(block[::width]) for n in range(width)]
