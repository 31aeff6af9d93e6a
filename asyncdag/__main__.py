"""Runs the `asyncdag` command, as `python -m asyncdag`."""

import sys

from ._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
