"""Makes a script's classes and functions attributes of a worker's `__main__`, where plain `pickle` looks for them.

`pickle.dumps` and `torch.save` write a class as its module and its name, after checking that looking those up gives the
same class. When the script loads such a pickle, it gets its own class. To make the check pass in an actor, each worker
gets a `__main__` module whose `__getattr__` returns the classes and functions that have arrived by value.

One name can have several definitions in a worker. That happens when two scripts share a detached actor, when a notebook
runs a cell again, or when a function arrives twice, since each arrival makes a new copy. The name then resolves to the
first of these that exists:

1. the class of an instance that is being pickled, or a function in one of that instance's attributes;
2. the definition that the nearest calling function has as a global;
3. the definition that arrived last.
"""

from __future__ import annotations

import copyreg
import functools
import operator
import sys
import threading
import types
import weakref
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from multiprocessing.reduction import ForkingPickler
from typing import Any

from ..._parts import ProcessPart, parts
from . import private

_REDUCERS: dict[Any, Any] = copyreg.dispatch_table
_FORKING_REDUCERS: dict[Any, Any] = vars(ForkingPickler)["_extra_reducers"]  # `ForkingPickler` cannot unregister.
_PROTOCOL = 4
"""The protocol to pass to `__reduce_ex__`, since a `copyreg` reducer is not told which one is in use.

A reduction for protocol 4 can be written with any protocol from 2 upwards.
"""


class MainModule(ProcessPart):
    """The script's classes and functions that have arrived in this process. In a worker, they are held only weakly."""

    def __init__(self) -> None:
        self._replaced: types.ModuleType | None = None
        """The process's original `__main__`, or `None` until `install` has replaced it."""
        self.expected: dict[str, Callable[[], object]] = {}
        """In a spawned child, the inherited names that are not loaded yet.

        Each maps to a function that loads the definition, or that raises if the parent could not send it.
        """
        self.inherited: list[Any] = []
        """In a spawned child, strong references that keep the parent's definitions alive."""
        self._named: dict[str, list[weakref.ref[Any]]] = {}
        """The definitions for each qualified name. The last in each list is preferred."""
        self._has_name_clash = False
        """Whether any name has had two definitions at once. From then on, each class gets the reducers of `_hook`."""
        self._thread = _ThreadState()

    def install(self, spec: ModuleSpec) -> None:
        """Replace `__main__` with a new module. Ray's has globals, such as `parser`, that could hide a script's."""
        if self._replaced is None:
            self._replaced, module = sys.modules["__main__"], types.ModuleType("__main__")
            vars(module).update(__getattr__=self.find, __dir__=self._names, __spec__=spec)
            if hasattr(self._replaced, "__file__"):  # Libraries expect a class's module to have a `__file__`.
                module.__file__ = self._replaced.__file__
            sys.modules["__main__"] = module

    def add(self, definition: Any, *, preferred: bool = True) -> None:
        """Register a class or a function that has arrived, unless it is local to a function or not from `__main__`."""
        name = definition.__qualname__
        if self._replaced is None or definition.__module__ != "__main__" or "<" in name:
            return
        references = self._named.setdefault(name, [])
        references.insert(len(references) if preferred else 0, weakref.ref(definition, references.remove))
        if self._has_name_clash:
            _hook(definition)
        elif any(other is not definition for other in self._alive(name)):
            self._has_name_clash = True
            for other in self.definitions():
                _hook(other)

    def has(self, definition: Any) -> bool:
        """Return whether a script defines this class or function by name, here or in the process that sent it."""
        name = definition.__qualname__
        return vars(sys.modules["__main__"]).get(name) is definition or _is_among(definition, self._alive(name))

    def definitions(self) -> list[Any]:
        return [definition for name in list(self._named) for definition in self._alive(name)]

    def _names(self) -> list[str]:
        """Return the module's attributes, with the definitions that have arrived. This method is its `__dir__`."""
        arrived = [name for name in list(self._named) if "." not in name and self._alive(name)]
        return list({*vars(sys.modules["__main__"]), *arrived})

    def _alive(self, name: str) -> list[Any]:
        return [definition for each in self._named.get(name, [])[:] if (definition := each()) is not None]

    def find(self, name: str) -> Any:
        """Return the definition that `__main__.<name>` stands for. This method is the module's `__getattr__`."""
        if name in self.expected:
            self.expected[name]()
        candidates = self._alive(name)
        if not candidates:
            raise AttributeError(
                f"module '__main__' has no attribute {name!r}. An actor has only those classes and functions of a "
                "script that its own code names, or that a value has brought. Name this one in the actor's class, or "
                "move it to a module."
            )
        return candidates[0] if len(candidates) == 1 else self._choose(name, candidates)

    def _choose(self, name: str, candidates: list[Any]) -> Any:
        """Choose among several definitions of one name, by the rules in this module's docstring."""
        for wanted in reversed([one for definitions in self._thread.pickling for one in definitions]):
            outermost, *path = wanted.__qualname__.split(".")
            for candidate in candidates if outermost == name else ():
                if functools.reduce(lambda holder, part: getattr(holder, part, None), path, candidate) is wanted:
                    return candidate
        frame: types.FrameType | None = sys._getframe()
        while frame is not None:
            if _is_among(meant := frame.f_globals.get(name), candidates):
                return meant
            frame = frame.f_back
        return candidates[-1]

    def while_pickled(self, instance: object, reduction: tuple[Any, ...]) -> tuple[Any, ...]:
        """Wrap an instance's reduction, so that `find` prefers the instance's own class and functions.

        The preference lasts until the pickler drops the returned tuple.
        """
        functions = [value for value in getattr(instance, "__dict__", {}).values() if type(value) is types.FunctionType]
        held = _Reduction(reduction)
        held.stack, held.definitions = self._thread.pickling, [type(instance), *functions]
        held.stack.append(held.definitions)
        return held


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.pickling: list[list[Any]] = []
        """The class and functions of each instance that this thread is pickling, outermost instance first."""


class _Reduction(tuple[Any, ...]):
    """A reduction tuple that removes its instance's definitions from the thread's stack when it is freed.

    Pickle has no hook for when it has finished with an instance, but it drops the instance's reduction at that point.
    """

    stack: list[list[Any]]
    definitions: list[Any]

    def __del__(self) -> None:
        self.stack.remove(self.definitions)


class _WeakKey(weakref.ref[type]):
    """A dict key that matches a class but holds it weakly. A table of reducers would otherwise keep the class alive."""

    __hash__ = weakref.ref.__hash__

    def __eq__(self, other: object) -> bool:
        return other is self or other is self()


def _is_among(definition: object, candidates: list[Any]) -> bool:
    return any(definition is candidate for candidate in candidates)


def _hook(definition: Any) -> None:
    """Register reducers for a class's instances, so that `find` can tell which instance is being pickled."""
    if isinstance(definition, type) and definition not in _REDUCERS:
        key = _WeakKey(definition, _unhook)  # Use one key for both tables, because `ForkingPickler` merges them.
        _REDUCERS[key], _FORKING_REDUCERS[key] = reduce_instance, _reduce_for_multiprocessing


def _unhook(key: object) -> None:
    for table in (_REDUCERS, _FORKING_REDUCERS):
        table.pop(key, None)


def reduce_instance(instance: object) -> object:
    """Reduce an instance as usual, but make its class's name resolve to that class while the instance is pickled."""
    reduction = instance.__reduce_ex__(_PROTOCOL)
    return reduction if isinstance(reduction, str) else parts[MainModule].while_pickled(instance, reduction)


def _reduce_for_multiprocessing(instance: object) -> object:
    """Reduce an instance for `multiprocessing`, identifying its class by cloudpickle's id and not by name.

    The receiving child or parent also has all the classes of that name, so the name alone would be ambiguous.
    """
    reduction = instance.__reduce_ex__(_PROTOCOL)
    if isinstance(reduction, str):
        return reduction
    (make, arguments, *rest), cls = reduction, type(instance)
    call = tuple(_ById(cls) if part is cls else part for part in (make, *arguments))
    return parts[MainModule].while_pickled(instance, (operator.call, call, *rest))


class _ById:
    """Unpickles as the receiver's copy of a class, which is found by cloudpickle's id for that class."""

    __slots__ = ("_cls",)

    def __init__(self, cls: type) -> None:
        self._cls = cls

    def __reduce__(self) -> tuple[object, ...]:
        return _class_by_id, (self._cls.__qualname__, private.class_id(self._cls))


def _class_by_id(name: str, class_id: str) -> type:
    if name in (expected := parts[MainModule].expected):
        expected[name]()
    if (cls := private.class_with_id(class_id)) is None:
        raise AttributeError(
            f"The script's class {name} is not in this process. A child of an actor has only the classes that the "
            "actor had when the child started. Start the child later, or move the class to a module."
        )
    return cls
