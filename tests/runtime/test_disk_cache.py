"""What is cached on disk lives under $CLIKA_CACHE_DIR, is bounded in size, and can be deleted at any time."""

import shutil

import numpy as np
import pytest
from support.runtime import W, equal, model

import clika_core as clika
from clika_core.backend import DiskCache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CLIKA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def sizes(folder):
    return [path.stat().st_size for path in folder.rglob("*") if path.is_file()]


def test_compiled_code_goes_there_and_may_vanish_under_a_graph(folder):
    for width in (1009, 1013):  # Sizes of no other test, so that their kernels are new to the process.
        graph = clika.load(model(f"(float[{width},3] x) => (float[{width},3] y) {{ y = Mul(x, w) }}", w=W))
        assert sizes(folder)
        shutil.rmtree(folder)
        x = np.ones((width, 3), np.float32)
        equal(graph.run([x]), [x * W])


def test_its_size_is_bounded(folder):
    cache = DiskCache("test", max_bytes=50_000)
    for number in range(300):
        cache.put(str(number), bytes(1000))
    assert 25_000 < sum(sizes(folder)) <= 50_000 + max(sizes(folder))  # Room is made before an entry is written.
    assert (cache.get("0"), cache.get("299")) == (None, bytes(1000))
