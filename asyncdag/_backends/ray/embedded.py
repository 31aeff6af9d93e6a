"""The private Ray instance that `init` starts when there is no cluster to join."""

from __future__ import annotations

import logging
import pathlib
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

import ray

from . import private


class EmbeddedRay:
    """A single-machine Ray that this process owns. It listens only on loopback, and leaves no process behind."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        dashboard = bool(options.get("include_dashboard"))
        with private.loopback_only(dashboard=dashboard):
            ray.init(
                **{"logging_level": logging.WARNING, **options, "include_dashboard": dashboard, "address": "local"}
            )
        self._reaper = _start_reaper()

    def close(self) -> None:
        ray.shutdown()
        self._reaper.wait()


def _start_reaper() -> subprocess.Popen[bytes]:
    """Run `reaper.py` in a Unix session of its own, so that it can clean up even if this process is killed."""
    import psutil  # Ray bundles psutil.

    raylet = psutil.Process(private.raylet_pid())
    pids = [str(process.pid) for process in (raylet, *raylet.children())]
    program, psutil_folder = pathlib.Path(__file__).with_name("reaper.py"), pathlib.Path(psutil.__file__).parents[1]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(
        [sys.executable, "-IS", program, psutil_folder, *pids],
        stdin=quiet,
        stdout=quiet,
        stderr=quiet,
        start_new_session=True,
    )
