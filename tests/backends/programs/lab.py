"""A module that the programs beside it import from."""

import os
import sys
import threading

__all__ = ["STARRED"]

LOCK = threading.Lock()
PID = STARRED = os.getpid()
SEEN = []
REBOUND = ["lab's"]
PATCHED = ["lab's"]
ON_DRIVER = not sys.argv[0].endswith("default_worker.py")
