"""The Ray backend's pickler, which extends Ray's cloudpickle.

It differs from cloudpickle in three main ways:

- An `ObjectRef` or an actor handle is left out of the pickle and carried beside it, so that Ray can count it.
- A class that workers cannot import is pickled separately, as a *definition*. The sender reuses that pickle until the
  class changes, and includes it in each value that refers to the class. Each definition has a *token*, by which a
  receiver recognises it and skips decoding it again.
- A definition never overwrites a class that the receiver already has. Only the parts that the sender has changed are
  applied (see `revisions.py`).

`Pickler` pickles values, and uses `_DefinitionPickler` to make definitions. `_FingerprintPickler` helps to detect
changes. The functions from `_define` onwards run in the receiver.
"""

from __future__ import annotations

import contextlib
import copyreg
import enum
import functools
import hashlib
import importlib
import pickle
import secrets
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic
from typing import Any, TypeVar, cast

import ray
import ray.cloudpickle
from ray.actor import ActorHandle
from ray.dag import DAGNode

from ..._parts import ProcessPart, parts
from ..._transport import service
from ..._wire.exceptions import set_attributes
from ..._wire.failures import text_of
from ..._wire.names import CachedFunction, has_name
from ..._wire.payloads import Buffer, BufferPayload, Payload, size_of
from ..._wire.values import SymbolicValue, ValuePickler, capture, decode, restore
from . import enums, origins, private, reducers
from .class_watch import ClassWatch
from .importable import importable
from .main_module import MainModule, reduce_instance
from .revisions import Amendments, Changes, Revisions
from .slots import slots_of

_IDLE_SECONDS = 2.0
"""A sender drops a cached definition that it has not sent for this long."""
_TOKENS_PER_CLASS = 256
"""How many tokens a process remembers for one class. Each version of the class has its own token."""
_KEPT_CLASSES, _KEPT_BYTES = 256, 16 * 1024**2
"""Limits on the received classes that a process keeps alive: their number, and the total size of their pickles."""

_arrivals: ContextVar[list[Callable[[], None]]] = ContextVar("asyncdag.arrivals")
"""Callbacks that register each class of the definition being decoded. They run once its functions are all complete."""


@dataclass(slots=True)
class _Definition:
    """A class's cached pickle, which is sent again for as long as the class does not change."""

    token: bytes
    """A digest of `payload`, by which receivers recognise the definition."""
    payload: Payload
    watches: list[ClassWatch]
    """One watch for each class in the pickle. The first is for the defined class itself."""
    used_at: float
    amendments: Amendments
    """The numeric class attributes that have changed since `payload` was made. They are sent beside it."""

    def is_current(self) -> bool:
        return all(map(ClassWatch.is_unchanged, self.watches))


class _ClassRegistry(ProcessPart):
    """This process's records of the by-value classes that it has sent or received."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.definitions: dict[type, _Definition] = {}
        """The cached definitions of the classes that were sent recently."""
        self.by_token: weakref.WeakValueDictionary[bytes, type] = weakref.WeakValueDictionary()
        """The class for each token that this process has sent or decoded. Such a definition need not be decoded."""
        self._tokens: weakref.WeakKeyDictionary[type, deque[bytes]] = weakref.WeakKeyDictionary()
        self._kept: dict[type, int] = {}
        """The most recently received classes, oldest first, each with the size of its pickle."""
        self.revisions = Revisions(_goes_by_value, _fingerprint)
        self.has_missing_module = False
        """Whether pickling has met a module that cloudpickle takes to be importable, but that workers lack."""

    def remember(self, token: bytes, cls: type) -> None:
        """Record that `token` stands for `cls`, and forget the class's oldest token if it has too many."""
        with self.lock:
            if token not in self.by_token:
                self.by_token[token] = cls
                tokens = self._tokens.setdefault(cls, deque())
                tokens.append(token)
                if len(tokens) > _TOKENS_PER_CLASS:
                    self.by_token.pop(tokens.popleft(), None)

    def keep(self, cls: type, size: int) -> None:
        """Keep a received class alive, so that its state does not depend on when the garbage collector runs."""
        self._kept.pop(cls, None)
        if size <= _KEPT_BYTES:
            self._kept[cls] = size
        while len(self._kept) > _KEPT_CLASSES or sum(self._kept.values()) > _KEPT_BYTES:
            del self._kept[next(iter(self._kept))]

    def amend(self, cls: type, definition: _Definition) -> bool:
        """Try to bring a definition up to date without pickling the class again, and return whether that worked.

        It works if the only changes are to class attributes that hold numbers, such as a counter of instances.
        """
        with self.lock:
            watch = definition.watches[0]
            numbers = watch.replaced_numbers() if self.revisions.is_own(cls) else {}
            for name, number in numbers.items():
                # Update the watch last: another thread may send the amendments as soon as the watch sees no change.
                changed_at = self.revisions.note(cls, name, number)
                definition.amendments = {**definition.amendments, name: (changed_at, number)}
                watch.accept(name, number)
        return bool(numbers) and definition.is_current()

    def forget_idle(self) -> None:
        """Drop the definitions that have not been sent lately.

        A definition's watches keep the class alive, along with everything that the class refers to.
        """
        since = monotonic() - _IDLE_SECONDS
        for cls, definition in self.definitions.copy().items():
            if definition.used_at < since:
                self.definitions.pop(cls, None)


def _goes_by_value(function: types.FunctionType) -> bool:
    return _workers_lack(function.__module__) or not private.goes_by_name(function)


def _workers_lack(module: object) -> bool:
    """Return whether workers lack the module with this name, although cloudpickle assumes that they can import it.

    Cloudpickle could be told about such a module with `register_pickle_by_value`, but that would also change how the
    user's own Ray calls are pickled.
    """
    if not isinstance(module, str) or module == "__main__" or module not in sys.modules or importable(module):
        return False
    parts[_ClassRegistry].has_missing_module = True
    return True


def _is_imported_module(module: types.ModuleType) -> bool:
    """Return whether workers can import a module whose class is a subclass of `ModuleType`.

    `torch.backends.cudnn` is one such module. Cloudpickle recognises only instances of `ModuleType` itself as modules.
    """
    return sys.modules.get(module.__name__) is module and importable(module.__name__)


class EncodedValue:
    """Wraps a payload for Ray to transport. When Ray unpickles the wrapper, the result is the payload's value."""

    def __init__(self, payload: Payload) -> None:
        self._payload = payload

    def __reduce__(self) -> tuple[object, ...]:
        return restore, (self._payload,)


class StoredValue:
    """Wraps the `ObjectRef` of a payload. Unpickling the wrapper blocks to fetch the payload, and gives its value."""

    def __init__(self, ref: ray.ObjectRef) -> None:
        self._ref = ref

    def __reduce__(self) -> tuple[object, ...]:
        return _fetch, (self._ref,)


def _fetch(ref: ray.ObjectRef) -> Any:
    return restore(ref.future().result())


def for_plain_actor(argument: object) -> object:
    """Prepare one argument for a call to a plain Ray actor.

    Ray would pickle a class or a function by name even if workers lack its module. So once any such module has been
    seen, arguments are encoded with our pickler. A top-level `ObjectRef` is left as it is, for Ray to resolve.
    """
    if parts[_ClassRegistry].has_missing_module and type(argument) is not ray.ObjectRef:
        return EncodedValue(capture(argument))
    return argument


def encode_in_place(error: Exception) -> None:
    """Make Ray pickle this one exception object with our pickler.

    The default way to unpickle an exception calls its class with `args`, which may not match the `__init__` signature.
    """
    with contextlib.suppress(Exception):
        reduction = EncodedValue(capture(error)).__reduce__()
        set_attributes(error, {"__reduce_ex__": lambda protocol: reduction})


class _BasePickler(ValuePickler, ray.cloudpickle.Pickler):  # type: ignore[misc]
    """Base class of the picklers. Subclasses implement `_reduce_class`, which handles classes that go by value."""

    # Bypass cloudpickle's dispatch table, a `ChainMap` in which every miss runs Python code. Pickle consults
    # `copyreg`'s table by itself, and `ValuePickler` consults `registered`.
    dispatch_table = pickle.Pickler.dispatch_table
    registered = ray.cloudpickle.Pickler.dispatch_table.maps[0]
    importable = staticmethod(importable)

    def __init__(self) -> None:
        super().__init__()
        self.scratch = self.globals_ref
        self.imported: origins.Aliases = {}
        """The objects that the class or function being pickled has imported.

        Any other reference to one of these objects is also sent as an import, so that the receiver gets no second copy.
        """

    def reduce_other(self, value: Any) -> object:
        kind = type(value)
        if kind is ray.ObjectRef or kind is ActorHandle:
            return self.carry(value)
        if kind is types.FunctionType or issubclass(kind, type):
            return self._reduce_definition(value)
        if self.imported and id(value) in self.imported:
            return self.imported[id(value)].__reduce__()
        if (reduce := reducers.REDUCERS.get(kind)) is not None:
            return reduce(value)
        if kind is CachedFunction and not (importable(value.__module__) and has_name(value)):
            return reducers.reduce_cached_function(value)
        if kind is types.ModuleType and _workers_lack(value.__name__):
            return private.module_by_value(value)
        if kind is not types.ModuleType and issubclass(kind, types.ModuleType) and _is_imported_module(value):
            return importlib.import_module, (value.__name__,)
        if kind is TypeVar and not reducers.can_evaluate(value, "__bound__", "__constraints__", "__default__"):
            return TypeVar, (value.__name__,)
        if kind is reducers.TypeAliasType and not (importable(value.__module__) and has_name(value)):
            return reducers.reduce_alias(value)
        if kind is TypeVar and _workers_lack(value.__module__):
            return private.type_variable_by_value(value)
        if issubclass(kind, DAGNode):
            return self.leave_gap(value, "a node of a Ray DAG")
        if copyreg.dispatch_table.get(kind) is reduce_instance and kind not in self.registered:
            # Bypass `reduce_instance`, which is meant for picklers that send a script's class by name.
            return value.__reduce_ex__(5)
        return NotImplemented

    def _reduce_definition(self, value: Any) -> object:
        """Reduce a function or a class: by name or as an import if workers can import it, and otherwise by value."""
        if type(value) is types.FunctionType and _goes_by_value(value):
            return self._reduce_function(value)
        reduction = self._reduce_with_cloudpickle(value)
        if not private.is_class_reduction(reduction):
            return reduction
        origin = origins.origin_of_extension(value)
        return origin.__reduce__() if origin else self._reduce_class(value)

    def _reduce_function(self, function: types.FunctionType) -> object:
        """Reduce a function by value, sending each of its imported variables as an `ImportOrigin`."""
        make, arguments, state, *rest = private.function_by_value(self, reducers.with_readable_annotations(function))
        aliases = origins.import_variables(function, private.function_fields(state), self.imported)
        is_named = function.__module__ == "__main__" and parts[MainModule].has(function)
        end = self._begin_aliasing(aliases) if len(aliases) > len(self.imported) else None
        if is_named or end:
            return make, arguments, (state, is_named, end), None, None, _fill_function
        return make, arguments, state, *rest

    def _begin_aliasing(self, aliases: origins.Aliases) -> _RunWhenPickled:
        """Send the objects in `aliases` as imports wherever they occur, until the returned marker is pickled.

        The caller puts the marker at the end of a function's state. So the same object is still copied if it occurs
        elsewhere in the value, for example as an argument.
        """
        before = self.imported, self._inert, self._ordinary
        self.imported, self._inert, self._ordinary = aliases, _AlwaysEmptySet(), _AlwaysEmptySet()

        def end() -> None:
            self.imported, self._inert, self._ordinary = before

        return _RunWhenPickled(end)

    def _reduce_with_cloudpickle(self, value: Any) -> Any:
        """Return cloudpickle's reduction of a class or a function. A class goes by value if workers lack its module."""
        if _workers_lack(value.__module__):
            return private.class_by_value(value)
        return ray.cloudpickle.Pickler.reducer_override(self, value)

    def _reduce_class(self, cls: type) -> object:
        """Reduce a class that workers cannot import."""
        raise NotImplementedError


class _AlwaysEmptySet(set[type]):
    """A set that ignores `add`.

    It replaces `ValuePickler`'s caches of ordinary types, whose instances would otherwise bypass `reduce_other`.
    """

    def add(self, kind: type) -> None:
        pass


@dataclass(slots=True)
class _RunWhenPickled:
    """A marker that runs `action` when the pickler reaches it. It unpickles as an empty tuple."""

    action: Callable[[], None]

    def __reduce__(self) -> tuple[object, ...]:
        self.action()
        return tuple, ()


class _FingerprintPickler(_BasePickler):
    """Pickles a value only to detect whether the value has changed later. The pickle is never loaded.

    A by-value class is represented by its `id`, because changes within a class are tracked through its own slots.
    """

    def reduce_other(self, value: Any) -> object:
        kind: Any = type(value)
        if str(kind.__module__).startswith("asyncdag.") and kind.__hash__ not in (None, object.__hash__):
            # Use the hash of the library's own objects. A pool's handle, for example, is still the same value when its
            # members change, although its pickle lists those members.
            return int, (hash(value),)
        return super().reduce_other(value)

    def _reduce_class(self, cls: type) -> object:
        return int, (id(cls),)


def _fingerprint(value: object) -> object:
    """Return a summary of a value's state. Two fingerprints of a value differ if its pickle has changed in between."""
    try:
        payload = _FingerprintPickler().encode(value, True)
    except Exception:  # If the value ever has to be sent, the error is raised then.
        return type(value).__qualname__
    return _digest(payload), [*map(id, getattr(payload, "refs", ()))]


def _digest(payload: Payload) -> bytes:
    digest = hashlib.sha256()
    for chunk in _chunks_of(payload):
        digest.update(chunk)
    return digest.digest()[:16]


def _chunks_of(payload: Payload) -> Sequence[Buffer]:
    return payload.chunks if isinstance(payload, BufferPayload) else cast(tuple[bytes], payload)


class _DefinitionPickler(_BasePickler):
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
        self.watches.append(ClassWatch(cls, _goes_by_value, _fingerprint))
        with parts[_ClassRegistry].lock:
            changes = parts[_ClassRegistry].revisions.to_send(cls)
        make, arguments, state, *_ = self._reduce_with_cloudpickle(cls)
        self._import_attributes(cls, private.class_attributes(state))
        members = None
        if issubclass(cls, enum.Enum):
            make, arguments, fields = enums.reduce(cls, state)
            members = _EnumMembers(cls, fields)
        else:
            private.keep_slots(cls, arguments, state)
        # Unpickle an enum's members first, because an attribute may be a dict whose keys hash by the members' fields.
        return _make, (cls.__qualname__, make, arguments), (members, state, changes), None, None, _fill

    def _import_attributes(self, cls: type, attributes: dict[str, object]) -> None:
        """Find the objects that a class's functions import, and send any attribute that holds one as an import too."""
        for slot in slots_of(cls, _goes_by_value):
            if type(origin := slot.read()) is origins.ImportOrigin:
                self.imported = {**self.imported, **origins.aliases_of(slot.content(), origin)}
        attributes.update({name: self.imported.get(id(value), value) for name, value in attributes.items()})


@dataclass(slots=True)
class _EnumMembers:
    """Gives an enum's members their fields, as a side effect of being unpickled."""

    cls: type
    fields: enums.Fields

    def __reduce__(self) -> tuple[object, ...]:
        return _fill_members, (self.cls, self.fields)


class Pickler(_BasePickler):
    """The pickler for users' values. It sends a class that workers cannot import as a cached definition."""

    def _reduce_definition(self, value: Any) -> object:
        definition = parts[_ClassRegistry].definitions.get(value) if isinstance(value, type) else None
        if definition is not None and (definition.is_current() or parts[_ClassRegistry].amend(value, definition)):
            definition.used_at = monotonic()
            if definition.amendments:
                return _define_amended, (definition.token, definition.payload, definition.amendments)
            return _define, (definition.token, definition.payload)
        return super()._reduce_definition(value)

    def _reduce_class(self, cls: type) -> object:
        classes, definer = parts[_ClassRegistry], _DefinitionPickler()
        classes.definitions.pop(cls, None)
        with _explain_failure(cls.__qualname__):
            payload = definer.encode(cls, True)
        # Do not cache a definition that holds Ray references, because the cache would keep them alive. Nor can a digest
        # serve as the token, because the pickle does not identify the references.
        if getattr(payload, "refs", None):
            token = secrets.token_bytes(16)
        else:
            token = _digest(payload)
            # Do not cache an actor class, which is sent only once for each actor that is started.
            if not hasattr(cls, "__asyncdag_options__"):
                classes.definitions[cls] = _Definition(token, payload, definer.watches, monotonic(), {})
                service.tickers().add(classes.forget_idle)
        classes.remember(token, cls)
        return _define, (token, payload)


@contextlib.contextmanager
def _explain_failure(name: str) -> Iterator[None]:
    """Turn an error in the block into an `UnsendableClass` that names the class and tells the user what to do."""
    try:
        yield
    except (SymbolicValue, reducers.UnsendableClass):
        raise
    except Exception as error:
        raise reducers.unsendable_class(name, f"{type(error).__name__}: {text_of(error)}") from error


def pickle_together(values: list[Any]) -> bytes:
    """Pickle classes and functions in one pickle, so that they still share their globals, for a process outside Ray."""
    payload = _DefinitionPickler().encode(values, True)
    if getattr(payload, "refs", None):
        raise pickle.PicklingError("it refers to an actor or an ObjectRef")
    return b"".join(_chunks_of(payload))


def unpickle_together(pickled: bytes) -> list[Any]:
    """Load the result of `pickle_together`."""
    # Skip the callbacks that register the classes, because this process will receive no changes to them.
    values: list[Any] = _decode_definitions((pickled,))[0]
    return values


def _decode_definitions(payload: Payload) -> tuple[Any, list[Callable[[], None]]]:
    """Decode a payload from `_DefinitionPickler`. Return its value, and the callbacks that register its classes."""
    arrivals: list[Callable[[], None]] = []
    reset = _arrivals.set(arrivals)
    try:
        return decode(payload), arrivals
    finally:
        _arrivals.reset(reset)


def _define(token: bytes, payload: Payload) -> type:
    """In a receiver, return the class for a definition. The payload is decoded only if the token is new here."""
    classes = parts[_ClassRegistry]
    with classes.lock:
        cls = classes.by_token.get(token)
        if cls is None:
            cls, arrivals = _decode_definitions(payload)
            for arrival in arrivals:
                arrival()
            if not getattr(payload, "refs", None) and not classes.revisions.is_own(cls):
                classes.keep(cls, size_of(payload))
            classes.remember(token, cls)
        return cls


def _define_amended(token: bytes, payload: Payload, amendments: Amendments) -> type:
    """Return the class for a definition, after applying the attribute changes that were sent beside the pickle."""
    with parts[_ClassRegistry].lock:
        cls = _define(token, payload)
        parts[_ClassRegistry].revisions.amend(cls, amendments)
        return cls


def _make(name: str, make: Callable[..., type], arguments: tuple[object, ...]) -> type:
    """Create the empty class that `_fill` completes. If this process has the class already, `make` returns that one."""
    # This fails if a base's `__init_subclass__` requires keyword arguments, since a class does not record those.
    with _explain_failure(name):
        cls = make(*arguments)
    if not parts[_ClassRegistry].revisions.knows(cls):
        cls.__qualname__ = name  # Cloudpickle keeps only the last part of a qualified name.
    return cls


def _fill_members(cls: type, fields: enums.Fields) -> None:
    if not parts[_ClassRegistry].revisions.knows(cls):
        fields.fill(cls)


def _fill(cls: type, contents: tuple[None, Any, Changes]) -> None:
    """Set the attributes of a class that is new here, or schedule an update if this process already has the class."""
    # Cloudpickle would overwrite an existing class's methods with copies that do not share the originals' globals.
    (_, state, changes), revisions = contents, parts[_ClassRegistry].revisions
    if revisions.knows(cls):
        _arrivals.get().append(functools.partial(revisions.update, cls, private.class_attributes(state), changes))
    else:
        with _explain_failure(cls.__qualname__):
            private.fill_class(cls, state)
        _arrivals.get().insert(0, functools.partial(revisions.record, cls, changes))
        _arrivals.get().append(functools.partial(parts[MainModule].add, cls))


def _fill_function(function: types.FunctionType, contents: tuple[object, bool, object]) -> None:
    """Set the state of an unpickled function. If the script defines it by name, add it to the worker's `__main__`."""
    state, is_named, _ = contents
    private.fill_function(function, state)
    # Do not prefer a function that arrives within a class's definition. The class is usually here already, and then
    # this copy of the function becomes garbage at once.
    if is_named:
        parts[MainModule].add(function, preferred=_arrivals.get(None) is None)


def _fill_from_ray(cls: type, attributes: dict[str, object]) -> bool:
    """Keep one of Ray's own pickles, as from `ray.put`, from overwriting a class that `Revisions` tracks.

    Return `True` if the class has been dealt with here, and `False` if cloudpickle should set the attributes as usual.
    """
    classes = parts[_ClassRegistry]
    with classes.lock:
        # If Ray brought a class to a worker first, `Revisions` takes the worker to have defined it. In that case Ray
        # has to keep the class up to date.
        if not classes.revisions.knows(cls) or (classes.revisions.is_own(cls) and private.in_worker()):
            return False
        classes.revisions.update_untimed(cls, attributes)
        return True


private.intercept_fill_class(_fill_from_ray)
