"""The first program of each guide works as printed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("guide", ["writing-a-backend", "conformance"])
def test_the_program_runs(guide, tmp_path):
    program = re.search(r"```python\n(.*?)```", (DOCS / f"{guide}.md").read_text(), re.DOTALL)[1]
    (tmp_path / "program.py").write_text(program)
    subprocess.run([sys.executable, "-Werror::RuntimeWarning", "program.py"], cwd=tmp_path, check=True)
