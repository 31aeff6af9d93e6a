"""Reads a function's bytecode for the facts that `determinism` needs, such as the names that the function uses.

The analysis is conservative: where an instruction might do something, the facts say that it does. Many of the facts
concern sets and the text of objects, because a set's order and an object's address differ between processes. A value is
called *plain* if it holds no set, and no object whose text shows its address.
"""

from __future__ import annotations

import dis
import functools
from types import CodeType
from typing import NamedTuple

_PADDING = frozenset({"PRECALL", "PUSH_NULL", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "RESUME"})
"""Instructions that do not matter to the analysis. They are removed, so that patterns can match on neighbours."""
_GLOBAL = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"})
_ATTRIBUTE = frozenset({"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR"})
_CONSTANT = frozenset({"LOAD_CONST", "LOAD_SMALL_INT"})
_FORMAT = frozenset({"FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "BUILD_INTERPOLATION"})
_ITERATE = frozenset(
    {"GET_ITER", "GET_YIELD_FROM_ITER", "UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND", "CALL_FUNCTION_EX"}
)
_COMPREHENSION = frozenset({"SWAP", "BUILD_LIST", "BUILD_MAP", "LOAD_FAST_AND_CLEAR", "MAKE_CELL", "GET_ITER"})
_HARMLESS = ("LOAD_", "COMPARE_OP", "CONTAINS_OP", "IS_OP", "RETURN_", "JUMP_", "POP_", "TO_BOOL", "UNARY_NOT", "COPY")
"""Prefixes of the instructions that only read, compare or jump."""


class CodeFacts(NamedTuple):
    """What one function's own instructions can do. The functions that it calls are not included."""

    globals: frozenset[str]
    """The names of the global variables that the code reads, sets or deletes."""
    attributes: frozenset[str]
    """The names of the attributes that the code reads, sets or deletes, on any object."""
    paths: frozenset[tuple[str, ...]]
    """Each global that the code reads, with the attributes that follow it, as in `numpy.random.seed`."""
    consumers: frozenset[str]
    """The names of globals and attributes that may be called with a set as an argument, or may be a set's `pop`."""
    imports: bool
    makes_sets: bool
    iterates: bool
    """Whether an instruction may iterate over a set."""
    formats: bool
    """Whether the code formats a value that may not be plain, other than within a `raise` statement."""
    has_sort_key: bool
    """Whether the code may pass a `key=` argument. With a key, `sorted`, `min` and `max` break ties by input order."""
    only_compares: bool
    """Whether the code does no more than read attributes, take lengths and compare."""


@functools.lru_cache(4096)
def facts_of(code: CodeType, plain_arguments: bool = False) -> CodeFacts:
    """Return the facts about a function's code, merged with the facts about the code nested in it.

    `plain_arguments` promises that every argument after the first, which is `self`, is plain.
    """
    ops = [op for op in dis.get_instructions(code) if op.opname not in _PADDING]
    reader = _Reader(code, ops, plain_arguments)
    names = [(at, op.argval) for at, op in enumerate(ops) if op.opname in _GLOBAL | _ATTRIBUTE]
    keywords = [constant for constant in code.co_consts if type(constant) is tuple]
    facts = CodeFacts(
        frozenset(op.argval for op in ops if op.opname in _GLOBAL),
        frozenset(op.argval for op in ops if op.opname in _ATTRIBUTE),
        frozenset(reader.path(at) for at, op in enumerate(ops) if op.opname == "LOAD_GLOBAL"),
        frozenset(name for at, name in names if reader.may_consume(at)),
        any(op.opname == "IMPORT_NAME" for op in ops),
        any(map(reader.makes_set, range(len(ops)))),
        any(map(reader.iterates, range(len(ops)))),
        any(map(reader.formats, range(len(ops)))),
        any("key" in names for names in keywords),
        all(op.opname.startswith(_HARMLESS) or reader.takes_length(at) for at, op in enumerate(ops)),
    )
    for constant in code.co_consts:
        if type(constant) is CodeType:
            facts = CodeFacts._make(own | nested for own, nested in zip(facts, facts_of(constant), strict=True))  # type: ignore[operator]
            facts = facts._replace(only_compares=False)
    return facts


class _Reader:
    """Classifies the instructions of one function by looking at their neighbours.

    In each method, `at` is the index of the instruction to classify.
    """

    def __init__(self, code: CodeType, ops: list[dis.Instruction], plain_arguments: bool) -> None:
        self._ops = ops
        self._raises = [op.positions for op in ops if op.opname == "RAISE_VARARGS"]
        self._has_template = any(type(constant) is str and "%" in constant for constant in code.co_consts)
        methods = {op.argval for op in ops if _loads_method(op)}
        self._has_views = not methods.isdisjoint(("keys", "items"))
        parameters = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount] if plain_arguments else ()
        assigned = {name for op in ops if "STORE_FAST" in op.opname for name in _variables(op)}
        self._plain = set(parameters) - assigned
        """The local variables that always hold a plain value: the plain parameters that are never reassigned."""

    def _pushes_plain(self, at: int) -> bool:
        """Return whether an instruction pushes a plain value, and no jump leads to the next instruction."""
        op = self._ops[at]
        if self._ops[at + 1].is_jump_target:
            return False
        if op.opname in _CONSTANT:
            return type(op.argval) is not frozenset
        return self.takes_length(at) or (op.opname.startswith("LOAD_FAST") and _variables(op)[-1] in self._plain)

    def path(self, at: int) -> tuple[str, ...]:
        """Return the name of a global, followed by the names of the attributes that are read from it in a chain."""
        end = at + 1
        while self._ops[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
            end += 1
        return tuple(op.argval for op in self._ops[at:end])

    def takes_length(self, at: int) -> bool:
        """Return whether an instruction is the call in `len(variable.attribute...)`."""
        if not _calls(self._ops[at], 1):
            return False
        at -= 1
        while self._ops[at].opname == "LOAD_ATTR":
            at -= 1
        function, variable = self._ops[at - 1], self._ops[at]
        return (function.opname, function.argval) == ("LOAD_GLOBAL", "len") and variable.opname.startswith("LOAD_FAST")

    def may_consume(self, at: int) -> bool:
        """Return whether the global or attribute that an instruction names may be used to read a set's items."""
        name, following = self._ops[at].argval, self._ops[at + 1 : at + 3]
        if len(following) < 2:
            return True
        # A set's `pop` takes no argument, unless it is called unbound, as in `set.pop(items)`.
        if name == "pop":
            is_bound = _loads_method(self._ops[at]) and self._ops[at - 1].opname not in _GLOBAL
            return not (is_bound and following[0].opname.startswith("LOAD_"))
        if _calls(following[0], 0):
            return False
        return not (_calls(following[1], 1) and self._pushes_plain(at + 1))

    def makes_set(self, at: int) -> bool:
        op = self._ops[at]
        # An operator on a dict view gives a set, as in `first.keys() - second`.
        if op.opname == "BINARY_OP":
            return op.argrepr.rstrip("=") in ("-", "&", "|", "^") and self._has_views
        if op.opname == "LOAD_CONST":
            return type(op.argval) is frozenset and self._ops[at + 1].opname != "CONTAINS_OP"
        return op.opname == "BUILD_SET"

    def iterates(self, at: int) -> bool:
        """Return whether an instruction may iterate over a set, as loops, unpacking and slice assignment do."""
        op, before = self._ops[at], self._ops[at - 1]
        if op.opname == "GET_ITER" and before.opname == "SWAP":
            # Python 3.13 sets up a comprehension after pushing its iterable. Skip back to the iterable.
            while self._ops[at - 1].opname in _COMPREHENSION:
                at -= 1
        if op.opname in _ITERATE or (op.opname == "BINARY_OP" and op.argrepr in ("+=", "|=")):
            return not self._pushes_plain(at - 1) or op.opname == "CALL_FUNCTION_EX"
        is_slice = before.opname == "BUILD_SLICE" or type(before.argval) is slice
        return op.opname == "STORE_SLICE" or (op.opname == "STORE_SUBSCR" and is_slice)

    def formats(self, at: int) -> bool:
        """Return whether an instruction formats a value that may not be plain, outside any `raise` statement."""
        op = self._ops[at]
        interpolates = op.opname == "BINARY_OP" and op.argrepr in ("%", "%=") and self._has_template
        if not (op.opname in _FORMAT or interpolates):
            return False
        has_spec = op.opname == "FORMAT_WITH_SPEC" or "with format" in op.argrepr
        if op.opname != "BUILD_INTERPOLATION" and not has_spec and self._pushes_plain(at - 1):
            return False
        return not any(_encloses(statement, op.positions) for statement in self._raises)


def _loads_method(op: dis.Instruction) -> bool:
    return op.opname == "LOAD_METHOD" or (op.opname == "LOAD_ATTR" and "NULL|" in op.argrepr)


def _calls(op: dis.Instruction, arguments: int) -> bool:
    """Return whether an instruction is a call with the given number of arguments."""
    return op.opname == "CALL" and op.arg == arguments


def _variables(op: dis.Instruction) -> tuple[str, ...]:
    """Return the local variables that an instruction names. From Python 3.13, one instruction can name two."""
    return op.argval if type(op.argval) is tuple else (op.argval,)


def _encloses(outer: dis.Positions | None, inner: dis.Positions | None) -> bool:
    """Return whether the source range `inner` starts within `outer`. Return `False` if either is unknown."""
    if outer is None or inner is None or None in outer or None in inner:
        return False
    start, end = (outer.lineno, outer.col_offset), (outer.end_lineno, outer.end_col_offset)
    return start <= (inner.lineno, inner.col_offset) <= end
