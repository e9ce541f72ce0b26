"""Lets Dynamo compile as if for the first time, and leaves what it knew before untouched.

Dynamo keeps its cache entries on a function's code object, along with its decision never to trace
that function again. The decision cannot be read, so it could not be put back once cleared. Instead,
each function that Dynamo has met runs on a copy of its code for a while.
"""

from __future__ import annotations

import gc
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any
from unittest import mock

import torch

from dynabackend.backend import backend
from dynabackend.torch_api import dynamo

_serials = itertools.count()


def compile_apart(function: Any, **settings: Any) -> Any:
    """Call `torch.compile` so that its cache entries count against no other recompile limit."""
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        settings = {"isolate_recompiles": True, **settings}
    return torch.compile(dynamo.uncompiled(function), **settings)


@contextmanager
def leaving_no_trace() -> Iterator[None]:
    known = _codes_met()
    swaps = _fresh_codes(known)
    try:
        for function, _, copy in swaps:
            function.__code__ = copy
        with mock.patch.object(dynamo.pgo, dynamo.SIZES_SEEN, defaultdict(dynamo.pgo.CodeState)):
            yield
    finally:
        for function, original, copy in swaps:
            if function.__code__ is copy:
                function.__code__ = original
        for key, code in _codes_met().items():
            if key not in known:
                dynamo.reset_code(code)


@contextmanager
def redirecting_backend(replacement: Callable[..., Any]) -> Iterator[None]:
    """Send to `replacement` the graphs of functions that the program compiled with dynabackend."""
    compile_graph = dynamo.CompileWrapper.__call__

    def redirected(wrapper: Any, module: Any, examples: Any, **extra: Any) -> Any:
        if wrapper.compiler_fn is backend:
            return replacement(module, examples, **wrapper.kwargs)
        return compile_graph(wrapper, module, examples, **extra)

    with mock.patch.object(dynamo.CompileWrapper, "__call__", redirected):
        yield


def _codes_met() -> dict[int, CodeType]:
    return {id(code): code for reference in list(dynamo.codes_seen()) if (code := reference())}


def _fresh_codes(known: dict[int, CodeType]) -> list[tuple[FunctionType, CodeType, CodeType]]:
    """List each function whose code Dynamo may have traced, with that code and a new copy of it."""
    own = {k: c for k, c in known.items() if not c.co_name.startswith(dynamo.RESUME_PREFIX)}
    traced = {key: code for key, code in own.items() if not dynamo.is_skipped(code)}
    files = {code.co_filename for code in traced.values()}
    copies: dict[int, CodeType] = {}

    def fresh(code: CodeType) -> CodeType:
        if id(code) not in copies:
            constants = tuple(fresh(c) if isinstance(c, CodeType) else c for c in code.co_consts)
            differs = any(a is not b for a, b in zip(constants, code.co_consts, strict=True))
            if differs:  # Dynamo shares instructions, and the code in them, among equal codes
                constants += (("copy", next(_serials)),)
            is_stale = differs or id(code) in traced
            copies[id(code)] = code.replace(co_consts=constants) if is_stale else code
        return copies[id(code)]

    functions = [x for x in gc.get_objects() if type(x) is FunctionType] if files else []
    return [
        (function, code, fresh(code))
        for function in functions
        if (code := function.__code__).co_filename in files and fresh(code) is not code
    ]
