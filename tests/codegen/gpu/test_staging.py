"""Which values the stages of a kernel compute, and which they hand on."""

from dynabackend_codegen.gpu.arch import GpuArch
from dynabackend_codegen.gpu.schedule.hazards import repeats_pass
from dynabackend_codegen.gpu.schedule.stages import LoopMapping, MappingKind, Stage
from dynabackend_codegen.gpu.target import GpuKernel
from dynabackend_codegen.ir.dtypes import F32
from dynabackend_codegen.ir.expr import Buffer, Reduce, load
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.kernel import Kernel, Nest, Store
from dynabackend_codegen.ir.reducers import MAX, SUM

i, j = Var(4000, "i"), Var(300, "j")
matrix, at = Buffer("in0", F32), i.index * 300 + j.index
unit = load(matrix, at) / Reduce(SUM, (j,), (load(matrix, at),), False)


def test_a_sum_that_two_stages_need_is_computed_once():
    rows = Store(Buffer("out0", F32), at, unit, (i, j))
    columns = Store(Buffer("out1", F32), j.index, Reduce(MAX, (i,), (unit,), False), (j,))
    kernel = Kernel((Nest((rows, columns), (i,)),), ())
    apart = lambda name, default, _: False if name.endswith("fuse_partials") else default
    schedule = GpuKernel(kernel, "k", "", GpuArch.parse("cuda:90"), policy=apart).schedule
    readers = [x for x in schedule.stages if any(y.buffer == matrix for y in x.nest.loads)]
    sums = [x for stage in schedule.stages for x in stage.nest.reductions if x.reducer is SUM]
    assert len(readers) == 2 and len(sums) == 1


def test_an_update_in_place_may_not_repeat_a_sum_of_what_it_overwrites():
    nest = Nest((Store(matrix, at, unit, (i, j)),), ())
    for rows, repeats in ((MappingKind.LOOP, True), (MappingKind.GRID, False)):
        mappings = {j: LoopMapping(MappingKind.LOOP, 64), i: LoopMapping(rows, 8)}
        assert repeats_pass(Stage(nest, mappings, 4, "")) is repeats
