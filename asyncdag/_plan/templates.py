"""Templates, which describe how to build a node's argument or a graph's result.

A template is a tree. Its inner nodes are `Container`s, and its leaves are `Constant`s and references to values that do
not exist yet. Such a reference is a `Hole` until the planner has given it an edge, and an `InletPart` afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from .._wire.payloads import Payload
from .._wire.values import restore


@dataclass(frozen=True, eq=False)
class Constant:
    """A value with no placeholder in it, encoded when it was bound. Each `fill` decodes a fresh copy."""

    payload: Payload


class Hole(NamedTuple):
    """The position of a value that is still to come. The planner replaces each hole with an `InletPart`."""

    node: Any
    """A placeholder, or a node of Ray's that tracing has yet to replace with a placeholder."""


class InletPart(NamedTuple):
    """A value that arrives along an edge: one of the parts that one of the reader's inlets brings."""

    inlet: int
    """An index into `Node.inlets`, or into `Plan.outputs` in the template of a graph's result."""
    part: int
    """An index into that edge's `Edge.parts`."""


class Container(NamedTuple):
    """A list, tuple, named tuple or dict that has a placeholder somewhere inside."""

    kind: type
    empty_and_keys: Payload
    """For a dict, the payload of a pair: an empty dict of the same kind, and the keys. Otherwise `None`."""
    items: tuple[Template, ...]
    """A template for each item, or for each value of a dict."""


Template: TypeAlias = Constant | Hole | InletPart | Container


def holes(template: Template) -> Iterator[Hole]:
    """Yield the holes of a template, at any depth, from left to right."""
    if isinstance(template, Hole):
        yield template
    elif isinstance(template, Container):
        for item in template.items:
            yield from holes(item)


def substitute(template: Template, replace: Callable[[Hole], Template]) -> Template:
    """Return a template in which each hole has been replaced with `replace(hole)`."""
    if isinstance(template, Hole):
        return replace(template)
    if isinstance(template, Container):
        return template._replace(items=tuple([substitute(item, replace) for item in template.items]))
    return template


def fill(template: Template, inlets: Sequence[Sequence[Any]]) -> Any:
    """Build the value that a template without holes describes. `inlets` has the decoded parts of each inlet."""
    if isinstance(template, InletPart):
        return inlets[template.inlet][template.part]
    if isinstance(template, Constant):
        return restore(template.payload)
    assert isinstance(template, Container)
    items = [fill(item, inlets) for item in template.items]
    kind: Any = template.kind
    if template.empty_and_keys is not None:
        mapping, keys = restore(template.empty_and_keys)
        mapping.update(zip(keys, items, strict=True))
        return mapping
    return kind(items) if kind in (list, tuple) else kind._make(items)
