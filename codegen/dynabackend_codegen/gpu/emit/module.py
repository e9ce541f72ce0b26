"""Writes a schedule as a Python module with Triton functions, a launcher and an example."""

from __future__ import annotations

import ast
import itertools
import re
import textwrap
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dynabackend_codegen.gpu.emit.emitter import emit_body, pointer_name
from dynabackend_codegen.gpu.emit.helpers import helpers_used_by
from dynabackend_codegen.gpu.emit.recurrences import SweepWriter
from dynabackend_codegen.gpu.emit.values import PRODUCT, TYPE_NAMES
from dynabackend_codegen.gpu.emit.writer import Writer, size
from dynabackend_codegen.gpu.schedule.extents import SizeValues, evaluate, value_range
from dynabackend_codegen.gpu.schedule.stages import Chunking, MappingKind, Schedule, Stage
from dynabackend_codegen.gpu.schedule.tiling import Hardware
from dynabackend_codegen.ir.expr import Buffer
from dynabackend_codegen.ir.kernel import Kernel
from dynabackend_codegen.ir.printing import format_kernel
from dynabackend_codegen.ir.sizes import Size, is_static, product

_LINE_LENGTH = 100
_NUMBER = "number"  # the parameter that tells a part of a function which program it is


@dataclass(frozen=True)
class Function:
    """The Triton function of one launch. Its parameters are in the order of these fields."""

    name: str
    buffers: tuple[Buffer, ...]
    sizes: tuple[str, ...]
    arguments: tuple[str, ...]
    blocks: dict[str, int]
    options: dict[str, Any]
    grid: str
    text: str
    chunking: Chunking | None


class _Body(NamedTuple):
    lines: list[str]
    callees: Iterable[str]  # the texts of the functions that it calls
    grid: str
    blocks: dict[str, int]
    is_part: bool = False


@dataclass(frozen=True)
class Module:
    """A generated module, whose text defines `launch(*buffers, *scratch, *sizes, *arguments)`."""

    text: str
    functions: tuple[Function, ...]


def write_module(
    kernel: Kernel,
    schedule: Schedule,
    name: str,
    header: str,
    gpu: Hardware,
    wide: Collection[Stage],
) -> Module:
    """Write the module in which the stages of `wide` have 64-bit indices."""
    count = len(schedule.launches)
    names = [name] if count == 1 else [f"{name}_stage{n + 1}" for n in range(count)]

    def function(stages: Sequence[Stage], name: str) -> Function:
        is_wide = all(stage in wide for stage in stages)
        if (sweep := schedule.sweep) and stages is schedule.launches[0]:
            is_wide, grid = bool(wide), size(product(axis.count for axis in sweep.axes)).text
            writer = SweepWriter(sweep, stages, _taken_names(kernel, stages), is_wide, gpu)
            body = _Body([*map(_wrapped, writer.lines())], writer.helpers.values(), grid, {})
        elif len(stages) > 1:
            parts = enumerate(stages, 1)
            body = _joined(
                [_single(kernel, x, f"{name}_part{n}", gpu, x in wide, True) for n, x in parts]
            )
        else:
            return _single(kernel, stages[0], name, gpu, is_wide)
        return _function(kernel, stages, name, gpu, is_wide, body)

    functions = tuple(map(function, schedule.launches, names))
    code = "\n".join(function.text for function in functions)
    imports = ["import triton", "import triton.language as tl"]
    if "libdevice." in code:
        imports.append("from triton.language.extra import libdevice")
    comment = [*header.splitlines(), "", *format_kernel(kernel).splitlines()]
    opening = "\n".join(f"# {line}".rstrip() for line in comment) + "\n\n" + "\n".join(imports)
    parts = [opening, *helpers_used_by(code), *(function.text for function in functions)]
    parts.append(_launcher(kernel, schedule, functions, len(wide) == len(schedule.stages)))
    return Module("\n\n\n".join(parts) + "\n", functions)


def write_example(kernel: Kernel, schedule: Schedule, values: SizeValues) -> str:
    """Return a main program that launches the module's kernels on made-up data."""
    lengths, given = dict.fromkeys(kernel.buffers, 0), values
    values = schedule.at_last_chunks(given)
    for stage in schedule.stages:
        for buffer, index in stage.accesses:
            lengths[buffer] = max(lengths.get(buffer, 0), value_range(index, values)[1] + 1)
    lengths |= {buffer: evaluate(count, values) for buffer, count in schedule.scratch.items()}
    lines = [
        "import torch",
        "",
        'device = "cpu" if triton.knobs.runtime.interpret else "cuda"',
    ]
    for buffer, length in lengths.items():
        is_input = buffer in kernel.buffers and buffer not in kernel.written
        fill = "rand" if is_input and buffer.dtype.is_float else "zeros"
        dtype = f"torch.{TYPE_NAMES[buffer.dtype]}"
        lines.append(f"{buffer.name} = torch.{fill}({length}, dtype={dtype}, device=device)")
    args = [buffer.name for buffer in (*kernel.buffers, *schedule.scratch)]
    args += [*map(str, given.values()), *("1.0" for _ in kernel.arguments)]
    lines += [
        'if device == "cpu":  # the interpreter lacks libdevice, among other things',
        "    from dynabackend_codegen.gpu.emulation import emulated",
        "",
        "    launch = emulated(launch)",
        _call("launch", args, indent=4),
        *(f'print("{b.name}", {b.name})' for b in kernel.buffers if b in kernel.written),
    ]
    return '\n\nif __name__ == "__main__":\n' + _indented(lines) + "\n"


def _function(
    kernel: Kernel, stages: Sequence[Stage], name: str, gpu: Hardware, is_wide: bool, body: _Body
) -> Function:
    """Define a function that takes the buffers of `stages`, and the scalars that it names."""
    accessed = dict.fromkeys(buffer for stage in stages for buffer, _ in stage.accesses)
    buffers = tuple(dict.fromkeys([*(b for b in kernel.buffers if b in accessed), *accessed]))
    words, chunking = set(re.findall(r"\w+", " ".join(body.lines))), stages[0].chunking
    sizes = tuple(x for x in _scalars(kernel, stages[0]) if x in words)
    arguments = tuple(x.name for x in kernel.arguments if x.name in words)
    parameters = [*[_NUMBER] * body.is_part, *map(pointer_name, buffers), *sizes]
    parameters += [f"{argument}: tl.float64" for argument in arguments]
    parameters += [f"{block}: tl.constexpr" for block in body.blocks]
    casts = [f"{symbol} = tl.cast({symbol}, tl.int64)" for symbol in sizes if is_wide]
    head = _call(f"def {name}", parameters)
    text = "\n\n\n".join([*body.callees, f"@triton.jit\n{head}:\n{_indented(casts + body.lines)}"])
    options = _options(stages, gpu)
    return Function(
        name, buffers, sizes, arguments, body.blocks, options, body.grid, text, chunking
    )


def _scalars(kernel: Kernel, stage: Stage) -> list[str]:
    return [*map(str, (*kernel.sizes, *(stage.chunking.symbols if stage.chunking else ())))]


def _taken_names(kernel: Kernel, stages: Sequence[Stage]) -> list[str]:
    pointers = (pointer_name(buffer) for stage in stages for buffer, _ in stage.accesses)
    return [_NUMBER, *pointers, *_scalars(kernel, stages[0]), *(x.name for x in kernel.arguments)]


def _single(
    kernel: Kernel, stage: Stage, name: str, gpu: Hardware, is_wide: bool, is_part: bool = False
) -> Function:
    """Write one stage. As a part of another function, it takes the number of its program first."""
    writer = Writer(stage, _taken_names(kernel, [stage]), is_wide, gpu)
    emit_body(writer, _NUMBER if is_part else "tl.program_id(0)")
    blocks = {block: stage.mappings[var].block for var, block in writer.block_names.items()}
    body = _Body(
        [*map(_wrapped, writer.lines)], writer.helpers.values(), _grid(stage), blocks, is_part
    )
    return _function(kernel, [stage], name, gpu, is_wide, body)


def _joined(parts: Sequence[Function]) -> _Body:
    """Write the body that gives each of `parts` a range of its programs."""
    lines = ["program = tl.program_id(0)"]
    starts = ["0"]
    for number, part in enumerate(parts, 1):
        if starts[-1].isdigit() and part.grid.isdigit():
            starts.append(str(int(starts[-1]) + int(part.grid)))
        elif number < len(parts):
            lines.append(f"start_{number} = {starts[-1]} + {part.grid}")
            starts.append(f"start_{number}")

    def choose(first: int, end: int) -> list[str]:
        if end - first > 1:
            middle = (first + end) // 2
            halves = (_indented(choose(*ends)) for ends in ((first, middle), (middle, end)))
            return [f"if program < {starts[middle]}:", next(halves), "else:", next(halves)]
        part = parts[first]
        args = ["program" + f" - {starts[first]}" * (first > 0), *map(pointer_name, part.buffers)]
        args += [*part.sizes, *part.arguments, *map(str, part.blocks.values())]
        return [_call(part.name, args, indent=4 * len(parts).bit_length() + 4)]

    grid = starts[-1] if len(starts) > len(parts) else " + ".join(part.grid for part in parts)
    return _Body([*lines, *choose(0, len(parts))], [part.text for part in parts], grid, {})


def _options(stages: Sequence[Stage], gpu: Hardware) -> dict[str, Any]:
    warps = max(stage.warps for stage in stages)
    # Eager rounds every product, and keeps subnormal numbers.
    options: dict[str, Any] = {"num_warps": warps, "enable_fp_fusion": False}
    if gpu.arch.backend == "cuda":
        options["enable_reflect_ftz"] = False
    if stages[0].pipelining:
        options["num_stages"] = stages[0].pipelining
        if gpu.arch.backend == "hip":  # one matrix instruction for all tiles
            options["matrix_instr_nonkdim"] = 16
        elif warps <= 8:  # without a limit, the assembler spills a little to stay under 128
            options["maxnreg"] = 255
    if any(stage.has_checks for stage in stages):
        # Assertions need debug mode, which also traps integers that wrap.
        options |= {"debug": True, "sanitize_overflow": False}
    return options


def _grid(stage: Stage) -> str:
    known, factors = 1, []
    for var in stage.grid:
        extent, block = size(var.extent), stage.mappings[var].block
        if is_static(var.extent):
            known *= -(-var.extent // block)
        else:
            blocks = f"(({extent} + {block - 1}) // {block})"
            factors.append(blocks if block > 1 else extent.binding(PRODUCT))
    return " * ".join([str(known)] * (known > 1 or not factors) + factors)


def _launcher(
    kernel: Kernel, schedule: Schedule, functions: Sequence[Function], is_wide: bool
) -> str:
    parameters = [buffer.name for buffer in (*kernel.buffers, *schedule.scratch)]
    parameters += [*map(str, kernel.sizes), *(argument.name for argument in kernel.arguments)]
    lines = []
    limits: dict[Size, int] = {}
    for stage in schedule.stages:
        for var, mapping in stage.mappings.items():
            is_chunk = stage.chunking and var.extent == stage.chunking.count
            is_chunk = is_chunk or (schedule.sweep and var.extent in schedule.sweep.widths)
            if mapping.kind is MappingKind.WHOLE and not (is_static(var.extent) or is_chunk):
                limits[var.extent] = min(mapping.block, limits.get(var.extent, mapping.block))
    if kernel.sizes and not is_wide:
        lines.append('"""For tensors that are not empty, and that 32-bit indices can reach."""')
    lines += [f"assert {size(extent)} <= {limit}" for extent, limit in limits.items()]

    def launch(function: Function) -> list[str]:
        args = [*(b.name for b in function.buffers), *function.sizes, *function.arguments]
        args += [f"{key}={value}" for key, value in (function.blocks | function.options).items()]
        return [_call(f"{function.name}[({function.grid},)]", args, indent=8)]

    lines += launch_lines(functions, launch)
    return f"{_call('def launch', parameters)}:\n{_indented(lines or ['pass'])}"


def launch_lines(
    functions: Sequence[Function], launch: Callable[[Function], list[str]]
) -> list[str]:
    """Return the statements that `launch` gives for each function, within the loops over chunks."""
    lines = []
    for chunking, group in itertools.groupby(functions, lambda function: function.chunking):
        inner = [line for function in group for line in launch(function)]
        if chunking:
            start, end, step = chunking.start, size(chunking.extent), chunking.step
            counts = [f"{count} = min({end} - {start}, {step})" for count in chunking.symbols[1:]]
            lines.append(f"for {start} in range(0, {end}, {step}):")
            inner = _indented([*counts, *inner]).splitlines()
        lines += inner
    return lines


def _call(head: str, args: Sequence[str], indent: int = 0) -> str:
    line = f"{head}({', '.join(args)})"
    if indent + len(line) < _LINE_LENGTH:
        return line
    rows = [""]
    for arg in args:
        if rows[-1] and indent + 4 + len(rows[-1]) + len(arg) + 2 > _LINE_LENGTH:
            rows.append("")
        rows[-1] += f" {arg},"
    return f"{head}(\n{_indented(row.strip() for row in rows)}\n)"


def _wrapped(line: str) -> str:
    """Break a statement that is too long by moving its call's arguments to the next lines."""
    statement = line.lstrip()
    if len(line) + 4 <= _LINE_LENGTH or statement.endswith(":"):
        return line
    call = getattr(ast.parse(statement).body[0], "value", None)
    if not isinstance(call, ast.Call) or not statement.isascii():
        return line
    args = [ast.get_source_segment(statement, arg) or "" for arg in (*call.args, *call.keywords)]
    margin = line.removesuffix(statement)
    head = statement[: call.func.end_col_offset]
    return textwrap.indent(_call(head, args, len(margin) + 4), margin)


def _indented(lines: Iterable[str]) -> str:
    return textwrap.indent("\n".join(lines), "    ")
