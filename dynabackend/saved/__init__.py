"""Our part of the file that `save_compiled_function` writes.

Torch finds the reader by the name `dynabackend.saved.SavedFunction`, so that name stays. Our part
is a zip archive with a version, and each version has a reader that describes it. A new member, or a
change to the fields of `Calling` or of its parts, makes a new version.

Every later release reads all but the programs. Those are opened only by the very source that wrote
them, on the same kind of processor, and are otherwise built again from the graphs.
"""

from __future__ import annotations

import contextlib
import io
import zipfile
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import fx

from dynabackend.caching.graph_format import GraphReader, GraphWriter
from dynabackend.caching.keys import code_key
from dynabackend.caching.names import NotStorable
from dynabackend.caching.programs import Compiler
from dynabackend.caching.traces import as_data
from dynabackend.calling.eager import run_eagerly
from dynabackend.calling.wrapping import Captured, wrapped
from dynabackend.graph.traced import module_of
from dynabackend.options import parse_options
from dynabackend.runtime.compiling import compiling
from dynabackend.runtime.executable import Run
from dynabackend.saved import v1
from dynabackend.torch_api import saving
from dynabackend.torch_api.core import dual_level

VERSION = 1


class SavedFunction(saving.SerializableCallable):
    """What `aot_compile` gets from the backend: a function that can be written and read again."""

    def __init__(self, compiler: Compiler, captured: Captured, eager: bytes | None) -> None:
        """`eager` is Dynamo's graph as text, if it has one."""
        self._compiler, self._captured, self._eager = compiler, captured, eager
        self._variants = {role: compiler.variants(x) for role, x in captured.graphs.items()}
        self._runs: dict[str, Run] = {}
        self._module: fx.GraphModule | None = None
        self._function: Callable[..., Any] | None = None

    @classmethod
    def compile(cls, compiler: Compiler, module: fx.GraphModule, examples: Sequence[Any]) -> Any:
        eager = None
        with contextlib.suppress(NotStorable):
            eager = GraphWriter(module).text.encode()
        self = cls(compiler, compiler.trace(module, examples), eager)
        self._module, self._runs = module, {role: x.first() for role, x in self._variants.items()}
        self._wrap(examples)
        saving.leave_out_unsavable_guards()
        return self

    def __call__(self, *args: Any) -> Any:
        if dual_level() >= 0:  # kernels would drop tangents, and no guard of ours is saved
            return run_eagerly(self._eager_module(len(args)), *args)
        return (self._function or self._wrap(args))(*args)

    def _wrap(self, args: Sequence[Any]) -> Callable[..., Any]:
        """A loaded function waits for its first call, whose inputs and modes torch has checked."""
        with compiling():
            if self._function is None:
                count = len(args)
                module = lambda: self._eager_module(count)
                self._function = wrapped(self._captured, self._runs, module, args, self._compiler)
            return self._function

    def _eager_module(self, input_count: int) -> fx.GraphModule:
        """Return Dynamo's graph. Most calls have no use for it, so a stand-in may do."""

        def refuse(*args: Any) -> NoReturn:
            raise RuntimeError(
                "dynabackend: a second derivative, a dual tensor or overlapping arguments need the "
                f"saved function's own operations, and those cannot be loaded: {reason}"
            )

        reason = "it calls a function that cannot be imported by its name"
        if self._module is None and self._eager:
            try:
                self._module = GraphReader(self._eager.decode()).module
            except LookupError as error:
                reason = str(error)
        return module_of(refuse, input_count) if self._module is None else self._module

    @classmethod
    def serialize_compile_artifacts(cls, fn: SavedFunction) -> bytes:
        members = {"version": str(VERSION).encode()} | v1.write(cls._to_contents(fn))
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            for name, content in members.items():
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
        return file.getvalue()

    def _to_contents(self) -> v1.Contents:
        try:
            captured = as_data(self._captured)
            if any(saving.TRITON_CALLS in graph.text for graph in captured.graphs.values()):
                raise NotStorable("it launches a Triton kernel of yours")
        except NotStorable as error:
            raise RuntimeError(f"dynabackend cannot save this function: {error}") from None
        options, programs = self._compiler.options, {}
        for role, graph in self._captured.graphs.items():
            built = self._variants[role].built if (key := code_key(graph, options)) else []
            programs[role] = key, [*filter(None, (self._compiler.dump(graph, x) for x in built))]
        return v1.Contents(options.changed, str(torch.__version__), captured, self._eager, programs)

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> SavedFunction:
        options, version, captured, eager, programs = _contents(data)
        if captured.wrappers and version != str(torch.__version__):
            raise RuntimeError(
                f"dynabackend: this function was saved with torch {version}, and "
                f"cannot be loaded with {torch.__version__}. Compile and save it again."
            )
        self = cls(compiler := Compiler(parse_options(options=options)), captured, eager)
        with compiling():
            for role, graph in captured.graphs.items():
                key, dumped = programs[role]
                is_valid = key == code_key(graph, compiler.options)
                built = [compiler.load(graph, each) for each in dumped if is_valid]
                self._runs[role] = self._variants[role].first(is_lazy=True, built=built)
        return self


def _contents(data: bytes) -> v1.Contents:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        # Members have checksums, but their list has none. Its length is in the last record.
        if len(members) != int.from_bytes(data[-12:-10], "little"):
            raise ValueError("members are missing")
        if (version := int(members["version"])) <= VERSION:
            return v1.read(members)
    except Exception as error:  # each kind of damage has an exception of its own
        raise RuntimeError(
            f"dynabackend: the saved function is truncated or damaged ({error!r}). Save it again."
        ) from None
    raise RuntimeError(
        f"dynabackend: the function was saved in format {version}, and this release reads "
        f"formats up to {VERSION}. Upgrade dynabackend, or save the function again."
    )
