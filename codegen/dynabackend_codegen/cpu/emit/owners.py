"""Runs a scatter on several threads, each of which owns a range of the places that it writes.

A thread looks at every index, and makes the updates that are its own, in their order. So the result
has the bits that one thread would give.
"""

from __future__ import annotations

from dynabackend_codegen.cpu.emit.axes import Axis, integer
from dynabackend_codegen.cpu.emit.builder import Value
from dynabackend_codegen.cpu.emit.loops import Emitter
from dynabackend_codegen.cpu.emit.memory import Pointers
from dynabackend_codegen.cpu.emit.ranges import Share
from dynabackend_codegen.cpu.schedule.loops import Loop
from dynabackend_codegen.ir.dtypes import I64

_AHEAD = 12
_BLOCK = 2048  # so many steps are listed at a time, with no branch that could be mispredicted


class OwnerEmitter(Emitter):
    """Its share is a range of the values of the stage's `owned` index."""

    def _iterate(self, loop: Loop, start: Value, stop: Value, share: Share) -> None:
        stage, builder, math = self.ranges.stage, self.builder, self.integers
        assert stage.owned is not None
        key, one = stage.owned.value, integer(1)
        (path,) = (path for x, path in self.tree.paths.items() if x.subject in stage.nest.stores)
        if loop is not [each for each in path if each.var in key.free][-1]:
            return super()._iterate(loop, start, stop, share)
        pointers, steps = Pointers(builder), builder.stack_bytes(_BLOCK * I64.itemsize)
        with builder.loop(start, stop, _BLOCK, f"{loop.var}.block") as first:
            count, last = builder.variable(integer(0)), math.add(first, integer(_BLOCK))
            with (
                builder.loop(first, math.minimum(last, stop), 1, f"{loop.var}.sift") as step,
                self.values.inside(loop.var, Axis(step, 1)),
            ):
                self.values.evaluate([key])
                place = math.sub(self.values.at(key, {}), share.first)
                is_own = builder.compare("icmp ult", place, math.sub(share.stop, share.first))
                pointers.write(pointers.advance(steps, I64, [listed := count.get()]), step)
                count.set(math.add(listed, builder.convert("zext", is_own, I64)))
            with builder.loop(integer(0), count.get(), 1, f"{loop.var}.own") as number:
                later = math.minimum(math.add(number, integer(_AHEAD)), math.sub(count.get(), one))
                places = (pointers.advance(steps, I64, [n]) for n in (number, later))
                step, self.prefetcher.later = (builder.here(f"load i64, {x}", I64) for x in places)
                super()._iterate(loop, step, math.add(step, one), share)
                self.prefetcher.later = None
