"""Turns LLVM text into machine code, and loads that into this process."""

from __future__ import annotations

import ctypes
import functools
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding import ffi

from dynabackend_codegen.cache import DiskCache, source_digest
from dynabackend_codegen.cpu.host import Host
from dynabackend_codegen.ir.prims import PRIMS
from dynabackend_codegen.locks import fork_safe_lock, wait_at_forks

# Read on import, since the files may be upgraded while a process goes on running the old ones.
COMPILER = (
    source_digest(str(Path(__file__).parents[1])),
    llvmlite.__version__,
    llvm.llvm_version_info,
)
_lock = fork_safe_lock()
# Threads take turns at the work in Python, so that each gets on to LLVM as early as it can.
_writing = fork_safe_lock()
# A fork waits for the short calls that llvmlite makes under its lock, which leave LLVM in flux.
wait_at_forks(ffi.lib._lock._lock)
_per_thread = threading.local()
_symbols: dict[str, int] = {}
_library_numbers = itertools.count()


class LinkError(RuntimeError):
    """Machine code could not be loaded, most likely because it calls an unknown function."""


@dataclass(frozen=True)
class Loaded:
    """A function in memory. Its code is freed when this object is dropped."""

    address: int
    code: bytes = field(repr=False)  # the object code, which `link` loads again in another process
    _library: llvm.ResourceTracker


def register_symbols(addresses: Mapping[str, int]) -> None:
    """Lets code that is loaded from now on call these functions, beside the C library's."""
    with _lock:
        _symbols.update(addresses)


def register_from(libraries: Iterable[Path], names: Sequence[str]) -> bool:
    """Register functions from the first library that has them all, and return whether one has."""
    for path in libraries:
        try:
            library = ctypes.CDLL(str(path))
            found = {name: ctypes.cast(getattr(library, name), ctypes.c_void_p) for name in names}
        except (OSError, AttributeError):
            continue
        register_symbols({name: pointer.value or 0 for name, pointer in found.items()})
        return True
    return False


def compile_object(ir_text: str, host: Host) -> bytes:
    """Compile LLVM text to object code. Several threads may do so at once."""
    with _optimized(ir_text, host) as module:
        return _emit_unlocked(_machine(host), module)


def _emit_unlocked(machine: llvm.TargetMachine, module: llvm.ModuleRef) -> bytes:
    """Call `machine.emit_object(module)` without llvmlite's global lock."""
    emit = getattr(ffi.lib.LLVMPY_TargetMachineEmitToMemory, "_cfn", None)
    if emit is None:
        return machine.emit_object(module)
    with ffi.OutputString() as error:
        buffer = emit(machine, module, 1, error)
        if not buffer:
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(
            ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        )
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def assembly(ir_text: str, host: Host) -> str:
    with _optimized(ir_text, host) as module:
        return _machine(host).emit_assembly(module)


def load_function(ir_text: str, name: str, host: Host) -> Loaded:
    return link(compile_object(ir_text, host), name)


def cached_function(
    key: str, make_ir: Callable[[], str], name: str, host: Host, cache: DiskCache
) -> Loaded:
    """Load a function through the disk cache. `key` must determine what `make_ir` returns."""
    full_key = repr((COMPILER, host, name, key))
    code = cache.get(full_key)
    if code is None:
        with _writing:
            text = make_ir()
        code = compile_object(text, host)
        cache.put(full_key, code)
    return link(code, name)


@contextmanager
def _optimized(ir_text: str, host: Host) -> Iterator[llvm.ModuleRef]:
    # A context of its own, since a context never frees the constants that were made in it.
    with llvm.create_context() as context, llvm.parse_assembly(ir_text, context) as module:
        machine = _machine(host)
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        module.verify()  # the code generator would abort the process instead of raising
        # The builder has hoisted and shared already, so only helpers and small arrays need a pass.
        passes = llvm.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
        yield module


def _machine(host: Host) -> llvm.TargetMachine:
    machines = vars(_per_thread).setdefault("machines", {})
    if host not in machines:
        triple, addressing = host.triple, {"reloc": "pic", "codemodel": "small"}
        if host.is_windows:
            # The linker there may put code, constants and callees any distance apart, and it is
            # reliable only for ELF objects. The calling convention is still that of Windows.
            triple, addressing = f"{triple}-elf", {"reloc": "static", "codemodel": "large"}
        machines[host] = _target(triple).create_target_machine(
            host.cpu, host.features, opt=2, **addressing
        )
    return machines[host]


@functools.cache
def _target(triple: str) -> llvm.Target:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple)


@functools.cache
def _linker() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if sys.platform != "win32":
        return llvm.create_lljit_compiler(use_jit_link=True)
    # A search of the process may find the obsolete msvcrt.dll before the C library of Python.
    library = ctypes.CDLL("ucrtbase")
    names = [name + suffix for name in (*PRIMS, "rint", "malloc", "free") for suffix in ("", "f")]
    register_from([Path("ucrtbase")], [name for name in names if hasattr(library, name)])
    return llvm.create_lljit_compiler()  # llvmlite has only the older linker, RuntimeDyld, here


def link(code: bytes, name: str) -> Loaded:
    """Load the function `name` from object code that was made for this processor."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    with _lock:
        linker = _linker()
        for symbol, address in _symbols.items():
            builder.import_symbol(symbol, address)
        try:
            library = builder.export_symbol(name).link(linker, f"k{next(_library_numbers)}")
        except RuntimeError as error:
            raise LinkError(f"cannot load {name}: {error}") from None
    return Loaded(library[name], code, library)
