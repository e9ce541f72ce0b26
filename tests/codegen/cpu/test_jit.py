import ctypes
import dataclasses
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dynabackend_codegen.cache import DiskCache
from dynabackend_codegen.cpu import jit
from dynabackend_codegen.cpu.host import named_host, native_host
from dynabackend_codegen.cpu.native import batch_runner

HOST = native_host()
UNARY = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)


def adding(number):
    return f"define double @f(double %x) {{\n%y = fadd double %x, {number}.0\nret double %y\n}}"


def calling(name):
    return f"""
        declare double @{name}(double)
        define double @f(double %x) {{
          %y = call double @{name}(double %x)
          ret double %y
        }}"""


def call(loaded, x):
    return UNARY(loaded.address)(x)


def test_modules_with_the_same_names_load_side_by_side_from_many_threads():
    with ThreadPoolExecutor(4) as pool:
        loaded = list(pool.map(lambda n: jit.load_function(adding(n), "f", HOST), range(24)))
    del loaded[::2]
    assert [call(function, 0.5) for function in loaded] == [n + 0.5 for n in range(1, 24, 2)]


def test_the_c_library_is_linked():
    assert call(jit.load_function(calling("erf"), "f", HOST), 0.5) == math.erf(0.5)


def test_an_unknown_function_is_an_error_until_it_is_registered():
    text = calling("registered_by_a_test")
    with pytest.raises(jit.LinkError):
        jit.load_function(text, "f", HOST)
    triple = UNARY(lambda x: 3 * x)
    jit.register_symbols({"registered_by_a_test": ctypes.cast(triple, ctypes.c_void_p).value})
    assert call(jit.load_function(text, "f", HOST), 2) == 6


def test_a_missing_entry_point_is_an_error():
    with pytest.raises(jit.LinkError, match="cannot load g"):
        jit.load_function(adding(1), "g", HOST)


@pytest.mark.parametrize(
    "text", ["nonsense", "define i32 @f() {\n%a = add i32 %b, 1\n%b = add i32 %a, 1\nret i32 %b\n}"]
)
def test_bad_ir_is_an_error(text):
    with pytest.raises(RuntimeError):
        jit.compile_object(text, HOST)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_code_is_freed_with_its_owner():
    def is_executable(address):
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, permissions = line.split()[:2]
            start, stop = (int(bound, 16) for bound in span.split("-"))
            if start <= address < stop:
                return "x" in permissions
        return False

    loaded = jit.load_function(adding(1), "f", HOST)
    address = loaded.address
    assert is_executable(address)
    del loaded
    assert not is_executable(address)


def test_variables_become_registers():
    text = """
        define double @f(double %x) {
          %place = alloca double
          store double %x, ptr %place
          %y = load double, ptr %place
          ret double %y
        }"""
    assert "rsp" not in jit.assembly(text, named_host("avx2"))


def test_other_architectures_compile():
    assert "fadd\td0" in jit.assembly(adding(1), named_host("neon"))


class TestCachedFunction:
    @pytest.fixture(autouse=True)
    def empty_cache(self, tmp_path, monkeypatch):
        monkeypatch.setenv("DYNABACKEND_CACHE_DIR", str(tmp_path / "cache"))

    def test_a_hit_neither_writes_nor_compiles_ir(self, monkeypatch):
        jit.cached_function("key", lambda: adding(1), "f", HOST, DiskCache())
        monkeypatch.setattr(jit, "compile_object", pytest.fail)
        assert call(jit.cached_function("key", pytest.fail, "f", HOST, DiskCache()), 1) == 2

    def test_the_key_the_host_and_the_compiler_all_count(self, monkeypatch):
        other_host = dataclasses.replace(HOST, l2_bytes=1)
        assert call(jit.cached_function("a", lambda: adding(1), "f", HOST, DiskCache()), 0) == 1
        assert call(jit.cached_function("b", lambda: adding(2), "f", HOST, DiskCache()), 0) == 2
        assert (
            call(jit.cached_function("a", lambda: adding(3), "f", other_host, DiskCache()), 0) == 3
        )
        monkeypatch.setattr(jit, "COMPILER", "another")
        assert call(jit.cached_function("a", lambda: adding(4), "f", HOST, DiskCache()), 0) == 4

    def test_damaged_code_is_compiled_again(self):
        jit.cached_function("key", lambda: adding(1), "f", HOST, DiskCache())
        (entry,) = DiskCache().directory().rglob("*.entry")
        entry.write_bytes(entry.read_bytes()[:-100])
        assert call(jit.cached_function("key", lambda: adding(2), "f", HOST, DiskCache()), 0) == 2


def test_the_batch_runner_passes_ints_and_floats_and_refuses_other_words(tmp_path):
    adding = """
    define i32 @kernel(ptr %words, i64 %threads) {
      %whole = load i64, ptr %words
      %second = getelementptr i64, ptr %words, i64 1
      %real = load double, ptr %second
      %narrow = trunc i64 %whole to i32
      %rounded = fptosi double %real to i32
      %sum = add i32 %narrow, %rounded
      ret i32 %sum
    }"""
    kernel = jit.load_function(adding, "kernel", native_host())
    run_batch = batch_runner(native_host(), DiskCache(tmp_path))
    assert run_batch(1, 1, kernel.address, 2, -3, 10.0) == 7
    for word, error in ((1 << 70, OverflowError), (None, TypeError)):
        with pytest.raises(error):
            run_batch(1, 1, kernel.address, 2, word, 10.0)
