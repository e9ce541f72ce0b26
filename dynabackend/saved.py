"""Our part of the file that `save_compiled_function` writes.

Torch finds the reader by the name `dynabackend.saved.SavedFunction`, so that name stays. Our part
is a zip archive. Version 1 has these members:

    version             the number, as text
    function.json       the options, the version of torch, and what the programs were built for
    trace.json          how to call the graphs (`caching/records.py`)
    eager.json          Dynamo's graph, for second derivatives and overlapping arguments
    ROLE.json           each ATen graph (`caching/graph_format.py`)
    wrappers.pickle     AOTAutograd's wrappers, if they have work
    ROLE/N.pickle       each program with its kernels

Every later release reads all but the programs. Those are opened only by the very source that wrote
them, on the same kind of processor, and are otherwise built again from the graphs.
"""

from __future__ import annotations

import functools
import io
import json
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NoReturn

import torch
from torch import fx

from dynabackend.caching.graph_format import GraphReader, GraphWriter
from dynabackend.caching.names import NotStorable
from dynabackend.caching.programs import Compiler
from dynabackend.caching.records import WRAPPERS, Parts, Record
from dynabackend.caching.traces import recorded_trace, trace
from dynabackend.frontend.capture.autograd import finish
from dynabackend.frontend.capture.flex import spell_out_flex_attention
from dynabackend.frontend.eager import run_eagerly
from dynabackend.options import Options, parse_options
from dynabackend.runtime.collector import paused_collection
from dynabackend.runtime.executable import Run
from dynabackend.torch_api.core import dual_level
from dynabackend.torch_api.ops import compile_lock
from dynabackend.torch_api.saving import TRITON_CALLS, SerializableCallable

VERSION = 1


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
        traced, record = recorded_trace(compiler, module, examples, is_lazy=False)
        function = finish(traced, functools.partial(trace, compiler), lambda: module, examples)
        return SavedFunction(compiler, record, eager, module=module, function=function)

    def __call__(self, *args: Any) -> Any:
        if dual_level() >= 0:  # kernels would drop tangents, and no guard of ours is saved
            return run_eagerly(self._eager_module(len(args)), *args)
        return (self.function or self._finish(args))(*args)

    def _finish(self, args: Sequence[Any]) -> Callable[..., Any]:
        """Wrap the programs at the first call, whose inputs and modes torch has checked."""
        with compile_lock, paused_collection():
            if self.function is None:
                module = functools.partial(self._eager_module, len(args))
                tracer = functools.partial(trace, self.compiler)
                self.function = finish(self.record.trace(self.runs), tracer, module, args)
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
        return _archive(fn.parts())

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
        with compile_lock, paused_collection():
            parts = _members(data)
            index = json.loads(parts["function.json"])
            if WRAPPERS in parts and index["torch"] != str(torch.__version__):
                raise RuntimeError(
                    f"dynabackend: this function was saved with torch {index['torch']}, and "
                    f"cannot be loaded with {torch.__version__}. Compile and save it again."
                )
            compiler = Compiler(parse_options(options=index["options"]))
            saved = cls(compiler, Record.read(parts, compiler, {}), parts.get("eager.json"))
            for role, programs in saved.record.programs.items():
                key, count = index["programs"][role]
                count *= key == programs.code_key()
                built = programs.load([parts[f"{role}/{n}.pickle"] for n in range(count)])
                saved.runs[role] = programs.variants.first(is_lazy=True, built=built)
            return saved


def _archive(parts: Parts) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in {"version": str(VERSION).encode(), **parts}.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def _members(data: bytes) -> Parts:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            parts = {name: archive.read(name) for name in archive.namelist()}
        version = int(parts["version"])
    except Exception as error:  # each kind of damage has an exception of its own
        raise RuntimeError(
            f"dynabackend: the saved function is truncated or damaged ({error}). Save it again."
        ) from None
    if version > VERSION:
        raise RuntimeError(
            f"dynabackend: the function was saved in format {version}, and this release reads "
            f"formats up to {VERSION}. Upgrade dynabackend, or save the function again."
        )
    return parts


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
