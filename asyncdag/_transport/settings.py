"""The environment variables that tune links. An actor takes its creator's, unless it has its own."""

import os

_NAMES = ("ASYNCDAG_POLL_US", "ASYNCDAG_PORTS", "ASYNCDAG_SHM_BYTES", "ASYNCDAG_SILENCE_S")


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
    return _number("ASYNCDAG_SHM_BYTES", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4)


def ports() -> range:
    if (text := os.environ.get("ASYNCDAG_PORTS")) is None:
        return range(1)  # port 0 lets the system choose
    first, _, last = text.partition("-")
    if not (first.isdecimal() and last.isdecimal() and 0 < int(first) <= int(last) <= 65535):
        raise ValueError(f"ASYNCDAG_PORTS must be a range such as 20000-20099, not {text!r}.")
    return range(int(first), int(last) + 1)
