"""The ways in which Ray says that an actor has died."""

from __future__ import annotations

import ray
from ray import exceptions
from ray.actor import ActorHandle

from . import private

DEATHS = (
    exceptions.RayActorError,
    exceptions.OutOfMemoryError,
    exceptions.RuntimeEnvSetupError,
    exceptions.ActorUnschedulableError,
    exceptions.ActorPlacementGroupRemoved,
    exceptions.NodeDiedError,
    exceptions.LocalRayletDiedError,
    exceptions.WorkerCrashedError,
)
"""They have no common base but `RayError`, which much else has too."""


def reason(error: Exception) -> str:
    """Return Ray's account of a death, less its table of ids."""
    if isinstance(error, exceptions.ActorUnavailableError):
        return ""
    lines = [line.strip() for line in str(error).splitlines() if line.strip() and not line.startswith("\t")]
    has_heading = isinstance(error, exceptions.RayActorError) and len(lines) > 1
    return " ".join(lines[1:] if has_heading else lines)


def has_lost_its_place(handle: ActorHandle) -> bool:
    """Return whether an actor's placement group has been removed. It blocks.

    Unless the actor was running then and has no restart left, Ray tells nobody, and tries for ever to place it.
    """
    group = private.placement_group(handle) if ray.is_initialized() else None
    return group is not None and ray.util.placement_group_table(group).get("state") == "REMOVED"
