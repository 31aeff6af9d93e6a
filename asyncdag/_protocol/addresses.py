"""How actors, and the receivers within a loop, are named."""

from __future__ import annotations

import marshal
import secrets
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

LOOP_PORT = 0
"""An actor's loop, which takes plans."""
CALLER_LOOP_PORT = 1
"""The same for the nodes that a caller runs itself."""
STATE_PORT = 2
OWNER_PORT = 3
MESH_PORT = 4

_SITE_BITS = 20

Replicas: TypeAlias = tuple[int, ...]
"""Which replica an attempt uses, for each of its plan's pools."""


class Address(NamedTuple):
    """Where one life of an actor listens."""

    life: str
    node: str
    pid: int
    path: str
    host: str
    port: int
    secret: bytes
    actor: bytes
    """A weak reference to the actor, for `Backend.revive`."""
    translated: bool = False
    """Whether `host` is not its machine's own address, as behind NAT. It then listens on every interface."""

    def __repr__(self) -> str:
        return f"<process {self.pid} of node {self.host}>"  # without the secret


class LoopAddress(bytes):
    """An address and a concurrency group, packed for a message."""

    @classmethod
    def pack(cls, address: Address, group: str | None) -> LoopAddress:
        return cls(marshal.dumps((tuple(address), group)))

    def unpack(self) -> tuple[Address, str | None]:
        fields, group = marshal.loads(self)
        return Address(*fields), group

    def __repr__(self) -> str:
        return repr(self.unpack()) if self else "<no address>"

    __str__ = __repr__


def new_port() -> int:
    """Return a port that is unique in the cluster, as are the ports of the sites that are counted from it."""
    return 1 << 61 | secrets.randbits(61)


class SitePorts(NamedTuple):
    """The ports of one deployment's sites."""

    base: int
    """The caller's own."""
    pools: Mapping[int, int]
    """For each site on a pool, that pool's place in `Replicas`."""

    def of(self, site: int, replicas: Replicas) -> int:
        replica = replicas[self.pools[site]] if site in self.pools else 0
        return self.base + 1 + site + (replica << _SITE_BITS)
