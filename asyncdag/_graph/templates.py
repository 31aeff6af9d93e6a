"""Arguments and results as templates: containers of constants and of slots for values to come."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from .._codec.payloads import Payload
from .._codec.values import restore


@dataclass(frozen=True, eq=False)
class Constant:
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


def fill(template: Template, inlets: Sequence[Sequence[Any]]) -> Any:
    """Build the value that a template describes, from the parts that each inlet brought."""
    if isinstance(template, Slot):
        return inlets[template.inlet][template.part]
    if isinstance(template, Constant):
        return restore(template.payload)
    assert isinstance(template, Nest)
    items = [fill(item, inlets) for item in template.items]
    kind: Any = template.kind
    if template.shell is not None:
        mapping, keys = restore(template.shell)
        mapping.update(zip(keys, items, strict=True))
        return mapping
    return kind(items) if kind in (list, tuple) else kind._make(items)
