"""What part each of torch's modules has in tracing."""

import re

# Tracing runs none of these, unless the graph names one of their functions. Dynamo has already
# looked inside the layers of `torch.nn`.
_UNWATCHED = re.compile(
    r"torch\.(_dynamo|_inductor|_?export|_logging|_native|_numpy|_strobelight|_vendor|ao|cuda|hub"
    r"|distributed|distributions|jit|monitor|mps|mtia|multiprocessing|onnx|ops|optim|package|xpu"
    r"|profiler|quantization|return_types|serialization|storage|testing|classes|masked|fx\.passes"
    r"|_C\._(te|jit\w*|onnx|dynamo|distributed\w*|profiler|export|monitor|lazy\w*|aoti)"
    r"|nn\.(modules\.(?!module|utils)\w+|parallel|init|intrinsic|qat|quantiz\w+|utils)"
    r"|utils\.(data|tensorboard|benchmark|cpp_extension|_sympy|_filelock|_debug_mode))(\.|$)"
)
# Dynamo keeps its own functions and imports among the globals of those that it compiles.
is_dynamos_name = re.compile(r"__.*[^_]_?$|_\d+_c\d+$").match


def is_watched(module: str) -> bool:
    """Return whether tracing may run code of the module that the graph does not show."""
    is_torchs = module.partition(".")[0] == "torch"
    return not _UNWATCHED.match(module) if is_torchs else module in ("math", "operator")


def has_options(module: str) -> bool:
    """A private module keeps counters and the like in variables, and its options in a `config`."""
    return "._" not in module or module == "torch.__future__"


def has_idle_callbacks(configuration: str) -> bool:
    """Dynamo's work shows in its graph, and Inductor does none."""
    return configuration.startswith(("torch._dynamo", "torch._inductor"))


def has_idle_classes(module: str) -> bool:
    """Theirs are native, or are the old types of tensors and storages."""
    return module.startswith("torch._C") or module in ("torch", "torch.sparse")
