"""`RayCluster`, which lists the actors of every job on a Ray, and `RoomWatch`, which warns of an actor with no room.

Ray's own records say where each actor is. Each incarnation also stores its listener's address in the GCS, secret
included. So whoever Ray's authentication admits can dial the actor, as they can already call it through Ray.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import logging
import os
import ssl
from collections.abc import Iterator, Mapping, Sequence

import anyio
from ray.exceptions import RayError

from ..._errors import Error
from ..._interfaces import ListedActor, ListedPool
from ..._parts import ProcessPart
from ..._transport import service
from ..._wire.addresses import Address, LoopAddress
from . import private
from .connections import RayConnection, connection
from .placement import SEE_ACTORS, describe_resources, need_in
from .private import ActorTableData

SHELL_MODULE = "asyncdag.actors"
"""The module name of every `Shell` class, by which Ray's records tell our actors from plain ones."""
ROOM_SECONDS = 10
"""How long an actor may be without room before the log says so."""
_WITHDRAWAL_SECONDS = 1
_GROUP_REMOVED = "its placement group has been removed"
"""Ray never ends a restartable actor in that state, but the actor's callers take it for dead."""
_POOLS = "pools of "

logger = logging.getLogger("asyncdag")


def _key(actor: str) -> str:
    return f"address {actor}"


def store_address(actor: str, address: Address) -> None:
    private.put_for_job(_key(actor), bytes(LoopAddress.pack(address, None)), actor)


def withdraw_address(actor: str) -> None:
    """Delete the address of an actor that is ending for good. Ray deletes any that is left when the job ends."""
    with contextlib.suppress(RayError):  # The GCS is unreachable.
        private.delete_for_job(_key(actor), actor, _WITHDRAWAL_SECONDS)


def withdraw_pools() -> None:
    """Delete the list of this process's pools. A killed process's list stays until the job ends, but is not shown."""
    with contextlib.suppress(RayError):  # The GCS is unreachable.
        private.delete_for_job(_POOLS + service.PROCESS, None, _WITHDRAWAL_SECONDS)


class RayCluster:
    """The `Cluster` of a Ray. Listing only reads from the GCS, so it works in a process that has not joined."""

    node = ""

    def __init__(self, gcs: private.Gcs) -> None:
        self._gcs = gcs

    def tls(self, *, server: bool) -> ssl.SSLContext | None:
        if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
            return None
        return _tls(server, *(os.environ[f"RAY_TLS_{name}"] for name in ("SERVER_CERT", "SERVER_KEY", "CA_CERT")))

    async def list_actors(self, only: str | None = None) -> list[ListedActor]:
        """Return the actors that have not died for good, or `only` the one with that id."""
        with self._asking():
            records = list(filter(_is_ours, await self._gcs.live_actors(only)))
            ids = [record.actor_id.hex() for record in records]
            addresses = await self._gcs.values((_key(id), id) for id in ids)
            unplaced = [record for record in records if not _has_worker(record)]
            lacks = await service.blocking(self._lacks, unplaced) if unplaced else {}
        return [_listed(record, stored, lacks) for record, stored in zip(records, addresses, strict=True)]

    async def list_pools(self) -> list[ListedPool]:
        """Return the pools of the processes that are alive."""
        with self._asking():
            lists = [json.loads(stored) for stored in await self._gcs.values_of_all_jobs(_POOLS)]
            workers = [worker for worker, pools in lists if worker and pools]
            dead = await service.blocking(self._gcs.dead_workers, workers) if workers else set()
        return [ListedPool(*pool) for worker, pools in lists if worker not in dead for pool in pools]

    async def store_pools(self, pools: Sequence[ListedPool]) -> bool:
        """Replace the list of the pools of this process, which has joined the Ray. Return whether that was done."""
        with contextlib.suppress(Error), self._asking():
            await self._gcs.put(_POOLS + service.PROCESS, json.dumps([private.worker_id(), pools]).encode())
            return True
        return False

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            with anyio.fail_after(self._gcs.SECONDS):
                yield
        except (TimeoutError, RayError) as error:
            raise Error("Ray has stopped answering, so its actors cannot be listed. Has it been shut down?") from error

    def _lacks(self, records: Sequence[ActorTableData]) -> dict[bytes, str]:
        """By id, say what keeps Ray from placing each of these actors, or give `""` if nothing is known to."""
        total, free = self._gcs.resources()
        return {record.actor_id: self._lack(record, total, free) for record in records}

    def _lack(
        self, record: ActorTableData, total: Sequence[Mapping[str, float]], free: Sequence[Mapping[str, float]]
    ) -> str:
        if private.waits_for_arguments(record):
            return ""
        if group := record.placement_group_id:
            if (table := self._gcs.placement_group(group)).get("state") == "REMOVED":
                return _GROUP_REMOVED
            if need := need_in(table):
                return need
        asked = dict(sorted(record.required_resources.items()))
        # In a placement group, Ray renames each resource after the group, once with the bundle's index and once
        # without. It also adds a resource called "bundle".
        shown = {name.partition("_group_")[0] if group else name: amount for name, amount in asked.items()}
        shown.pop("bundle", None)
        if len(shown) > 1 and shown.get("memory") == 1:  # This byte is not the user's: see `RayBackend.nearby`.
            del shown["memory"]
        asks = f"it asks for {describe_resources(shown)}"
        if missing := [name for name in asked if not group and not _fits({name: asked[name]}, total)]:
            return f"{asks}, and no node has {describe_resources({name: asked[name] for name in missing})}"
        if not group and not _fits(asked, total):
            return f"{asks}, and no one node has all of that"
        if not _fits(asked, free):
            # Ray takes an actor's resources before it starts the process, and does not record that it has.
            doubt = ", unless Ray has reserved it for this actor and is still setting up its runtime_env"
            where, may_be_slow = "bundle of its placement group" if group else "node", record.serialized_runtime_env
            return f"{asks}, and no {where} has that much free{'' if may_be_slow in ('', '{}') else doubt}"
        if record.label_selector:
            return f"it asks for a node with the labels {dict(record.label_selector)}, and Ray has not found one"
        return ""


def _is_ours(record: ActorTableData) -> bool:
    return bool(record.function_descriptor.python_function_descriptor.module_name == SHELL_MODULE)


def _has_worker(record: ActorTableData) -> bool:
    return bool(record.address.worker_id)


def _fits(asked: Mapping[str, float], nodes: Sequence[Mapping[str, float]]) -> bool:
    return any(all(node.get(name, 0) >= amount for name, amount in asked.items()) for node in nodes)


def _listed(record: ActorTableData, stored: bytes | None, lacks: Mapping[bytes, str]) -> ListedActor:
    known = record.actor_id.hex(), record.class_name, record.name or None, record.num_restarts
    if not _has_worker(record):
        return ListedActor(*known, None, None, None, None, lacks[record.actor_id])
    node, address = record.address.node_id.hex(), LoopAddress(stored).unpack()[0] if stored else None
    is_current = address is not None and (address.node, address.pid) == (node, record.pid)
    return ListedActor(*known, node, record.address.ip_address, record.pid, address if is_current else None)


@functools.cache
def _tls(server: bool, certificate: str, key: str, authority: str) -> ssl.SSLContext:
    """Return a context for mutual TLS that uses Ray's own certificates."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    # The certificate only shows that the peer belongs to the Ray cluster. The actor's secret proves which peer it is.
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(certificate, key)
    context.load_verify_locations(authority)
    return context


class RoomWatch(ProcessPart):
    """Follows each actor that this process has started, or has seen restarting, until it is placed or warned of."""

    def __init__(self) -> None:
        self._followed: set[tuple[RayConnection | None, str]] = set()
        self._warned: set[tuple[RayConnection | None, str]] = set()

    def follow(self, actor: str) -> None:
        """Warn once if the actor has no room `ROOM_SECONDS` from now, or later. Any thread may call this."""
        if (key := (connection(), actor)) not in self._followed and key not in self._warned:
            self._followed.add(key)
            service.start(self._follow(*key)).add_done_callback(lambda _: self._followed.discard(key))

    async def _follow(self, made_in: RayConnection | None, actor: str) -> None:
        while True:
            await asyncio.sleep(ROOM_SECONDS)
            if connection() != made_in:
                return
            with contextlib.suppress(Error):  # The GCS is unreachable.
                found = await RayCluster(private.Gcs.joined()).list_actors(actor)
                if not found or found[0].pid is not None or found[0].lack == _GROUP_REMOVED:
                    return
                if lack := found[0].lack:
                    self._warned.add((made_in, actor))
                    name = found[0].class_name
                    logger.warning("%s has found no room for %g s: %s. %s", name, ROOM_SECONDS, lack, SEE_ACTORS)
                    return
