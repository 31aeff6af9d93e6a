"""Starting and ending a rank's `torch.distributed` group. Only a mesh that asks for one imports torch."""

from __future__ import annotations

import importlib.util
import os
import socket
import sys

from .environments import Environment

KINDS = ("gloo", "nccl")
_NO_TORCH = "A mesh with a process_group needs torch: pip install torch. Or leave process_group out."


def check_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise ModuleNotFoundError(_NO_TORCH, name="torch")


def reserve_port(ip: str) -> socket.socket:
    """Return a socket that keeps a port from other programs. Until it listens, torch's store can bind there too."""
    reserved = socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET)
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind((ip, 0))
    return reserved


def prefer_interface(ip: str) -> None:
    """Gloo listens wherever the host's name leads, which is often to a loopback address that no other node reaches."""
    import psutil  # Ray ships it

    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == ip for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def join(kind: str, environment: Environment, reserved: socket.socket | None) -> None:
    """Block until all ranks have joined. Rank 0 gives up the socket that it has `reserved`."""
    check_torch()
    import torch
    import torch.distributed

    variables = environment.variables
    rank, size = int(variables["RANK"]), int(variables["WORLD_SIZE"])
    device = None
    if kind == "nccl":
        device = torch.device("cuda", environment.gpu)
        torch.cuda.set_device(device)
    if reserved is not None:
        reserved.listen()
    # Given no socket, the store would listen on every interface.
    store = torch.distributed.TCPStore(
        variables["MASTER_ADDR"],
        int(variables["MASTER_PORT"]),
        size,
        is_master=reserved is not None,
        timeout=torch.distributed.default_pg_timeout,
        master_listen_fd=None if reserved is None else reserved.detach(),
    )
    torch.distributed.init_process_group(kind, store=store, rank=rank, world_size=size, device_id=device)


def is_joined(size: int) -> bool:
    """Return whether this rank is in a group of all the ranks, which its own code may have started."""
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_initialized() and distributed.get_world_size() == size)


def barrier() -> None:
    sys.modules["torch.distributed"].barrier()


def leave() -> None:
    import torch.distributed

    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
