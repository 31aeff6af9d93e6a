"""How users' values and exceptions are stored: as plain pickles, in which classes and functions are only named.

Stored pickles name `new_exception`, `fill_exception`, `library_class` and `state_owner`, so those must never move.
"""

from __future__ import annotations

import importlib
import io
import pickle
import traceback
from collections.abc import Mapping
from contextvars import ContextVar
from types import FunctionType
from typing import Any, cast

from .._errors import BindError, Error, RemoteTraceback, ScopeClosedError
from .._wire import exceptions
from .._wire.failures import text_of
from .._wire.references import belongs_to_a_process

MAX_BYTES = 64 << 20
_MIXED_ERRORS = {"BindError": BindError, "ScopeClosedError": ScopeClosedError}
"""The private exceptions that users catch by a builtin base class too. The keys are stored, and must never change."""
_FROM_A_SCRIPT = (
    " That name was defined in a script, and is looked for in whichever script is running. Define stored classes and "
    "functions in a module that you import."
)
_PROTOCOL = 5
_ATOMS = frozenset([type(None), bool, int, float, str, bytes])
_DEFINITIONS = (type, FunctionType)

STATE_OWNER: ContextVar[object] = ContextVar("asyncdag.state_owner")
"""The keyed actor whose state is being loaded."""


class Unreadable(Error):
    """Something that is stored does not fit this process's code: a value does not load, or a run is blocked."""


def new_exception(kind: type, args: tuple[Any, ...]) -> Any:
    return exceptions.create(kind, args)


def fill_exception(error: BaseException, state: Mapping[str, object]) -> None:
    exceptions.set_attributes(error, state)


def library_class(name: str) -> Any:
    return _MIXED_ERRORS.get(name) or getattr(importlib.import_module("asyncdag"), name)


def state_owner() -> object:
    return STATE_OWNER.get()


class _Pickler(pickle.Pickler):
    owner: object = None
    definitions: list[Any] | None = None

    def reducer_override(self, value: Any) -> Any:
        if value is self.owner:
            return state_owner, ()
        kind = type(value)
        if belongs_to_a_process(kind):
            raise pickle.PicklingError(f"{value!r} belongs to a process, and would mean nothing after a restart")
        if kind is type and value.__module__.startswith("asyncdag."):
            # The library's private names may change, so store the nearest public class, by its public name.
            public = [*importlib.import_module("asyncdag").__all__, *_MIXED_ERRORS]
            name = next((base.__name__ for base in value.__mro__ if base.__name__ in public), None)
            if name is None:
                raise pickle.PicklingError(f"{value.__name__} is private to asyncdag")
            return library_class, (name,)
        if isinstance(value, BaseException) and isinstance(reduction := exceptions.reduce(value), tuple):
            return new_exception, reduction[1], reduction[2], None, None, fill_exception
        if self.definitions is not None and issubclass(kind, _DEFINITIONS):
            self.definitions.append(value)
        return NotImplemented


def dump(value: object, what: str, owner: object = None, definitions: list[Any] | None = None) -> bytes:
    """Return a value's stored form. If it has none, raise an `Error` that starts with `what`.

    If the value is the state of an `owner`, any reference back to that object loads as the `STATE_OWNER`. The
    classes and functions that the stored form names are appended to `definitions`.
    """
    if type(value) in _ATOMS:
        data = pickle.dumps(value, _PROTOCOL)
    else:
        pickler = _Pickler(file := io.BytesIO(), _PROTOCOL)
        pickler.owner, pickler.definitions = owner, definitions
        try:
            pickler.dump(value)
        except Exception as error:
            raise Error(
                f"{what} cannot be stored: {text_of(error)}. Use plain data, or classes and functions that are "
                "defined at the top level of a module."
            ) from None
        data = file.getvalue()
    if len(data) > MAX_BYTES:
        raise Error(
            f"{what} cannot be stored: it takes {len(data):,} bytes, and the limit is 64 MiB. "
            "Put it in a file or an object store, and pass its name."
        )
    return data


def load(data: bytes, what: str) -> Any:
    """Return a new copy of a stored value, or raise an `Unreadable` that starts with `what`."""
    try:
        return pickle.loads(data)
    except Exception as error:
        hint = _FROM_A_SCRIPT if "__main__'" in text_of(error) else ""
        raise Unreadable(f"{what} no longer loads ({summary_of(error)}).{hint}") from None


def summary_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {text_of(error)}"


def dump_exception(error: BaseException, where: str) -> bytes:
    """Return the stored form of an exception and its traceback. An `Error` stands in for one that cannot be stored."""
    text = "".join(traceback.format_exception(error)).rstrip()[-100_000:]
    what = f"{where} raised {summary_of(error)[:1000]}, which"
    if not isinstance(error, Exception) or isinstance(error, StopIteration | StopAsyncIteration):
        error = Error(f"{what} cannot be raised in its caller.")
    try:
        load(data := dump((error, text), what), what)
    except Error as flaw:
        return dump((Error(*flaw.args), text), what)
    return data


def load_exception(data: bytes, what: str) -> Exception:
    """Return a new copy of a stored exception, with the text of its traceback as its cause."""
    error, text = cast(tuple[Exception, str], load(data, what))
    exceptions.set_attributes(error, {"__cause__": RemoteTraceback(f"\n{text}")})
    return error
