"""The addresses of actors and their loops, and the ports that identify the receivers of messages within a loop.

These ports are not TCP ports. A loop's hub maps each one to the object that handles the messages sent to it. A few
ports are fixed, and the rest come from `new_port`.
"""

from __future__ import annotations

import marshal
import secrets
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

LOOP_PORT = 0
"""The `ActorLoop` of an actor's loop, on which callers install partitions."""
CALLER_LOOP_PORT = 1
"""The `ActorLoop` of a caller's loop, for the nodes that the caller runs itself."""
STATE_PORT = 2
"""The server in a state actor."""
OWNER_PORT = 3
"""On every loop, the receiver of `AskOwner`."""
MESH_PORT = 4
"""On every loop, the receiver of `Collapsing`."""
ROLL_CALL_PORT = 5
"""On every loop, the receiver of `RollCall`."""

_PARTITION_BITS = 20

Replicas: TypeAlias = tuple[int, ...]
"""The number of the replica that an attempt uses, for each choice of replica in its plan."""


class Address(NamedTuple):
    """Where one incarnation of an actor listens, and the secret that is needed to connect to it."""

    incarnation: str
    node: str
    """The id of the machine (the Ray node) that the actor runs on."""
    pid: int
    path: str
    """The Unix socket, for callers on the same machine. Other callers use TCP, at `host` and `port`."""
    host: str
    port: int
    secret: bytes
    actor: bytes
    """A weak reference to the actor, for `Backend.revive`."""
    translated: bool = False
    """Whether `host` is not its machine's own address, as behind NAT. The actor then listens on every interface."""

    def __repr__(self) -> str:
        return f"<process {self.pid} of node {self.host}>"  # Keep the secret out of logs.


class LoopAddress(bytes):
    """An `Address` and a concurrency group, packed as bytes to fit in a message. Empty bytes mean "no address"."""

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
    """Return a random port. The range is so large that this port, and those counted up from it, are unique."""
    return 1 << 61 | secrets.randbits(61)


class PartitionPorts(NamedTuple):
    """Computes the ports of one deployment's partitions, which are offsets from a base port."""

    base: int
    """The port of the deployment itself, on the caller's loop."""
    pools: Mapping[int, int]
    """For each partition that runs on a pool, the index in `Replicas` of the replica that was chosen for it."""

    def of(self, partition: int, replicas: Replicas) -> int:
        """Return the port of a partition, on the replica that `replicas` chooses for it."""
        replica = replicas[self.pools[partition]] if partition in self.pools else 0
        return self.base + 1 + partition + (replica << _PARTITION_BITS)
