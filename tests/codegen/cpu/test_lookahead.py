"""What the busiest loop of a kernel prefetches."""

import torch.nn.functional as F
from torch import randn

from dynabackend_codegen.cpu.schedule.lookahead import Block
from dynabackend_codegen.cpu.schedule.schedule import choose
from tests.codegen.cpu.test_schedule import HOST, MACHINE, kernel_of
from tests.support import own_kernels


def prefetched(fn, *args):
    (stage,) = choose(kernel_of(fn, *args), HOST, MACHINE).stages
    return stage.mapping, {each.buffer.name: each.block for each in stage.prefetches}


def test_a_softmax_fetches_its_next_rows_while_it_takes_exponentials():
    _, blocks = prefetched(lambda x: x.softmax(-1), randn(100, 1000))
    assert blocks == {"in0": Block(1000), "out0": Block(1000)}


def test_a_product_fetches_the_next_panel_of_its_weight(monkeypatch):
    own_kernels(monkeypatch)
    schedule, blocks = prefetched(F.linear, randn(100, 320), randn(512, 320))
    (lane,) = schedule.lanes
    assert blocks["in1"] == Block(schedule.tiles[lane] * schedule.width * 320)


def test_a_map_fetches_the_next_plane_of_what_it_transposes_or_reverses():
    x = randn(100, 48, 64)
    assert prefetched(lambda x: F.pad(x.mT, [1] * 4), x)[1]["in0"].rows == 1
    assert prefetched(lambda x: x.flip(2), x)[1]["in0"] == Block(64)


def test_threads_do_not_share_out_the_steps_of_many_short_rows():
    assert len(prefetched(lambda x: x.flip(1), randn(5000, 40))[0].parallel) == 1
    assert len(prefetched(lambda x: x.flip(1), randn(5, 40_000))[0].parallel) == 2


def test_small_and_transposed_operands_are_left_to_the_hardware():
    assert not prefetched(lambda x: x.softmax(-1), randn(100, 100))[1]
    assert not prefetched(lambda a, b: a + b.t(), randn(400, 300), randn(300, 400))[1]
