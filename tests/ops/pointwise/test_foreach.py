"""The `_foreach_` ops, alone and in the optimizers that use them."""

import pytest
import torch

from dynabackend.ops.registry import LOWERINGS
from tests.ops.stepwise import agrees

aten = torch.ops.aten
FOREACH = [op for op in LOWERINGS if op.__name__.startswith("_foreach_")]


def tensors(seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = [((5,), torch.float32), ((3, 4), torch.float64), ((), torch.float32)]
    return [torch.rand(shape, generator=generator, dtype=dtype) + 0.1 for shape, dtype in shapes]


@pytest.mark.parametrize("op", FOREACH, ids=str)
def test_each_form(op):
    args = []
    for place, argument in enumerate(op._schema.arguments):
        samples = {
            "List[Tensor]": tensors(place),
            "List[number]": [0.5, 2, -1.5],
            "number": 1.5,
            "Tensor": torch.tensor([0.5, 2, -1.5] if argument.name == "scalars" else 0.5),
        }
        if str(argument.type) in samples and not argument.kwarg_only:
            args.append(samples[str(argument.type)])
    assert agrees(op, *args)


def test_lists_of_different_lengths_are_refused():
    assert not agrees(aten._foreach_add.List, tensors(0), tensors(1)[:2])
    assert not agrees(aten._foreach_mul.ScalarList, tensors(0), [1.0])
    assert not agrees(aten._foreach_neg.default, [])
