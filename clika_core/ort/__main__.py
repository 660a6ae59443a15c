"""Runs an unmodified program with clika in the place of ONNX Runtime, in its workers and subprocesses too.

usage: python -m clika_core.ort SCRIPT [ARGUMENT ...]
       python -m clika_core.ort -m MODULE [ARGUMENT ...]
       python -m clika_core.ort -c CODE [ARGUMENT ...]
"""

import os
import subprocess
import sys

from clika_core.ort import _SEARCH_PATH


def main(arguments: list[str]) -> int | str:
    """Become a fresh interpreter, so that the program starts just as it would without the launcher."""
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__, end="")
        return 0
    if not arguments or (arguments[0].startswith("-") and arguments[0] not in ("-m", "-c")):
        print(__doc__, end="", file=sys.stderr)
        return 2
    if sys.flags.ignore_environment:
        return "the launcher works through PYTHONPATH, which Python ignores under -E and -I"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_SEARCH_PATH, os.environ.get("PYTHONPATH")]))
    command = [sys.executable, *_interpreter_options(), *arguments]
    if os.name == "nt":  # There, exec returns to the shell before the program ends.
        return subprocess.call(command)
    os.execv(sys.executable, command)


def _interpreter_options() -> list[str]:
    """Those that came before this module's name, less the `m` of `-m` or `-um`."""
    options = sys.orig_argv[1 : -len(sys.argv)]
    if options and options[-1].startswith("-"):
        options[-1] = options[-1].removesuffix("m")
    return [option for option in options if option != "-"]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
