"""The ways to use a value, each of which is a mistake with something that only stands for one."""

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


def refuse_uses(cls: type, refuse: Callable[[Any, str], NoReturn]) -> None:
    """Give a class each special method that it does not define. Those call `refuse` with the instance and the use."""

    def refusal(use: str) -> Callable[..., NoReturn]:
        return lambda self, *args, **kwargs: refuse(self, use)

    for use, names in _USES.items():
        for name in names:
            if f"__{name}__" not in vars(cls):
                setattr(cls, f"__{name}__", refusal(use))
