"""Decides whether replaying a call is sure to change a remote object exactly as the original call did.

If so, the journal records the call. If there is any *doubt*, the journal records the object's whole new state instead,
which is always correct but costs more.

The argument is by induction. Suppose that the object and the call's arguments hold only values of known types. The call
can reach only the code that its method names, and the members of the known types that the reached code names. Suppose
that all of this code is either the user's, which is analysed in the same way, or in a library that is known to be
deterministic. Then the new state depends only on the old state and the arguments, and again holds only known types.
Sets are the exception, because their order differs between processes: if a set may be present, the code must not
iterate over anything that could be a set.

Attributes are matched by name, whatever object they are read from. So the analysis can err only towards doubt.

Even a copy of the whole state is not enough if the code depends on its process: on addresses, on the seed of `hash`, or
on a global random generator that the code has seeded. The hash seed is watched like a variable (see `variables`). The
other two are *flaws*, which are reasons why an object cannot be rebuilt at all.
"""

from __future__ import annotations

import builtins
import enum
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Set
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from .bytecode import CodeFacts, facts_of
from .contents import (
    ATOMS,
    CONTAINERS,
    ROUTINES,
    Contents,
    UserCode,
    contents_of,
    is_deterministic,
    is_sealed,
    is_simple,
    package_of,
)
from .guards import guard_of
from .variables import OuterVariable, WatchedVariable


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_EXCEPTIONS = {
    "builtins": _names("id hash open input eval exec getattr vars dir globals locals __import__ memoryview breakpoint"),
    "datetime": _names("now utcnow today"),
    "decimal": _names("getcontext setcontext"),
    "numpy": _names("random empty empty_like ndarray load loadtxt genfromtxt fromfile memmap datetime64 ctypes"),
    "operator": _names("attrgetter methodcaller"),
    "statistics": _names("samples kde_random"),
}
"""For each deterministic package: the names that are not deterministic, or that hide which code is reached."""
_ORDER_BLIND = _names("len isinstance bool int float abs round range set frozenset any all print super type")
"""Builtins that can be given a set without revealing its order."""
_SORTING = _names("min max sorted")
"""Builtins that reveal the order of a set only if they are given a `key`, under which items can tie."""
_BLIND_PACKAGES = _names("math heapq bisect logging")
"""Packages whose functions do not reveal the order of a set, except for the functions in `_CONSUMING`."""
_CONSUMING = _names("pop extend extendleft update subtract join fromkeys nsmallest nlargest merge prod __iter__")
"""Functions and methods whose result can depend on the order of a set."""
_FORMATTING = _names("str repr ascii format format_map")
_CONSTRUCTORS = _names("__new__ __init__ __post_init__")
_FORMATTERS = _names("__repr__ __str__ __format__")
_ONLY_BY_NAME = _CONSTRUCTORS | _FORMATTERS | _names("__hash__ __init_subclass__ __annotate_func__ __replace__")
"""Special methods that are not assumed to run implicitly in every call, as operators such as `__add__` are."""
_PICKLING = _names("__getstate__ __setstate__ __reduce__ __reduce_ex__")
_SEEDING = _names("seed manual_seed setstate set_state")
_KEEP_NO_IDENTITY = _FORMATTERS | _names("__hash__ __eq__ __deepcopy__")
"""Methods that may use `id` and `hash` freely, because their results do not outlive the process.

In particular, unpickling a dict or a set hashes its keys again.
"""
_HASH_SEED = OuterVariable("hash seed", "the process's seed for hash()", functools.partial(hash, "asyncdag"))
_DESCRIPTORS = _names("member_descriptor getset_descriptor _tuplegetter wrapper_descriptor method_descriptor")


class ReplayVerdict(NamedTuple):
    """Whether one call can be replayed."""

    doubt: str
    """What the call involves that might make a replay differ. It is empty if the call can be replayed."""
    is_read_only: bool = False
    """Whether the call is sure to change nothing. The test of such a guard need not be recorded."""


class _Reachability:
    """Computes all the code, types and variables that some functions can reach, and collects any doubt about them.

    Call `add_contents` and `add_function` with the starting points, then `finish`, and then read the public attributes.
    `watch` is called for each variable outside the object that the code names.

    With `whole_classes`, every method and guard of the user's classes is followed, and not only the members that the
    code names. That mode is for finding flaws, and all the variables to watch.
    """

    def __init__(
        self, user_code: UserCode, watch: Callable[[OuterVariable], WatchedVariable], whole_classes: bool = False
    ) -> None:
        self.types: set[type] = set()
        self.routines: dict[int, Any] = {}
        """By id: the classes, functions and modules that the reached variables hold as values."""
        self.doubt = ""
        """The first reason found why a replay might differ, or an empty string."""
        self.flaw = ""
        """Why even a copy of the whole object might behave differently in another process, or an empty string."""
        self.functions = 0
        """How many of the user's functions have been reached."""
        self._user_code = user_code
        self._watch = watch
        self._whole_classes = whole_classes
        self._attributes: set[str] = set()
        """The attribute names that the reached code uses, on any object."""
        self._packages: set[str] = set()
        self._owners: dict[Any, set[str]] = {}
        """The user's classes, modules and functions that were reached, each with its members that were followed."""
        self._followed: set[Hashable] = set()
        self._named_classes: set[type] = set()
        self._sees_order = self._formats = self._sees_any_class = False
        """Whether the code may iterate over a set, may format a value, and may get the class of any value."""

    def _suspect(self, doubt: str) -> None:
        self.doubt = self.doubt or doubt

    def add_contents(self, types: Iterable[type], routines: Iterable[object]) -> None:
        for kind in types:
            self._add_type(kind)
        for routine in routines:
            self._add_routine(routine)

    def _add_type(self, kind: type) -> None:
        if kind in self.types:
            return
        self.types.add(kind)
        if not self._user_code.knows(kind):
            self._suspect(f"a {kind.__qualname__}")
        for base in kind.__mro__:
            self._packages.add(package_of(base))
            if self._user_code.includes(base):
                self._owners.setdefault(base, set())
                if any(_is_handwritten(vars(base).get(name), self._user_code) for name in _PICKLING):
                    self._suspect(f"{base.__qualname__}, whose pickle may leave something out")

    def _add_routine(self, routine: Any, consumes: bool = True, has_sort_key: bool = True) -> None:
        """Reach a class, a function or a module. `consumes` says whether it may be called with a set."""
        name, package = getattr(routine, "__name__", ""), package_of(routine)
        self._packages.add(package)
        if isinstance(routine, MethodType | BuiltinFunctionType) and not isinstance(routine.__self__, ModuleType):
            if name != "__new__":
                self._suspect(routine.__qualname__)
        elif isinstance(routine, FunctionType) and self._user_code.includes(routine):
            self.add_function(routine)
        elif isinstance(routine, ModuleType) and self._user_code.includes(routine):
            self._owners.setdefault(routine, set())
        elif isinstance(routine, type) and (self._user_code.includes(routine) or is_sealed(routine)):
            self._add_type(routine)
            self._named_classes.update(routine.__mro__)
            self._sees_order |= consumes and issubclass(routine, Iterable) and not hasattr(routine, "_fields")
        elif not is_deterministic(routine) or name in _EXCEPTIONS.get(package, ()):
            self._suspect(name)
        else:
            is_error = isinstance(routine, type) and issubclass(routine, BaseException)
            is_blind = name in _ORDER_BLIND or package in _BLIND_PACKAGES or (name in _SORTING and not has_sort_key)
            self._sees_order |= consumes and (name in _CONSUMING or not (is_blind or is_error))
            self._formats |= name in _FORMATTING
            if routine is set or routine is frozenset:
                self.types.add(set)
            elif routine is type:
                self._sees_any_class = True
            elif hasattr(routine, "__wrapped__"):
                self._add_routine(routine.__wrapped__)

    def add_function(self, function: FunctionType, plain_arguments: bool = False) -> None:
        """Reach one of the user's functions, and the globals, closure variables and defaults that it names."""
        if (function, plain_arguments) in self._followed:
            return
        self._followed.add((function, plain_arguments))
        self._owners.setdefault(function, set())
        self.functions += 1
        facts, title = facts_of(function.__code__, plain_arguments), function.__qualname__
        # Do not let `super().__init__` in a constructor make every class's `__init__` reachable. The constructors of
        # the bases are followed when the class itself is reached.
        self._attributes |= facts.attributes - ({function.__name__} & _CONSTRUCTORS)
        self._sees_order |= facts.iterates or not _CONSUMING.isdisjoint(facts.consumers)
        self._formats |= facts.formats or not _FORMATTING.isdisjoint(facts.attributes)
        if facts.imports:
            self._suspect(f"an import in {title}")
        if facts.makes_sets:
            self.types.add(set)
        self._sees_any_class |= "__class__" in facts.attributes
        if self._whole_classes and function.__name__ not in _KEEP_NO_IDENTITY:
            self._find_ties_to_process(function, facts)
        space = function.__globals__
        for name in facts.globals:
            if isinstance(value := space.get(name, vars(builtins).get(name)), ROUTINES):
                self._add_routine(value, name in facts.consumers, facts.has_sort_key)
            else:
                self._add_variable(_entry(space, space, f"{space.get('__name__')}.{name}", name))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            # The `__class__` cell is there only for `super()`.
            if name != "__class__":
                self._add_variable(OuterVariable(id(cell), f"{name} of {title}", functools.partial(_read_cell, cell)))
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for position, default in enumerate(defaults):
            if type(default) not in ATOMS:
                read = functools.partial(defaults.__getitem__, position)
                self._add_variable(OuterVariable((function, position), f"default {position + 1} of {title}", read))

    def _find_ties_to_process(self, function: FunctionType, facts: CodeFacts) -> None:
        """Watch the hash seed if a function uses `hash`. Record a flaw if it uses `id` or seeds a global generator."""
        named = [_resolve(function, path) for path in facts.paths]
        if any(value is hash for value in named):
            self._watch(_HASH_SEED)
        if any(value is id for value in named):
            self.flaw = f"{function.__qualname__} uses id(), and the objects of a copy would have other ids"
        if any(map(self._seeds, named)):
            self.flaw = f"{function.__qualname__} seeds a global random generator, whose state a copy would not have"

    def _seeds(self, value: object) -> bool:
        """Return whether a value is a library's function that seeds a random generator."""
        is_routine = callable(value) and (isinstance(value, ROUTINES) or package_of(value) == "random")
        is_users = isinstance(value, FunctionType | type) and self._user_code.includes(value)
        return is_routine and not is_users and getattr(value, "__name__", "") in _SEEDING

    def _add_variable(self, variable: OuterVariable) -> None:
        """Follow a variable's value if that is code. If it is data, watch the variable and reach its contents."""
        value = variable.read()
        if isinstance(value, ROUTINES):
            self._add_routine(value)
        elif isinstance(value, property):
            self.add_contents((), filter(None, (value.fget, value.fset, value.fdel)))
        elif isinstance(value, staticmethod | classmethod):
            self._add_routine(value.__func__)
            self._sees_any_class |= isinstance(value, classmethod)
        elif isinstance(value, functools.cached_property):
            self._add_routine(value.func)
        elif isinstance(value, enum.Enum):
            self._add_type(type(value))
        elif callable(value) and package_of(type(value)) == "numpy":
            self._sees_order = True
        elif type(value).__name__ not in _DESCRIPTORS:
            if hasattr(value, "cache_info"):
                self._suspect(f"the cache of {variable.label}")
            contents = self._watch(variable).contents
            self.routines.update((id(routine), routine) for routine in contents.routines)
            self.add_contents(contents.types, contents.routines)

    def finish(self, cls: type) -> None:
        """Follow the members that the code names, until there are no new ones, and then make the final checks.

        `cls` is the remote object's class.
        """
        while members := [(owner, name) for owner in list(self._owners) for name in self._unfollowed(owner)]:
            for owner, name in members:
                self._owners[owner].add(name)
                space = vars(owner)
                self._add_variable(_entry(owner, space, f"{owner.__name__}.{name}", name))
                if self._whole_classes and (guard := guard_of(space.get(name))):
                    self._add_routine(guard.holds)
        for owner in filter(self._sees_class, self._owners) if self._whole_classes else ():
            # The code may add an attribute to the class, so watch how many the class has.
            read = functools.partial(_count_attributes, owner)
            self._watch(OuterVariable(owner, f"the attributes of {owner.__name__}", read))
        for package in self._packages - {"builtins"}:
            for name in self._attributes.intersection(_EXCEPTIONS.get(package, ())):
                self._suspect(f"{package}'s {name}")
        if (self._sees_order or self._formats) and any(map(_is_set, self.types)):
            self._suspect("what may be the order of a set")
        if self._formats and any(map(_shows_address, self.types - {cls})):
            self._suspect("what may be the address of an object")

    def _sees_class(self, owner: object) -> bool:
        """Return whether `owner` is a class that the code may get hold of, and so may instantiate or modify."""
        return isinstance(owner, type) and (self._sees_any_class or owner in self._named_classes)

    def _unfollowed(self, owner: Any) -> set[str]:
        """Return the names of the reachable members of a class, module or function that have not been followed yet."""
        space: Mapping[str, object] = vars(owner)
        names = self._attributes | _FORMATTERS if self._formats else self._attributes
        if not isinstance(owner, type):
            return (space.keys() & {*names, "__getattr__"}) - self._owners[owner]
        found = space.keys() & (names | _CONSTRUCTORS if self._sees_class(owner) else names)
        for name, member in space.items():
            is_implicit = name.startswith("__") and name.endswith("__") and name not in _ONLY_BY_NAME
            if _is_code(member) and (self._whole_classes or (is_implicit and _is_handwritten(member, self._user_code))):
                found.add(name)
        return {name for name in found - self._owners[owner] if not name.startswith("__") or _is_code(space[name])}


def _resolve(function: FunctionType, path: tuple[str, ...]) -> object:
    """Return the value of a dotted path in a function's globals, or `None` if the path goes through a non-module."""
    value = function.__globals__.get(path[0], vars(builtins).get(path[0]))
    for name in path[1:]:
        if not isinstance(value, ModuleType):
            return None
        # NumPy imports `numpy.random` lazily, so it may be missing from the module's `vars`.
        is_lazy = value.__name__ == "numpy" and name == "random"
        value = getattr(value, name) if is_lazy else vars(value).get(name)
    return value


def _is_handwritten(member: object, user_code: UserCode) -> bool:
    """Return whether a special method is the user's, as opposed to one generated for a dataclass or a named tuple."""
    if not isinstance(member, FunctionType):
        return member is not None
    is_generated = member.__code__.co_filename == "<string>" and "__create_fn__" in member.__code__.co_qualname
    return not is_generated and (
        user_code.includes(member) or not is_deterministic(member) or hasattr(member, "__wrapped__")
    )


def _is_code(member: object) -> bool:
    return isinstance(member, FunctionType | staticmethod | classmethod | property)


def _count_attributes(cls: type) -> int:
    return sum(not name.startswith("__") for name in list(vars(cls)))


def _is_set(kind: type) -> bool:
    return issubclass(kind, set | frozenset)


def _shows_address(kind: Any) -> bool:
    """Return whether a type has the default `repr` and `str`, which show an instance's address."""
    return bool(kind.__repr__ is object.__repr__ and kind.__str__ is object.__str__)


def _entry(owner: object, space: Mapping[str, object], label: str, name: str) -> OuterVariable:
    """Return the variable `name` in the namespace `space`, which belongs to `owner`."""
    return OuterVariable((id(owner), name), label, functools.partial(space.get, name))


def _read_cell(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


class ReplayChecker:
    """Decides which calls to one remote object can be replayed, and tracks the types that the object may hold.

    Verdicts are cached by function, until the types or routines that the object may hold change. `watches` is shared by
    all the objects of a scope, so that each variable is watched only once.
    """

    def __init__(self, instance: object, watches: dict[Hashable, WatchedVariable]) -> None:
        self.watches: dict[Hashable, WatchedVariable] = {}
        """The variables outside the object that its code names."""
        self.flaw = ""
        """What ties the object to this process, or an empty string."""
        self._instance = instance
        self._user_code = UserCode(type(instance))
        self._shared_watches = watches
        self._types: frozenset[type] = frozenset()
        self._routines: dict[int, Any] = {}
        self.plain_verdicts: dict[object, ReplayVerdict] = {}
        """By function: the verdict on calls whose arguments hold no set, and no object whose text shows its address."""
        self._other_verdicts: dict[object, ReplayVerdict] = {}
        self.read_only_guard: object = None
        """The latest guard that was found to change nothing. Further tests of this guard need no verdict."""

    def _watch(self, variable: OuterVariable) -> WatchedVariable:
        if variable.key not in self._shared_watches:
            self._shared_watches[variable.key] = WatchedVariable(variable, self._user_code)
        watch = self.watches[variable.key] = self._shared_watches[variable.key]
        return watch

    def survey(self) -> Contents:
        """Inspect the whole object, and return its contents.

        This must be called before the first verdict, and after each call whose verdict had a doubt.
        """
        contents = contents_of([self._instance], self._user_code)
        # Keep the earlier types that cause no doubt. Otherwise the types of arguments would be dropped and added again
        # and again, and each change would clear the cached verdicts.
        harmless = {kind for kind in self._types if kind in CONTAINERS or self._user_code.includes(kind)}
        self._assume(contents.types | harmless, {id(routine): routine for routine in contents.routines})
        return contents

    def _admit(self, types: Set[type], routines: dict[int, Any]) -> bool:
        """Add to the types and routines that the object may hold. Return whether any were new."""
        if types <= self._types and routines.keys() <= self._routines.keys():
            return False
        # An earlier call may have stored a function in the object. That function was checked only against the types
        # that were known then, so it must be checked again.
        held = {id(routine): routine for routine in contents_of([self._instance], self._user_code).routines}
        self._assume(self._types | types, self._routines | routines | held)
        return True

    def _assume(self, types: frozenset[type], routines: dict[int, Any]) -> None:
        """Set the types and routines that the object may hold. On a change, clear the verdicts and look for flaws."""
        if types == self._types and routines.keys() == self._routines.keys():
            return
        self._types, self._routines = types, routines
        self.plain_verdicts.clear()
        self._other_verdicts.clear()
        self.read_only_guard = None
        reach = _Reachability(self._user_code, self._watch, whole_classes=True)
        reach.add_contents(types, routines.values())
        reach.finish(type(self._instance))
        self.flaw = self.flaw or reach.flaw

    def verdict(self, function: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ReplayVerdict:
        """Return the verdict on a call that is about to run. `function` is the method's function, or a guard."""
        are_plain = True
        if not is_simple([*args, *kwargs.values()]):
            contents = contents_of([*args, *kwargs.values()], self._user_code)
            if contents.routines:
                return ReplayVerdict("a function or a class among its arguments")
            self._admit(contents.types, {})
            are_plain = not any(_is_set(kind) or _shows_address(kind) for kind in contents.types)
        verdicts = self.plain_verdicts if are_plain else self._other_verdicts
        if function not in verdicts:
            verdicts[function] = self._analyse(function, are_plain)
        return verdicts[function]

    def _analyse(self, function: object, are_plain: bool) -> ReplayVerdict:
        if not isinstance(function, FunctionType) or not self._user_code.includes(function):
            return ReplayVerdict("code that cannot be read")
        reach = _Reachability(self._user_code, self._watch)
        reach.add_contents(self._types, self._routines.values())
        reach.add_function(function, are_plain)
        reach.finish(type(self._instance))
        # The call may store in the object whatever it reaches. If any of that is new, analyse the call again.
        if not reach.doubt and self._admit(reach.types, reach.routines):
            return self._analyse(function, are_plain)
        is_read_only = not reach.doubt and reach.functions == 1 and facts_of(function.__code__).only_compares
        return ReplayVerdict(reach.doubt, is_read_only)
