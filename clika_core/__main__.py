"""`python -m clika_core` is the `clika` command."""

import sys

from clika_core._cli import main

if __name__ == "__main__":
    sys.exit(main())
