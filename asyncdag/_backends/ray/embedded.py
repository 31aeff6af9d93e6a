"""A Ray of this process's own, which listens on loopback and leaves no process behind."""

from __future__ import annotations

import contextlib
import logging
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

import ray

from . import private

# Ray's agents outlive a killed raylet by a minute. This waits for the raylet to end, and then ends them.
_REAPER = """
import select, signal, sys
raylet, *agents = map(int, sys.argv[1:])
waiting = select.poll()
waiting.register(raylet, select.POLLIN)
waiting.poll()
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
        self._reaper: subprocess.Popen[bytes] | None = None
        if hasattr(os, "pidfd_open"):  # elsewhere Ray has its own
            with contextlib.suppress(OSError):  # some sandboxes refuse the call, and there the agents take their minute
                self._reaper = _start_reaper()

    def close(self) -> None:
        ray.shutdown()
        if self._reaper is not None:
            self._reaper.wait()


def _start_reaper() -> subprocess.Popen[bytes]:
    import psutil  # Ray ships it

    raylet = psutil.Process(private.raylet_pid())
    descriptors = [os.pidfd_open(raylet.pid)]
    for child in raylet.children():
        with contextlib.suppress(ProcessLookupError):
            descriptors.append(os.pidfd_open(child.pid))
    try:
        command = [sys.executable, "-IS", "-c", _REAPER, *map(str, descriptors)]
        quiet = subprocess.DEVNULL
        return subprocess.Popen(
            command, stdin=quiet, stdout=quiet, stderr=quiet, pass_fds=descriptors, start_new_session=True
        )
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
