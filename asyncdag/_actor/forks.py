"""The end of a child that a method has forked."""

from __future__ import annotations

import os
import sys
import traceback
from typing import NoReturn


def exit_child(error: BaseException) -> NoReturn:
    """End as a script does for an uncaught exception. Returning would leave the child in its copy of the loop."""
    code = error.code if isinstance(error, SystemExit) else "".join(traceback.format_exception(error))
    try:
        if not isinstance(code, int | None):
            print(code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code if isinstance(code, int) else int(code is not None))
