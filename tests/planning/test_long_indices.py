import pytest
import torch

from dynabackend_codegen.ir.index import LONGEST_INDEX
from tests.support import compare, compile_strict


def rows(x, count):
    return x.reshape(len(x), count, 210 // count)


STEPS = {
    "views": lambda x: rows(rows(x, 6).mT, 10).mT,
    "arithmetic": lambda x: rows(rows(x, 6).mT + 1, 10).mT * 2,
    "rolls": lambda x: rows(rows(x, 6).roll((1, 2), (1, 2)), 10).roll(3, 2),
    "slices": lambda x: rows(rows(x, 1).repeat(1, 1, 2)[..., 1::2], 6).flip(2).mT,
    "joins": lambda x: torch.cat(rows(rows(x, 6).mT, 1).chunk(2, 2)[::-1], 2),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("step", STEPS)
def test_a_long_chain_of_rearrangements_keeps_its_indices_short(step, dynamic):
    def chain(x):
        for _ in range(12):
            x = STEPS[step](x)
        return x + 1

    compiled = compile_strict(chain, dynamic=dynamic)
    compare(compiled, chain, torch.randn(3, 210), exact=True)
    nodes = [node for x in compiled.launches for nest in x.kernel.nests for node in nest.nodes]
    assert max(index.length for node in nodes for index in node.indices) <= 16 * LONGEST_INDEX
