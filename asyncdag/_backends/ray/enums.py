"""Pickles an enum class by value, without losing its members' fields.

Cloudpickle recreates each member from its value alone. That loses the fields that `__init__` or `__new__` set, and it
fails if a base's `__new__` needs more arguments. This module copies a member as pickle copies any other object: it
creates a blank member without running the enum's own code, and then sets the member's fields.
"""

from __future__ import annotations

import enum
import types
from typing import Any, NamedTuple

from . import private

_MANAGED_BY_ENUM = ("_value_", "_name_", "__objclass__", "_sort_order_", "_inverted_")
"""The attributes of a member that the `enum` module manages, and that therefore do not count as fields."""
_FILLED_BY_INIT = (list, dict, set)
"""The builtin bases whose contents are set by `__init__`, and not by `__new__`."""


class _Blank(NamedTuple):
    """The data needed to create a member, apart from its fields."""

    name: str
    value: object
    base: Any
    """The builtin class whose `__new__` creates the member: `int` for an `IntEnum`, and `object` for a plain enum."""
    arguments: tuple[object, ...]


class Fields(NamedTuple):
    """The rest of the members' state. It may refer to the members, so it is unpickled after they have been created."""

    by_member: dict[str, dict[str, object]]
    lookups: list[tuple[object, str]]
    """Any extra values by which the enum finds its members, each with the name of its member."""

    def fill(self, cls: Any) -> None:
        for name, fields in self.by_member.items():
            for field, value in fields.items():
                object.__setattr__(cls[name], field, value)  # A frozen dataclass refuses `setattr`.
        for value, name in self.lookups:
            cls._value2member_map_.setdefault(value, cls[name])


def reduce(cls: type[enum.Enum], state: Any) -> tuple[Any, tuple[object, ...], Fields]:
    """Return a function that creates the enum, that function's arguments, and the members' fields.

    `state` is the state in cloudpickle's reduction of the class. This function removes the members from it.
    """
    members = cls.__members__
    for name in members:  # Cloudpickle mistakes aliases and multi-bit flags for ordinary attributes.
        private.class_attributes(state).pop(name, None)
    blanks = [_blank(name, member) for name, member in members.items()]
    fields = {name: _fields_of(member) for name, member in members.items() if member._name_ == name}
    found = cls._value2member_map_.copy().items()
    lookups = [(value, one._name_) for value, one in found if one._name_ in members and value is not one._value_]
    identity = cls.__bases__, cls.__name__, cls.__qualname__, cls.__module__, private.class_id(cls)
    return _make, (identity, blanks), Fields({name: each for name, each in fields.items() if each}, lookups)


def _blank(name: str, member: enum.Enum) -> _Blank:
    kinds = type(member).__mro__
    base: Any = next(kind for kind in kinds if getattr(vars(kind).get("__new__"), "__self__", None) is kind)
    arguments: Any
    if base is object:
        arguments = ()
    elif base in _FILLED_BY_INIT:
        arguments = (base.copy(member),)
    elif hasattr(base, "__getnewargs__"):
        arguments = base.__getnewargs__(member)
    else:
        arguments = base.__reduce__(member)[1]
    return _Blank(name, member._value_, base, arguments)


def _fields_of(member: enum.Enum) -> dict[str, object]:
    fields = {name: value for name, value in vars(member).items() if name not in _MANAGED_BY_ENUM}
    for kind in type(member).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(slot) is types.MemberDescriptorType and hasattr(member, name):
                fields[name] = getattr(member, name)
    return fields


def _make(identity: tuple[tuple[type, ...], str, str, str, str], blanks: list[_Blank]) -> type:
    """Create an enum with blank members. A temporary `__new__` and `__init__` keep the enum's own from running."""
    pending = iter(blanks)

    def new(cls: type, *_: object) -> object:
        _name, value, base, arguments = next(pending)
        member = base.__new__(cls, *arguments)
        if base in _FILLED_BY_INIT:
            base.__init__(member, *arguments)
        object.__setattr__(member, "_value_", value)
        return member

    def init(self: object, *_: object) -> None:
        pass

    members = {blank.name: position for position, blank in enumerate(blanks)}
    cls = private.make_enum(*identity, {"__new__": new, "__init__": init, **members})
    for name, value in list(vars(cls).items()):
        if value is new or value is init:
            delattr(cls, name)
    return cls
