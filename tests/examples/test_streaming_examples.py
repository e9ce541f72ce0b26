"""The examples of a language model's head, a neighbour search, attention and generation."""

import copy

import pytest
import torch
import transformers

from examples import custom_attention, generate, language_model_head, nearest_neighbours
from tests.examples.test_examples import compiled  # noqa: F401
from tests.planning.plans import largest_temporary
from tests.support import compile_strict


def test_the_head_learns_without_its_logits(compiled):  # noqa: F811
    history = language_model_head.main(tokens=700, vocabulary=3001, budget=0)
    assert history[-1] < history[0] / 2 and largest_temporary(compiled) <= 3001 * 64


def test_neighbours_agree_on_the_class(compiled):  # noqa: F811
    assert nearest_neighbours.main(points=3000, queries=500) > 0.9
    assert largest_temporary(compiled) <= 500 * 90


def test_custom_attention_has_eagers_values(compiled):  # noqa: F811
    assert custom_attention.main(tokens=1700) < 1e-5 and largest_temporary(compiled) < 1700**2


@pytest.mark.parametrize("setting", ["static", "dynamic", "int8"])
def test_generation_gives_eagers_tokens(setting):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=300, initializer_range=0.5, **sizes, **heads)
    model, steps = transformers.LlamaForCausalLM(config).eval(), []
    if setting == "int8":
        pytest.importorskip("torchao")
        generate.quantise(model)
    eager, prompt = copy.deepcopy(model), torch.randint(3, 300, (1, 5))
    generate.compile_steps(
        model, lambda fn: steps.append(compile_strict(fn, dynamic=None)) or steps[0]
    )
    cache = "dynamic" if setting == "dynamic" else "static"
    expected = generate.generate(eager, prompt, 12, cache)
    assert torch.equal(generate.generate(model, prompt, 12, cache), expected)
    assert len(set(expected.tolist())) > 6 and steps[0].launches and not steps[0].library_calls
    assert steps[0].dynamo_graphs == (2 if cache == "dynamic" else 1)
