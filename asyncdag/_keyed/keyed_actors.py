"""The public `KeyedActors`, which `keyed` gives."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast

from .._api.actor import check_count
from .._api.inventory import current_inventory
from .._engine.recorder import refuse_in_a_run
from .._errors import Error
from .._store import values
from .._store.committer import Committer
from .._store.store import Store, committer_of
from . import tables
from .directory import Directory
from .handles import KeyedMethod, KeyHandle
from .keeper import Keeper
from .protocol import DELETE, Layout, host_method

A = TypeVar("A")

_DELETE = host_method(DELETE)
_POLL_SECONDS = 0.02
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

    if not TYPE_CHECKING:  # A type checker would otherwise accept any attribute.

        def __getattr__(self, name: str) -> Any:
            raise AttributeError(
                f"KeyedActors has no attribute {name!r}. An actor's method needs a key: actors[key].method."
            )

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

        Calls go on meanwhile, and no key moves until the new hosts have started. A call that is running when its key
        moves has 2 seconds to finish, and is otherwise cancelled and sent to the new host.

        Cancelling `resize` while it waits for new hosts, as it does on a full cluster, changes nothing. Cancelling it
        later does not undo it.

        Args:
            hosts: How many hosts there are to be.

        Raises:
            TypeError: `hosts` is not a whole number.
            ValueError: `hosts` is below 1.
            ActorDiedError: A new host could not start.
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
        with keeper.reserving(hosts := check_count("hosts", hosts)):
            await self._wait_for_hosts(range(self._directory.layout.hosts, hosts))
            self._directory.learn(layout := await store_size(committer, name, hosts))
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

    async def _wait_for_hosts(self, added: range | None = None) -> None:
        """Wait until the `added` hosts, or else all those of the layout, have started. Raise why one cannot."""
        directory = self._directory
        while True:
            numbers = range(directory.layout.hosts) if added is None else added
            if self._original("resize")[0].heard.issuperset(numbers):
                return
            for failure in filter(None, map(directory.failures.get, numbers)):
                raise failure.error()
            await asyncio.sleep(_POLL_SECONDS)


async def store_size(committer: Committer, name: str, hosts: int) -> Layout:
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
