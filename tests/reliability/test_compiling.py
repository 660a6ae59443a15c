"""A compilation that fails, is interrupted or lacks memory says so, and loses nothing that it had finished."""

import os
import resource
import sys
import threading
from collections import OrderedDict

import pytest
from support.processes import MB, alone
from support.runtime import refused
from support.service import answer, network

import clika_core as clika

SOURCE = "define i64 @kernel() nounwind {{ ret i64 {} }}"


@pytest.fixture
def compile_kernels(tmp_path, monkeypatch):
    """Asks for some kernels, and gives the numbers of those that had to be generated."""
    from clika_cpu.jit.image import cache
    from clika_cpu.jit.target import Target

    monkeypatch.setenv("CLIKA_CACHE_DIR", str(tmp_path))

    def compile_kernels(count, failure=None):
        generated = []

        def generate(number):
            if failure and number == count - 1:
                raise failure
            generated.append(number)
            return SOURCE.format(number)

        monkeypatch.setattr(cache, "_in_memory", OrderedDict())
        files = cache.object_files({str(n): lambda n=n: generate(n) for n in range(count)}, Target.host())
        assert len(set(files.values())) == count
        return generated

    return compile_kernels


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError, ValueError])
def test_finished_kernels_outlive_a_failure(compile_kernels, failure):
    with pytest.raises(failure):
        compile_kernels(40, failure)
    assert "clika compiler" not in [thread.name for thread in threading.enumerate()]
    # Up to two for each of seven helpers were still waiting.
    assert 1 <= len(compile_kernels(40)) <= 15
    assert compile_kernels(40) == []


def test_it_needs_no_second_thread(compile_kernels, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert compile_kernels(5) == [0, 1, 2, 3, 4]


def compile_with_little_room(folder, has_llvm):
    os.environ["CLIKA_CACHE_DIR"] = folder
    model = network(4)
    clika.load(model, jit=False)
    if has_llvm:
        import clika_cpu.jit.compiler  # noqa: F401
    with open("/proc/self/statm") as file:
        in_use = int(file.read().split()[0]) * resource.getpagesize()
    _, most = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 4 * MB, most))
    with refused("RESOURCE_EXHAUSTED", "more memory than this process can get"):
        clika.load(model)
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    answer(clika.load(model), 3, 4)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("has_llvm", [False, True])
def test_too_little_memory_is_an_error_that_passes(tmp_path, has_llvm):
    alone(compile_with_little_room, str(tmp_path), has_llvm)


@pytest.mark.parametrize("package", ["clika_core", "clika_cpu"])
def test_an_edit_to_either_package_compiles_again(compile_kernels, package, tmp_path, monkeypatch, request):
    from clika_cpu.jit.image import cache

    request.addfinalizer(cache._generator_version.cache_clear)
    (source := tmp_path / "package" / "inner" / "module.py").parent.mkdir(parents=True)
    for text, generated in (("a = 1", [0]), ("a = 2", [0]), ("a = 1", [])):
        source.write_text(text)
        cache._generator_version.cache_clear()
        with monkeypatch.context() as patch:
            patch.setattr(sys.modules[package], "__path__", [str(tmp_path / "package")])
            assert compile_kernels(1) == generated
