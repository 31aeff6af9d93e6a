"""The placement groups of meshes. Ray would keep one until its job ends, so each is removed with its rank 0."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ..._parts import ProcessPart, parts
from ..._transport import service
from . import private

_POLL_SECONDS = 0.5
_WARN_SECONDS = 2.0
_UNKNOWN_SECONDS = 60.0
"""An actor that Ray has no record of for this long was never registered."""

_AMOUNTS = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}
_OF_THE_WHOLE = ("name", "namespace", "lifetime", "get_if_exists", "max_restarts")

logger = logging.getLogger("asyncdag")


class Reservations(ProcessPart):
    """The groups that this process has made, by the id of each one's rank 0."""

    def __init__(self) -> None:
        self.groups: dict[str, PlacementGroup] = {}

    def release(self, actor: str) -> None:
        """It may block."""
        if (group := self.groups.pop(actor, None)) is not None:
            ray.util.remove_placement_group(group)


def bundle_of(options: Mapping[str, Any]) -> dict[str, float]:
    """Return what one rank needs. Like any actor, it takes a CPU only if it asks for some resource."""
    asked = {name: options[option] for option, name in _AMOUNTS.items() if options.get(option) is not None}
    asked.update(options.get("resources") or {})
    if options.get("accelerator_type"):
        asked[f"accelerator_type:{options['accelerator_type']}"] = 0.001
    if asked.keys() - {"memory"}:
        asked.setdefault("CPU", 1)
    return {name: amount for name, amount in asked.items() if amount} or {"memory": 1}  # a bundle cannot be empty


def reserve(options: Mapping[str, Any], size: int, strategy: str) -> tuple[PlacementGroup, list[dict[str, Any]]]:
    """Return a new group, and the options of each rank."""
    _keeper_class.options(**options)  # only to have them checked: a bundle with a negative amount ends the raylet
    bundle, labels = bundle_of(options), options.get("label_selector")
    group = ray.util.placement_group(
        [bundle] * size,
        strategy,
        lifetime="detached" if options.get("lifetime") == "detached" else None,
        bundle_label_selector=[labels] * size if labels else None,
    )
    ranks = []
    for rank in range(size):
        own = {name: value for name, value in options.items() if not (rank and name in _OF_THE_WHOLE)}
        own.pop("label_selector", None)
        place = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=rank)
        ranks.append({**own, "num_cpus": bundle.get("CPU", 0), "scheduling_strategy": place})
    return group, ranks


def hold(group: PlacementGroup, actor: str, name: str, detached: bool, connected: Callable[[], bool]) -> None:
    """Keep a group for as long as its rank 0 may live."""
    if detached or private.in_worker():  # the mesh or the job may outlive this process
        _keeper_class.remote(group, actor)
    if not detached:
        parts[Reservations].groups[actor] = group
    service.start(_watch(group, actor, name, connected))


async def _watch(group: PlacementGroup, actor: str, name: str, connected: Callable[[], bool]) -> None:
    began = checked = time.monotonic()
    need = ""
    while connected() and not await _has_died(actor, began):
        if time.monotonic() - checked > _WARN_SECONDS:
            checked, before, need = time.monotonic(), need, await service.blocking(describe_need, group)
            if need and not before:
                logger.warning("The mesh of %s is waiting for room: %s.", name, need)
        await asyncio.sleep(_POLL_SECONDS)
    if connected():
        await service.blocking(parts[Reservations].release, actor)


async def _has_died(actor: str, began: float) -> bool:
    try:
        dead = await private.is_recorded_dead(actor)
    except RayError:  # the GCS is away
        return False
    return time.monotonic() - began > _UNKNOWN_SECONDS if dead is None else dead


class _Keeper:
    """Stands in for a mesh's maker."""

    def __init__(self, group: PlacementGroup, actor: str) -> None:
        self._task = asyncio.ensure_future(self._keep(group, actor, ray.get_runtime_context().current_actor))

    async def _keep(self, group: PlacementGroup, actor: str, itself: ActorHandle) -> None:
        began = time.monotonic()
        while not await _has_died(actor, began):
            await asyncio.sleep(_POLL_SECONDS)
        ray.util.remove_placement_group(group)
        ray.kill(itself)


_keeper_class = ray.remote(num_cpus=0, lifetime="detached", max_restarts=-1)(_Keeper)


def describe_need(group: PlacementGroup) -> str:
    """Return what a group needs, unless it has been placed. It may block."""
    table = ray.util.placement_group_table(group) if ray.is_initialized() else {}
    if table.get("state") not in ("PENDING", "RESCHEDULING"):
        return ""
    bundles = table["bundles"]
    each = " and ".join(f"{amount:g} {name}" for name, amount in bundles[0].items())
    return f"the cluster cannot place its {len(bundles)} ranks, of {each} each, with strategy {table['strategy']}"
