"""Joins and leaves a rank's `torch.distributed` process group. Only a mesh with a `process_group` imports torch."""

from __future__ import annotations

import importlib.util
import os
import sys

from .environment import Environment

KINDS = ("gloo", "nccl")
_NO_TORCH = "A mesh with a process_group needs torch: pip install torch. Or leave process_group out."


def check_torch() -> None:
    """Raise `ModuleNotFoundError` if torch is not installed, without importing it."""
    if importlib.util.find_spec("torch") is None:
        raise ModuleNotFoundError(_NO_TORCH, name="torch")


def prefer_interface(ip: str) -> None:
    """Make gloo use the network interface that has the address `ip`, unless the user has chosen an interface.

    By default gloo listens on the address that the host name resolves to. That is often a loopback address, which no
    other machine can reach.
    """
    # psutil is available wherever Ray is, as Ray bundles it.
    import psutil

    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == ip for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def join(kind: str, environment: Environment) -> object:
    """Join the process group, blocking until all the ranks have joined. Return the group's store."""
    check_torch()
    import torch
    import torch.distributed

    variables = environment.variables
    rank, size = int(variables["RANK"]), int(variables["WORLD_SIZE"])
    device = None
    if kind == "nccl":
        device = torch.device("cuda", environment.gpu)
        torch.cuda.set_device(device)
    store = torch.distributed.TCPStore(
        variables["MASTER_ADDR"],
        int(variables["MASTER_PORT"]),
        is_master=rank == 0,
        timeout=torch.distributed.default_pg_timeout,
        # Let a later env:// rendezvous share this store's server.
        multi_tenant=True,
    )
    torch.distributed.init_process_group(kind, store=store, rank=rank, world_size=size, device_id=device)
    return store


def is_joined(size: int) -> bool:
    """Return whether this rank is in a process group of all `size` ranks. The user's code may have made the group."""
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_initialized() and distributed.get_world_size() == size)


def barrier() -> None:
    sys.modules["torch.distributed"].barrier()


def leave() -> None:
    import torch.distributed

    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
