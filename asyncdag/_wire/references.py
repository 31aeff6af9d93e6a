"""`belongs_to_a_process`, which tells references, such as handles, from data."""

from __future__ import annotations

_LIBRARY_DATA = frozenset(["IncrementalIndex", "Scatter"])
_RAY_REFERENCES = frozenset(["ObjectRef", "ObjectRefGenerator", "ActorHandle", "PlacementGroup"])


def belongs_to_a_process(kind: type) -> bool:
    """Return whether a class's instances, such as handles, mean nothing once their process or cluster has gone."""
    package = str(kind.__module__).partition(".")[0]
    if package == "asyncdag":
        return not issubclass(kind, BaseException) and kind.__name__ not in _LIBRARY_DATA
    return package == "ray" and kind.__name__ in _RAY_REFERENCES
