"""Computes the environment variables that torchrun would give each rank. This module does no I/O.

In this module a "node" is a Ray node, which is to say a machine.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class RankLocation(NamedTuple):
    """Where one rank has been placed: its Ray node, and the ids of the GPUs that it was given."""

    node: str
    gpus: tuple[str, ...]


class Environment(NamedTuple):
    """The settings that rank 0 computes for one rank."""

    variables: dict[str, str]
    gpu: int | None
    """The index of the rank's first GPU among the GPUs that the rank can see, or `None` if it has no GPU."""


def order_by_node(hosts: Sequence[RankLocation]) -> list[int]:
    """Return the hosts' indices in an order that keeps the hosts of each node together, and keeps host 0 first."""
    nodes = list(dict.fromkeys(host.node for host in hosts))
    return sorted(range(len(hosts)), key=lambda index: nodes.index(hosts[index].node))


def check_own_gpus(hosts: Sequence[RankLocation]) -> None:
    """Raise `ValueError` if two ranks have been given the same GPU, which NCCL does not allow."""
    for rank, host in enumerate(hosts):
        if (first := hosts.index(host)) != rank:
            raise ValueError(
                f"process_group='nccl' needs a different GPU for each rank, but ranks {first} and {rank} share GPU "
                f"{host.gpus[0]}. Reserve a bundle with a whole GPU for each rank."
            )


def environments(
    hosts: Sequence[RankLocation], address: str, near_address: str, port: int, run: str
) -> list[Environment]:
    """Return the environment of each rank.

    Rank 0's store listens on `port`. The ranks on rank 0's node reach the store at `near_address`, and the other ranks
    at `address`. `run` becomes `TORCHELASTIC_RUN_ID`.
    """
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
            "MASTER_ADDR": near_address if host.node == hosts[0].node else address,
            "MASTER_PORT": port,
            "TORCHELASTIC_RUN_ID": run,
        }
        gpu = None
        if host.gpus:
            # Ray shows an actor only its own GPUs. But NCCL must see the GPUs of the other ranks on the node to reach
            # them directly, and code that was written for torchrun expects its own GPU to be `cuda:LOCAL_RANK`.
            theirs = [hosts[number].gpus for number in neighbours]
            visible = list(dict.fromkeys([*(gpus[0] for gpus in theirs), *(one for gpus in theirs for one in gpus)]))
            # CUDA refuses a list that names a GPU twice, so ranks that share a GPU have to share a LOCAL_RANK.
            variables["LOCAL_RANK"] = gpu = visible.index(host.gpus[0])
            # On AMD GPUs, Ray has set HIP_VISIBLE_DEVICES, which takes precedence over CUDA_VISIBLE_DEVICES.
            variables["CUDA_VISIBLE_DEVICES"] = variables["HIP_VISIBLE_DEVICES"] = ",".join(visible)
        made.append(Environment({name: str(value) for name, value in variables.items()}, gpu))
    return made
