"""`Opening`, the coroutine that `compile` and `keyed` return."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, Protocol, TypeVar


class Closable(Protocol):
    async def aclose(self) -> None: ...


C = TypeVar("C", bound=Closable)


class Opening(Coroutine[Any, Any, C]):
    """Await it for the thing that is being opened, or use it with `async with`, which also closes that thing.

    It is a coroutine, so `asyncio.create_task` accepts it.
    """

    def __init__(self, coroutine: Coroutine[Any, Any, C]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, C]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exc_info: Any) -> Any:
        return self._coroutine.throw(*exc_info)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> C:
        self._opened = await self
        return self._opened

    async def __aexit__(self, *exc_info: object) -> None:
        await self._opened.aclose()


async def started(resource: C, start: Callable[[], Awaitable[object]]) -> C:
    """Return a resource once `start` has ended. Close the resource if `start` fails or is cancelled."""
    try:
        await start()
    except GeneratorExit:  # A coroutine that is being closed cannot await.
        raise
    except BaseException:
        await resource.aclose()
        raise
    return resource
