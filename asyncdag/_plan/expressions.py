"""Expression trees, which `bytecode.py` reconstructs from instructions, and their evaluation in a frame's namespaces.

A trace function cannot see the interpreter's value stack, so it finds the operands of a type test by evaluating their
expressions a second time. That evaluation never runs the user's code, such as a property or a `__getitem__`.
"""

from __future__ import annotations

import inspect
from collections import namedtuple
from collections.abc import Mapping
from types import MemberDescriptorType, ModuleType
from typing import Any, NamedTuple, TypeAlias

from .placeholders import Placeholder

UNKNOWN = object()
"""The value of an expression that cannot be evaluated without running it."""

_FIELDS = (MemberDescriptorType, type(namedtuple("Row", "field").field))  # type: ignore[attr-defined]
"""The descriptors that are safe to call: those of slots, and of the fields of named tuples."""
_KEYS = (str, int, bytes, bool, type(None))
"""The types of dict keys that can be hashed and compared without running the user's code."""


class Literal(NamedTuple):
    value: object


class Variable(NamedTuple):
    name: str
    is_global: bool = False


class Attribute(NamedTuple):
    owner: Expression
    name: str


class Subscript(NamedTuple):
    owner: Expression
    key: Expression


class Display(NamedTuple):
    """A tuple or a list that is written out, such as `(a, b)`."""

    items: tuple[Expression, ...]


class CallExpression(NamedTuple):
    callee: Expression
    args: tuple[Expression, ...]
    offset: int
    """The bytecode offset of the call, which identifies its result in `Namespaces.results`."""

    @property
    def name(self) -> str:
        """The name of the function or method that is called, or `""` if the callee is not a name."""
        return self.callee.name if isinstance(self.callee, Variable | Attribute) else ""


Expression: TypeAlias = Literal | Variable | Attribute | Subscript | Display | CallExpression | None
"""`None` stands for any other kind of expression."""


class Namespaces(NamedTuple):
    """The variables of one frame, in which expressions are evaluated."""

    locals: Mapping[str, object]
    globals: Mapping[str, object]
    builtins: Mapping[str, object]
    results: Mapping[int, object]
    """The values that the frame's calls were seen to return, by `CallExpression.offset`."""

    def value(self, expression: Expression) -> Any:
        """Return the value of an expression, or `UNKNOWN`."""
        if type(expression) is Variable:
            if expression.is_global:
                return self.globals.get(expression.name, self.builtins.get(expression.name, UNKNOWN))
            return self.locals.get(expression.name, UNKNOWN)
        if type(expression) is Literal:
            return expression.value
        if type(expression) is Attribute:
            return _attribute(self.value(expression.owner), expression.name)
        if type(expression) is Subscript:
            return _item(self.value(expression.owner), self.value(expression.key), UNKNOWN)
        if type(expression) is Display:
            return tuple(map(self.value, expression.items))
        return self._result(expression) if type(expression) is CallExpression else UNKNOWN

    def _result(self, call: CallExpression) -> object:
        """Return a call's recorded result. Builtins leave no record, so `dict.get` and `getattr` are emulated."""
        if call.offset in self.results:
            return self.results[call.offset]
        match call:
            case CallExpression(Attribute(owner, "get"), (key,)):
                return _item(self.value(owner), self.value(key), None)
            case CallExpression(Attribute(owner, "get"), (key, default)):
                return _item(self.value(owner), self.value(key), self.value(default))
            case CallExpression(Variable("getattr"), (owner, Literal(str(name)), *_)):
                return _attribute(self.value(owner), name)
        return UNKNOWN


def _attribute(owner: Any, name: str) -> object:
    """Look up an attribute without running a property or a `__getattr__` of the user's."""
    if type(owner) is Placeholder:
        return getattr(owner, name, UNKNOWN)
    if owner is UNKNOWN:
        return UNKNOWN
    if type(owner) is ModuleType:
        return vars(owner).get(name, UNKNOWN)
    found = inspect.getattr_static(owner, name, UNKNOWN)
    if type(found) not in _FIELDS:
        return found
    try:
        return found.__get__(owner)
    except (AttributeError, TypeError):  # The slot is empty, or the owner is the class itself.
        return UNKNOWN


def _item(owner: Any, key: Any, missing: object) -> object:
    """Look up an item of a dict, list or tuple without running an override. A key that a dict lacks gives `missing`."""
    kind = type(owner)
    if kind is Placeholder:
        return owner[UNKNOWN]  # Any selection is a placeholder too, so the key does not matter.
    if issubclass(kind, dict) and _is_plain_key(key):
        return dict.get(owner, key, missing)
    for sequence in (list, tuple):
        if issubclass(kind, sequence) and type(key) is int and -(size := sequence.__len__(owner)) <= key < size:
            return sequence.__getitem__(owner, key)
    return UNKNOWN


def _is_plain_key(key: Any) -> bool:
    return all(map(_is_plain_key, key)) if type(key) is tuple else type(key) in _KEYS
