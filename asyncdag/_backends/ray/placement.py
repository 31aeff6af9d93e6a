"""Reserves, watches and removes the Ray placement groups in which the ranks of a mesh run.

A placement group is a list of *bundles*, each of which reserves resources on one Ray node. Ray would keep a group until
its job ends, so this module removes a group that it reserved once the mesh's rank 0 has died permanently. A group that
the user reserved is never removed here.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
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
"""If the GCS still has no record of an actor after this long, assume that the actor was never registered."""
_EXIT_SECONDS = 30.0
"""How long Ray lets an actor's process keep running after the last handle has been dropped."""

_AMOUNTS = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}
"""Maps each actor option that requests a resource to that resource's name in a bundle."""
_RANK_0_OPTIONS = ("name", "namespace", "lifetime", "get_if_exists", "max_restarts")
"""The actor options that describe the mesh as a whole, and so are given only to rank 0."""
_NAME_PREFIX = "asyncdag-mesh-"
_PRECISION = 10_000
"""Ray counts resources in fixed point, with this many units to 1."""

SEE_ACTORS = "To see the actors that have room and those that wait, run `asyncdag actors`."
"""The end of each warning about an actor that has no room."""

logger = logging.getLogger("asyncdag")


class Reservations(ProcessPart):
    """The placement groups that this process has reserved and must remove, keyed by the actor id of each rank 0."""

    def __init__(self) -> None:
        self.groups: dict[str, PlacementGroup] = {}

    def release(self, actor: str) -> None:
        """Remove the group of the mesh whose rank 0 is `actor`, if this process holds one. This method may block."""
        if (group := self.groups.pop(actor, None)) is not None:
            ray.util.remove_placement_group(group)


def bundle_of(options: Mapping[str, Any]) -> dict[str, float]:
    """Return the resources that one rank needs.

    As with any Ray actor, a rank defaults to one CPU only if it requests some resource other than memory.
    """
    asked = {name: options[option] for option, name in _AMOUNTS.items() if options.get(option) is not None}
    asked.update(options.get("resources") or {})
    if options.get("accelerator_type"):
        asked[f"accelerator_type:{options['accelerator_type']}"] = 0.001
    if asked.keys() - {"memory"}:
        asked.setdefault("CPU", 1)
    return {name: amount for name, amount in asked.items() if amount}


def given_group(options: Mapping[str, Any]) -> PlacementGroup | None:
    """Return the group that the user has reserved for a mesh, if there is one."""
    return getattr(options.get("scheduling_strategy"), "placement_group", None)


def reserve(options: Mapping[str, Any], size: int, strategy: str) -> tuple[PlacementGroup, list[dict[str, Any]]]:
    """Create a placement group with one bundle for each rank. Return the group, and each rank's actor options."""
    # Have Ray validate the options first, because a bundle with a negative amount would crash the raylet.
    _keeper_class.options(**options)
    labels = options.get("label_selector")
    group = ray.util.placement_group(
        [bundle_of(options) or {"memory": 1}] * size,  # Ray rejects an empty bundle.
        strategy,
        name=_NAME_PREFIX + secrets.token_hex(8),
        lifetime="detached" if options.get("lifetime") == "detached" else None,
        bundle_label_selector=[labels] * size if labels else None,
    )
    unlabelled = {name: value for name, value in options.items() if name != "label_selector"}
    # The ranks fill the group, so the tasks and actors that they start must not be placed in it. Pass `False`
    # explicitly, or the ranks would inherit `placement_group_capture_child_tasks` from the mesh's creator.
    return group, _rank_options(unlabelled, [PlacementGroupSchedulingStrategy(group, i, False) for i in range(size)])


def share(group: PlacementGroup, options: Mapping[str, Any], size: int) -> list[dict[str, Any]]:
    """Assign the ranks to the bundles of a group that the user reserved, and return each rank's actor options.

    Raise `ValueError` if the ranks do not fit. This function may block.
    """
    _keeper_class.options(**options)  # Have Ray validate the options.
    given, need = options["scheduling_strategy"], bundle_of(options)
    bundles, first = group.bundle_specs, max(given.placement_group_bundle_index, 0)
    capacity = {index: _capacity(bundle, need, size) for index, bundle in enumerate(bundles) if index >= first}
    # Give every bundle one rank before any gets a second, so that ranks have different devices where possible.
    indices = [index for taken in range(size) for index in capacity if capacity[index] > taken][:size]
    if len(indices) < size:
        raise ValueError(
            f"The mesh has {size} ranks, of {describe_resources(need) or 'no resources'} each, but from bundle {first} "
            f"on its placement group has room for {len(indices)}: {bundles}. Reserve more, or ask for less."
        )
    captures = given.placement_group_capture_child_tasks
    return _rank_options(options, [PlacementGroupSchedulingStrategy(group, i, captures) for i in sorted(indices)])


def _capacity(bundle: Mapping[str, float], need: Mapping[str, float], most: int) -> int:
    """Return how many ranks fit in a bundle, given what each one needs. If they need nothing, return `most`."""
    fits = (round(bundle.get(name, 0) * _PRECISION) // max(round(need[name] * _PRECISION), 1) for name in need)
    return min(fits, default=most)


def _rank_options(options: Mapping[str, Any], places: list[PlacementGroupSchedulingStrategy]) -> list[dict[str, Any]]:
    first = {**options, "num_cpus": bundle_of(options).get("CPU", 0)}
    other = {name: value for name, value in first.items() if name not in _RANK_0_OPTIONS}
    return [{**(other if rank else first), "scheduling_strategy": place} for rank, place in enumerate(places)]


def hold(group: PlacementGroup, actor: str, name: str, detached: bool, connected: Callable[[], bool]) -> None:
    """Arrange for a group that was reserved for a mesh to be removed once `actor`, the mesh's rank 0, has died."""
    if detached or private.in_worker():  # The mesh or the job may outlive this process.
        _keeper_class.remote(group, actor)
    if not detached:
        parts[Reservations].groups[actor] = group
    watch(group, actor, name, connected)


def watch(group: PlacementGroup, actor: str, name: str, connected: Callable[[], bool]) -> None:
    """Start a background task that follows a mesh until its rank 0 has died permanently.

    The task logs a warning whenever the mesh starts to wait for resources. After the death, it removes the group if
    this process holds it.
    """
    service.start(_watch(group, actor, name, connected))


async def _watch(group: PlacementGroup, actor: str, name: str, connected: Callable[[], bool]) -> None:
    began = checked = time.monotonic()
    need = ""
    while connected() and not await _has_died(actor, began):
        if time.monotonic() - checked > _WARN_SECONDS:
            checked, before, need = time.monotonic(), need, await service.blocking(describe_need, group)
            if need and not before:
                logger.warning("The mesh of %s is waiting for room: %s. %s", name, need, SEE_ACTORS)
        await asyncio.sleep(_POLL_SECONDS)
    await _wait_for_exit(actor, connected)
    if connected():
        await service.blocking(parts[Reservations].release, actor)


async def _has_died(actor: str, began: float) -> bool:
    """Return whether an actor has died permanently, or has been unknown to the GCS for too long since `began`."""
    try:
        dead = await private.is_recorded_dead(actor)
    except RayError:  # The GCS is unreachable.
        return False
    return time.monotonic() - began > _UNKNOWN_SECONDS if dead is None else dead


async def _wait_for_exit(actor: str, connected: Callable[[], bool]) -> None:
    """Wait, for `_EXIT_SECONDS` at most, until the process of an actor that is recorded as dead has ended.

    Ray records the death as soon as the last handle is dropped. Removing the group at that moment would kill the ranks
    before their lifespans had exited.
    """
    deadline = time.monotonic() + _EXIT_SECONDS
    with contextlib.suppress(RayError):  # The GCS is unreachable.
        worker = await private.latest_worker(actor) if connected() else b""
        while worker and connected() and time.monotonic() < deadline:
            if not await service.blocking(private.is_worker_alive, worker):
                return
            await asyncio.sleep(_POLL_SECONDS)


class _Keeper:
    """A detached Ray actor that removes a mesh's group after the mesh has died, in case the creator is gone by then."""

    def __init__(self, group: PlacementGroup, actor: str) -> None:
        self._task = asyncio.ensure_future(self._keep(group, actor, ray.get_runtime_context().current_actor))

    async def _keep(self, group: PlacementGroup, actor: str, itself: ActorHandle) -> None:
        began = time.monotonic()
        while not await _has_died(actor, began):
            await asyncio.sleep(_POLL_SECONDS)
        await _wait_for_exit(actor, ray.is_initialized)
        ray.util.remove_placement_group(group)
        ray.kill(itself)


# Without an explicit scheduling strategy, Ray could put a keeper in the placement group of the mesh's creator, and the
# keeper would die with that group.
_keeper_class = ray.remote(num_cpus=0, lifetime="detached", max_restarts=-1, scheduling_strategy="DEFAULT")(_Keeper)


def describe_need(group: PlacementGroup) -> str:
    """Describe the resources that a group is waiting for, or return `""` if it is not waiting. This may block."""
    return need_in(ray.util.placement_group_table(group) if ray.is_initialized() else {})


def need_in(table: Mapping[str, Any]) -> str:
    """Like `describe_need`, given Ray's record of the group."""
    if table.get("state") not in ("PENDING", "RESCHEDULING"):
        return ""
    bundles, strategy = list(table["bundles"].values()), table["strategy"]
    if table["name"].startswith(_NAME_PREFIX):
        need = f"{len(bundles)} ranks, of {describe_resources(bundles[0])} each"
    else:
        need = f"placement group, of the bundles {bundles}"
    return f"the cluster cannot place its {need}, with strategy {strategy}"


def describe_resources(resources: Mapping[str, float]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())
