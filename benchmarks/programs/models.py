"""Whole models: pretrained ones, convolutional networks, and layers of a language model."""

import copy
import functools
import math
import random
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn, randn

from benchmarks.programs.registry import Program, workload


def pretrained(name: str, auto: str = "AutoModel") -> nn.Module:
    import transformers

    transformers.logging.disable_progress_bar()
    return getattr(transformers, auto).from_pretrained(name, dtype=torch.float32).eval()


@workload("models")
def unbatched_transformer() -> Program:
    return nn.Transformer(256, 4, 3, 3, 1024).eval(), (randn(64, 256), randn(48, 256))


@workload("models")
def minilm() -> Program:
    model = pretrained("sentence-transformers/all-MiniLM-L6-v2")
    mask = (torch.arange(64) < torch.randint(8, 65, (8, 1))).long()
    return lambda ids, mask: model(ids, attention_mask=mask)[0], (
        torch.randint(1000, 20000, (8, 64)),
        mask,
    )


@workload("models")
def distilgpt2() -> Program:
    model = pretrained("distilbert/distilgpt2", "AutoModelForCausalLM")
    return lambda ids: model(ids, use_cache=False).logits, (torch.randint(50000, (1, 128)),)


@workload("models")
def resnet18() -> Program:
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), (randn(4, 3, 224, 224),)


def vision(name: str, batch: int, side: int, trains: bool = False) -> Program:
    import torchvision

    model, images = torchvision.models.get_model(name), randn(batch, 3, side, side)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    with torch.no_grad():
        model(images)  # batch norm then has the statistics of real activations
    return model.train(trains), (images,)


@workload("vision")
def mobilenet_v3() -> Program:
    return vision("mobilenet_v3_large", 4, 224)


@workload("vision")
def convnext() -> Program:
    return vision("convnext_tiny", 1, 224)


@workload("vision")
def resnet50() -> Program:
    return vision("resnet50", 1, 224)


@workload("vision")
def regnet() -> Program:
    return vision("regnet_y_400mf", 4, 224)


@workload("vision_training")
def resnet18_step() -> Program:
    return vision("resnet18", 8, 128, trains=True)


@workload("vision_training")
def mobilenet_v2_step() -> Program:
    return vision("mobilenet_v2", 8, 128, trains=True)


class Int8Linear(nn.Module):
    """A linear layer whose weight is stored as int8, with a scale for each output."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach()
        self.register_buffer("scale", weight.abs().amax(1) / 127)
        self.register_buffer("weight", (weight / self.scale[:, None]).round().to(torch.int8))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype)) * self.scale


def quantise(model: nn.Module) -> None:
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.Linear):
                setattr(module, name, Int8Linear(child))


@functools.cache
def _llama() -> nn.Module:
    """Four layers of a billion-parameter decoder. Drawing its weights takes seconds."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=8000,
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=4,
        num_attention_heads=32,
        num_key_value_heads=4,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return transformers.LlamaForCausalLM(config).eval()


def llama(batch: int, tokens: int, dtype: torch.dtype) -> Program:
    model = copy.deepcopy(_llama())
    if dtype is torch.int8:
        quantise(model)
    else:
        model.to(dtype)
    ids = torch.randint(8000, (batch, tokens))
    return lambda ids: model(ids, use_cache=False).logits, (ids,)


@workload("language")
def decode_bfloat16() -> Program:
    return llama(1, 1, torch.bfloat16)


@workload("language")
def decode_int8() -> Program:
    return llama(1, 1, torch.int8)


@workload("language")
def batch_decode_int8() -> Program:
    return llama(16, 1, torch.int8)


@workload("language")
def prefill_bfloat16() -> Program:
    return llama(1, 64, torch.bfloat16)


@workload("language_extra")
def prefill_float32() -> Program:
    return llama(1, 64, torch.float32)


@workload("half_language")
def prefill_float16() -> Program:
    return llama(1, 64, torch.float16)


@workload("half_language")
def batch_decode_bfloat16() -> Program:
    return llama(12, 1, torch.bfloat16)


@workload("half_language")
def batch_decode_float16() -> Program:
    return llama(24, 1, torch.float16)


def embedding_service(count: int) -> tuple[Callable[..., Tensor], list[tuple[Tensor, Tensor]]]:
    """Return MiniLM and requests of up to 32 x 256 tokens. Most are small, as in a real service."""
    model, draw = pretrained("sentence-transformers/all-MiniLM-L6-v2"), random.Random(0)

    def embed(ids: Tensor, mask: Tensor) -> Tensor:
        return model(ids, attention_mask=mask)[0].mean(1)

    def request() -> tuple[Tensor, Tensor]:
        ranges = (map(math.log, ends) for ends in ((2, 32), (8, 256)))
        batch, length = (round(math.exp(draw.uniform(*ends))) for ends in ranges)
        mask = (torch.arange(length) < torch.randint(4, length + 1, (batch, 1))).long()
        return torch.randint(1000, 20000, (batch, length)), mask

    with torch.no_grad():
        embed(torch.ones(1, 2, dtype=torch.long), torch.ones(1, 2))  # it reads the weights in
    return embed, [request() for _ in range(count)]
