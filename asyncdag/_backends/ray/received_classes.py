"""Turns a definition back into a class, in the process that receives the definition.

The pickles that `pickler.py` makes refer to these functions by name, and unpickling calls them. Importing this module
also installs a hook that keeps Ray's own pickles from overwriting the classes.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from ..._parts import parts
from ..._wire.failures import text_of
from ..._wire.payloads import Payload, size_of
from ..._wire.values import SymbolicValue, decode
from . import enums, private, reducers
from .base_pickler import ARRIVALS
from .class_registry import ClassRegistry
from .main_module import MainModule
from .revisions import Amendments, Changes


@contextlib.contextmanager
def explain_failure(name: str) -> Iterator[None]:
    """Turn an error in the block into an `UnsendableClass` that names the class and tells the user what to do."""
    try:
        yield
    except (SymbolicValue, reducers.UnsendableClass):
        raise
    except Exception as error:
        raise reducers.unsendable_class(name, f"{type(error).__name__}: {text_of(error)}") from error


def decode_definitions(payload: Payload) -> tuple[Any, list[Callable[[], None]]]:
    """Decode a payload from `_DefinitionPickler`. Return its value, and the callbacks that register its classes."""
    arrivals: list[Callable[[], None]] = []
    reset = ARRIVALS.set(arrivals)
    try:
        return decode(payload), arrivals
    finally:
        ARRIVALS.reset(reset)


def define(token: bytes, payload: Payload) -> type:
    """In a receiver, return the class for a definition. The payload is decoded only if the token is new here."""
    classes = parts[ClassRegistry]
    with classes.lock:
        cls = classes.by_token.get(token)
        if cls is None:
            cls, arrivals = decode_definitions(payload)
            for arrival in arrivals:
                arrival()
            if not getattr(payload, "refs", None) and not classes.revisions.is_own(cls):
                classes.keep(cls, size_of(payload))
            classes.remember(token, cls)
        return cls


def define_amended(token: bytes, payload: Payload, amendments: Amendments) -> type:
    """Return the class for a definition, after applying the attribute changes that were sent beside the pickle."""
    with parts[ClassRegistry].lock:
        cls = define(token, payload)
        parts[ClassRegistry].revisions.amend(cls, amendments)
        return cls


def make_class(name: str, make: Callable[..., type], arguments: tuple[object, ...]) -> type:
    """Create an empty class for `fill_class`. If this process has the class already, `make` returns that one."""
    # This fails if a base's `__init_subclass__` requires keyword arguments, since a class does not record those.
    with explain_failure(name):
        cls = make(*arguments)
    if not parts[ClassRegistry].revisions.knows(cls):
        cls.__qualname__ = name  # Cloudpickle keeps only the last part of a qualified name.
    return cls


def fill_members(cls: type, fields: enums.Fields) -> None:
    if not parts[ClassRegistry].revisions.knows(cls):
        fields.fill(cls)


def fill_class(cls: type, contents: tuple[None, Any, Changes]) -> None:
    """Set the attributes of a class that is new here, or schedule an update if this process already has the class."""
    # Cloudpickle would overwrite an existing class's methods with copies that do not share the originals' globals.
    (_, state, changes), revisions = contents, parts[ClassRegistry].revisions
    if revisions.knows(cls):
        ARRIVALS.get().append(functools.partial(revisions.update, cls, private.class_attributes(state), changes))
    else:
        with explain_failure(cls.__qualname__):
            private.fill_class(cls, state)
        ARRIVALS.get().insert(0, functools.partial(revisions.record, cls, changes))
        ARRIVALS.get().append(functools.partial(parts[MainModule].add, cls))


def _fill_from_ray(cls: type, attributes: dict[str, object]) -> bool:
    """Keep one of Ray's own pickles, as from `ray.put`, from overwriting a class that `Revisions` tracks.

    Return `True` if the class has been dealt with here, and `False` if cloudpickle should set the attributes as usual.
    """
    classes = parts[ClassRegistry]
    with classes.lock:
        # If Ray brought a class to a worker first, `Revisions` takes the worker to have defined it. In that case Ray
        # has to keep the class up to date.
        if not classes.revisions.knows(cls) or (classes.revisions.is_own(cls) and private.in_worker()):
            return False
        classes.revisions.update_untimed(cls, attributes)
        return True


private.intercept_fill_class(_fill_from_ray)
