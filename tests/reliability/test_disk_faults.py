"""Whatever happens to the disk cache costs a compilation, and never an answer."""

import errno
import os
import resource
import signal
import stat
import tempfile
from collections import OrderedDict

import attrs
import pytest
from support.processes import alone, finish, start
from support.service import answer, network

import clika_core as clika
from clika_core.backend import DiskCache
from clika_cpu.jit.image import cache as kernel_cache
from clika_cpu.jit.image import objects
from clika_cpu.jit.target import Target


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CLIKA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def serve(folder, monkeypatch):
    """Loads as a new process would, and gives the answer and the number of kernels that had to be compiled."""
    compiled, compile_all = [], objects.compile_all

    def counting(generators, *arguments):
        compiled.extend(generators)
        compile_all(generators, *arguments)

    monkeypatch.setattr(objects, "compile_all", counting)

    def load_and_run():
        monkeypatch.setattr(kernel_cache, "_in_memory", OrderedDict())
        compiled.clear()
        return answer(clika.load(network(4)), 3, 4), len(compiled)

    return load_and_run


def entries(folder):
    return sorted(path for path in folder.rglob("*") if not path.is_dir())


def contents(key):
    return key.encode() * 20_000


def write_and_read():
    cache, hits = DiskCache("shared", max_bytes=400_000), 0
    for number in range(600):
        cache.put(key := str(number % 13), contents(key))
        found = cache.get(key := str((number + 12) % 13))
        assert found in (None, contents(key))
        hits += found is not None
    assert hits


def test_concurrent_writers_never_show_each_other_half_an_entry(folder):
    for writer in [start(write_and_read) for _ in range(3)]:
        finish(writer)
    assert sum(path.stat().st_size for path in entries(folder)) < 600_000


def write_past_a_quota(on_signal):
    """The system ends the write in the middle: with the process, or with the error of a full disk."""
    signal.signal(signal.SIGXFSZ, getattr(signal, on_signal))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    print(answer(clika.load(network(4)), 3, 4).hex())


def test_a_kill_in_mid_write_leaves_no_entry(folder, serve):
    writer = start(write_past_a_quota, "SIG_DFL", PYTHONDONTWRITEBYTECODE="1")
    writer.communicate()
    assert writer.returncode == -signal.SIGXFSZ
    assert [(path.name[:3], path.stat().st_size) for path in entries(folder)] == [("tmp", 100)]
    assert serve()[0] == serve()[0]


def test_a_full_disk_costs_nothing_but_the_cache(folder, serve):
    output = alone(write_past_a_quota, "SIG_IGN", PYTHONDONTWRITEBYTECODE="1")
    assert entries(folder) == []
    assert output.strip() == serve()[0].hex()


def test_a_read_only_cache_is_still_read(folder, serve, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")  # Permissions would not stop root.

    expected, _ = serve()
    entries(folder)[0].unlink()
    monkeypatch.setattr(tempfile, "mkstemp", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    found, compiled = serve()
    assert found == expected and compiled <= 1


def test_a_cache_folder_that_cannot_be_made_is_done_without(folder, serve):
    folder.write_text("a file")
    assert serve()[0] == serve()[0]


SPOILERS = {
    "empty": lambda path, other: path.write_bytes(b""),
    "short": lambda path, other: path.write_bytes(path.read_bytes()[:-1]),
    "one bit": lambda path, other: path.write_bytes((data := path.read_bytes())[:-1] + bytes([data[-1] ^ 1])),
    "another kernel's": lambda path, other: path.write_bytes(other),
    "a pipe": lambda path, other: (path.unlink(), os.mkfifo(path, 0o600)),
    "writable by others": lambda path, other: path.chmod(0o666),
}


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
def test_a_bad_entry_is_compiled_again_and_replaced(folder, serve, spoil):
    DiskCache("other").put("key", b"code")
    other = entries(folder)[0].read_bytes()
    expected, _ = serve()
    for path in entries(folder):
        spoil(path, other)
    found, compiled = serve()
    assert found == expected and compiled > 0
    assert serve() == (expected, 0)


def test_it_is_private_and_trusts_no_other_users_entry(folder, monkeypatch):
    previous, cache = os.umask(0), DiskCache("private")
    try:
        cache.put("key", b"code")
    finally:
        os.umask(previous)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *sorted(folder.rglob("*")))] == [0o700, 0o700, 0o600]
    assert cache.get("key") == b"code"
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert cache.get("key") is None


def test_code_for_one_processor_is_never_given_to_another(folder, monkeypatch):
    host, generated = Target.host(), []

    def generate():
        generated.append(0)
        return "define i64 @kernel() { ret i64 0 }"

    fewer = attrs.evolve(host, features=host.features - {max(host.features)})
    for target, total in ((host, 1), (attrs.evolve(host, cpu="generic"), 2), (fewer, 3), (host, 3)):
        monkeypatch.setattr(kernel_cache, "_in_memory", OrderedDict())
        kernel_cache.object_files({"nothing": generate}, target)
        assert len(generated) == total
