"""What every test shares: a cache of its own, bytecode, and the meaning of the marker `posix`."""

import os
import sys

import pytest


def pytest_configure(config):
    # The tests must neither fill the user's cache nor depend on it. Workers and subprocesses inherit this one.
    os.environ.setdefault("CLIKA_CACHE_DIR", str(config.rootpath / ".pytest_cache" / "clika"))
    # Tests start hundreds of interpreters. Without bytecode, each would compile clika's sources again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False


def pytest_runtest_setup(item):
    if sys.platform == "win32" and item.get_closest_marker("posix"):
        pytest.skip("Windows lacks what this test needs")
