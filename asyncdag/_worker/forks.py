"""Exiting a child process that a method has forked, when an exception escapes from the method in the child."""

from __future__ import annotations

import os
import sys
import traceback
from typing import NoReturn


def exit_child(error: BaseException) -> NoReturn:
    """Exit as a script does on an uncaught exception. Otherwise the child would go on running its copy of the loop."""
    code = error.code if isinstance(error, SystemExit) else "".join(traceback.format_exception(error))
    try:
        if not isinstance(code, int | None):
            print(code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code if isinstance(code, int) else int(code is not None))
