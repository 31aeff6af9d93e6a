"""`replicas` and `Replicas`, through which users inspect and change a pool's members while it serves."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

from .._engine.deadlocks.self_waits import check_can_remove
from .._pool import changes
from .._pool.loads import measure
from .._pool.member import State
from .._pool.pool import Pool
from .._pool.scaler import Scaler
from .._transport import service
from .actor import check_count
from .autoscaler import Autoscaler
from .handles import BoundMethod, Handle, target_of
from .health import Check
from .replica_changes import Factory, grow, remove_and_stop, replica_of

A = TypeVar("A")


@dataclass(frozen=True)
class ReplicaStatistics(Generic[A]):
    """The health and load of one replica, as `Replicas.statistics` reports them."""

    handle: A
    """The replica's handle."""
    state: State
    """One of `"starting"`, `"ready"`, `"failing"`, `"draining"` (being removed) and `"dead"`."""
    in_flight: int
    """How many calls are running or queued on the replica, from all callers."""
    error_rate: float
    """The share of this process's last 64 attempts on the replica in which a node raised there, from 0 to 1."""


class Replicas(Generic[A]):
    """The members of a pool, as `asyncdag.replicas` returns them.

    Iteration gives each replica's handle. Both iteration and `len` include the replicas that are starting, draining or
    dead.

    Only the process that made a pool can change it. In any other, `add`, `remove`, `replace` and `autoscale` raise
    `Error`.
    """

    def __init__(self, pool: Pool, copied: bool) -> None:
        self._pool = pool
        self._copied = copied

    def __len__(self) -> int:
        self._pool.catch_up_now()
        return len(self._pool.members)

    def __iter__(self) -> Iterator[A]:
        self._pool.catch_up_now()
        return iter([cast(A, Handle(member.endpoint)) for member in self._pool.members])

    def __repr__(self) -> str:
        return f"<replicas of a pool of {len(self)} {self._pool.spec.name}>"

    async def statistics(self) -> list[ReplicaStatistics[A]]:
        """Report each replica's state and load, even while its loop is blocked.

        Cancelling it changes nothing.

        Returns:
            A record for each replica, with `handle`, `state`, `in_flight` and `error_rate`.

        Example:
            ```python
            import asyncdag


            class Model(asyncdag.Actor):
                async def predict(self):
                    return 1


            models = asyncdag.pool([Model.remote()])
            await models.predict()
            print([(row.state, row.error_rate) for row in await asyncdag.replicas(models).statistics()])
            ```

            ```text
            [('ready', 0.0)]
            ```
        """
        loads = await service.wait(service.spawn(measure(self._pool)))
        return [
            ReplicaStatistics(cast(A, Handle(member.endpoint)), member.state, load, member.outcomes.error_rate)
            for member, load in loads.items()
        ]

    async def add(self, handle: A) -> None:
        """Add a replica, and wait until it has started and serves.

        The replica first gets the pool's sticky broadcasts. If this raises or is cancelled before the replica serves,
        the pool is unchanged.

        Args:
            handle: An actor or a mesh, with the same methods and concurrency groups as the other replicas.

        Raises:
            ValueError: The actor is in the pool already, or differs from the other replicas.
            TypeError: `handle` is a pool, or is not a handle.
            ActorDiedError: The actor is dead, could not start, or raised in a sticky broadcast.
            Error: The pool has been stopped, or another process made it.

        Example:
            ```python
            import asyncdag


            class Model(asyncdag.Actor):
                pass


            replicas = asyncdag.replicas(asyncdag.pool([Model.remote()]))
            await replicas.add(Model.remote())
            print(len(replicas))
            ```

            ```text
            2
            ```
        """
        pool = await self._changeable_pool()
        await changes.join(pool, changes.enlist(pool, *replica_of(handle, "add")))
        await changes.settled(pool, None)

    async def remove(self, handle: A) -> None:
        """Give a replica no more work, and wait until the executions that had chosen it have ended.

        The wait includes the executions of the pool's copies in other processes, unless such a process has been silent
        for 5 seconds. The actor is not stopped. Cancelling only ends the wait, and the removal goes on.

        Args:
            handle: The replica to remove.

        Raises:
            ValueError: The actor is not in the pool, or is its last replica.
            Error: Another process made the pool. Or the caller is the function of an execution that has chosen this
                replica, and so would wait for itself. The pool is unchanged.

        Example:
            ```python
            import asyncdag


            class Model(asyncdag.Actor):
                pass


            old, new = Model.remote(), Model.remote()
            replicas = asyncdag.replicas(asyncdag.pool([old, new]))
            await replicas.remove(old)
            await asyncdag.stop(old)
            print(list(replicas) == [new])
            ```

            ```text
            True
            ```
        """
        pool = await self._changeable_pool()
        replica = replica_of(handle, "remove")[0]
        check_can_remove([member for member in pool.members if member.endpoint.key == replica.key][-1:], "remove")
        await changes.settled(pool, changes.remove(pool, replica))

    async def replace(self, factory: Callable[[], A | Awaitable[A]]) -> None:
        """Replace every replica, one at a time, as a rolling update.

        For each old replica, this adds a new one from `factory`, removes the old one and stops it. An autoscaler pauses
        meanwhile. A failure or a cancellation leaves the pool with some old replicas and some new ones.

        Args:
            factory: A function that starts one actor and returns its handle. It may be `async`.

        Raises:
            ActorDiedError: A new replica could not start.
            ValueError: A new replica's methods or concurrency groups differ from the pool's.
            TypeError: `factory` is a class or a handle, or is not callable.
            Error: Another process made the pool. Or the caller is the function of an execution that has chosen a
                replica, and so would wait for itself. The pool is unchanged.

        Example:
            ```python
            import asyncdag


            class Model(asyncdag.Actor):
                def __init__(self, version):
                    self.version = version

                async def predict(self):
                    return self.version


            models = asyncdag.pool(Model.remote("v1") for _ in range(2))
            await asyncdag.replicas(models).replace(lambda: Model.remote("v2"))
            print(await models.predict.broadcast())
            ```

            ```text
            ['v2', 'v2']
            ```
        """
        pool = await self._changeable_pool()
        _check_factory(factory)
        check_can_remove(pool.router.members, "replace")
        await pool.reshaping.acquire()
        try:
            if pool.autoscaler is not None:  # The autoscaler may be starting replicas of the old version.
                pool.autoscaler.cancel_starts()
            for old in pool.router.members:
                if not old.draining:
                    await grow(pool, factory)
                if not old.draining:  # If other code has removed the replica meanwhile, leave it running.
                    await service.wait(remove_and_stop(pool, old))
        finally:
            pool.reshaping.release()

    def autoscale(
        self,
        factory: Callable[[], A | Awaitable[A]],
        *,
        minimum: int = 1,
        maximum: int,
        target_in_flight: float,
        check: Callable[[A], object] | None = None,
    ) -> AbstractAsyncContextManager[None]:
        """During an `async with` block, keep the pool's size in step with its load, and replace unhealthy replicas.

        The load is the calls in flight on the replicas, and the executions that the pool's graphs hold back or shed, in
        all processes. The pool grows as soon as the last second's mean is a tenth over the target. It shrinks by one
        replica at a time, and only after the load has stayed low for 5 seconds or more.

        The autoscaler replaces a replica that is dead, that fails its `check`, or whose Ray node is draining. While the
        pool has no live replica, calls wait for a new one. If a new replica cannot start, the autoscaler logs that and
        tries again, ever more slowly. From the third such failure on, calls to a pool with no live replica raise
        `ActorDiedError` between the tries.

        Leaving the block, in any way, cancels the replicas that are still starting and keeps the others. A pool that is
        left with none raises `ActorDiedError` until you add one.

        Args:
            factory: A function that starts one actor and returns its handle. It may be `async`.
            minimum: The smallest number of replicas. With 0, an idle pool holds no actor, and its next call starts one.
            maximum: The largest number of replicas, including those that are draining. Only `replace` may exceed it.
            target_in_flight: About how many calls each replica should have running or queued, from all callers.
            check: A health check, such as `lambda replica: replica.health()`. It is called with each replica's handle
                every 2 seconds, and its result is awaited. A replica whose check raises three times in a row gets no
                more work, and is killed if it has not stopped 5 seconds later. A check that might hang needs its own
                timeout.

        Raises:
            ValueError: `minimum` is below 0, `maximum` is below 1 or `minimum`, or `target_in_flight` is not over 0.
            TypeError: `factory` is a class or a handle, or it or `check` is not callable.
            RuntimeError: On entering the block, the pool has an autoscaler already.
            Error: On entering the block, the pool is a copy of one that another process made.

        Example:
            ```python
            import asyncdag


            class Model(asyncdag.Actor):
                async def predict(self, number):
                    return 2 * number


            models = asyncdag.pool([Model.remote()])
            async with asyncdag.replicas(models).autoscale(lambda: Model.remote(), maximum=4, target_in_flight=8):
                print(await models.predict(21))
            ```

            ```text
            42
            ```
        """
        _check_factory(factory)
        check_count("maximum", maximum, max(check_count("minimum", minimum, 0), 1))
        if check is not None and (not callable(check) or isinstance(check, BoundMethod)):
            raise TypeError(f"check must take a replica, as lambda replica: replica.health() does, not {check!r}.")
        if not isinstance(target_in_flight, int | float) or not target_in_flight > 0:
            raise ValueError(f"target_in_flight must be a number over 0, not {target_in_flight!r}.")
        return self._autoscale(factory, Scaler(minimum, maximum, target_in_flight), check)

    @contextlib.asynccontextmanager
    async def _autoscale(self, factory: Factory, scaler: Scaler, check: Check | None) -> AsyncIterator[None]:
        pool = await self._changeable_pool()
        if pool.autoscaler is not None:
            raise RuntimeError(f"This pool of {pool.spec.name} has an autoscaler already. Leave that block first.")
        autoscaler = Autoscaler(pool, factory, scaler, check)
        task = asyncio.create_task(autoscaler.run(), name="asyncdag autoscaler")
        try:
            pool.set_autoscaler(autoscaler)
            await changes.settled(pool, None)
            yield
        finally:
            pool.set_autoscaler(None)
            task.cancel()
            await asyncio.wait([task])

    async def _changeable_pool(self) -> Pool:
        """Return the pool with its current membership, or raise `Error` if this process did not make it."""
        await self._pool.catch_up()
        changes.check_is_maker(self._pool, self._copied, "change it")
        return self._pool


def _check_factory(factory: object) -> None:
    if isinstance(factory, Handle) or inspect.isclass(factory) or not callable(factory):
        raise TypeError(f"The factory must start an actor each time, as lambda: Model.remote() does, not {factory!r}.")


def replicas(pool: A) -> Replicas[A]:
    """Return the members of a pool, to inspect them or to change them while the pool serves.

    Compiled graphs, and copies of the pool in other processes, follow every change, and no call or execution fails
    because of one. Only the process that made the pool can change it: in any other, a change raises `Error`.

    Args:
        pool: A handle from `asyncdag.pool`.

    Returns:
        An object with `len`, iteration over the replicas' handles, and the methods `add`, `remove`, `replace`,
        `autoscale` and `statistics`.

    Raises:
        TypeError: The argument is not a pool.

    Example:
        ```python
        import asyncdag


        class Model(asyncdag.Actor):
            def __init__(self, name):
                self.name = name

            async def who(self):
                return self.name


        models = asyncdag.pool([Model.remote("a")])
        replicas = asyncdag.replicas(models)
        await replicas.add(Model.remote("b"))
        print([await replica.who() for replica in replicas])
        ```

        ```text
        ['a', 'b']
        ```
    """
    target = target_of(pool, "replicas")
    if not isinstance(target, Pool):
        raise TypeError(f"replicas takes a pool, but {pool!r} is one actor. Make one with asyncdag.pool([actor]).")
    return Replicas(target, cast(Handle, pool)._copied)
