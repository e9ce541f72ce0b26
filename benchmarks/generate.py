"""Times `generate` on SmolLM2-135M-Instruct, beside its peers and what memory allows."""

import functools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
import transformers

from benchmarks.harness.contestants import CONTESTANTS
from benchmarks.harness.output import ABSENT, command_line, progress, publish, table
from benchmarks.harness.race import seconds_per_call, take_turns, undisturbed
from examples.generate import compile_steps, generate, quantise

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The bytes of a weight, and the type of that size in llama.cpp.
PRECISIONS = {"float32": (4, "F32"), "bfloat16": (2, "BF16"), "int8": (1, "Q8_0")}
TOKENS = 32
LIMIT, LLAMA = "bandwidth limit", "llama.cpp"


def load(precision: str) -> Any:
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    if precision == "int8":
        quantise(model)
    return model


def rate_of(model: Any, prompt: torch.Tensor) -> float:
    """Return the tokens in a second after the first, with all that `generate` does for each."""
    times: list[float] = []
    with model.register_forward_pre_hook(lambda *_: times.append(time.perf_counter())):
        generate(model, prompt, TOKENS + 1)
    return TOKENS / (time.perf_counter() - times[1])


def write_gguf(model: Any, path: Path) -> None:
    """Write the weights for llama.cpp to time. The file has no tokenizer, so it makes no text."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, [".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_rate(file: Path) -> float:
    settings = ["-p", "0", "-n", str(TOKENS), "-r", "1", "-t", str(torch.get_num_threads())]
    command = ["llama-bench", "-m", str(file), "-o", "json", *settings]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]["avg_ts"]


def measure(precision: str, peers: Sequence[str], weights: Path | None, seconds: float) -> dict:
    """Return each contestant's tokens in a second, and whether its text is eager's."""
    question = "Here is why the sky is blue:"
    prompt = transformers.AutoTokenizer.from_pretrained(MODEL)(question, return_tensors="pt")
    torch.compiler.reset()
    rates: dict[str, Callable[[], float]] = {}
    texts = {}
    for name in dict.fromkeys(["eager", *peers]):
        progress(f"{precision}, {name}")
        model = load(precision)
        with CONTESTANTS[name].first_call():
            compile_steps(model, CONTESTANTS[name].compile)
            texts[name] = generate(model, prompt.input_ids, TOKENS + 1).tolist()
        rates[name] = functools.partial(rate_of, model, prompt.input_ids)
    itemsize, kind = PRECISIONS[precision]
    count, large = load("bfloat16").num_parameters(), torch.ones(1 << 27)
    rates[LIMIT] = lambda: large.nbytes / seconds_per_call(large.sum, (), 4) / (count * itemsize)
    if weights:
        file = weights.with_stem(kind)
        subprocess.run(["llama-quantize", weights, file, kind], capture_output=True, check=True)
        rates[LLAMA] = functools.partial(llama_rate, file)
    rounds: dict[str, list[float]] = {name: [] for name in rates}
    with undisturbed():
        take_turns(
            [lambda name=name: rounds[name].append(rates[name]()) for name in rates], seconds
        )
    return {
        "tokens_per_second": {name: statistics.median(found) for name, found in rounds.items()},
        "has_eagers_text": {name: text == texts["eager"] for name, text in texts.items()},
    }


def main(arguments: Sequence[str] | None = None) -> int:
    parser = command_line("benchmarks.generate", __doc__, "generate")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=[*PRECISIONS])
    parser.add_argument(
        "--peers", nargs="+", choices=CONTESTANTS, default=["inductor", "dynabackend"]
    )
    parser.add_argument("--seconds", type=float, default=10.0)
    options = parser.parse_args(arguments)
    torch._inductor.config.compile_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        weights = Path(folder, "weights.gguf") if shutil.which("llama-bench") else None
        if weights:
            write_gguf(load("float32"), weights)
        data = {x: measure(x, options.peers, weights, options.seconds) for x in options.precisions}
    columns = [*dict.fromkeys(["eager", *options.peers]), LLAMA, LIMIT]

    def cell(found: dict, name: str) -> str:
        rate = found["tokens_per_second"].get(name)
        note = "" if found["has_eagers_text"].get(name, True) else " (other text)"
        return ABSENT if rate is None else f"{rate:.1f}{note}"

    rows = [[name, *(cell(found, x) for x in columns)] for name, found in data.items()]
    publish(options.output, "Tokens in a second", [table(["weights", *columns], rows)], data)
    return int(not data.get("float32", {}).get("has_eagers_text", {}).get("dynabackend", True))


if __name__ == "__main__":
    sys.exit(main())
