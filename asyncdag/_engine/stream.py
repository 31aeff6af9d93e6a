"""`Stream`, the async iterator that `Graph.stream`, `Graph.map` and a call of a streaming method return."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from typing import Any, Generic, Self, TypeVar

from .._runtime.streams import read_twice

T_co = TypeVar("T_co", covariant=True)


class Stream(Generic[T_co]):
    """The items of a stream, as an async iterator that is also an async context manager.

    `Graph.stream`, `Graph.map` and a direct call of a generator method each return one. The work starts on entry to
    `async with`, or when the first item is asked for. A stream can be read once, by one task at a time. If the producer
    raises, the reader gets the exception after the items that came before it.

    Leaving the `async with` block, calling `aclose`, dropping the stream, and cancelling a wait for an item each cancel
    the work behind the stream. The producer's `finally` blocks then run.

    Raises:
        RuntimeError: If the stream is iterated again after it has ended or been closed, if two tasks read it at
            once, or if an item is asked for after the stream has failed or been cancelled.

    Example:
        ```python
        import itertools

        import asyncdag


        class Numbers(asyncdag.Actor):
            async def count(self):
                for number in itertools.count():
                    yield number


        async with Numbers.remote().count() as numbers:
            async for number in numbers:
                print(number)
                if number == 2:
                    break
        ```

        ```text
        0
        1
        2
        ```
    """

    def __init__(self, generator: AsyncGenerator[Any, None], name: str) -> None:
        self._generator: Any = generator  # It yields `None` once the work has started, and then the items.
        self._name = name
        self._started = self._over = self._failed = False

    def __aiter__(self) -> Self:
        if self._over:
            raise read_twice(self._name)
        return self

    async def __anext__(self) -> T_co:
        generator = self._generator
        if generator.ag_running:
            raise RuntimeError(f"The stream of {self._name} is being read by another task.")
        if self._failed:
            raise RuntimeError(f"The stream of {self._name} has failed or been cancelled, and has no more to give.")
        try:
            if not self._started:
                self._started = True
                await generator.__anext__()
            item: T_co = await generator.__anext__()
        except BaseException as error:
            self._over, self._failed = True, not isinstance(error, StopAsyncIteration)
            raise
        return item

    async def __aenter__(self) -> Self:
        self.__aiter__()
        if not self._started:
            self._started = self._over = self._failed = True
            await self._generator.__anext__()
            self._over = self._failed = False
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Stop reading, and cancel the work behind the stream.

        This does not wait for the producer to end. Closing a stream again does nothing.

        Raises:
            RuntimeError: If another task is waiting for an item. Cancel that task instead.

        Example:
            ```python
            import asyncdag


            class Reader(asyncdag.Actor):
                async def words(self, text):
                    for word in text.split():
                        yield word


            words = Reader.remote().words("only the first word")
            print(await anext(words))
            await words.aclose()
            ```

            ```text
            only
            ```
        """
        if self._generator.ag_running:
            raise RuntimeError(f"The stream of {self._name} is being read by another task. Cancel that task instead.")
        self._over = True
        await self._generator.aclose()


def not_a_value(graph: str) -> TypeError:
    return TypeError(f"The result of {graph} is a stream. Iterate over graph.stream(...).")


def not_a_stream(graph: str) -> TypeError:
    return TypeError(f"The result of {graph} is not a stream. Use await graph.execute(...).")
