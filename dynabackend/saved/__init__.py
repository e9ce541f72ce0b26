"""Our part of the file that `save_compiled_function` writes.

Torch finds the reader by the name `dynabackend.saved.SavedFunction`, so that name stays. Our part
is a zip archive with a version, and each version has a reader that describes it. A new member, or a
change to the fields of `Calling` or of its parts, makes a new version.

Every later release reads all but the programs. Those are opened only by the very source that wrote
them, on the same kind of processor, and are otherwise built again from the graphs.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NoReturn

import torch
from torch import fx

from dynabackend.caching.graph_format import GraphReader, GraphWriter
from dynabackend.caching.names import NotStorable
from dynabackend.caching.programs import Compiler, Programs
from dynabackend.caching.records import Parts, Record
from dynabackend.caching.traces import capture
from dynabackend.calling.eager import run_eagerly
from dynabackend.calling.wrapping import finish
from dynabackend.capture.flex import spell_out_flex_attention
from dynabackend.driver import drive
from dynabackend.options import Options, parse_options
from dynabackend.runtime.compiling import compiling
from dynabackend.runtime.executable import Run
from dynabackend.saved import archive, v1
from dynabackend.torch_api.core import dual_level
from dynabackend.torch_api.saving import (
    TRITON_CALLS,
    SerializableCallable,
    leave_out_unsavable_guards,
)

_READERS = {1: v1.read}
VERSION = max(_READERS)


@dataclass(eq=False, repr=False)
class SavedFunction(SerializableCallable):
    """What `aot_compile` gets from the backend: a function that can be written and read again."""

    compiler: Compiler
    record: Record
    eager: bytes | None  # Dynamo's graph as text, if it has one
    runs: dict[str, Run] = field(default_factory=dict)  # by role, if they were read from a file
    module: fx.GraphModule | None = None
    function: Callable[..., Any] | None = None

    @staticmethod
    def compile(
        compiler: Compiler, module: fx.GraphModule, examples: Sequence[Any]
    ) -> SavedFunction:
        try:
            eager = GraphWriter(module).text.encode()
        except NotStorable:
            eager = None
        record = capture(compiler, module, examples)
        compiled = record.compiled(record.start(is_lazy=False))
        function = finish(compiled, lambda: module, examples, functools.partial(drive, compiler))
        leave_out_unsavable_guards()
        return SavedFunction(compiler, record, eager, module=module, function=function)

    def __call__(self, *args: Any) -> Any:
        if dual_level() >= 0:  # kernels would drop tangents, and no guard of ours is saved
            return run_eagerly(self._eager_module(len(args)), *args)
        return (self.function or self._finish(args))(*args)

    def _finish(self, args: Sequence[Any]) -> Callable[..., Any]:
        """Wrap the programs at the first call, whose inputs and modes torch has checked."""
        with compiling():
            if self.function is None:
                module = functools.partial(self._eager_module, len(args))
                again = functools.partial(drive, self.compiler)
                self.function = finish(self.record.compiled(self.runs), module, args, again)
            return self.function

    def _eager_module(self, input_count: int) -> fx.GraphModule:
        if self.module is None:
            try:
                if self.eager is None:
                    raise LookupError("it calls a function that cannot be imported by its name")
                self.module = GraphReader(self.eager.decode()).module
                spell_out_flex_attention(self.module)
            except LookupError as error:
                self.module = _refusing(input_count, str(error))
        return self.module

    @classmethod
    def serialize_compile_artifacts(cls, fn: SavedFunction) -> bytes:
        return archive.pack(VERSION, fn.parts())

    def parts(self) -> Parts:
        try:
            parts = self.record.parts()
            for role in self.record.programs:
                if TRITON_CALLS.encode() in parts[f"{role}.json"]:
                    raise NotStorable("it launches a Triton kernel of yours")
        except NotStorable as error:
            raise RuntimeError(f"dynabackend cannot save this function: {error}") from None
        built = {}
        for role, programs in self.record.programs.items():
            dumped = programs.dump() if (key := programs.code_key()) else []
            parts |= {f"{role}/{n}.pickle": data for n, data in enumerate(dumped)}
            built[role] = [key, len(dumped)]
        defaults = asdict(Options())
        options = {k: x for k, x in asdict(self.compiler.options).items() if x != defaults[k]}
        index = {"options": options, "torch": str(torch.__version__), "programs": built}
        parts["function.json"] = json.dumps(index).encode()
        return parts | ({"eager.json": self.eager} if self.eager else {})

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> SavedFunction:
        contents = _contents(data)
        compiler = Compiler(parse_options(options=contents.options))
        programs = {role: Programs(compiler, x, x) for role, x in contents.graphs.items()}
        saved = cls(compiler, Record(contents.calling, programs, contents.wrappers), contents.eager)
        with compiling():
            for role, each in programs.items():
                key, dumped = contents.programs[role]
                built = each.load(dumped if key == each.code_key() else [])
                saved.runs[role] = each.variants.first(is_lazy=True, built=built)
        return saved


def _contents(data: bytes) -> archive.Contents:
    version, parts = archive.unpack(data)
    if version > VERSION:
        raise RuntimeError(
            f"dynabackend: the function was saved in format {version}, and this release reads "
            f"formats up to {VERSION}. Upgrade dynabackend, or save the function again."
        )
    with archive.reporting_damage():
        contents = _READERS[version](parts)
    if contents.wrappers and contents.torch_version != str(torch.__version__):
        raise RuntimeError(
            f"dynabackend: this function was saved with torch {contents.torch_version}, and "
            f"cannot be loaded with {torch.__version__}. Compile and save it again."
        )
    return contents


def _refusing(input_count: int, reason: str) -> fx.GraphModule:
    """Return a stand-in for Dynamo's graph, which most calls have no use for."""

    def refuse(*args: Any) -> NoReturn:
        raise RuntimeError(
            "dynabackend: a second derivative, a dual tensor or overlapping arguments need the "
            f"saved function's own operations, and those cannot be loaded: {reason}"
        )

    graph = fx.Graph()
    inputs = tuple(graph.placeholder(f"x{n}") for n in range(input_count))
    graph.output(graph.call_function(refuse, inputs))
    return fx.GraphModule(torch.nn.Module(), graph)
