"""`make_template`, which turns an argument of `.bind`, or a graph's result, into a template.

Constants are encoded at once, so a later change to the object does not affect the graph.
"""

from __future__ import annotations

import copy
from collections import OrderedDict, defaultdict
from typing import Any

from .._errors import CompileError
from .._parts import ProcessPart, parts
from .._weak import WeakTable
from .._wire.payloads import BufferPayload, Payload, size_of
from .._wire.values import SymbolicValue, capture
from .foreign import is_node
from .placeholders import TRACE, Placeholder
from .templates import Constant, Container, Hole, Template

MAX_DEPTH = 100
"""How many containers may enclose a placeholder or a node."""
_WORTH_SHARING = 256
"""The size, in bytes, of the smallest constant that nodes share."""
_FIRST_ITEMS = 8
"""How many items of a list or tuple are checked for a placeholder before the whole is pickled."""


class _Constants(ProcessPart):
    """Lets nodes that are given the same object share one `Constant`, unless the object changed between the binds."""

    def __init__(self) -> None:
        self._latest: WeakTable[int, Constant] = WeakTable()
        """The most recent constant for each object, by the object's `id`."""

    def share(self, value: object, payload: Payload) -> Constant:
        if size_of(payload) < _WORTH_SHARING:
            return Constant(payload)
        constant = self._latest.get(id(value))
        if constant is None or _contents(constant.payload) != _contents(payload):
            constant = self._latest[id(value)] = Constant(payload)
        return constant


def _contents(payload: Payload) -> object:
    """Return a form of a payload that compares by value, which a `BufferPayload` itself does not."""
    if type(payload) is BufferPayload:
        return payload.chunks, payload.buffers, [id(ref) for ref in payload.refs]
    return payload


def make_template(value: Any, where: str, depth: int = 0) -> Template:
    """Split a value into holes for its placeholders, and constants for everything else.

    The value is pickled whole first. The pickler raises `SymbolicValue` if it meets a placeholder, and only then is the
    value taken apart. `where` names the value in error messages, as in "the arguments of Model.embed".
    """
    if is_node(value):
        return Hole(value)
    kind = type(value)
    # A pickler that meets a placeholder is thrown away, which is costly. So first look in the likeliest place.
    if not (kind in (list, tuple) and Placeholder in map(type, value[:_FIRST_ITEMS])):
        try:
            return _constant(value, where)
        except SymbolicValue:
            pass
    if depth == MAX_DEPTH:
        raise CompileError(f"A placeholder in {where} is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    empty_and_keys = None
    if kind in (dict, OrderedDict, defaultdict):
        empty = copy.copy(value)
        empty.clear()
        try:
            empty_and_keys = _constant((empty, list(value)), where).payload
        except SymbolicValue:
            raise _hidden_error("dict key", where) from None
        value = value.values()
    elif kind not in (list, tuple) and not (issubclass(kind, tuple) and hasattr(kind, "_make")):
        raise _hidden_error(kind.__name__, where)
    return Container(kind, empty_and_keys, tuple([make_template(item, where, depth + 1) for item in value]))


def _constant(value: Any, where: str) -> Constant:
    try:
        constant = parts[_Constants].share(value, capture(value))
    except SymbolicValue:
        raise
    except Exception as error:
        raise CompileError(f"A constant in {where} cannot be pickled: {error}") from error
    if (trace := TRACE.get()) is not None and trace.reprs:
        _check_no_repr(constant.payload, trace.reprs, where)
    return constant


def _check_no_repr(payload: Payload, reprs: set[str], where: str) -> None:
    """Raise if a constant contains the `repr` of a placeholder, where the user meant the `repr` of its value.

    `repr` itself cannot raise, because logs and debuggers need it.
    """
    chunks = payload.chunks if type(payload) is BufferPayload else payload if type(payload) is tuple else [payload]
    encoded = [chunk.encode(errors="replace") if isinstance(chunk, str) else chunk for chunk in chunks]
    pickled = b"".join([chunk for chunk in encoded if isinstance(chunk, bytes)])
    for text in reprs:
        if text.encode(errors="replace") in pickled:
            raise CompileError(
                f"A constant in {where} holds the text {text!r}, as repr() was given a placeholder and not its value. "
                "Build the text inside a method, or make the graph's function an async def."
            )


def _hidden_error(holder: str, where: str) -> CompileError:
    return CompileError(
        f"A placeholder is hidden inside a {holder} in {where}. Placeholders can sit only in lists, tuples and "
        "the values of dicts: pass them that way, and build the object inside a method."
    )
