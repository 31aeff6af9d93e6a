"""Waits, at shutdown, until the Ray driver has displayed everything that its job's workers printed.

A worker prints to a file. On each Ray node, a log monitor polls those files and forwards new lines to the Ray driver,
but nothing signals when the monitor has caught up. So this module appends a marker line to each file that may have
unread lines, and waits until all the markers have reached the Ray driver. The method needs no help from the actors,
which may have been killed or may have crashed.
"""

from __future__ import annotations

import contextlib
import os
import pathlib
import secrets
import threading
import time

import anyio
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..._transport import service
from . import private

_SILENCE_SECONDS = 5.0
"""If no output arrives for this long, assume that the missing markers are lost."""
_WAIT_SECONDS = 30.0
"""The limit of the wait for markers, as a lost marker is never noticed while some worker goes on printing."""
_RECENT_SECONDS = 10.0
"""If a file has not been written to for this long, assume that the log monitor has read all of it."""
_HEAD_BYTES = 4096


class _Markers:
    """Counts the markers that reach the Ray driver, and keeps them from being displayed."""

    __slots__ = ("_arrival", "_count", "text")

    def __init__(self) -> None:
        self.text = f"[asyncdag.shutdown {secrets.token_hex(8)}]"
        self._count = 0
        self._arrival = threading.Condition()

    def remove(self, lines: list[str]) -> list[str]:
        """Count the markers in a batch of output lines, and return the lines without the markers."""
        with self._arrival:
            self._count += sum(self.text in line for line in lines)
            self._arrival.notify()
        # If a worker's output did not end in a newline, the marker shares the last line.
        return [line.replace(self.text, "") for line in lines if line != self.text]

    def wait(self, count: int, seconds: float) -> bool:
        """Block until `count` markers have arrived, and return whether they did.

        Give up after `seconds`, or sooner if no output arrives for `_SILENCE_SECONDS`.
        """
        deadline = time.monotonic() + seconds
        with self._arrival:
            while self._count < count and (left := deadline - time.monotonic()) > 0:
                if not self._arrival.wait(min(left, _SILENCE_SECONDS)):
                    break
            return self._count >= count


def wait_until_shown(own_node: str) -> None:
    """Block until the workers' output so far has been displayed, or has stopped arriving."""
    if not private.shows_output():
        return
    job, markers = ray.get_runtime_context().get_job_id(), _Markers()
    remove_filter = private.filter_output(markers.remove)
    nodes, count = service.spawn(_nodes_with_actors()).result(), 0
    # Mark this machine's files directly, unless Ray runs as another user. Then only a worker can write to them.
    if os.stat(private.logs_folder()).st_uid == os.getuid():
        nodes.discard(own_node)
        count = _mark(job, markers.text)
    tasks = [
        _mark_task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote(
            job, markers.text
        )
        for node in nodes
    ]
    done, late = ray.wait(tasks, num_returns=len(tasks), timeout=_SILENCE_SECONDS) if tasks else ([], [])
    for task in done:
        with contextlib.suppress(RayError):  # The Ray node has been lost.
            count += ray.get(task)
    if markers.wait(count, _WAIT_SECONDS) and not late:
        remove_filter()  # Otherwise the filter stays in place, to hide the markers that arrive late.


async def _nodes_with_actors() -> set[str]:
    with anyio.move_on_after(_SILENCE_SECONDS), contextlib.suppress(RayError):  # The GCS may be unreachable.
        return await private.nodes_of_job()
    return set()


def _mark(job: str, marker: str) -> int:
    """Append the marker to each file on this Ray node to which a worker of `job` has recently printed.

    Return the number of files that were marked.
    """
    count, since = 0, time.time() - _RECENT_SECONDS
    for path in private.output_files():
        with contextlib.suppress(OSError):  # The log monitor moves the files of dead workers away.
            if path.stat().st_mtime > since and _has_output_of(job, path):
                with open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as file:
                    file.write(f"{marker}\n".encode())
                count += 1
    return count


def _has_output_of(job: str, path: pathlib.Path) -> bool:
    """Return whether a file belongs to a worker of `job`, and holds more than header lines."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    lines = head.decode(errors="replace").splitlines()
    has_output = len(head) == _HEAD_BYTES or not all(map(private.is_log_header, lines))
    return has_output and private.is_output_of(job, path, lines)


_mark_task = ray.remote(num_cpus=0, max_retries=0)(_mark)
