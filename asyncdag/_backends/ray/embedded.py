"""A Ray of this process's own, which listens on loopback and leaves no process behind."""

from __future__ import annotations

import logging
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

import ray

from . import private

# Ray's agents outlive a killed raylet by a minute. This waits for its input to close, and then ends them.
_REAPER = """
import signal, sys
agents = [int(descriptor) for descriptor in sys.argv[1:]]
sys.stdin.read()
for agent in agents:
    try:
        signal.pidfd_send_signal(agent, signal.SIGKILL)
    except ProcessLookupError:
        pass
"""


class Embedded:
    def __init__(self, options: Mapping[str, Any]) -> None:
        dashboard = bool(options.get("include_dashboard"))
        with private.loopback_only(dashboard=dashboard):
            ray.init(
                **{"logging_level": logging.WARNING, **options, "include_dashboard": dashboard, "address": "local"}
            )
        self._reaper = _start_reaper() if hasattr(os, "pidfd_open") else None  # elsewhere Ray has its own

    def close(self) -> None:
        ray.shutdown()
        if self._reaper is not None:
            self._reaper.communicate()


def _start_reaper() -> subprocess.Popen[bytes]:
    import psutil  # Ray ships it

    descriptors = []
    for child in psutil.Process(private.raylet_pid()).children():
        try:
            descriptors.append(os.pidfd_open(child.pid))
        except ProcessLookupError:
            continue
    try:
        command = [sys.executable, "-IS", "-c", _REAPER, *map(str, descriptors)]
        quiet = subprocess.DEVNULL
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, pass_fds=descriptors, start_new_session=True
        )
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
