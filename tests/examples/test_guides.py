"""The first program of each guide works as printed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.model_files import write_network

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    "guide", ["writing-a-backend", "wrapping-a-compiler", "conformance", "optimizing", "precision"]
)
def test_the_program_runs(guide, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_network()  # As model.onnx, for the programs that open one.
    program = re.search(r"```python\n(.*?)```", (DOCS / f"{guide}.md").read_text(), re.DOTALL)[1]
    Path("program.py").write_text(program)
    subprocess.run([sys.executable, "-Werror::RuntimeWarning", "program.py"], check=True)
