"""Reads and validates the `ASYNCDAG_*` environment variables that tune links and shared memory.

An actor inherits each variable from the process that created it, unless the actor's own environment sets it.
"""

import contextlib
import functools
import os
import pathlib

_NAMES = ("ASYNCDAG_POLL_US", "ASYNCDAG_PORTS", "ASYNCDAG_SHM_BYTES", "ASYNCDAG_SILENCE_S")
_LIMIT_FILES = {"memory": "memory.limit_in_bytes", "": "memory.max"}  # By controller name, for cgroup v1 and v2.


def exported() -> dict[str, str]:
    """Return the variables that are set, for a new actor to inherit. Raise `ValueError` if one is invalid."""
    poll_seconds(), ports(), shared_memory_cap(), silence_seconds()
    return {name: os.environ[name] for name in _NAMES if name in os.environ}


def _number(name: str, default: int) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdecimal():
        raise ValueError(f"{name} must be a whole number, not {text!r}.")
    return int(text)


def poll_seconds() -> float:
    """Return how long a loop busy-polls after traffic. Zero turns polling off."""
    return _number("ASYNCDAG_POLL_US", 200) / 1e6


def silence_seconds() -> int:
    """Return the silence limit: how long a link may carry nothing, not even heartbeats, before it counts as lost."""
    return max(3, _number("ASYNCDAG_SILENCE_S", 30))


def shared_memory_cap() -> int:
    """Return the cap, in bytes, on the shared memory that this process creates. Zero turns shared memory off."""
    return _number("ASYNCDAG_SHM_BYTES", _usable_memory("/") // 4)


def backlog_cap() -> int:
    """Return how many bytes of a stream may wait for a reader that cannot start yet."""
    return _usable_memory("/") // 4


@functools.cache
def _usable_memory(root: str) -> int:
    """Return the smallest of the machine's memory and the memory limits of this process's cgroup and its ancestors."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in _read(pathlib.Path(root, "proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in _LIMIT_FILES:
            # Try every ancestor. A container may see its cgroup's path on the host, and yet have that cgroup mounted as
            # the root.
            group = pathlib.Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                limit = _read(pathlib.Path(root, "sys/fs/cgroup", controllers, folder, _LIMIT_FILES[controllers]))
                if limit.isdecimal():
                    limits.append(int(limit))
    return min(limits)


def _read(file: pathlib.Path) -> str:
    """Return a file's text, or an empty string if the file cannot be read."""
    with contextlib.suppress(OSError):
        return file.read_text().strip()
    return ""


def ports() -> range:
    """Return the TCP ports that an actor may listen on."""
    if (text := os.environ.get("ASYNCDAG_PORTS")) is None:
        return range(1)  # Port 0 lets the operating system choose.
    first, _, last = text.partition("-")
    if not (first.isdecimal() and last.isdecimal() and 0 < int(first) <= int(last) <= 65535):
        raise ValueError(f"ASYNCDAG_PORTS must be a range such as 20000-20099, not {text!r}.")
    return range(int(first), int(last) + 1)
