"""The public `keyed`, and the `KeyedActors` that it gives."""

from __future__ import annotations

import asyncio
import hashlib
import inspect
import logging
from collections.abc import AsyncIterator, Coroutine, Generator
from typing import Any, Generic, Self, TypeVar, cast

from .._api.actor import Actor, Launcher, check_count
from .._api.inventory import current_inventory
from .._durable.tables import check_text
from .._engine.recorder import refuse_in_a_run
from .._errors import Error
from .._plan.callables import signature_of
from .._plan.specs import ActorSpec, MethodSpec, describe_class
from .._runtime.limiter import UNLIMITED
from .._store import values
from .._store.committer import Committer
from .._store.store import Store, committer_of
from . import states, tables
from .directory import Directory, directory_of, find_host
from .handles import KeyedMethod, KeyHandle
from .host import Recipe
from .keeper import Keeper
from .protocol import DELETE, Identity, Layout

A = TypeVar("A")

_DELETE = MethodSpec(DELETE, inspect.Signature(), None, False, None, False, range(1))
_POLL_SECONDS = 0.02
_NAMING = ("name", "namespace", "get_if_exists", "lifetime")
_PLACING = ("scheduling_strategy", "placement_group")
_TAKEN_SECONDS = 0.25

logger = logging.getLogger("asyncdag")


class KeyedActors(Generic[A]):
    """The keyed actors of one class and name, as `keyed` gives them.

    `carts[key]` is a handle to one of them. A key is a `str`, `bytes`, an `int`, a `float`, a UUID, an enum member or a
    tuple of those, of up to 1,000 bytes. In a graph it may be or contain inputs and nodes. The handle's methods can be
    called, or bound with `bind`, and their one option is `after`.

    This object and its handles can be passed to actors, and work there while some process has the keyed actors open.
    `keys` and `resize` need the original, and closing a copy does nothing.

    Example:
        ```python
        import asyncdag


        class Counter(asyncdag.Actor):
            def __init__(self):
                self.count = 0

            async def add(self, amount):
                self.count += amount
                return self.count


        async with asyncdag.open_store("counts.db") as store, asyncdag.keyed(Counter, store=store) as counters:
            async with asyncdag.compile(lambda page: counters[page].add.bind(1)) as visit:
                print(await visit.execute("/"), await visit.execute("/"), await visit.execute("/about"))
        ```

        ```text
        1 2 1
        ```
    """

    def __init__(self, directory: Directory, opened: tuple[Keeper, Store] | None = None) -> None:
        self._directory = directory
        self._opened = opened

    def __getitem__(self, key: object) -> A:
        return cast(A, KeyHandle(self._directory, key))

    __iter__ = None  # Otherwise Python would try to iterate by calling `__getitem__`.

    def __repr__(self) -> str:
        return f"<keyed actors {self._directory.identity.name}>"

    def __reduce__(self) -> tuple[object, ...]:
        return KeyedActors, (self._directory,)

    async def delete(self, key: object) -> None:
        """Delete a key's state, after the calls that the key has already. Its next call starts from `__init__`.

        Like a call, this takes effect once, and if it is cancelled it has happened wholly or not at all. It also works
        for a key that is not stored, or whose state no longer loads.

        Args:
            key: The key.

        Raises:
            TypeError: The key is of a kind that cannot be a key.

        Example:
            ```python
            import asyncdag


            class Counter(asyncdag.Actor):
                count = 0

                async def add(self):
                    self.count += 1
                    return self.count


            async with asyncdag.open_store("counts.db") as store, asyncdag.keyed(Counter, store=store) as counters:
                print(await counters["a"].add(), await counters["a"].add())
                await counters.delete("a")
                print(await counters["a"].add())
            ```

            ```text
            1 2
            1
            ```
        """
        await KeyedMethod(KeyHandle(self._directory, key), _DELETE)()

    async def keys(self) -> AsyncIterator[Any]:
        """Iterate over the keys that have stored state, in no particular order.

        A key whose calls have changed nothing is not stored. One that is added or deleted meanwhile may or may not be
        given.

        Yields:
            Each key, once.

        Raises:
            Error: This is a copy that was passed on, it has been closed, or a stored key no longer loads. That
                last error comes after all the other keys.

        Example:
            ```python
            import asyncdag


            class Cart(asyncdag.Actor):
                async def choose(self, item):
                    self.item = item


            async with asyncdag.open_store("shop.db") as store, asyncdag.keyed(Cart, store=store) as carts:
                await carts["ann"].choose("tea")
                await carts["bob"].choose("jam")
                print(sorted([key async for key in carts.keys()]))
            ```

            ```text
            ['ann', 'bob']
            ```
        """
        (_, committer), name, form = self._original("keys"), self._directory.identity.name, b""
        first_flaw, flaws = "", 0
        while page := await committer.read(tables.keys_after, (name, form)):
            form = page[-1][0]
            for its_form, stored in page:
                try:
                    key = values.load(stored, f"The key of {name} that is stored as {its_form!r}")
                except values.Unreadable as error:
                    first_flaw, flaws = first_flaw or str(error), flaws + 1
                else:
                    yield key
        if flaws:
            raise Error(
                f"{first_flaw} All but {flaws:,} of the keys have been given. An enum member is stored by its class's "
                "name and its own, so restore those names to reach or delete the key."
            )

    async def resize(self, hosts: int) -> None:
        """Change the number of hosts, for every process, and wait until the keys have moved.

        Calls go on meanwhile. One that is running when its key moves has 2 seconds to finish, and is otherwise
        cancelled and sent to the new host. Cancelling `resize` does not undo it.

        Args:
            hosts: How many hosts there are to be.

        Raises:
            TypeError: `hosts` is not a whole number.
            ValueError: `hosts` is below 1.
            ActorDiedError: A new host could not start. Resize again to a number that works.
            Error: This is a copy that was passed on, or it has been closed.

        Example:
            ```python
            import asyncdag


            class Counter(asyncdag.Actor):
                count = 0

                async def add(self):
                    self.count += 1
                    return self.count


            async with asyncdag.open_store("counts.db") as store, asyncdag.keyed(Counter, store=store) as counters:
                print([await counters[key].add() for key in range(3)])
                await counters.resize(2)
                print([await counters[key].add() for key in range(3)])
            ```

            ```text
            [1, 1, 1]
            [2, 2, 2]
            ```
        """
        keeper, committer = self._original("resize")
        name = self._directory.identity.name
        layout = await _resize(committer, name, check_count("hosts", hosts))
        while True:
            self._directory.learn(layout)
            keeper.prompt()
            await self._wait_for_hosts()
            layout, adopted = await committer.read(tables.standing, name)
            if adopted == [layout.generation] * layout.hosts:
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def aclose(self) -> None:
        """Stop using the hosts. If no other process uses them, stop them too, and wait until they have ended.

        Their running calls and the objects' lifespans then have 5 seconds to finish, and later calls raise
        `ActorDiedError`. The state stays in the store. Cancelling this does not stop the closing, and `shutdown` closes
        whatever is still open.

        Example:
            ```python
            import asyncdag


            class Greeter(asyncdag.Actor):
                async def greet(self):
                    return f"Hello, {asyncdag.current().key}"


            async with asyncdag.open_store("shop.db") as store:
                greeters = await asyncdag.keyed(Greeter, store=store)
                print(await greeters["Ann"].greet())
                await greeters.aclose()
            ```

            ```text
            Hello, Ann
            ```
        """
        if self._opened is not None:
            await self._opened[0].aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def _original(self, method: str) -> tuple[Keeper, Committer]:
        refuse_in_a_run(f"{method}() of keyed actors was called")
        if self._opened is None or self._opened[0].is_closed:
            problem = "are a copy that was passed on" if self._opened is None else "have been closed"
            raise Error(f"{self!r} {problem}, so {method}() cannot be used. Call asyncdag.keyed in this process.")
        return self._opened[0], committer_of(self._opened[1])

    async def _wait_for_hosts(self) -> None:
        """Wait until every host of the layout has started, or raise why one cannot."""
        directory = self._directory
        while not self._original("resize")[0].heard.issuperset(numbers := range(directory.layout.hosts)):
            for failure in filter(None, map(directory.failures.get, numbers)):
                raise failure.error()
            await asyncio.sleep(_POLL_SECONDS)


class Opening(Coroutine[Any, Any, KeyedActors[A]]):
    """What `keyed` returns. Await it, or use it with `async with`, which also closes the keyed actors."""

    def __init__(self, coroutine: Coroutine[Any, Any, KeyedActors[A]]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, KeyedActors[A]]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exc_info: Any) -> Any:
        return self._coroutine.throw(*exc_info)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> KeyedActors[A]:
        self._actors = await self
        return self._actors

    async def __aexit__(self, *exc_info: object) -> None:
        await self._actors.aclose()


def keyed(cls: type[A], *, store: Store, hosts: int = 1, name: str | None = None, idle: float = 300) -> Opening[A]:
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


async def _resize(committer: Committer, name: str, hosts: int) -> Layout:
    """Store a number of hosts, once no other cluster is serving the name."""
    wanted, is_logged = (name, hosts, current_inventory().backend.cluster_id()), False
    while (layout := await committer.write(tables.resize, wanted)) is None:
        if not is_logged:
            logger.warning(
                "The keyed actors %s wait for another cluster's hosts, which still have leases in the store %s. Only "
                "one cluster at a time can serve keyed actors of one name.",
                *(name, committer.label),
            )
        is_logged = True
        await asyncio.sleep(_TAKEN_SECONDS)
    return layout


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
        layout = await _resize(committer, name, hosts)
    directory = directory_of(identity, layout)
    keeper = Keeper(Recipe(cls, directory, committer.location, committer.lease_seconds, idle), options)
    actors = KeyedActors[Any](directory, (keeper, store))
    try:
        await actors._wait_for_hosts()
    except GeneratorExit:  # A coroutine that is being closed cannot await.
        raise
    except BaseException:
        await actors.aclose()
        raise
    return actors
