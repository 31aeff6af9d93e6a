"""Passes a script's classes and functions to the processes that an actor spawns, such as a `DataLoader`'s workers.

A child that `multiprocessing` starts with `spawn` or `forkserver` normally gets those definitions by running its
parent's `__main__` again. That fails in an actor, whose `__main__` is Ray's worker program and not the script.

However, `multiprocessing` pickles `__main__.__spec__.name` and sends it to each new child. This module makes that name
a `str` subclass whose pickle also carries the definitions. The child unpickles them when it first needs one. A forked
child needs none of this, because it inherits the definitions.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import threading
from importlib.machinery import ModuleSpec
from typing import Any, NoReturn

from ..._parts import parts
from ..._wire.failures import text_of
from . import pickler
from .main_module import MainModule


def share_main_module() -> None:
    """In a worker, install a `__main__` that provides the script's definitions to this process and to its children."""
    parts[MainModule].install(ModuleSpec(_MainName("__main__"), None))


class _MainName(str):
    """The name of a worker's `__main__`. Pickling the name also pickles the script's definitions.

    It unpickles as the plain string `"__main__"`, for which `multiprocessing` runs no module in the child.
    """

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        definitions, left_out = _definitions(), {}
        if not definitions:
            return str, ("__main__",)
        try:
            pickled = pickler.pickle_together(definitions)
        except Exception:  # Leave out the definitions that do not pickle, since the child may not need them.
            problems = [_pickling_problem(definition) for definition in definitions]
            left_out = {
                one.__qualname__: problem for one, problem in zip(definitions, problems, strict=True) if problem
            }
            definitions = [one for one, problem in zip(definitions, problems, strict=True) if not problem]
            pickled = pickler.pickle_together(definitions)
        return _inherit, (pickled, [definition.__qualname__ for definition in definitions], left_out)


def _definitions() -> list[Any]:
    """Return the classes and functions to send to a child.

    Where several have the same name, the one that `MainModule.find` chooses here comes last, so the child prefers it
    too.
    """
    main = parts[MainModule]
    for unpickle in list(main.expected.values()):  # If this process is itself a child, load what it inherited.
        with contextlib.suppress(pickle.UnpicklingError):
            unpickle()
    # Leave out actor classes, because their globals may hold everything that the actor has loaded.
    definitions = [one for one in main.definitions() if not hasattr(one, "__asyncdag_options__")]
    preferred = [one for one in definitions if "." in one.__qualname__ or main.find(one.__qualname__) is one]
    return [*(one for one in definitions if isinstance(one, type) and one not in preferred), *preferred]


def _pickling_problem(definition: object) -> str:
    """Return the reason why a definition cannot be pickled, or `""` if it can."""
    try:
        pickler.pickle_together([definition])
    except Exception as error:
        return text_of(error) or type(error).__name__
    return ""


def _inherit(pickled: bytes, names: list[str], left_out: dict[str, str]) -> str:
    """In the child, arrange for the parent's definitions to be unpickled on first use, and return `"__main__"`.

    `names` lists the definitions in `pickled`. `left_out` maps the name of each omitted definition to the reason.
    """
    share_main_module()
    main, lock = parts[MainModule], threading.RLock()

    def unpickle() -> None:
        with lock:
            if names[0] in main.expected:
                main.inherited = pickler.unpickle_together(pickled)
                for definition in main.inherited:
                    main.add(definition)
                for name in names:
                    main.expected.pop(name, None)

    main.expected.update({name: functools.partial(_refuse, name, problem) for name, problem in left_out.items()})
    main.expected.update(dict.fromkeys(names, unpickle))
    return "__main__"


def _refuse(name: str, problem: str) -> NoReturn:
    raise pickle.UnpicklingError(  # Pickle would replace an `AttributeError`, and lose this message.
        f"The script's {name} could not be sent to this child of an actor ({problem}). Move it to a module."
    )
