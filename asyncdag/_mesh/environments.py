"""The environment variables that torchrun would give each rank. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Host(NamedTuple):
    """Where one rank has been placed."""

    node: str
    gpus: tuple[str, ...]


class Environment(NamedTuple):
    variables: dict[str, str]
    gpu: int | None
    """The index, among those that it can see, of the first GPU that it was given."""


def environments(hosts: Sequence[Host], address: str, port: int, run: str) -> list[Environment]:
    """`address` and `port` are where rank 0 meets the others."""
    nodes = list(dict.fromkeys(host.node for host in hosts))
    made = []
    for rank, host in enumerate(hosts):
        neighbours = [number for number, other in enumerate(hosts) if other.node == host.node]
        variables = {
            "RANK": rank,
            "WORLD_SIZE": len(hosts),
            "LOCAL_RANK": neighbours.index(rank),
            "LOCAL_WORLD_SIZE": len(neighbours),
            "GROUP_RANK": nodes.index(host.node),
            "GROUP_WORLD_SIZE": len(nodes),
            "ROLE_NAME": "default",
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": len(hosts),
            "MASTER_ADDR": address,
            "MASTER_PORT": port,
            "TORCHELASTIC_RUN_ID": run,
        }
        gpu = None
        if host.gpus:
            # Ray shows an actor only its own GPUs. But NCCL needs to see its neighbours' to reach them directly, and
            # code that was written for torchrun takes `cuda:LOCAL_RANK` to be its own.
            theirs = [hosts[number].gpus for number in neighbours]
            visible = list(dict.fromkeys([*(gpus[0] for gpus in theirs), *(one for gpus in theirs for one in gpus)]))
            variables["CUDA_VISIBLE_DEVICES"], gpu = ",".join(visible), visible.index(host.gpus[0])
        made.append(Environment({name: str(value) for name, value in variables.items()}, gpu))
    return made
