"""Arguments and results as templates: containers of constants and of slots for values to come."""

from __future__ import annotations

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._errors import CompileError
from .._interfaces import Codec, Payload, Symbolic, SymbolicValue, current_backend

MAX_DEPTH = 100


class Constant(NamedTuple):
    payload: Payload


class Hole(NamedTuple):
    """A placeholder, or a foreign node, that planning has yet to turn into a slot."""

    node: Any


class Slot(NamedTuple):
    inlet: int
    part: int


class Nest(NamedTuple):
    kind: type
    shell: Payload
    """For a mapping: an empty one like it, and its keys."""
    items: tuple[Template, ...]


Template: TypeAlias = Constant | Hole | Slot | Nest


def capture(value: Any, codec: Codec, where: str, depth: int = 0) -> Template:
    """Split a value into its placeholders and the constants around them, which are captured now."""
    if isinstance(value, Symbolic) or current_backend().is_foreign(value):
        return Hole(value)
    try:
        return _constant(value, codec, where)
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
            shell = _constant((empty, list(value)), codec, where).payload
        except SymbolicValue:
            raise _hidden("dict key", where) from None
        value = value.values()
    elif kind not in (list, tuple) and not (issubclass(kind, tuple) and hasattr(kind, "_make")):
        raise _hidden(kind.__name__, where)
    return Nest(kind, shell, tuple([capture(item, codec, where, depth + 1) for item in value]))


def _constant(value: Any, codec: Codec, where: str) -> Constant:
    try:
        return Constant(codec.capture(value))
    except SymbolicValue:
        raise
    except Exception as error:
        raise CompileError(f"A constant in {where} cannot be pickled: {error}") from error


def _hidden(holder: str, where: str) -> CompileError:
    return CompileError(
        f"A placeholder is hidden inside a {holder} in {where}. Placeholders can sit only in lists, tuples and "
        "the values of dicts: pass them that way, and build the object inside a method."
    )


def holes(template: Template) -> Iterator[Hole]:
    if isinstance(template, Hole):
        yield template
    elif isinstance(template, Nest):
        for item in template.items:
            yield from holes(item)


def substitute(template: Template, replace: Callable[[Hole], Template]) -> Template:
    if isinstance(template, Hole):
        return replace(template)
    if isinstance(template, Nest):
        return template._replace(items=tuple([substitute(item, replace) for item in template.items]))
    return template


def fill(template: Template, inlets: Sequence[Sequence[Any]], restore: Callable[[Payload], Any]) -> Any:
    """Build the value that a template describes, from the parts that each inlet brought."""
    if isinstance(template, Slot):
        return inlets[template.inlet][template.part]
    if isinstance(template, Constant):
        return restore(template.payload)
    assert isinstance(template, Nest)
    items = [fill(item, inlets, restore) for item in template.items]
    kind: Any = template.kind
    if template.shell is not None:
        mapping, keys = restore(template.shell)
        mapping.update(zip(keys, items, strict=True))
        return mapping
    return kind(items) if kind in (list, tuple) else kind._make(items)
