"""Saved functions and torch's cache artifacts, on a machine with empty caches."""

import functools
import importlib.util
import io
import json
import os
import pickle
import subprocess
import sys
import tomllib

import pytest
import torch
from torch.autograd import forward_ad
from torch.compiler._cache import CacheArtifactManager

from dynabackend import saved
from dynabackend.caching import store
from dynabackend.saved import SavedFunction
from dynabackend.torch_api.saving import artifact_folder
from tests.caching.shipped import (
    FOLDER,
    arguments,
    compile_ahead,
    members,
    our_part,
    serving,
    training,
)
from tests.support import assert_same, compare

ROOT = FOLDER.parents[2]
INDEX = {
    version: json.loads((FOLDER / str(version) / "index.json").read_text())
    for version in range(1, saved.VERSION + 1)
}


def file_of(function):
    return type(function).serialize(function).serialized_data


def load(file):
    return torch.compiler.load_compiled_function(io.BytesIO(file))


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


@functools.cache
def opened_in_a_new_process(version):
    done = subprocess.run(
        [sys.executable, "-m", "tests.caching.shipped", "open", str(version)],
        cwd=ROOT,
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.xdist_group("saved files")
@pytest.mark.parametrize(("version", "kind"), [(n, k) for n in INDEX for k in INDEX[n]["inputs"]])
def test_files_of_each_version_and_kind_open(version, kind):
    has_wrappers = "wrappers.pickle" in members((FOLDER / f"{version}/{kind}.bin").read_bytes())
    if has_wrappers and INDEX[version]["torch"] != torch.__version__:
        pytest.skip(f"it needs torch {INDEX[version]['torch']}, which .ci/run installs")
    if kind == "gpu" and not importlib.util.find_spec("triton"):
        pytest.skip("it needs Triton")
    kernels = opened_in_a_new_process(version)[kind]
    assert isinstance(kernels, int) and kernels > 0, kernels


def test_ci_installs_the_torch_that_wrote_the_files():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert {f"torch=={index['torch'].partition('+')[0]}" for index in INDEX.values()} == set(
        extras["ci"]
    )
    assert "use_environment test lint ci" in (ROOT / ".ci/run").read_text()


def test_wrappers_of_another_torch_get_a_clear_error(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "3.0")
    with pytest.raises(RuntimeError, match="was saved with torch"):
        SavedFunction.deserialize_compile_artifacts(
            our_part((FOLDER / "1/training.bin").read_bytes())
        )


def test_no_damaged_byte_in_the_list_of_members_goes_unnoticed():
    ours = our_part((FOLDER / "1/serving.bin").read_bytes())
    whole = saved._contents(ours)
    for place in range(ours.index(b"PK\1\2"), len(ours)):
        try:
            assert saved._contents(ours[:place] + b"\x7f" + ours[place + 1 :]) == whole
        except RuntimeError as error:
            assert "truncated or damaged" in str(error)


@pytest.mark.skipif(sys.platform == "win32", reason="uses file modes")
@pytest.mark.parametrize("mode", [0o664, 0o646])
def test_an_artifact_that_others_can_write_is_refused(mode, empty_caches):
    empty_caches()
    with CacheArtifactManager.with_fresh_cache():
        store.save("key", b"code")
        artifacts, _ = torch.compiler.save_cache_artifacts()
        empty_caches()
        torch.compiler.load_cache_artifacts(artifacts)
        (path,) = artifact_folder("dynabackend-key").iterdir()
        path.chmod(mode)
        with pytest.warns(UserWarning, match="other users can write"):
            assert store.load("key") is None
        path.chmod(0o644)
        assert store.load("key") == b"code"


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


def run_script(script):
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def test_a_new_process_compiles_nothing_and_imports_no_compiler(empty_caches, tmp_path):
    # The writer is a new process too, since other tests change settings that a trace's key covers.
    run_script(f"""
import pathlib, torch
from tests.caching.shipped import *
compiled = torch.compile(training, backend=backend, dynamic=False, options={{"strict": True}})
sum(each.sum() for each in compiled(*arguments(training))).backward()
pathlib.Path({str(tmp_path / "artifacts")!r}).write_bytes(torch.compiler.save_cache_artifacts()[0])
""")
    compile_ahead(serving).save_compiled_function(str(tmp_path / "function"))
    folder = empty_caches()
    script = f"""
import io, pathlib, sys, torch
files = pathlib.Path({str(tmp_path)!r})
assert torch.compiler.load_cache_artifacts((files / "artifacts").read_bytes())
assert "dynabackend" not in sys.modules
from dynabackend.torch_api.saving import artifact_folder
from tests.caching.shipped import *
with open(files / "function", "rb") as file:
    loaded = torch.compiler.load_compiled_function(file)
x, total = arguments(serving)
torch.testing.assert_close(loaded(x, total), serving(x, total))
assert not any(pathlib.Path({str(folder)!r}).iterdir()), "a kernel was compiled"
compiled = torch.compile(training, backend=backend, dynamic=False, options={{"strict": True}})
x, weight = arguments(training)
gradients = [torch.autograd.grad(fn(x, weight)[0].sum(), weight) for fn in (compiled, training)]
torch.testing.assert_close(*gradients)
print(*sys.modules)
"""
    done = run_script(script)
    compiler = ("dynabackend.ops", "dynabackend.planning", "dynabackend_codegen.cpu.emit")
    assert "dynabackend.targets.cpu" in done.stdout.split()
    assert not [name for name in done.stdout.split() if name.startswith(compiler)]
