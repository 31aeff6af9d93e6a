"""`find_cluster`, which finds a running Ray and connects to its GCS. It neither starts a Ray nor joins one."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import os
import threading

import anyio
import ray
from ray.exceptions import AuthenticationError, RayError

from ..._errors import Error
from ..._transport import service
from . import private
from .cluster import RayCluster

_CONNECT_SECONDS = 3


async def find_cluster(address: str | None, seconds: float) -> RayCluster:
    """Return the Ray at `address`, or else the one that this process has joined, `RAY_ADDRESS`'s, or this machine's.

    Raise `Error`, with a message of one line, if there is no such Ray or it refuses this user. The head has `seconds`
    to answer, but no less than `_CONNECT_SECONDS`.
    """
    if not address and ray.is_initialized():
        return RayCluster(private.Gcs.joined())
    address = address or os.environ.get("RAY_ADDRESS") or "auto"
    if address in ("auto", "local"):
        address = await _local_address()
    # Ray's client would go on trying a closed port for many seconds.
    elif reason := await _why_unreachable(address):
        raise Error(f"No Ray answers at {address}: {reason}. Give the HOST:PORT of the cluster's head.")
    # The thread is a daemon of its own, because nothing can stop Ray's client while it waits for an answer.
    connected = concurrent.futures.Future[private.Gcs]()
    threading.Thread(target=_connect, args=(address, connected), name="asyncdag-connect", daemon=True).start()
    try:
        with anyio.fail_after(max(seconds, _CONNECT_SECONDS)):
            return RayCluster(await service.wait(connected))
    except AuthenticationError as error:
        raise Error(
            f"The Ray at {address} needs a token, and this user has none or a wrong one. Set RAY_AUTH_TOKEN to what "
            "`ray get-auth-token` prints on the head, or set RAY_AUTH_MODE=disabled if the cluster has it so."
        ) from error
    except (TimeoutError, RayError) as error:
        raise Error(
            f"Something listens at {address}, but it does not answer as a Ray head does. Give the port of Ray's GCS, "
            "usually 6379, and the cluster's RAY_USE_TLS settings if it has any. If it is only slow, raise --timeout."
        ) from error


def _connect(address: str, connected: concurrent.futures.Future[private.Gcs]) -> None:
    try:
        connected.set_result(private.Gcs.connect(address))
    except Exception as error:
        connected.set_exception(error)


async def _local_address() -> str:
    """Return the address of the one Ray that has a node on this machine, and whose head can be reached."""
    addresses = await service.blocking(private.local_addresses)
    reasons = await asyncio.gather(*map(_why_unreachable, addresses))
    running = [address for address, reason in zip(addresses, reasons, strict=True) if not reason]
    if not running:
        raise Error("No Ray is running on this machine. Start your program first, or give its Ray's --address.")
    if len(running) > 1:
        raise Error(f"Several Rays are running on this machine: {', '.join(running)}. Choose one with --address.")
    return running[0]


async def _why_unreachable(address: str) -> str:
    """Return why no TCP connection can be made to an address, or `""` if one can."""
    host, _, port = address.rpartition(":")
    if "/" in host or not (host and port.isdecimal() and int(port) < 2**16):
        return "that is not a host and a port"
    try:
        with anyio.fail_after(_CONNECT_SECONDS):
            _, writer = await asyncio.open_connection(host.strip("[]"), int(port))
    except ConnectionRefusedError:
        return "the connection was refused"
    except (OSError, UnicodeError) as error:
        return str(error) or f"there was no answer in {_CONNECT_SECONDS} s"
    writer.close()
    with contextlib.suppress(OSError):
        await writer.wait_closed()
    return ""
