"""One interface for iterating over what a streaming method returns, whether an async generator or a plain one."""

from __future__ import annotations

from collections.abc import Awaitable, Iterator
from typing import Any, Protocol, Self, cast


class Items(Protocol):
    """The part of an async generator's interface that the library uses."""

    def __aiter__(self) -> Self: ...

    def __anext__(self) -> Awaitable[Any]: ...

    def aclose(self) -> Awaitable[object]: ...


class _PlainItems:
    """Adapts a plain generator to `Items`, and runs it on the event loop.

    This is a class because an async generator would keep a reference to each item, and the item's shared memory could
    then not be handed to the reader.
    """

    __slots__ = ("_iterator",)

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return next(self._iterator)
        except StopIteration:
            raise StopAsyncIteration from None
        except StopAsyncIteration as error:  # It must not be mistaken for the end of the stream.
            raise RuntimeError("generator raised StopAsyncIteration") from error

    async def aclose(self) -> None:
        if hasattr(self._iterator, "close"):  # A decorator may have returned another iterator, such as a `map`.
            self._iterator.close()


def items_of(generator: object, name: str) -> Items:
    """Return an async iterator over what the streaming method `name` returned, or raise `TypeError`."""
    if hasattr(generator, "aclose"):
        return cast(Items, generator)
    if isinstance(generator, Iterator):
        return _PlainItems(generator)
    raise TypeError(
        f"{name} is a stream, but its decorator gave a {type(generator).__name__}. To return that as a value, make "
        "the generator a private method, and call it from a public one."
    )
