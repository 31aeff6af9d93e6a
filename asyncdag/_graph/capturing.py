"""Capturing the arguments of a `.bind`, or a graph's result, as a template."""

from __future__ import annotations

import copy
from collections import OrderedDict, defaultdict
from typing import Any

from .._codec.payloads import BufferPayload, Payload, size_of
from .._codec.values import Symbolic, SymbolicValue, capture
from .._errors import CompileError
from .._parts import ProcessPart, parts
from .._weak import WeakTable
from .foreign import ForeignGraphs
from .templates import Constant, Hole, Nest, Template

MAX_DEPTH = 100
_WORTH_SHARING = 256


class _Constants(ProcessPart):
    """Lets the nodes that are given one object share one captured copy of it, unless it has changed in between."""

    def __init__(self) -> None:
        self._latest: WeakTable[int, Constant] = WeakTable()

    def share(self, value: object, payload: Payload) -> Constant:
        if size_of(payload) < _WORTH_SHARING:
            return Constant(payload)
        constant = self._latest.get(id(value))
        if constant is None or _contents(constant.payload) != _contents(payload):
            constant = self._latest[id(value)] = Constant(payload)
        return constant


def _contents(payload: Payload) -> object:
    if type(payload) is BufferPayload:
        return payload.chunks, payload.buffers, [id(ref) for ref in payload.refs]
    return payload


def make_template(value: Any, where: str, depth: int = 0) -> Template:
    """Split a value into its placeholders and the constants around them, which are captured now."""
    if isinstance(value, Symbolic) or parts[ForeignGraphs].is_foreign(value):
        return Hole(value)
    try:
        return _constant(value, where)
    except SymbolicValue:
        pass
    if depth == MAX_DEPTH:
        raise CompileError(f"A placeholder in {where} is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    kind = type(value)
    shell = None
    if kind in (dict, OrderedDict, defaultdict):
        empty = copy.copy(value)
        empty.clear()
        try:
            shell = _constant((empty, list(value)), where).payload
        except SymbolicValue:
            raise _hidden("dict key", where) from None
        value = value.values()
    elif kind not in (list, tuple) and not (issubclass(kind, tuple) and hasattr(kind, "_make")):
        raise _hidden(kind.__name__, where)
    return Nest(kind, shell, tuple([make_template(item, where, depth + 1) for item in value]))


def _constant(value: Any, where: str) -> Constant:
    try:
        return parts[_Constants].share(value, capture(value))
    except SymbolicValue:
        raise
    except Exception as error:
        raise CompileError(f"A constant in {where} cannot be pickled: {error}") from error


def _hidden(holder: str, where: str) -> CompileError:
    return CompileError(
        f"A placeholder is hidden inside a {holder} in {where}. Placeholders can sit only in lists, tuples and "
        "the values of dicts: pass them that way, and build the object inside a method."
    )
