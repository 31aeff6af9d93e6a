"""What `stream`, `map` and a streaming method give to their caller."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from typing import Any, Generic, Self, TypeVar

from ..._actor.streams import read_twice

T_co = TypeVar("T_co", covariant=True)


class Stream(Generic[T_co]):
    """An async iterator that is also an async context manager. It starts on entry, or at the first item asked for.

    Leaving the block, `aclose`, dropping it, and cancelling a wait for an item all cancel the work behind it.
    """

    def __init__(self, generator: AsyncGenerator[Any, None], name: str) -> None:
        self._generator: Any = generator  # it yields once when it has started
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
        """Read no more, and cancel the work behind the stream without waiting for that."""
        if self._generator.ag_running:
            raise RuntimeError(f"The stream of {self._name} is being read by another task. Cancel that task instead.")
        self._over = True
        await self._generator.aclose()


def not_a_value(graph: str) -> TypeError:
    return TypeError(f"The result of {graph} is a stream. Iterate over graph.stream(...).")


def not_a_stream(graph: str) -> TypeError:
    return TypeError(f"The result of {graph} is not a stream. Use await graph.execute(...).")
