"""`scatter`, and the wrappers for values that have one part for each rank of a mesh.

All the arguments and results of a mesh pass through its rank 0, which should not have to unpickle the other ranks'
values. So these wrappers keep each rank's part as a separate payload, and use `__reduce__` to become the right object
at each stop. A `Scatter` in the caller unpickles as a `Split` on rank 0. Rank 0 pickles the `Split` once for each rank,
and on that rank it unpickles as the rank's own value.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterable, Sequence, Sized
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar, cast

from .._plan.foreign import is_node
from .._plan.shapes import BINDER
from .._runtime.context import CURRENT
from .._wire.payloads import Buffer, BufferPayload, Payload
from .._wire.values import Marked, SymbolicValue, decode, encode, is_marked
from .call import Call

T_co = TypeVar("T_co", covariant=True)

OUTSIDE_A_MESH = "scatter(...) can only be given to a method of a mesh. Pass the values themselves"

SPLITS: ContextVar[tuple[Split, ...]] = ContextVar("asyncdag.splits", default=())
"""In a call on rank 0: every `Split` that was created while the call's arguments were decoded."""


class Indexed(Protocol[T_co]):
    def __getitem__(self, index: int, /) -> T_co: ...


def _is_passing_through() -> bool:
    """Return whether the running call is rank 0 acting for the whole mesh, and not running its own rank's method."""
    call = CURRENT.get()
    return type(call) is Call and call.resources.actor.rank is not None and call.node.partition.rank is None


# Encoded values


def _flat(payload: Payload) -> Any:
    """Return a picklable form of a payload, whose buffers go out of band, uncopied. `_payload` undoes it."""
    if type(payload) is not BufferPayload:
        return payload
    return [[*map(_out_of_band, payload.chunks)], [*map(_out_of_band, payload.buffers)], payload.refs]


def _out_of_band(buffer: Buffer) -> pickle.PickleBuffer:
    # A read-only buffer would arrive read-only.
    return pickle.PickleBuffer(bytearray(buffer) if memoryview(buffer).readonly else buffer)


def _payload(flat: Any) -> Payload:
    return BufferPayload(*flat) if type(flat) is list else cast(Payload, flat)


def _decode(flat: Any) -> Any:
    return decode(_payload(flat))


class Share:
    """Wraps a payload, and unpickles as the payload's value. So a value can be forwarded without being decoded.

    Selecting an item or an attribute from a `Share` decodes the value.
    """

    __slots__ = ("_payload",)

    def __init__(self, payload: Payload) -> None:
        self._payload = payload

    def __reduce__(self) -> tuple[object, ...]:
        return _decode, (_flat(self._payload),)

    def __getitem__(self, key: Any) -> Any:
        return opened(self)[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(opened(self), name)


def opened(value: object) -> Any:
    """Return the decoded value of a `Share`, or any other value unchanged."""
    return decode(value._payload) if type(value) is Share else value


class Shares:
    """A payload for each rank. It unpickles as the list of their values, except that rank 0 keeps them encoded."""

    __slots__ = ("_payloads",)

    def __init__(self, payloads: list[Payload]) -> None:
        self._payloads = payloads

    def __reduce__(self) -> tuple[object, ...]:
        return _shares, ([*map(_flat, self._payloads)],)

    def __len__(self) -> int:
        return len(self._payloads)

    def __getitem__(self, key: int | slice) -> Share | Shares:
        return Shares(self._payloads[key]) if isinstance(key, slice) else Share(self._payloads[key])


def _shares(flats: list[Any]) -> Shares | list[Any]:
    return Shares([*map(_payload, flats)]) if _is_passing_through() else [*map(_decode, flats)]


# Scattering


class Scatter(tuple[Any], Marked):
    """What `scatter` returns: a 1-tuple of the values.

    It has `_make`, as a named tuple does, so that `.bind` looks inside it for placeholders and can rebuild it.
    """

    __slots__ = ()

    @staticmethod
    def _make(fields: Iterable[Any]) -> object:
        return _arrive(*fields)

    def __repr__(self) -> str:
        return f"scatter({self[0]!r})"

    def __reduce__(self) -> tuple[object, ...]:
        (values,) = self
        if type(values) in (list, tuple):
            with contextlib.suppress(SymbolicValue):
                if not any(map(is_marked, payloads := [encode(value) for value in values])):
                    return _arrive, (Shares(payloads),)
        return _arrive, (values,)


class Split:
    """A `Scatter` that has arrived on rank 0. When pickled again, it unpickles as `values[rank]`."""

    rank = 0

    def __init__(self, values: Any) -> None:
        self.values = opened(values)

    def __reduce__(self) -> tuple[object, ...]:
        return _itself, (self.values[self.rank],)


def _itself(value: object) -> object:
    return value


def _arrive(values: Any) -> Split | Scatter:
    """Rebuild a `Scatter` where it has been sent. Raise `TypeError` if it was sent to something other than a mesh."""
    if _is_passing_through():
        SPLITS.set((*SPLITS.get(), split := Split(values)))
        return split
    if BINDER.get() is not None:  # A fixed graph's nodes are being bound again, inside an awaiting function.
        return Scatter((values,))
    raise TypeError(f"{OUTSIDE_A_MESH}.")


class RankArguments:
    """Wraps a mesh call's arguments, and unpickles as them with each `Split` replaced by one rank's value."""

    def __init__(self, arguments: object, splits: Sequence[Split], rank: int) -> None:
        self._arguments = arguments
        self._splits = splits
        self._rank = rank

    def __reduce__(self) -> tuple[object, ...]:
        for split in self._splits:  # The splits are pickled next, as part of the arguments.
            split.rank = self._rank
        return _itself, (self._arguments,)


def check_indexed(values: object) -> Sized:
    """Return `values`, or raise `TypeError` if it has no length or cannot be indexed."""
    if not (isinstance(values, Sized) and hasattr(type(values), "__getitem__")):
        raise TypeError(f"scatter takes a sequence with a value for each rank, not {type(values).__name__}.")
    return values


def scatter(values: Indexed[T_co]) -> T_co:
    """Give each rank of a mesh its own value for an argument: rank `i` gets `values[i]`.

    Use it in a call or a `.bind` of a mesh's method, at any depth of the arguments. Every rank gets a copy of the
    arguments that are not scattered.

    If there is not exactly one value for each rank, the call raises `ValueError` and no rank starts. It is also an
    error to pass the result of `scatter` to anything but a mesh's method.

    Args:
        values: A sequence with one value for each rank. In a graph, it may also be a node or one of the graph's inputs.
            If it is a node of a mesh, each rank's result goes to the same rank of the reader without passing through
            the caller, and only that rank unpickles it.

    Returns:
        A marker to pass as the argument. To a type checker, it has the type of one value.

    Raises:
        TypeError: `values` has no length or cannot be indexed, or is itself the result of `scatter`.

    Example:
        ```python
        import asyncdag


        class Shard(asyncdag.Actor):
            def total(self, numbers, scale):
                return scale * sum(numbers)


        async with asyncdag.mesh(Shard, 2).remote() as shards:
            print(await shards.total(asyncdag.scatter([[1, 2], [3, 4]]), scale=10))
        ```

        ```text
        [30, 70]
        ```
    """
    if type(values) is Scatter:
        raise TypeError("scatter was given another scatter. Give it the values themselves.")
    if not is_node(values):
        check_indexed(values)
    return cast(T_co, Scatter((values,)))
