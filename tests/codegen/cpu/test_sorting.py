"""The CPU's routines sort any keys, on each instruction set and however threads share a row."""

from dataclasses import replace

import pytest
import torch

from dynabackend.options import Options
from dynabackend.pipeline import Pipeline
from dynabackend.targets.cpu import CpuTarget
from dynabackend_codegen.choices import by_cost
from dynabackend_codegen.cpu.emit import sorting
from dynabackend_codegen.cpu.host import named_host, native_host
from dynabackend_codegen.cpu.machine import machine_of
from tests.support import compare


def compiled_for(host, fn, dynamic=False, **chosen):
    def policy(name, usual, legal):
        value = chosen.get(name.split(".")[-1], usual)
        return value if value == usual or value in legal() else usual

    target, seen = CpuTarget(machine_of(host), host, policy), []
    torch._dynamo.reset()
    pipeline = Pipeline(Options(strict=True), seen.append, lambda _: target, by_cost)
    return torch.compile(fn, backend=pipeline.compile_captured, dynamic=dynamic), seen


def patterns(length):
    steps, extremes = torch.arange(length), torch.tensor([-(2**31), 2**31 - 1])
    rows = [steps, -steps, steps * 0, steps % 7, (steps - length // 2).abs(), steps.roll(1)]
    rows += [extremes[torch.randint(2, (length,))], torch.randint(-(2**31), 2**31, (length,))]
    return torch.stack(rows).int()


def both_widths(x):
    return *x.sort(stable=True), x.flip(1).sort().values, x.median(1).values


@pytest.mark.parametrize("name", ["avx512", "avx2", "baseline"])
def test_every_length_and_pattern(name, monkeypatch):
    host = named_host(name)
    if not native_host().is_x86 or host.vector_bits > native_host().vector_bits:
        pytest.skip("this processor cannot run it")
    monkeypatch.setattr(sorting, "_DEEPEST_SAMPLED", 2)  # both kinds of pivot are taken
    compiled, seen = compiled_for(host, both_widths, dynamic=True)
    for length in (*range(300, 90, -1), 2900, 17, 9, 2):
        compare(compiled, both_widths, patterns(length), exact=True)
    assert all(each.kernels for each in seen)


@pytest.mark.parametrize(("parts", "length"), [(2, 40), (16, 3001)])
def test_threads_share_a_row(parts, length):
    compiled, seen = compiled_for(native_host(), both_widths, parts=parts, chunk_rows=3)
    compare(compiled, both_widths, patterns(length), exact=True)
    assert all("partition" in kernel.source for kernel in seen[0].kernels.values())


def test_one_long_row_takes_all_cores():
    fn = lambda x: x.sort(stable=True)
    compiled, seen = compiled_for(replace(native_host(), cores=16), fn)
    compare(compiled, fn, torch.randn(40_000), exact=True)
    (kernel,) = seen[0].kernels.values()
    assert "for bucket < 32:  # parallel" in str(kernel.schedule)
