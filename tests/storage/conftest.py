import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CLIKA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CLIKA_CACHE_SIZE", raising=False)
    return tmp_path / "cache"
