"""Runs a test's function in an interpreter of its own, and reads a process's use of memory."""

import inspect
import mmap
import os
import subprocess
import sys
from pathlib import Path

MB = 1 << 20
#: Only a hang takes this long, however busy the machine is.
HANG_SECONDS = 400


def start(function, *arguments, **environment):
    """`function` is at the top level of its file, and the arguments are literals."""
    call = f"runpy.run_path({inspect.getfile(function)!r})[{function.__name__!r}](*{arguments!r})"
    tests = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, "-W", "error::RuntimeWarning", "-c", f"import runpy; {call}"],
        env=os.environ | {"PYTHONPATH": tests, "OPENBLAS_NUM_THREADS": "1"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """What it printed. It must end well, and without a word on stderr."""
    try:
        output, errors = process.communicate(timeout=HANG_SECONDS)
    finally:
        process.kill()
    assert (process.returncode, errors) == (0, ""), errors
    return output


def alone(function, *arguments, **environment):
    return finish(start(function, *arguments, **environment))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def thread_count():
    return len(os.listdir("/proc/self/task"))
