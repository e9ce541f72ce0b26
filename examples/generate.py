"""Generates text with a Hugging Face model whose one-token steps are compiled."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers


def compile_steps(model: Any, compile: Callable[..., Any]) -> None:
    """Compile the steps that follow the prompt. They all have one shape, so one graph serves."""
    forward = model.forward
    step = compile(forward)

    @functools.wraps(forward)  # `generate` reads its signature
    def dispatch(input_ids: torch.Tensor, **arguments: Any) -> Any:
        return (step if input_ids.size(1) == 1 else forward)(input_ids=input_ids, **arguments)

    model.forward = dispatch


def generate(model: Any, prompt: torch.Tensor, tokens: int, cache: str = "static") -> torch.Tensor:
    """Return the `tokens` likeliest tokens, one after another."""
    settings = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False}
    if cache == "static":
        settings |= {"cache_implementation": "static", "max_cache_len": 256}
    mask = torch.ones_like(prompt)
    return model.generate(prompt, attention_mask=mask, **settings)[0, prompt.size(1) :]


def quantise(model: Any) -> None:
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model, Int8WeightOnlyConfig())


def main(name: str, question: str, tokens: int, int8: bool) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if int8:
        quantise(model)
    compile_steps(model, functools.partial(torch.compile, backend="dynabackend"))
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    print(tokenizer.decode(generate(model, prompt["input_ids"], tokens)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--name", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--int8", action="store_true", help="quantise the weights with torchao")
    main(**vars(parser.parse_args()))
