"""`ForeignNodes`, which converts the nodes that Ray's own `.bind` makes in a function that awaits."""

from __future__ import annotations

import weakref
from typing import Any

from ..._parts import parts
from ..._plan.foreign import ForeignGraphs
from ..._plan.placeholders import Binding, Placeholder, source_and_path
from ..._plan.shapes import Binder, MethodUse
from ..._plan.templates import Hole, InletPart, Template, fill, substitute


class ForeignNodes:
    """Binds each of Ray's nodes once for one binder, however often the function uses the node."""

    __slots__ = ("_adopted",)

    def __init__(self) -> None:
        self._adopted: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()

    def adopt(self, binder: Binder, foreign: object) -> Any:
        """Return the binder's node for one of Ray's nodes, or a list if that node only gathers values."""
        if foreign not in self._adopted:
            self._adopted[foreign] = _bind(binder, foreign)
        return self._adopted[foreign]


def _bind(binder: Binder, foreign: object) -> Any:
    adopted = parts[ForeignGraphs].adopt(foreign, None, binder.adopt)
    if isinstance(adopted, Placeholder) and isinstance(binding := source_and_path(adopted)[0], Binding):
        callee = binding.callee
        args = tuple(map(_value_of, binding.args))
        kwargs = {name: _value_of(template) for name, template in binding.kwargs.items()}
        return binder.bind(MethodUse(repr(callee), callee, binding.name), args, kwargs, ())
    return adopted


def _value_of(template: Template) -> Any:
    """Rebuild the argument that a template was made from, with its nodes back in their places."""
    nodes: list[Any] = []

    def part_for(hole: Hole) -> InletPart:
        nodes.append(hole.node)
        return InletPart(0, len(nodes) - 1)

    return fill(substitute(template, part_for), [nodes])
