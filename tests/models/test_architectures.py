"""Real architectures, built small from their configs. Nothing is downloaded."""

import pytest
import torch
import transformers
from torch import nn, randn

from dynabackend.targets import cpu
from tests.support import assert_same, check, compile_strict

TOLERANCE = {"rtol": 1e-4, "atol": 2e-5}
LAYERS = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2}
ENCODER = {**LAYERS, "intermediate_size": 48}


def built(kind, **config):
    return kind(kind.config_class(**config)).eval().requires_grad_(False)


def tokens(length=11):
    return torch.randint(3, 50, (2, length))


def padded_text():
    mask = torch.ones(2, 11, dtype=torch.long)
    mask[1, 8:] = 0
    return {"input_ids": tokens(), "attention_mask": mask}


def bert():
    return built(transformers.BertModel, vocab_size=50, **ENCODER), padded_text()


def gpt2():
    ends = {"bos_token_id": 1, "eos_token_id": 2}
    model = built(transformers.GPT2LMHeadModel, vocab_size=50, **ends, **LAYERS)
    model.loss_type = "ForCausalLM"
    return model, {**padded_text(), "labels": tokens(), "use_cache": False}


def t5():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2}
    model = built(transformers.T5ForConditionalGeneration, vocab_size=50, **sizes)
    return model, {**padded_text(), "decoder_input_ids": tokens(7), "use_cache": False}


def vit():
    model = built(transformers.ViTModel, image_size=24, patch_size=8, **ENCODER)
    return model, {"pixel_values": randn(2, 3, 24, 24)}


def whisper():
    stack = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
    sizes = {f"{side}_{k}": n for side in ("encoder", "decoder") for k, n in stack.items()}
    sizes |= {"d_model": 32, "num_mel_bins": 10, "max_source_positions": 15, "vocab_size": 50}
    special = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
    model = built(transformers.WhisperModel, **sizes, **special)
    inputs = {"input_features": randn(2, 10, 30), "decoder_input_ids": tokens(7)}
    return model, {**inputs, "use_cache": False}


def resnet():
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
    model = built(transformers.ResNetForImageClassification, **sizes)
    return model, {"pixel_values": randn(2, 3, 32, 32)}


@pytest.mark.parametrize("build", [bert, gpt2, t5, vit, whisper, resnet])
def test_it_agrees_with_eager_and_leaves_nothing_to_aten(build):
    model, inputs = build()
    check(lambda inputs: model(**inputs).to_tuple(), inputs, **TOLERANCE)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_llama_generates_with_its_cache(cache):
    sizes = {**ENCODER, "num_key_value_heads": 1, "vocab_size": 50}
    model = built(transformers.LlamaForCausalLM, **sizes)
    settings = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    prompt = {"input_ids": tokens(5), "cache_implementation": cache}
    expected = model.generate(**prompt, **settings)

    compiled = compile_strict(model.forward, dynamic=None)
    model.forward = compiled.function
    actual = model.generate(**prompt, **settings)
    assert torch.equal(actual.sequences, expected.sequences)
    assert_same(actual.logits, expected.logits, **TOLERANCE)
    assert compiled.launches and not compiled.fallbacks
    assert compiled.dynamo_graphs <= 3  # the prompt, the first step, and all later ones


def test_equal_layers_compile_once(monkeypatch):
    def layer():
        return nn.Sequential(nn.LayerNorm(22), nn.Linear(22, 38), nn.GELU(), nn.Linear(38, 22))

    made, compile_kernel = [], cpu.CpuTarget.build

    def counting(target, launch):
        made.append(launch)
        return compile_kernel(target, launch)

    monkeypatch.setattr(cpu.CpuTarget, "build", counting)
    stack, x = nn.Sequential(*(layer() for _ in range(12))).requires_grad_(False), randn(19, 22)
    short, for_three_layers = check(stack[:3], x), len(made)
    assert len(check(stack, x).launches) > 3 * len(short.launches)
    assert len(made) == for_three_layers > 0
