"""What Inductor would launch on an H100, found without one.

Each graph that Inductor makes of a program on CPU tensors is moved to fake CUDA tensors and taken
through its GPU scheduler and code generator. Nothing runs, and every result is zeros.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch._inductor.config
import triton
from torch import fx
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.codecache import PyCodeCache
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import ExternKernelSchedulerNode
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import make_backend

GPU = torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
)


@dataclass
class Counts:
    """Launches include calls of library kernels, and bytes their operands and results."""

    launches: int = 0
    bytes: int = 0
    sources: list[str] = field(default_factory=list)  # of Inductor's Triton kernels


class _Counted(BaseException):
    """Stops Inductor once it has written its code. It would catch and wrap an Exception."""


def counting_backend(counts: Counts) -> Callable[..., Any]:
    """A `torch.compile` backend that adds each graph that runs to `counts`."""

    def inner_compile(module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        _count(module, inputs, counts, options.get("is_backward", False))
        # Eager cannot run all that Inductor's passes leave, such as an `arange` in uint16.
        results = fx.node.map_arg(module.graph.output_node().args[0], lambda node: node.meta["val"])
        return make_boxed_func(lambda *_: tree_map_only(torch.Tensor, _zeros_like, results))

    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        with torch._inductor.config.patch(force_disable_caches=True, compile_threads=1):
            return compile_fx(module, inputs, inner_compile=inner_compile)

    return backend


def load_kernel(source: str) -> Any:
    """Inductor's object for one of its kernels, with the first of the tilings it would time."""
    (name,) = re.findall(r"^def (triton_\w+)", source, re.MULTILINE)
    with _pretend_gpu():
        kernel = getattr(PyCodeCache.load(source), name)
    kernel.configs = kernel.configs[:1]
    return kernel


def compile_kernel(source: str) -> Any:
    """Triton's compiled kernel for one of Inductor's sources."""
    compiled, kernel = [], load_kernel(source)

    def keep(*args: Any, compile: Any = triton.compile, **kwargs: Any) -> Any:
        compiled.append(compile(*args, **kwargs))
        return compiled[-1]

    with _pretend_gpu(), mock.patch.object(triton, "compile", keep):
        kernel._precompile_config(kernel.configs[0])
    return compiled[0]


def make_launchable(kernel: Any) -> None:
    """Compiles and loads a kernel of `load_kernel` through the driver that is in the process."""
    with _pretend_gpu():
        kernel.precompile()


def _zeros_like(fake: torch.Tensor) -> torch.Tensor:
    length = int(fake.untyped_storage().nbytes()) // fake.itemsize
    return torch.zeros(length, dtype=fake.dtype).as_strided(fake.shape, fake.stride())


def _count(
    module: fx.GraphModule, inputs: Sequence[Any], counts: Counts, is_backward: bool
) -> None:
    def record(lowering: GraphLowering) -> None:
        code = lowering.codegen()[0].value
        calls = [n for n in lowering.scheduler.nodes if isinstance(n, ExternKernelSchedulerNode)]
        counts.launches += code.count(".run(") + len(calls)
        counts.sources += re.findall(r"async_compile\.triton\('\w+', '''(.*?)'''", code, re.DOTALL)
        counts.bytes += lowering.count_bytes()[0]
        raise _Counted

    def on_gpu(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=GPU)

    class Moved(fx.Interpreter):
        def fetch_args_kwargs_from_env(self, node: fx.Node) -> Any:
            return tree_map_only(
                torch.device, lambda _: GPU, super().fetch_args_kwargs_from_env(node)
            )

    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    with (
        unset_fake_temporarily(),
        _pretend_gpu(),
        torch._guards.tracing(torch._guards.TracingContext(mode)),
        torch._inductor.virtualized.V.set_fake_mode(mode),
        mock.patch.object(GraphLowering, "compile_to_module", record),
        torch.no_grad(),
        suppress(_Counted),
    ):
        with mode:
            fakes = tree_map_only(torch.Tensor, on_gpu, list(inputs))
            moved = make_fx(Moved(module).run)(*fakes)
        compile_fx_inner(moved, fakes, is_backward=is_backward, is_inference=not is_backward)


@contextmanager
def _pretend_gpu() -> Iterator[None]:
    answers = {
        "torch.cuda.get_device_properties": H100,
        "torch.cuda.get_device_capability": (H100.major, H100.minor),
        "torch.cuda.current_device": GPU.index,
        "torch._dynamo.device_interface.CudaInterface.is_bf16_supported": True,
        "torch._dynamo.device_interface.CudaInterface.get_device_properties": H100,
        "torch._dynamo.device_interface.CudaInterface.synchronize": None,
        "torch._dynamo.device_interface.DeviceGuard": nullcontext(),
        "torch._inductor.runtime.triton_helpers.set_driver_to_gpu": None,
        "torch._inductor.scheduler.has_triton": True,
        "torch.utils._triton.triton_backend": make_backend(GPUTarget("cuda", 90, 32)),
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch(name, return_value=answer))
        yield
