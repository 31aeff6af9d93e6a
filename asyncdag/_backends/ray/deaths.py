"""The ways in which Ray says that an actor has died."""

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


async def raise_when_placeless(handle: ActorHandle) -> NoReturn:
    """Wait until an actor's placement group has been removed, which for most actors is for ever.

    Unless the actor was running then and has no restart left, Ray tells nobody, and keeps trying to place it.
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
