"""The environment variables that tune links. An actor takes its creator's, unless it has its own."""

import contextlib
import functools
import os
import pathlib

_NAMES = ("ASYNCDAG_POLL_US", "ASYNCDAG_PORTS", "ASYNCDAG_SHM_BYTES", "ASYNCDAG_SILENCE_S")
_LIMIT_FILES = {"memory": "memory.limit_in_bytes", "": "memory.max"}  # by controller: cgroup v1, and v2


def exported() -> dict[str, str]:
    """Check the settings, and return those that are set."""
    poll_seconds(), ports(), shared_memory_cap(), silence_seconds()
    return {name: os.environ[name] for name in _NAMES if name in os.environ}


def _number(name: str, default: int) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdecimal():
        raise ValueError(f"{name} must be a whole number, not {text!r}.")
    return int(text)


def poll_seconds() -> float:
    return _number("ASYNCDAG_POLL_US", 200) / 1e6


def silence_seconds() -> int:
    return max(3, _number("ASYNCDAG_SILENCE_S", 30))


def shared_memory_cap() -> int:
    return _number("ASYNCDAG_SHM_BYTES", _usable_memory("/") // 4)


@functools.cache
def _usable_memory(root: str) -> int:
    """Return the least of the machine's memory and the limits of this process's cgroup and of those above it."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in _read(pathlib.Path(root, "proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in _LIMIT_FILES:
            # A container may be told its path on the host, and yet have its own cgroup mounted as the top one.
            group = pathlib.Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                limit = _read(pathlib.Path(root, "sys/fs/cgroup", controllers, folder, _LIMIT_FILES[controllers]))
                if limit.isdecimal():
                    limits.append(int(limit))
    return min(limits)


def _read(file: pathlib.Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text().strip()
    return ""


def ports() -> range:
    if (text := os.environ.get("ASYNCDAG_PORTS")) is None:
        return range(1)  # port 0 lets the system choose
    first, _, last = text.partition("-")
    if not (first.isdecimal() and last.isdecimal() and 0 < int(first) <= int(last) <= 65535):
        raise ValueError(f"ASYNCDAG_PORTS must be a range such as 20000-20099, not {text!r}.")
    return range(int(first), int(last) + 1)
