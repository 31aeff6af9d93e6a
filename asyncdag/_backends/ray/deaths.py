"""The ways in which Ray reports that an actor has died, and a check for the one death that Ray does not report."""

from __future__ import annotations

import asyncio
from typing import NoReturn

import ray
from ray import exceptions
from ray.actor import ActorHandle
from ray.util.placement_group import PlacementGroup

from ..._transport import service
from . import private

_FIRST_CHECK_SECONDS, _LONGEST_CHECK_SECONDS = 0.5, 4.0

DEATH_ERRORS = (
    exceptions.RayActorError,
    exceptions.OutOfMemoryError,
    exceptions.RuntimeEnvSetupError,
    exceptions.ActorUnschedulableError,
    exceptions.ActorPlacementGroupRemoved,
    exceptions.NodeDiedError,
    exceptions.LocalRayletDiedError,
    exceptions.WorkerCrashedError,
)
"""The errors that report the death of an actor or a worker. Their only common base, `RayError`, is too broad."""


def reason(error: Exception) -> str:
    """Return Ray's explanation of a death, without its table of ids. It is empty if the actor is only unavailable."""
    if isinstance(error, exceptions.ActorUnavailableError):
        return ""
    if isinstance(error, exceptions.UnserializableException) or getattr(error, "actor_init_failed", False):
        # Keep the whole text, which holds a traceback, such as that of a failed reference passed to `__init__`.
        return f"it could not be started. Ray says:\n{str(error).rstrip()}"
    lines = [line.strip() for line in str(error).splitlines() if line.strip() and not line.startswith("\t")]
    has_header = isinstance(error, exceptions.RayActorError) and len(lines) > 1
    return " ".join(lines[1:] if has_header else lines)


async def raise_when_group_removed(handle: ActorHandle) -> NoReturn:
    """Raise `ActorPlacementGroupRemoved` once the actor's placement group is removed. For most actors that is never.

    Ray reports the removal only if the actor was running at the time and has no restarts left. Otherwise Ray keeps
    trying to place the actor, and calls to it would wait for ever.
    """
    pause, group = _FIRST_CHECK_SECONDS, None
    while True:
        await asyncio.sleep(pause)
        if ray.is_initialized():
            group = group or await private.placement_group(handle)
        if group is not None and await service.blocking(_is_removed, group):
            raise exceptions.ActorPlacementGroupRemoved
        pause = min(2 * pause, _LONGEST_CHECK_SECONDS)


def _is_removed(group: PlacementGroup) -> bool:
    return bool(ray.is_initialized() and ray.util.placement_group_table(group).get("state") == "REMOVED")
