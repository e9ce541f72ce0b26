import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from dynabackend_codegen.cache import SHARDS, DiskCache

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="uses file modes")


@pytest.fixture
def cache(tmp_path):
    return DiskCache(tmp_path / "nested" / "cache")


def files(cache):
    return sorted(path for path in cache.directory().rglob("*") if path.is_file())


def test_what_is_put_is_got(cache):
    assert cache.get("key") is None
    for key, data in [("key", b"old"), ("key", b"new"), ("../\0\ud800", b"")]:
        cache.put(key, data)
        assert DiskCache(cache.directory()).get(key) == data
    assert cache.usage() == (2, sum(path.stat().st_size for path in files(cache)))


def test_the_environment_moves_the_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("DYNABACKEND_CACHE_DIR", str(tmp_path))
    assert DiskCache().directory() == tmp_path
    monkeypatch.delenv("DYNABACKEND_CACHE_DIR")
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert DiskCache().directory() == tmp_path / "dynabackend"
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path / "Local"))
    assert DiskCache().directory() == tmp_path / "Local" / "dynabackend"
    monkeypatch.setattr(sys, "platform", "darwin")
    assert DiskCache().directory() == Path.home() / "Library" / "Caches" / "dynabackend"


def test_clearing_spares_other_files(cache):
    cache.clear()
    cache.put("key", b"data")
    notes = cache.directory() / "notes.txt"
    notes.write_text("mine")
    cache.clear()
    assert files(cache) == [notes]
    assert cache.usage() == (0, 0)


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b + b"\0", lambda b: b[:-1] + b"!"]
)
def test_a_damaged_entry_is_a_miss_and_can_be_replaced(cache, damage):
    cache.put("key", b"data")
    (entry,) = files(cache)
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.get("key") is None
    cache.put("key", b"data")
    assert cache.get("key") == b"data"


def test_an_entry_under_the_wrong_name_is_a_miss(cache):
    cache.put("a", b"1")
    cache.put("b", b"2")
    first, second = files(cache)
    second.write_bytes(first.read_bytes())
    assert (cache.get("a"), cache.get("b")) in [(b"1", None), (None, b"2")]


def test_size_is_bounded_and_entries_in_use_stay(tmp_path):
    limit = SHARDS * 1400
    cache = DiskCache(tmp_path / "cache", limit)
    cache.put("in use", bytes(300))
    for number in range(600):
        cache.put(str(number), bytes(300))
        os.utime(next(cache._paths(str(number))), (number, number))  # file clocks tick too slowly
    assert limit / 2 < cache.usage().bytes <= limit
    assert cache.get("in use") and not cache.get("0")
    assert cache.get("599") and next(cache._paths("599")).stat().st_mtime > 599
    with pytest.warns(UserWarning, match="exceed its cache's limit"):
        cache.put("in use", bytes(limit))
    assert cache.usage().bytes <= limit


def test_an_entry_may_be_larger_than_a_shard(tmp_path):
    limit = SHARDS * 4000
    cache = DiskCache(tmp_path / "cache", limit)
    for size in (limit - 100, 4001, 1968, 968, 967):  # with its checksum, 968 fills a piece
        cache.put("key", data := os.urandom(size))
        assert cache.get("key") == data
        assert cache.usage().entries == 1 and cache.usage().bytes <= limit


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
@pytest.mark.parametrize("failing", ["mkdir", "open", "replace"])
def test_a_full_or_read_only_disk_only_loses_new_entries(cache, monkeypatch, failing, code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    cache.put("old", b"data")
    with monkeypatch.context() as patch:
        patch.setattr(os, failing, fail)
        patch.setattr(os, "utime", fail)
        cache.put("new", b"data")
        assert (cache.get("old"), cache.get("new")) == (b"data", None)
    assert len(files(cache)) == 1


def test_a_file_in_place_of_the_directory_is_left_alone(tmp_path):
    occupied = tmp_path / "file"
    occupied.touch(0o600)
    cache = DiskCache(occupied)
    cache.put("key", b"data")
    assert (cache.get("key"), cache.usage(), occupied.read_bytes()) == (None, (0, 0), b"")


@posix_only
def test_everything_is_private(cache):
    cache.put("key", b"data")
    for path in [cache.directory(), *cache.directory().rglob("*")]:
        assert not path.stat().st_mode & 0o077


@posix_only
@pytest.mark.parametrize("mode", [0o777, 0o770])
def test_a_directory_that_others_can_write_is_refused(cache, mode):
    cache.put("old", b"data")
    cache.directory().chmod(mode)
    with pytest.warns(UserWarning, match="other users can write"):
        assert cache.get("old") is None
        cache.put("new", b"data")
    assert len(files(cache)) == 1


@posix_only
def test_an_entry_that_others_can_write_is_a_miss(cache):
    cache.put("key", b"data")
    files(cache)[0].chmod(0o666)
    assert cache.get("key") is None


def start(cache, code):
    opening = "import os, sys, pathlib, dynabackend_codegen.cache as module\n"
    opening += "cache = module.DiskCache(pathlib.Path(sys.argv[1]))\n"
    return subprocess.Popen([sys.executable, "-c", opening + code, cache.directory()])


def test_a_writer_that_dies_leaves_the_old_entry(cache):
    cache.put("key", b"old")
    dying = "os.replace = lambda *args: os._exit(9)\ncache.put('key', b'new')"
    assert start(cache, dying).wait() == 9
    assert cache.get("key") == b"old"
    cache.clear()
    assert not files(cache)


def test_processes_that_share_a_key_read_whole_entries(cache):
    racing = """
for _ in range(100):
    cache.put("key", bytes([{}]) * 50_000)
    found = cache.get("key")
    is_missed = found is None and os.name == "nt"  # a file that is being replaced cannot be opened
    assert is_missed or found in (b"\\0" * 50_000, b"\\1" * 50_000)
"""
    processes = [start(cache, racing.format(number)) for number in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert cache.usage().entries == 1
