"""Pickling of exceptions, including many that plain pickle cannot handle.

Pickle rebuilds an exception as `cls(*error.args)`, which fails if the parameters of `__init__` do not match `args`. So
this module rebuilds an exception through its builtin base class, and then sets the attributes. If some attributes
cannot be pickled, `encode_partly` sends the exception without them.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

from .payloads import Payload

_HEAP_TYPE = 1 << 9

_Encode: TypeAlias = Callable[[object, bool], Payload]


class _Salvage(NamedTuple):
    """The state of a second try at encoding an exception, which leaves out the attributes that cannot be pickled."""

    encode: _Encode
    notes: list[str] | None
    """Collects a note of what each exception lost. It is `None` while a single attribute is being test-pickled."""


_salvage: ContextVar[_Salvage | None] = ContextVar("asyncdag.salvage", default=None)


def _builtin_base(cls: Any) -> Any:
    while cls.__flags__ & _HEAP_TYPE:
        cls = cls.__base__
    return cls


def reduce(error: BaseException) -> object:
    """Return the value of `__reduce__` for an exception, or `NotImplemented` to leave the exception to pickle."""
    cls = type(error)
    base = _builtin_base(cls)
    if base.__module__ != "builtins":
        return NotImplemented
    if (salvage := _salvage.get()) is not None and not _pickles(error, salvage.encode, None):
        return _reduce_partly(error, salvage)
    custom = cls.__reduce__ is not base.__reduce__ or isinstance(cls.__reduce_ex__, types.FunctionType)
    if custom or cls is base:
        return NotImplemented
    args, state = _take_apart(error)
    return create, (cls, args), state, None, None, set_attributes


def _take_apart(error: BaseException) -> tuple[tuple[object, ...], dict[str, object]]:
    """Return the arguments for an exception's builtin base, and its attributes."""
    _, args, *rest = _builtin_base(type(error)).__reduce__(error)
    if isinstance(error, BaseExceptionGroup):
        args = error.message, list(error.exceptions)
    state = {**(rest[0] if rest else {}), "args": error.args}
    if isinstance(slots := object.__getstate__(error), tuple):
        state.update(slots[1])
    return args, state


def encode_partly(error: BaseException, encode: _Encode) -> tuple[Payload, list[str]]:
    """Encode an exception, and any exceptions inside it, without the attributes that cannot be pickled.

    Return the payload, and notes that name the attributes which were left out.
    """
    notes: list[str] = []
    return _encode_under(_Salvage(encode, notes), error, encode), notes


def _encode_under(salvage: _Salvage | None, value: object, encode: _Encode) -> Payload:
    """Encode a value with `salvage` in force for every exception that the pickler meets."""
    token = _salvage.set(salvage)
    try:
        return encode(value, True)
    finally:
        _salvage.reset(token)


def _pickles(value: object, encode: _Encode, salvage: _Salvage | None) -> bool:
    """Return whether a value can be encoded."""
    try:
        _encode_under(salvage, value, encode)
    except Exception:
        return False
    return True


def _reduce_partly(error: BaseException, salvage: _Salvage) -> object:
    """Return the value of `__reduce__` for an exception that cannot be pickled whole."""
    args, state = _take_apart(error)
    if salvage.notes is None:
        # This exception is inside an attribute that is being tested. Ignore its own attributes here, as they are tested
        # when the exception is pickled for real.
        return tuple, ((type(error), *_without(state, args, [name for name in state if name != "args"])),)
    trial = _Salvage(salvage.encode, None)
    lost = [name for name, value in state.items() if name != "args" and not _pickles(value, salvage.encode, trial)]
    text = None
    with contextlib.suppress(Exception):
        text = str(error)
    if lost:
        salvage.notes.append(f"Left out of {type(error).__name__}, as they cannot be pickled: {', '.join(lost)}.")
    args, state = _without(state, args, lost)
    return create, (type(error), args), (state, text), None, None, _fill_partly


def _without(state: dict[str, Any], args: tuple[object, ...], lost: list[str]) -> tuple[Any, dict[str, object]]:
    """Return `args` and `state` with `None` in place of the values of the `lost` attributes.

    The attributes are not deleted, because the class's own methods may expect them to exist.
    """
    gone = {id(state[name]) for name in lost}
    args, kept = (tuple(None if id(arg) in gone else arg for arg in each) for each in (args, state["args"]))
    return args, {**state, **dict.fromkeys(lost), "args": kept}


def _fill_partly(error: BaseException, rest: tuple[Mapping[str, object], str | None]) -> None:
    """Restore the attributes of an exception that has lost some, and make sure that `str()` still works on it."""
    state, text = rest
    set_attributes(error, state)
    if text is None:  # `str()` failed on the original too.
        return
    try:
        str(error)
    except Exception:  # `__str__` needs a lost attribute, so switch to a subclass that returns the original text.
        cls = type(error)
        members = {"__str__": lambda self: text, "__slots__": (), "__module__": cls.__module__}
        with contextlib.suppress(Exception):
            set_attributes(error, {"__class__": type(cls.__name__, (cls,), members)})


def create(cls: type, args: tuple[Any, ...]) -> Any:
    """Create an exception by running only its builtin base class's `__new__` and `__init__`."""
    base = _builtin_base(cls)
    error = base.__new__(cls, *args)
    with contextlib.suppress(TypeError):  # The subclass never passed these to the base's `__init__` either.
        base.__init__(error, *args)
    return error


def set_attributes(target: object, state: Mapping[str, object]) -> None:
    for name, value in state.items():
        object.__setattr__(target, name, value)  # A frozen dataclass refuses `setattr`.
