"""`snapshot`, and `survey`, which puts one question to every actor of a cluster."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

import anyio

from .._interfaces import Backend, Cluster, ListedActor
from .._parts import parts
from .._wire.addresses import Address
from .._worker.actor_process import ActorProcess
from .assembly import assemble
from .exchange import ask
from .report_builder import report
from .reports import Unanswered
from .snapshot import Snapshot

T = TypeVar("T")

ANSWER_SECONDS = 3.0
_MAX_CONNECTIONS = 256
"""How many actors are asked at once, which leaves room within the usual limit of 1,024 file descriptors."""


async def snapshot(address: str | None = None, *, timeout: float = ANSWER_SECONDS) -> Snapshot:
    """Return every actor of the cluster, and every call in flight with the line at which it is waiting.

    This is what the commands `asyncdag actors` and `asyncdag calls` show. It covers the actors of all the cluster's
    programs, needs nothing switched on, and works while their loops are blocked. It holds no argument or result. The
    actors go on running while they are asked, so a call that is about to end may be missed. Cancelling this changes
    nothing.

    Args:
        address: The `HOST:PORT` of a Ray's head. The default is the cluster that this process uses. If it uses none,
            the default is `RAY_ADDRESS`, or else the Ray on this machine. No Ray is ever started.
        timeout: The seconds that each actor has to answer. One that takes longer has the state `"not answering"`. If
            this process has not joined the Ray, its head gets as long to answer, but at least 3 seconds.

    Returns:
        A printable `Snapshot`, whose `actors` and `calls` are tuples of frozen records.

    Raises:
        Error: There is no such Ray, there are several on this machine, or Ray has refused this user's token.
        ValueError: `timeout` is not above 0.

    Example:
        ```python
        import asyncio

        import asyncdag


        class Worker(asyncdag.Actor):
            def __init__(self):
                self.began = asyncio.Event()

            async def hang(self):
                self.began.set()
                await asyncio.Event().wait()

            async def until_begun(self):
                await self.began.wait()


        worker = Worker.remote()
        task = asyncio.ensure_future(worker.hang())
        await worker.until_begun()
        oldest = (await asyncdag.snapshot()).calls[0]
        print(oldest.method, oldest.state, oldest.function)
        task.cancel()
        ```

        ```text
        Worker.hang running hang
        ```
    """
    if not timeout > 0:
        raise ValueError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
    cluster = await find_cluster(address, timeout)
    pools = await cluster.list_pools()
    return assemble(*await survey(cluster, report, timeout), pools)


async def find_cluster(address: str | None, seconds: float) -> Cluster:
    """Return the cluster that `snapshot` documents for this `address`. Its head has `seconds` to answer."""
    if not address and (backend := parts.get(Backend)) and backend.connected():
        return backend
    from .._backends.ray import discovery  # Import Ray only when it is needed.

    return await discovery.find_cluster(address, seconds)


async def survey(
    cluster: Cluster, question: Callable[[ActorProcess], T], seconds: float
) -> tuple[list[ListedActor], dict[str, T | Unanswered]]:
    """List the actors, and ask each that listens. Return the list, and the answers by actor id."""
    listed = await cluster.list_actors()
    return listed, await ask_each(cluster, listed, question, seconds)


async def ask_each(
    cluster: Cluster, listed: Iterable[ListedActor], question: Callable[[ActorProcess], T], seconds: float
) -> dict[str, T | Unanswered]:
    """Ask those of these actors that listen, all at once. Return the answers by actor id."""
    connections = anyio.Semaphore(_MAX_CONNECTIONS)
    answers: dict[str, T | Unanswered] = {}

    async def ask_one(actor: str, address: Address) -> None:
        async with connections:
            answers[actor] = Unanswered(
                f"it gave no answer in {seconds:g} s, so its process may be suspended, cut off or holding the GIL"
            )
            with anyio.move_on_after(seconds):
                answers[actor] = await ask(cluster, address, question)

    async with anyio.create_task_group() as tasks:
        for actor in listed:
            if actor.address is not None:
                tasks.start_soon(ask_one, actor.id, actor.address)
    return answers
