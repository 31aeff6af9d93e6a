"""The public `keyed`, which checks a class and its options, and opens its keyed actors."""

from __future__ import annotations

import hashlib
from typing import Any, TypeVar, cast

from .._api.actor import Actor, Launcher, check_count
from .._api.inventory import current_inventory
from .._api.opening import Opening, started
from .._durable.tables import check_text
from .._engine.recorder import refuse_in_a_run
from .._plan.callables import signature_of
from .._plan.specs import ActorSpec, describe_class
from .._runtime.limiter import UNLIMITED
from .._store.committer import Committer
from .._store.store import Store, committer_of
from . import states, tables
from .directory import directory_of, find_host
from .host import Recipe
from .keeper import Keeper
from .keyed_actors import KeyedActors, store_size
from .protocol import Identity, Layout

A = TypeVar("A")

_NAMING = ("name", "namespace", "get_if_exists", "lifetime")
_PLACING = ("scheduling_strategy", "placement_group")


def keyed(
    cls: type[A], *, store: Store, hosts: int = 1, name: str | None = None, idle: float = 300
) -> Opening[KeyedActors[A]]:
    """Run an actor class as keyed actors: one small object for each key, whose state is kept in a store.

    An object is made at its key's first call, and enters its `lifespan`. Its state is what `__getstate__` gives, which
    by default is all its attributes, and is laid over a fresh `__init__` whenever the object is loaded.

    A key runs one call at a time, awaits included. A call's answer leaves only once the new state is stored. A call
    that raises changes nothing, and one that is cancelled has happened wholly or not at all. A call takes effect once:
    it is sent again if its host dies, and a retried or resumed node gets the stored answer.

    The objects live in a few actors, the hosts, which have the class's options and always restart. All the processes of
    a cluster that give the same name and store share the same hosts, which last while any of them has them open.
    Cancelling the wait for the hosts closes them.

    Args:
        cls: A subclass of `Actor` whose `__init__` needs no arguments. It may have no batches or concurrency groups,
            and a mutable class attribute must be a `ClassVar` or be named in capitals.
        store: Where the state is kept, from `open_store`. With SQLite, the hosts run on this machine.
        hosts: How many hosts to start. If they are running already, their number stays as it is: use `resize`.
        name: The name under which the state is stored. It defaults to the class's name.
        idle: After how many seconds without a call an object leaves memory. It leaves sooner if its host has too many.

    Returns:
        An awaitable that gives the `KeyedActors` once the hosts have started. It is also an async context manager,
        which closes them on leaving.

    Raises:
        TypeError: The class cannot be keyed, or `store` is not an open store.
        ValueError: `hosts`, `name` or `idle` is out of range, or the name is in use for a class with other methods.
        ActorDiedError: A host could not start.

    Example:
        ```python
        import asyncdag


        class Cart(asyncdag.Actor):
            def __init__(self):
                self.items = []

            async def add(self, item):
                self.items.append(item)
                return self.items


        async with asyncdag.open_store("shop.db") as store, asyncdag.keyed(Cart, store=store) as carts:
            await carts["ann"].add("tea")

        async with asyncdag.open_store("shop.db") as store, asyncdag.keyed(Cart, store=store, hosts=2) as carts:
            print(await carts["ann"].add("jam"), await carts["bob"].add("rye"))
        ```

        ```text
        ['tea', 'jam'] ['rye']
        ```
    """
    refuse_in_a_run("asyncdag.keyed was called")
    if isinstance(cast(object, cls), Launcher):
        raise TypeError(
            "keyed takes a class, not the result of .options(). Put the options in the class statement, as in "
            "class Cart(asyncdag.Actor, num_cpus=1), or in that of a subclass."
        )
    if not (isinstance(cls, type) and issubclass(cls, Actor)):
        raise TypeError(f"keyed takes a subclass of asyncdag.Actor, not {cls!r}.")
    if name == "":
        raise ValueError("name must be at least one character long. Leave it out to use the class's name.")
    if not isinstance(idle, int | float) or not idle >= 0:
        raise ValueError(f"idle must be a number of seconds, 0 or more, not {idle!r}.")
    spec, name = _describe(cls), check_text("name", cls.__name__ if name is None else name)
    options = _host_options(cls, committer_of(store))
    return Opening(_open(cls, spec, options, store, check_count("hosts", hosts), name, idle))


def _describe(cls: type[Actor]) -> ActorSpec:
    """Return the spec of a class's hosts, or raise if the class cannot be keyed."""
    options = cls.__asyncdag_options__
    states.check_class(cls)
    try:
        signature_of(cls, follow_wrapped=False).bind()
    except TypeError as error:
        raise TypeError(
            f"{cls.__name__} cannot be keyed, as its __init__ is called without arguments ({error}). "
            "Use asyncdag.current().key there, and pass anything else to a method."
        ) from None
    if options.get("concurrency_groups"):
        raise TypeError(
            f"{cls.__name__} cannot be keyed: a key runs one call at a time, so it has no concurrency groups."
        )
    spec = describe_class(cls, {None: options.get("max_concurrency", UNLIMITED)}, restarts=True)
    if batches := [method.name for method in spec.methods.values() if method.batching]:
        raise TypeError(
            f"{cls.__name__} cannot be keyed: a key runs one call at a time, so {batches[0]} cannot be a batch method. "
            "Put that method on an ordinary actor."
        )
    return spec


def _host_options(cls: type[Actor], committer: Committer) -> dict[str, object]:
    options = {**cls.__asyncdag_options__, "max_restarts": -1}
    for option in ("max_concurrency", "concurrency_groups"):
        options.pop(option, None)
    if naming := [option for option in _NAMING if options.get(option)]:
        raise TypeError(f"{cls.__name__} cannot be keyed with the option {naming[0]}. Use keyed(name=...) instead.")
    if not _is_file(committer):
        return options
    if placing := [option for option in _PLACING if options.get(option)]:
        raise TypeError(
            f"{cls.__name__} has the option {placing[0]}, but the hosts of an SQLite store stay on the file's machine. "
            "Leave the option out, or use PostgreSQL."
        )
    return {**current_inventory().backend.nearby(only=True), **options}


def _is_file(committer: Committer) -> bool:
    return "://" not in committer.location


async def _open(
    cls: type[Actor], spec: ActorSpec, options: dict[str, object], store: Store, hosts: int, name: str, idle: float
) -> KeyedActors[Any]:
    committer = committer_of(store)
    current_inventory()
    layout: Layout
    id, layout = await committer.write(tables.enrol, (name, hosts))
    # A copy of a database has the same ids, and is told apart by its own path or name.
    place = committer.location if _is_file(committer) else committer.label.rpartition("/")[2]
    identity = Identity(name, hashlib.sha256(f"{id} {place}".encode(errors="replace")).hexdigest()[:12], spec)
    if layout.hosts != hosts and await find_host(identity.host_name(0)) is None:
        layout = await store_size(committer, name, hosts)
    directory = directory_of(identity, layout)
    keeper = Keeper(Recipe(cls, directory, committer.location, committer.lease_seconds, idle), options)
    actors = KeyedActors[Any](directory, (keeper, store))
    return await started(actors, actors._wait_for_hosts)
