"""Runs a random program through eager and a target, with random plans and schedules."""

import contextlib
import ctypes
import dataclasses
import mmap
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from dynabackend import pipeline
from dynabackend.fusion import costs
from dynabackend.ops import contractions
from dynabackend.options import Options
from dynabackend.runtime import kernels, memory
from dynabackend.variants import compile_aten_graph
from dynabackend_codegen.cpu import (
    jit,
    lookahead,
    native,
    phases,
    reducers,
    schedule,
    target,
    tiling,
)
from dynabackend_codegen.gpu import staging
from dynabackend_codegen.gpu import target as gpu_target
from tests.fuzz.programs import Generator
from tests.support import assert_same, twin

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def guarded_empty(shape, strides, dtype, at_end=True):
    """A tensor next to a page that cannot be touched, filled with a pattern that stands out."""
    if 0 in shape:
        return torch.empty_strided(shape, strides, dtype=dtype)
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    length, page = count * dtype.itemsize, mmap.PAGESIZE
    usable = -(-length // page) * page
    block = mmap.mmap(-1, usable + 2 * page)
    block[page : page + usable] = b"\x7b" * usable
    address = ctypes.addressof(ctypes.c_char.from_buffer(block))
    assert _mprotect(address, page, 0) == _mprotect(address + page + usable, page, 0) == 0
    offset = page + usable - length if at_end else page
    return torch.frombuffer(block, dtype=dtype, count=count, offset=offset).as_strided(
        shape, strides
    )


def gpu_decisions(random, machine):
    """Patches that give small programs several stages, several programs and loops."""
    hardware, scale = gpu_target.Hardware, random.choice([1 / 64, 1 / 8, 1])
    limits = {
        "_ONE_PROGRAM_WORK": 32,
        "_PASSENGER_WORK": 16,
        "_LONG_PROGRAM_WORK": 256,
        "_FREE_REPEATED_WORK": 256,
        "_READS_WORTH_A_COPY": 4,
    }
    return [
        (costs, "GPU", random.choice([costs.GPU, machine])),
        (gpu_target, "Hardware", lambda arch, tf32, _: hardware(arch, tf32, scale)),
        *((staging, name, low) for name, low in limits.items() if random.random() < 0.7),
    ]


@contextlib.contextmanager
def random_decisions(random, target_name="cpu"):
    """Makes small programs take the paths of large ones, and picks among valid schedules."""
    real_tile, real_emit = tiling.Tiler.tile, target.emit_kernel
    work = random.choice([1, 200, 5000, phases.PARALLEL_WORK])
    l2_bytes = random.choice([256, 8192, 1 << 20])

    def tile(tiler, reductions):
        tiles = {var: random.randint(1, 3 if var in tiler.lanes else 5) for var in tiler.variables}
        chosen = dict(random.sample(list(tiles.items()), min(2, len(tiles))))
        return dataclasses.replace(real_tile(tiler, reductions), tiles=chosen)

    def emit(kernel, host, threaded):
        return real_emit(kernel, dataclasses.replace(host, l2_bytes=l2_bytes), threaded)

    machine = dataclasses.replace(
        costs.CPU,
        launch=random.choice([1, 1e3, 1e5]),
        cache_bytes=random.choice([64, 1 << 21]),
        row_bytes=random.choice([1024, 1 << 19]),
        serial_work=random.choice([1, 100, 1 << 15]),
    )
    at_end = random.random() < 0.7
    patches = [
        (pipeline, "_MOST_COMPILING_THREADS", 1),  # so that the random choices repeat
        (costs, "CPU", machine),
        (costs, "LARGEST_PAIRWISE_BYTES", random.choice([64, 1 << 24])),
        (costs, "LARGEST_REGION", random.choice([10, 600, 600])),
        (contractions, "tiles_beat_library", lambda context, x: x.dtype.itemsize > 2),
        (lookahead, "_FEWEST_BYTES", 0),
        (reducers, "_STEPS_FOR_A_STEADY_PEAK", 0 if at_end else 12),
        (phases, "PARALLEL_WORK", work),
        (target, "PARALLEL_WORK", work),
        (target, "emit_kernel", emit),
        (
            native,
            "cached_function",
            lambda key, make, name, host: jit.load_function(make(), name, host),
        ),
        (kernels, "_compiled", {}),
        (memory, "empty_on_cpu", lambda *layout: guarded_empty(*layout, at_end=at_end)),
    ]
    if random.random() < 0.5:
        patches += [(schedule._Scheduler, "_cost", lambda self, lanes: random.random())]
    if random.random() < 0.5:
        patches += [(tiling.Tiler, "tile", tile)]
    if target_name not in ("cpu", "reference"):
        patches += gpu_decisions(random, machine)
    with contextlib.ExitStack() as stack:
        for owner, name, value in patches:
            stack.enter_context(mock.patch.object(owner, name, value))
        yield at_end


def check_random_program(random, target_name="cpu"):
    """Returns how many kernels ran."""
    program = Generator(random).program()
    expected_inputs = [twin(x) for x in program.inputs]
    try:
        expected = program.function(*expected_inputs)
        module = make_fx(
            torch.func.functionalize(program.function),
            tracing_mode="symbolic" if random.random() < 0.3 else "fake",
        )(*map(twin, program.inputs))
    except (
        RuntimeError,
        IndexError,
    ):  # a mutation made a later op invalid, or torch cannot trace it
        return 0
    module.graph.eliminate_dead_code()
    examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    options = Options(strict=True, target=target_name, reassociate=random.random() < 0.1)
    compilations = []
    try:
        with random_decisions(random, target_name) as at_end:
            inputs = [
                x if x is None else guarded_empty(x.shape, x.stride(), x.dtype, at_end).copy_(x)
                for x in program.inputs
            ]
            finite = all(x is None or x.isfinite().all() for x in inputs)
            options = dataclasses.replace(options, reassociate=options.reassociate and finite)
            run = compile_aten_graph(module, examples, options, observer=compilations.append)
            actual = run(list(inputs))
        for got, want in zip((*actual, *inputs), (*expected, *expected_inputs), strict=True):
            is_float = want is not None and want.is_floating_point() and want.numel()
            scale = max(1, want.nan_to_num(0, 0, 0).abs().max().item()) if is_float else 0
            assert_same(got, want, rtol=0, atol=3e-4 * scale, strides=False)
    except Exception as error:
        error.add_note(str(program))
        raise
    return sum(len(compilation.kernels) for compilation in compilations)
