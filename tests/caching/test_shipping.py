"""Saved functions and torch's cache artifacts, on a machine with empty caches."""

import io
import json
import pickle
import pickletools
import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.compiler._cache import CacheArtifactManager

from dynabackend import saved
from dynabackend.saved import SavedFunction
from tests.caching.shipped import FOLDER, arguments, compile_ahead, serving, training
from tests.support import assert_same, compare


def file_of(function):
    return type(function).serialize(function).serialized_data


def load(file):
    return torch.compiler.load_compiled_function(io.BytesIO(file))


def our_part(file):
    literals = (value for _, value, _ in pickletools.genops(file))
    return next(value for value in literals if isinstance(value, bytes) and value[:2] == b"PK")


@pytest.mark.parametrize("fn", [serving, training])
def test_a_saved_function_is_loaded_whole_and_rebuilt_for_another_processor(
    fn, work, empty_caches, monkeypatch
):
    function = compile_ahead(fn)
    for rows in (5, 300):  # the second needs a variant of its own
        compare(function, fn, *arguments(fn, rows))
    file = file_of(function)
    empty_caches(), work.restart()
    loaded = load(file_of(load(file)))
    for rows in (7, 400):
        compare(loaded, fn, *arguments(fn, rows))
    assert work.only_loaded

    monkeypatch.setattr("dynabackend.targets.cpu.COMPILER", "for another processor")
    work.restart()
    compare(load(file), fn, *arguments(fn))
    assert work.builds and not (work.traces or work.loaded)


def test_a_loaded_function_has_derivatives_of_every_kind():
    def derivatives(fn, x, weight):
        (slope,) = torch.autograd.grad(fn(x, weight)[0].sum(), weight, create_graph=True)
        with forward_ad.dual_level():
            result = fn(forward_ad.make_dual(x, torch.ones_like(x)), weight)[1]
            return torch.autograd.grad(slope.sum(), weight), forward_ad.unpack_dual(result).tangent

    loaded, args = load(file_of(compile_ahead(training))), arguments(training)
    assert_same(derivatives(loaded, *args), derivatives(training, *args))


@pytest.mark.parametrize("version", range(1, saved.VERSION + 1))
@pytest.mark.parametrize("fn", [serving, training])
def test_files_of_each_version_open(fn, version):
    file = (FOLDER / f"{fn.__name__}-{version}.bin").read_bytes()
    ours = our_part(file)
    written_by = json.loads(saved._members(ours)["function.json"])["torch"]
    if written_by == torch.__version__ and sys.version.split()[0].encode() in file:
        compare(load(file), fn, *arguments(fn, 9))
    elif written_by == torch.__version__ or fn is serving:  # torch would refuse its own part
        graph = SavedFunction.deserialize_compile_artifacts(ours)
        calls = {
            serving: lambda x, total: graph(total, len(x), x)[0],
            training: lambda x, weight: graph(len(x), x, weight),
        }
        compare(calls[fn], fn, *arguments(fn, 9))
    else:
        with pytest.raises(RuntimeError, match="was saved with torch"):
            SavedFunction.deserialize_compile_artifacts(ours)


def test_bad_files_get_clear_errors(monkeypatch):
    function = compile_ahead(serving)
    file = file_of(function)
    for length in range(0, len(file), 997):
        with pytest.raises((pickle.UnpicklingError, EOFError), match=r"truncated|Ran out of input"):
            load(file[:length])
    ours = our_part(file)
    middle = len(ours) // 2
    for damaged in (
        ours[:middle].ljust(len(ours)),
        ours[:middle] + bytes(99) + ours[middle + 99 :],
    ):
        with pytest.raises(RuntimeError, match="truncated or damaged"):
            load(file.replace(ours, damaged))
    with monkeypatch.context() as patch:
        patch.setattr(saved, "VERSION", saved.VERSION + 1)
        later = file_of(function)
    with pytest.raises(RuntimeError, match="Upgrade dynabackend"):
        load(later)


def test_a_new_process_compiles_nothing_and_imports_no_compiler(work, empty_caches, tmp_path):
    with CacheArtifactManager.with_fresh_cache():
        compare(work.compile(training), training, *arguments(training))
        (tmp_path / "artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
    compile_ahead(serving).save_compiled_function(str(tmp_path / "function"))
    folder = empty_caches()
    tag = torch.compiler.config.cache_key_tag
    script = f"""
import io, pathlib, sys, torch
files = pathlib.Path({str(tmp_path)!r})
assert torch.compiler.load_cache_artifacts((files / "artifacts").read_bytes())
assert "dynabackend" not in sys.modules
from tests.caching.shipped import *
with open(files / "function", "rb") as file:
    loaded = torch.compiler.load_compiled_function(file)
x, total = arguments(serving)
torch.testing.assert_close(loaded(x, total), serving(x, total))
assert not any(pathlib.Path({str(folder)!r}).iterdir()), "a kernel was compiled"
torch.compiler.config.cache_key_tag = {tag!r}
compiled = torch.compile(training, backend=backend, dynamic=False, options={{"strict": True}})
x, weight = arguments(training)
gradients = [torch.autograd.grad(fn(x, weight)[0].sum(), weight) for fn in (compiled, training)]
torch.testing.assert_close(*gradients)
print(*sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=FOLDER.parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    compiler = ("dynabackend.ops", "dynabackend.planning", "dynabackend_codegen.cpu.emit")
    assert "dynabackend.targets.cpu" in done.stdout.split()
    assert not [name for name in done.stdout.split() if name.startswith(compiler)]
