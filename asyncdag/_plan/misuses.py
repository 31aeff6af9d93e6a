"""`refuse_uses`, which makes a class raise a helpful error whenever an instance is treated as a value.

It is applied to placeholders, and to the nodes of a function that awaits. Both only stand for values.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

_ARITHMETIC = ["add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "divmod", "pow"]
_BITWISE = ["lshift", "rshift", "and", "or", "xor"]
_USES = {
    "tested for truth": ["bool"],
    "measured with len()": ["len"],
    "iterated over or unpacked": ["iter", "aiter", "reversed", "contains"],
    "turned into text": ["str", "format", "bytes", "fspath"],
    "turned into a number": ["int", "float", "complex", "index", "round", "trunc", "floor", "ceil"],
    "turned into an array": ["array"],
    "compared": ["eq", "ne", "lt", "le", "gt", "ge"],
    "put in a set or used as a key": ["hash"],
    "called": ["call"],
    "assigned to": ["setitem", "delitem"],
    "used in arithmetic": [
        *(side + name for name in _ARITHMETIC + _BITWISE for side in ("", "r")),
        *("neg", "pos", "abs", "invert"),
    ],
}
"""Maps the words for each misuse, as in "A placeholder cannot be ...", to the special methods that it calls."""


def refuse_uses(cls: type, refuse: Callable[[Any, str], NoReturn]) -> None:
    """Add each special method of `_USES` that a class lacks. Each calls `refuse` with the instance and the misuse."""

    def refusal(use: str) -> Callable[..., NoReturn]:
        return lambda self, *args, **kwargs: refuse(self, use)

    for use, names in _USES.items():
        for name in names:
            if f"__{name}__" not in vars(cls):
                setattr(cls, f"__{name}__", refusal(use))
