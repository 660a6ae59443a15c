"""`clika compile`, `--compiled`, `clika cache`, and the progress of a slow load."""

from pathlib import Path

import numpy as np
import pytest
from support.stored import X, mixed, mixed_results, saved, without_compiling

from clika_core._cli import console


@pytest.fixture(autouse=True)
def files(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("CLIKA_CACHE_DIR", str(tmp_path / "cache"))
    saved(mixed(), "model.onnx")
    np.save("x.npy", X)


def test_commands_open_a_compiled_file_only_when_told_to(cli):
    assert cli.json("compile", "model.onnx", "model.clika", "--fill")["bytes"] == Path("model.clika").stat().st_size
    with without_compiling():
        outputs = cli.json("run", "model.clika", "--compiled", "-i", "x.npy")["outputs"]
    assert outputs["y"]["values"] == mixed_results()[0].tolist()
    assert [*cli.json("run", "model.clika", "--compiled", "--fetch", "h")["outputs"]] == ["h"]
    for command in ("run", "bench", "profile", "inspect"):
        assert "--compiled" in cli.refusal(command, "model.clika")
        assert cli.json(command, "model.clika", "--compiled", *["--seconds", "0"] * (command == "bench"))
    assert "keeps the options" in cli.refusal("run", "model.clika", "--compiled", "--no-jit")
    assert "not a compiled file" in cli.refusal("run", "model.onnx", "--compiled")
    assert "the model itself" in cli.refusal("compile", "model.onnx", "./model.onnx")


def test_the_cache_is_shown_and_cleared_and_other_files_stay(cli, tmp_path):
    assert cli.json("cache")["models"] == []
    cli("run", "model.onnx")
    with without_compiling():
        cli("run", "model.onnx")
    assert str(tmp_path / "model.onnx") in cli("cache")
    (mine := tmp_path / "cache/plans/notes.txt").write_text("mine")
    assert "Cleared" in cli("cache", "clear")
    assert [path for path in (tmp_path / "cache").rglob("*") if path.is_file()] == [mine]


@pytest.mark.parametrize("patience", [0, 1e9])
def test_a_terminal_shows_the_stage_of_a_load_that_is_slow(cli, monkeypatch, patience):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(console, "_PATIENCE_SECONDS", patience)
    cli("run", "model.onnx")
    assert ("Compiling: storing it for the next start (" in cli.stderr) == (patience == 0)
