"""Values that have a part for each rank of a mesh. They pass through its rank 0 without being unpickled."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterable, Sequence, Sized
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar, cast

from .._codec.payloads import Buffer, BufferPayload, Payload
from .._codec.values import Marked, Symbolic, SymbolicValue, decode, encode, is_marked
from .._graph.foreign import ForeignGraphs
from .._graph.shapes import BINDER
from .._parts import parts
from .calls import Call
from .context import CURRENT

T_co = TypeVar("T_co", covariant=True)

OUTSIDE_A_MESH = "scatter(...) can only be given to a method of a mesh. Pass the values themselves"

SPLITS: ContextVar[tuple[Split, ...]] = ContextVar("asyncdag.splits", default=())
"""In a call on rank 0: those that its arguments hold."""


class Indexed(Protocol[T_co]):
    def __getitem__(self, index: int, /) -> T_co: ...


def _is_passing_through() -> bool:
    """Return whether this is rank 0's work for its whole mesh."""
    call = CURRENT.get()
    return type(call) is Call and call.resources.actor.rank is not None and call.node.site.rank is None


# Encoded values


def _flat(payload: Payload) -> Any:
    """Return what pickles as a payload does, but with no copy of its buffers."""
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
    """An encoded value. It unpickles as that value."""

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
    return decode(value._payload) if type(value) is Share else value


class Shares:
    """The encoded value of each rank. It unpickles as the list of those values."""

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
    """As its caller has it. Being like a named tuple, it can hold a placeholder."""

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
    """As rank 0 has it. It unpickles as the value of one rank."""

    rank = 0

    def __init__(self, values: Any) -> None:
        self.values = opened(values)

    def __reduce__(self) -> tuple[object, ...]:
        return _itself, (self.values[self.rank],)


def _itself(value: object) -> object:
    return value


def _arrive(values: Any) -> Split | Scatter:
    if _is_passing_through():
        SPLITS.set((*SPLITS.get(), split := Split(values)))
        return split
    if BINDER.get() is not None:  # a fixed graph's nodes are being bound anew
        return Scatter((values,))
    raise TypeError(f"{OUTSIDE_A_MESH}.")


class RankArguments:
    """Unpickles as the `(args, kwargs)` of one rank."""

    def __init__(self, arguments: object, splits: Sequence[Split], rank: int) -> None:
        self._arguments = arguments
        self._splits = splits
        self._rank = rank

    def __reduce__(self) -> tuple[object, ...]:
        for split in self._splits:  # which are pickled next
            split.rank = self._rank
        return _itself, (self._arguments,)


def check_indexed(values: object) -> Sized:
    if not (isinstance(values, Sized) and hasattr(type(values), "__getitem__")):
        raise TypeError(f"scatter takes a sequence with a value for each rank, not {type(values).__name__}.")
    return values


def scatter(values: Indexed[T_co]) -> T_co:
    """In the arguments of a mesh's method, it stands for `values[rank]`. `values` may be a node or a graph's input."""
    if type(values) is Scatter:
        raise TypeError("scatter was given another scatter. Give it the values themselves.")
    foreign = parts.get(ForeignGraphs)
    if not (isinstance(values, Symbolic) or (foreign and foreign.is_foreign(values))):
        check_indexed(values)
    return cast(T_co, Scatter((values,)))
