"""Runs cases in Triton's interpreter, which takes a process of its own, and prints the failures.

Usage: TRITON_INTERPRET=1 python -m tests.codegen.gpu.interpreted [NAME ...]
"""

import dataclasses
import json
import runpy
import sys
import tempfile
import traceback
from pathlib import Path
from random import Random
from unittest import mock

import numpy as np

from dynabackend_codegen.choices import Supplied
from dynabackend_codegen.gpu.emit.values import TYPE_NAMES
from dynabackend_codegen.gpu.machine import machine_of
from dynabackend_codegen.gpu.schedule import stages as schedule
from dynabackend_codegen.gpu.target import GpuArch, GpuKernel
from dynabackend_codegen.ir.dtypes import BF16
from dynabackend_codegen.ir.interpreter import from_storage, interpret
from tests.codegen.gpu.building import Builder
from tests.codegen.gpu.cases import CASES, build, random_case

WIDE = ["concatenation", "index_arithmetic", "every_reducer-12000", "rows_and_columns-100-256"]
NAMES = [
    *(f"{kind}/{name}" for name in CASES for kind in ("static", "symbolic")),
    *(f"wide/{name}" for name in WIDE),
    *(f"random/{seed}" for seed in range(30)),
    *(f"drawn/{seed}" for seed in range(30, 50)),
    "copied/many_features",
    "resized/softmax-12-1000",
    "saved/layer_norm-bf16-1024",
]
# Elements on each side of a tensor. Triton vectorises accesses only to aligned tensors.
MARGINS = {"aligned": 16, "unaligned": 3}


def target_of(builder, kernel=None):
    kernel = kernel or builder.kernel()
    return GpuKernel(kernel, "kernel", "A test.", GpuArch.parse("cuda:90"), **builder.options)


def drawn_policy(seed):
    """Returns a policy that draws a legal value for about a third of the choices."""

    def policy(name, default, legal):
        random = Random(f"{seed} {name}")
        return random.choice([default, *legal()]) if random.random() < 0.35 else default

    return policy


def compare(builder, target, sizes=None, device="cpu", margin=MARGINS["unaligned"]):
    """Launches `target` on views into larger tensors, and checks it against the reference."""
    import torch

    kernel, arrays = target.kernel, builder.arrays()
    sizes = list(builder.sizes.values()) if sizes is None else sizes
    arguments = list(builder.arguments.values())
    tensors, borders = [], []

    def allocate(count, dtype):
        whole = torch.full((count + 2 * margin,), 77, device=device)
        before, tensor, after = whole.to(getattr(torch, TYPE_NAMES[dtype])).split(
            [margin, count, margin]
        )
        assert margin % 16 or tensor.data_ptr() % 16 == 0
        tensors.append(tensor)
        borders.extend([before, after])
        return tensors[-1]

    for buffer, array in zip(kernel.buffers, arrays, strict=True):
        tensor = allocate(len(array), buffer.dtype)
        tensor.copy_(torch.from_numpy(from_storage(array, buffer.dtype).copy()))
    with accesses_within(tensors):
        fault = target.launch(tensors[:], sizes, arguments, allocate)

    for border in borders:
        assert (border == border.new_tensor(77)).all(), "a store out of bounds"
    assert fault == interpret(kernel, arrays, sizes, arguments)
    for buffer, array, tensor in zip(kernel.buffers, arrays, tensors, strict=False):
        actual = (tensor.float() if buffer.dtype is BF16 else tensor).cpu().numpy()
        expected = from_storage(array, buffer.dtype)
        if builder.tolerance and buffer.dtype.is_float:
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(
                actual, expected, 0, builder.tolerance * scale, err_msg=buffer.name
            )
        else:
            np.testing.assert_array_equal(actual, expected, buffer.name)
            numbers = expected == expected
            assert (np.signbit(actual) == np.signbit(expected))[numbers].all(), buffer.name


def accesses_within(tensors):
    """Fails any load or store in Triton's interpreter that is outside of `tensors`."""
    from triton.runtime import interpreter

    def guarded(access, mask_position):
        def run(pointers, *args):
            wanted = pointers[np.broadcast_to(args[mask_position], pointers.shape).astype(bool)]
            starts, ends = np.array(
                sorted((t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors), np.uint64
            ).T
            nearest = np.searchsorted(starts, wanted, "right") - 1
            assert ((nearest >= 0) & (wanted < ends[nearest])).all(), "access out of bounds"
            return access(pointers, *args)

        return run

    native = interpreter._interpreter
    return mock.patch.multiple(native, load=guarded(native.load, 0), store=guarded(native.store, 1))


def run(name):
    kind, name = name.split("/")
    if kind in ("random", "drawn"):
        builder = Builder(symbolic=int(name) % 2 == 1, seed=int(name))
        random_case(builder)
    else:
        builder = build(name, symbolic=kind != "static")
    if kind == "wide":
        with mock.patch.object(schedule, "_LARGEST_NARROW_INDEX", 0):
            target = target_of(builder)
            assert "n0 = tl.cast(n0, tl.int64)" in target.source
            compare(builder, target)
    elif kind == "random":  # with thresholds that small nests reach
        machine = machine_of(GpuArch.parse("cuda:90"))
        builder.options["machine"] = dataclasses.replace(machine, serial_points=128)
        compare(builder, target_of(builder))
    elif kind == "drawn":
        builder.options["policy"] = drawn_policy(int(name))
        compare(builder, target_of(builder))
    elif kind == "copied":
        builder.options["policy"] = Supplied({f"out0.transpose.in{n}": "True" for n in (0, 1)})
        target = target_of(builder)
        assert len(target.schedule.scratch) >= 2
        compare(builder, target)
    elif kind == "resized":
        target = target_of(builder)
        for sizes in ([12, 1000], [1, 12000], [3000, 4], [1, 1], [0, 3], [11, 513]):
            compare(builder, target, sizes)
    elif kind == "saved":
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "saved.py")
            path.write_text(target_of(builder).source)
            saved = runpy.run_path(str(path), run_name="__main__")
        assert saved["out2"].min() > 0.9  # the means of sums of two numbers from [0, 1)
    else:
        compare(builder, target_of(builder))


def main(names):
    failures = {}
    for name in names:
        try:
            run(name)
            failures[name] = None
        except Exception:
            failures[name] = traceback.format_exc()
    print(json.dumps(failures))


if __name__ == "__main__":
    main(sys.argv[1:] or NAMES)
