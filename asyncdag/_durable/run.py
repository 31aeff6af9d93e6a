"""`Run`, the public handle of one durable run."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from typing import Any, Generic, TypeVar, cast

from .._engine.recorder import refuse_in_a_run
from .._engine.stream import Stream
from .._errors import Error
from .._store import values
from . import tables
from .replay import RunEnding
from .resident import blocked
from .scheduler import RunScheduler
from .tables import BLOCKED, CANCELLED, ENDED, FAILED, Found, Name, Status, check_text

T = TypeVar("T")
R_co = TypeVar("R_co", covariant=True)


class Run(Generic[R_co]):
    """One durable run, as `DurableGraph.start`, `run` and `runs` give it.

    A `Run` is only a name: its methods work on the store, whichever process is running the function. While the
    store is away, they wait. Once the store has been closed, they raise `Error`, as they do in the function of a run.

    Attributes:
        id: The id that was given to `start`.

    Example:
        ```python
        import asyncdag


        async def chat():
            while (text := await asyncdag.receive("text")) != "bye":
                yield text.upper()


        async with asyncdag.open_store("chat.db") as store, asyncdag.compile(chat, store=store) as graph:
            run = await graph.start("ann")
            for text in ("one", "two", "bye"):
                await run.send("text", text)
            print([item async for item in run.stream()], [item async for item in run.stream(start=1)])
            print(await run.status())
            await run.delete()
        ```

        ```text
        ['ONE', 'TWO'] ['TWO']
        succeeded
        ```
    """

    def __init__(self, scheduler: RunScheduler, id: str, graph: object) -> None:
        self.id = id
        self._scheduler = scheduler
        self._name = Name(scheduler.name, id)
        self._graph = graph  # A graph that is dropped closes itself.

    def __repr__(self) -> str:
        return f"<Run {self.id!r} of {self._name.graph}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and (self._scheduler, self.id) == (other._scheduler, other.id)

    def __hash__(self) -> int:
        return hash(self._name)

    async def result(self) -> R_co:
        """Wait for the run to end, and return its value. Cancelling the wait leaves the run alone.

        Returns:
            What the function returned. For an async generator, `None`.

        Raises:
            Exception: What the function raised, with its own type, and its traceback as its cause.
            Error: The run was cancelled, or is blocked. The message of a blocked run names the step that differs.
            GraphClosedError: This process's graph was closed first. The run goes on elsewhere, or later.
            KeyError: There is no such run.

        Example:
            ```python
            import asyncdag


            async def invert(number):
                return 1 / number


            async with asyncdag.open_store("shop.db") as store, asyncdag.compile(invert, store=store) as graph:
                print(await (await graph.start("four", 4)).result())
                try:
                    await (await graph.start("zero", 0)).result()
                except ZeroDivisionError:
                    print("no inverse")
            ```

            ```text
            0.25
            no inverse
            ```
        """
        refuse_in_a_run("Run.result() was called")
        ending = await self._scheduler.at_home(self._ending())
        return self._value_of(ending)

    async def status(self) -> Status:
        """Return `"running"`, `"waiting"`, `"blocked"`, `"succeeded"`, `"failed"` or `"cancelled"`.

        A run is `"waiting"` if it waits only for timers and messages. It is `"running"` if it has other work to do,
        even while no process is there to do it. Cancelling this method changes nothing.

        Raises:
            KeyError: There is no such run.

        Example:
            ```python
            import asyncdag


            async def greet(name):
                return f"Hello, {name}"


            async with asyncdag.open_store("shop.db") as store, asyncdag.compile(greet, store=store) as graph:
                run = await graph.start("greeting-1", "Ann")
                await run.result()
                print(await run.status())
            ```

            ```text
            succeeded
            ```
        """
        refuse_in_a_run("Run.status() was called")
        return self._existing(await self._scheduler.committer.read(tables.status_of, self._name))

    def stream(self, start: int = 0) -> Stream[Any]:
        """Iterate over what the run has yielded and will yield. Any number of readers may, in any process.

        After the last item, the iterator raises what `result` would, such as `KeyError` if there is no such run.
        Closing the iterator, or cancelling a wait for an item, leaves the run alone.

        Args:
            start: How many items to skip. A client that reconnects passes the number of items that it has had.

        Returns:
            An async iterator that is also an async context manager, and has `aclose()`.

        Raises:
            ValueError: `start` is not a whole number, 0 or more.

        Example:
            ```python
            import asyncdag


            async def spell(word):
                for letter in word:
                    yield letter


            async with asyncdag.open_store("shop.db") as store, asyncdag.compile(spell, store=store) as graph:
                run = await graph.start("word-1", "abc")
                print([letter async for letter in run.stream(start=1)])
            ```

            ```text
            ['b', 'c']
            ```
        """
        refuse_in_a_run("Run.stream() was called")
        if not isinstance(start, int) or not 0 <= start < 2**63:
            raise ValueError(f"start must be a whole number, 0 or more, not {start!r}.")
        return Stream(self._items(int(start)), repr(self))

    async def send(self, name: str, value: object = None) -> None:
        """Store a message for the run, which takes it with `asyncdag.receive(name)`.

        This returns once the message is on disk. Messages are kept in order until they are received, even while the
        run is blocked. If this method is cancelled, the message may have been stored, and sending it again would
        deliver it twice.

        Args:
            name: The name that the run gives to `receive`.
            value: What `receive` returns. It is copied at once.

        Raises:
            Error: The run has ended, or the value cannot be stored.
            KeyError: There is no such run.
            TypeError: The name is not a `str`.
            ValueError: The name is not valid Unicode, contains NUL, or takes more than 1,000 bytes in UTF-8.

        Example:
            ```python
            import asyncdag


            async def approve():
                return await asyncdag.receive("approval")


            async with asyncdag.open_store("shop.db") as store, asyncdag.compile(approve, store=store) as graph:
                run = await graph.start("order-17")
                await run.send("approval", "granted")
                print(await run.result())
            ```

            ```text
            granted
            ```
        """
        refuse_in_a_run("Run.send() was called")
        name = check_text("A message's name", name)
        if (status := await self._send(name, values.dump(value, f"The message {name!r}"))) in ENDED:
            raise Error(f"The message {name!r} was not sent, as the run {self.id!r} has ended: it is {status!r}.")

    async def cancel(self) -> None:
        """Raise `CancelledError` in the function, whose clean-up may bind nodes. Await `result` to see it end.

        A blocked run is ended as it is, without running. Cancelling a run that has ended does nothing.

        This returns once the request is on disk, where it waits if no process has the run. If this method is itself
        cancelled, the request may have been stored. A second request interrupts the function's clean-up.

        Raises:
            KeyError: There is no such run.

        Example:
            ```python
            import asyncdag


            async def approve():
                return await asyncdag.receive("approval")


            async with asyncdag.open_store("shop.db") as store, asyncdag.compile(approve, store=store) as graph:
                run = await graph.start("order-17")
                await run.cancel()
                try:
                    await run.result()
                except asyncdag.Error as error:
                    print(error)
            ```

            ```text
            The run 'order-17' of approve was cancelled.
            ```
        """
        refuse_in_a_run("Run.cancel() was called")
        await self._send(None, None)

    async def delete(self) -> None:
        """Forget a run that has ended, with its outcome and its items. Its id can then be used again.

        If this method is cancelled, the run may have been deleted.

        Raises:
            Error: The run has not ended. That includes a blocked run, which `cancel` ends.
            KeyError: There is no such run.

        Example:
            ```python
            import asyncdag


            async def greet(name):
                return f"Hello, {name}"


            async with asyncdag.open_store("shop.db") as store, asyncdag.compile(greet, store=store) as graph:
                run = await graph.start("greeting-1", "Ann")
                await run.result()
                await run.delete()
                print(await (await graph.start("greeting-1", "Bob")).result())
            ```

            ```text
            Hello, Bob
            ```
        """
        refuse_in_a_run("Run.delete() was called")
        status = self._existing(await self._scheduler.committer.write(tables.delete, self._name))
        if status not in ENDED:
            raise Error(f"The run {self.id!r} is {status}, so it cannot be deleted. Cancel it, and wait for its end.")

    async def _send(self, name: str | None, value: bytes | None) -> Status:
        status = self._existing(await self._scheduler.committer.write(tables.send, (self._name, name, value)))
        self._scheduler.poke()
        return status

    def _existing(self, found: T | None) -> T:
        if found is None:
            raise KeyError(f"{self._name.graph} has no run {self.id!r}. It was never started, or has been deleted.")
        return found

    async def _ending(self) -> RunEnding:
        """Wait until the run has ended or is blocked. This runs on the scheduler's loop."""
        scheduler = self._scheduler
        while True:
            changed = scheduler.watches.watch(self.id, None)
            try:
                if not scheduler.holds(self.id):
                    found = self._existing(await scheduler.committer.read(tables.find, self._name))
                    if ending := _ending_of(found):
                        return ending
                scheduler.check_open()
                if ending := await changed:
                    return ending
            finally:
                scheduler.watches.unwatch(self.id, changed)

    async def _page(self, first: int) -> tuple[Found, list[bytes]]:
        """Wait until there are items from number `first` on, or never will be. This runs on the scheduler's loop."""
        scheduler = self._scheduler
        while True:
            changed = scheduler.watches.watch(self.id, first)
            try:
                found, items = await scheduler.committer.read(tables.items_of, (self._name, first))
                if _ending_of(found := self._existing(found)) or items:
                    return found, items
                scheduler.check_open()
                await changed
            finally:
                scheduler.watches.unwatch(self.id, changed)

    async def _items(self, position: int, endings: list[RunEnding] | None = None) -> AsyncGenerator[Any, None]:
        """Yield `None`, as `Stream` expects, and then the items. The run's ending is appended to `endings`."""
        yield None
        key = None
        while True:
            found, items = await self._scheduler.at_home(self._page(position))
            key = self._existing(found.key if key in (None, found.key) else None)  # The id may have been used again.
            for item in items:
                yield values.load(item, f"Item {position} of the run {self.id!r}")
                position += 1
            if not items and (ending := _ending_of(found)):
                if endings is not None:
                    endings.append(ending)
                self._value_of(ending)
                return

    def _value_of(self, ending: RunEnding) -> R_co:
        what = f"The outcome of the run {self.id!r}"
        if ending.status == BLOCKED:
            raise blocked(*self._name, ending.reason)
        if ending.status == CANCELLED:
            raise Error(f"The run {self.id!r} of {self._name.graph} was cancelled.")
        if ending.status == FAILED and ending.outcome is not None:
            raise values.load_exception(ending.outcome, what)
        return cast(R_co, ending.outcome and values.load(ending.outcome, what))


def _ending_of(found: Found) -> RunEnding | None:
    return RunEnding(found.status, found.outcome, found.reason) if found.status in (BLOCKED, *ENDED) else None
