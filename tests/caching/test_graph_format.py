"""A graph that is read back does what the original did, and has the same types."""

import pytest
import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from dynabackend.caching.graph_format import GraphReader, GraphWriter
from dynabackend.caching.names import NotStorable
from dynabackend.importing.signature import Signature

LITERALS = (
    *(1, 1.0, True, 0.0, -0.0, float("inf"), 2j, "1", None, ..., (1,), [1]),
    *(slice(1, None), range(1, 2), {"a": 1}, torch.half, torch.strided, torch.channels_last),
    *(
        torch.device("cuda", 1),
        torch.add,
        torch.Tensor.add,
        torch.ops.aten.add,
        torch.ops.aten.abs.default,
    ),
)


def returning(value):
    graph = fx.Graph()
    graph.create_node("output", "output", (value,))
    return fx._lazy_graph_module._LazyGraphModule({}, graph)


def test_each_literal_has_a_text_of_its_own_and_comes_back():
    texts = [GraphWriter(returning(value)).text for value in LITERALS]
    assert len(set(texts)) == len(texts)
    for text in texts:
        assert GraphWriter(GraphReader(text).module).text == text


@pytest.mark.parametrize("value", [lambda: 1, object(), torch.ones(1)])
def test_what_has_no_name_is_refused(value):
    with pytest.raises(NotStorable):
        GraphWriter(returning(value))


def test_symbolic_types_and_constants_come_back():
    def fn(x, y):
        return torch.cat([x[::2].flatten(), y]) * torch.tensor([1.5], dtype=torch.bfloat16)

    module = make_fx(fn, tracing_mode="symbolic")(torch.randn(9, 4), torch.randn(5))
    examples = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    written = GraphWriter(module, examples)
    read = GraphReader(written.text, [*written.hints.values()])
    assert Signature(read.examples).traced_values == Signature(examples).traced_values == [9, 4, 5]
    (result,) = read.module.graph.output_node().all_input_nodes
    assert result.meta["val"].shape[0].node.hint == 25
    args = torch.randn(6, 3), torch.randn(2)
    assert torch.equal(read.module(*args), fn(*args))
