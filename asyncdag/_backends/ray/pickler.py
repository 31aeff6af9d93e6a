"""The Ray backend's pickler, which extends Ray's cloudpickle.

It differs from cloudpickle in three main ways:

- An `ObjectRef` or an actor handle is left out of the pickle and carried beside it, so that Ray can count it.
- A class that workers cannot import is pickled separately, as a *definition*. The sender reuses that pickle until the
  class changes, and includes it in each value that refers to the class. Each definition has a *token*, by which a
  receiver recognises it and skips decoding it again.
- A definition never overwrites a class that the receiver already has. Only the parts that the sender has changed are
  applied (see `revisions.py`).

`Pickler` pickles values, and uses `_DefinitionPickler` to make definitions. `class_registry.py` caches the definitions,
and `received_classes.py` decodes them in the receiver.
"""

from __future__ import annotations

import enum
import pickle
import secrets
from dataclasses import dataclass
from time import monotonic
from typing import Any

from ..._parts import parts
from ..._transport import service
from . import enums, origins, private, reducers
from .base_pickler import BasePickler
from .class_registry import ClassRegistry, Definition
from .class_watch import ClassWatch
from .fingerprints import chunks_of, digest, fingerprint
from .importable import goes_by_value
from .locations import locations_of
from .received_classes import (
    decode_definitions,
    define,
    define_amended,
    explain_failure,
    fill_class,
    fill_members,
    make_class,
)


class _DefinitionPickler(BasePickler):
    """Makes a definition: pickles in full each class that workers cannot import, and gives it a `ClassWatch`."""

    def __init__(self) -> None:
        super().__init__()
        self.watches: list[ClassWatch] = []

    def reducer_override(self, value: Any) -> Any:
        origin = self.imported.get(id(value))
        return origin.__reduce__() if origin else super().reducer_override(value)

    def _reduce_class(self, cls: type) -> object:
        reducers.check_metaclass(cls)
        # Create the watch before reading the class, so that the next send notices any change that another thread makes
        # in between.
        self.watches.append(ClassWatch(cls, goes_by_value, fingerprint))
        with parts[ClassRegistry].lock:
            changes = parts[ClassRegistry].revisions.to_send(cls)
        make, arguments, state, *_ = self._reduce_with_cloudpickle(cls)
        self._import_attributes(cls, private.class_attributes(state))
        members = None
        if issubclass(cls, enum.Enum):
            make, arguments, fields = enums.reduce(cls, state)
            members = _EnumMembers(cls, fields)
        else:
            private.keep_slots(cls, arguments, state)
        # Unpickle an enum's members first, because an attribute may be a dict whose keys hash by the members' fields.
        return make_class, (cls.__qualname__, make, arguments), (members, state, changes), None, None, fill_class

    def _import_attributes(self, cls: type, attributes: dict[str, object]) -> None:
        """Find the objects that a class's functions import, and send any attribute that holds one as an import too."""
        for location in locations_of(cls, goes_by_value):
            if type(origin := location.read()) is origins.ImportOrigin:
                self.imported = {**self.imported, **origins.aliases_of(location.content(), origin)}
        attributes.update({name: self.imported.get(id(value), value) for name, value in attributes.items()})


@dataclass(slots=True)
class _EnumMembers:
    """Gives an enum's members their fields, as a side effect of being unpickled."""

    cls: type
    fields: enums.Fields

    def __reduce__(self) -> tuple[object, ...]:
        return fill_members, (self.cls, self.fields)


class Pickler(BasePickler):
    """The pickler for users' values. It sends a class that workers cannot import as a cached definition."""

    def _reduce_definition(self, value: Any) -> object:
        definition = parts[ClassRegistry].definitions.get(value) if isinstance(value, type) else None
        if definition is not None and (definition.is_current() or parts[ClassRegistry].amend(value, definition)):
            definition.used_at = monotonic()
            if definition.amendments:
                return define_amended, (definition.token, definition.payload, definition.amendments)
            return define, (definition.token, definition.payload)
        return super()._reduce_definition(value)

    def _reduce_class(self, cls: type) -> object:
        classes, definer = parts[ClassRegistry], _DefinitionPickler()
        classes.definitions.pop(cls, None)
        with explain_failure(cls.__qualname__):
            payload = definer.encode(cls, True)
        # Do not cache a definition that holds Ray references, because the cache would keep them alive. Nor can a digest
        # serve as the token, because the pickle does not identify the references.
        if getattr(payload, "refs", None):
            token = secrets.token_bytes(16)
        else:
            token = digest(payload)
            # Do not cache an actor class, which is sent only once for each actor that is started.
            if not hasattr(cls, "__asyncdag_options__"):
                classes.definitions[cls] = Definition(token, payload, definer.watches, monotonic(), {})
                service.tickers().add(classes.forget_idle)
        classes.remember(token, cls)
        return define, (token, payload)


def pickle_together(values: list[Any]) -> bytes:
    """Pickle classes and functions in one pickle, so that they still share their globals, for a process outside Ray."""
    payload = _DefinitionPickler().encode(values, True)
    if getattr(payload, "refs", None):
        raise pickle.PicklingError("it refers to an actor or an ObjectRef")
    return b"".join(chunks_of(payload))


def unpickle_together(pickled: bytes) -> list[Any]:
    """Load the result of `pickle_together`."""
    # Skip the callbacks that register the classes, because this process will receive no changes to them.
    values: list[Any] = decode_definitions((pickled,))[0]
    return values
