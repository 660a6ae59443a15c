"""The backend in the guide works as printed."""

import re
import subprocess
import sys
from pathlib import Path


def test_the_smallest_backend_runs():
    guide = (Path(__file__).parents[2] / "docs/writing-a-backend.md").read_text()
    (program,) = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    subprocess.run([sys.executable, "-Werror::RuntimeWarning", "-c", program], check=True)
