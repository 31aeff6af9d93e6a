"""The public functions that make or take handles: `get_actor`, `pool`, `stop` and `kill`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar, cast

from .._engine.deployments.endpoint import Endpoints
from .._engine.execution import name_after_parent
from .._engine.identity import Identity
from .._parts import parts
from .._pool.pool import Pool
from .._pool.registry import Pools
from .._transport import service
from .handles import Handle, actors_owned_by, handle_for, stop_all, target_of
from .inventory import current_inventory, mark_dead

A = TypeVar("A")


def get_actor(name: str, namespace: str | None = None) -> Any:
    """Find a running actor by the `name` option that it was started with.

    The handle does not keep the actor alive, and leaving `async with` on it does not stop the actor.

    Args:
        name: The actor's name.
        namespace: Where to look. The default is this process's namespace, which is `"asyncdag"` unless `init` was given
            another or Ray was already initialised.

    Returns:
        The actor's handle.

    Raises:
        ValueError: No actor has that name.

    Example:
        ```python
        import asyncdag


        class Registry(asyncdag.Actor):
            async def ping(self):
                return "pong"


        async with Registry.options(name="registry").remote():
            print(await asyncdag.get_actor("registry").ping())
        ```

        ```text
        pong
        ```
    """
    return handle_for(current_inventory().backend.find(name, namespace), f"named {name}")


def pool(handles: Iterable[A]) -> A:
    """Combine replicas of an actor into one handle, which balances the load among them.

    Each direct call and each execution goes to the least busy live replica, and all of an execution's nodes on the pool
    use that same replica. "Least busy" counts only this process's work. A replica that is dead, failing or slow is
    avoided. A method's options `key` and `spread`, and its `broadcast`, choose replicas in other ways.

    Use `replicas` to change the members while the pool serves. `stop`, `kill` and `async with` apply to the replicas
    that the pool has at that time.

    Args:
        handles: The replicas: actors, or meshes of one size, with the same methods and concurrency groups.

    Returns:
        A handle that is used like a single replica's.

    Raises:
        ValueError: There are no replicas, or their methods, groups or numbers of ranks differ.
        TypeError: One of the handles is itself a pool, or is not a handle.

    Example:
        ```python
        import asyncio

        import asyncdag


        class Model(asyncdag.Actor):
            def __init__(self, name):
                self.name = name

            async def who(self):
                return self.name


        models = asyncdag.pool(Model.remote(name) for name in "ab")
        async with asyncdag.compile(lambda: models.who.bind()) as graph:
            print(sorted(await asyncio.gather(graph.execute(), graph.execute())))
        ```

        ```text
        ['a', 'b']
        ```
    """
    given = list(handles)
    targets = [target_of(handle, "pool") for handle in given]
    for handle, target in zip(given, targets, strict=True):
        if isinstance(target, Pool):
            raise TypeError(
                f"pool takes actors and meshes, but {handle!r} is a pool, whose members can change. Use that pool "
                "itself, or give the members that it has now: asyncdag.pool(asyncdag.replicas(other))."
            )
    replicas = {replica.key: replica for target in targets for replica in target.serving}
    if not replicas:
        raise ValueError("The pool is empty. Give it at least one actor.")
    made = {endpoint for handle in given for endpoint in actors_owned_by(cast(Handle, handle))}
    current_inventory()
    name_after_parent(new := parts[Pools].make(list(replicas.values()), made))
    identities = [replica.identity for replica in replicas.values()]
    new.identity = Identity(lambda: f"pool of {min(map(str, identities))}")
    return cast(A, Handle(new, made=True))


async def stop(handle: object) -> None:
    """Stop an actor gracefully, and wait until it has ended.

    The actor finishes its running calls, however long they take, and then leaves its `lifespan`. Calls that you made
    earlier, on this loop or with `remote`, count as running even if they are still on their way. Later calls raise
    `ActorDiedError`, so await a graph's executions before you stop its actors. An open stream is a running call, so
    close it first. A stopped actor is not restarted.

    If leaving `lifespan` raises an exception, `stop` raises it. Stopping a dead actor does nothing. A call that stops
    its own actor does not wait. If `stop` is cancelled, the actor goes on stopping.

    Args:
        handle: An actor, a mesh or a pool. All of a pool's replicas stop, and the pool takes no new ones.

    Raises:
        TypeError: `handle` is not a handle.

    Example:
        ```python
        import asyncio

        import asyncdag


        class Worker(asyncdag.Actor):
            async def work(self):
                await asyncio.sleep(0.01)
                return "finished"


        worker = Worker.remote()
        call = asyncio.create_task(worker.work())
        await asyncdag.stop(worker)
        print(await call)
        ```

        ```text
        finished
        ```
    """
    target = target_of(handle, "stop")
    if isinstance(target, Pool):
        target.stop()
        # A new copy of a pool holds its calls back until it has the current membership. Let those calls go first.
        if target.subscriber is not None:
            await target.catch_up()
            await service.checkpoint()
    await stop_all(target.replicas)


def kill(handle: object, restart: bool = False) -> None:
    """Kill an actor, without waiting for it to end.

    Its running calls fail with `ActorDiedError`, and its `lifespan` may never be left. Use `stop` for a graceful end.

    Args:
        handle: An actor, a mesh or a pool. All of a pool's replicas are killed.
        restart: If true, the actor is restarted as after a crash, provided that `max_restarts` allows it. Otherwise it
            is dead for good.

    Raises:
        TypeError: `handle` is not a handle.

    Example:
        ```python
        import asyncdag


        class Counter(asyncdag.Actor, max_restarts=1):
            def __init__(self):
                self.count = 0

            async def add(self):
                self.count += 1
                return self.count


        counter = Counter.remote()
        print(await counter.add(), await counter.add())
        asyncdag.kill(counter, restart=True)
        print(await counter.add())  # The restarted actor has run __init__ again.
        ```

        ```text
        1 2
        1
        ```
    """
    target = target_of(handle, "kill")
    target.catch_up_now()
    for endpoint in target.replicas:
        if restart and endpoint.spec.restarts and endpoint.death is None:
            for same_actor in parts[Endpoints].known(endpoint.ref.id):
                same_actor.killed_for_restart()
        else:
            mark_dead(endpoint.ref.id, "it was killed with asyncdag.kill")
        endpoint.ref.kill(restart)
