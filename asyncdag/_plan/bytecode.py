"""Static analysis that finds the identity and type tests in a function: `is`, `match` and builtins such as
`isinstance`.

These tests have no special method that a placeholder could override, so a placeholder cannot refuse them itself. In
this package, "type test" covers all of them.

The analyser steps through the instructions with a stack of expressions in place of values. It knows only the top of
that stack, and an instruction that it does not recognise empties the stack. So a new version of Python can make it miss
a test, but not report a false one.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from .expressions import Attribute, CallExpression, Display, Expression, Literal, Subscript, Variable

_BUILTINS = frozenset(["isinstance", "type", "callable", "hasattr", "getattr"])
"""The builtins that test their first argument."""

_LOADS = ("LOAD_FAST", "LOAD_DEREF")
_IDLE = ("NOP", "NOT_TAKEN", "PRECALL", "KW_NAMES", "EXTENDED_ARG")
"""Instructions that leave the stack as it is."""
_ONE_RESULT = ("BUILD_", "BINARY_", "UNARY_", "FORMAT_", "COMPARE_OP", "CONTAINS_OP", "CONVERT_VALUE", "TO_BOOL")
"""Prefixes of the instructions that replace their operands with one result."""
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
"""Instructions that never continue with the next one."""
_KEEPS_A_VALUE = ("STORE_", "JUMP_FORWARD", "BUILD_LIST", "BUILD_MAP", "COPY", "SWAP")
"""Prefixes of the instructions that, straight after a constant, suggest that the constant is being stored."""
_LOGGING = frozenset(["print", "log", "debug", "info", "warn", "warning", "error", "exception", "critical"])
"""The names of functions that only log their arguments."""
_USES_A_VALUE = ("STORE_", "POP_", "JUMP_", "RETURN_", "YIELD_")
"""Prefixes of the instructions that consume an expression's value, and so end the expression."""
_NULL = Literal(object())
"""The `NULL` that CPython pushes beside a callee that has no `self`."""


class TypeTest(NamedTuple):
    """One identity or type test in a function's code."""

    form: str
    """`"is"`, `"match"`, `"__class__"`, or the name of a builtin."""
    subject: Expression
    """The expression that is tested. For `is`, the left operand."""
    other: Expression
    """For `is`, the right operand. For a builtin, the variable that names it, which the user may have shadowed."""
    line: int
    classes: Expression = None
    """The second argument of `isinstance`."""
    is_assertion: bool = False
    """Whether the code is `assert subject is not None`, which does not choose between branches."""


class CodeAnalysis:
    """The type tests in one code object, and the facts that are needed to judge them."""

    def __init__(self) -> None:
        self.tests: dict[int, TypeTest] = {}
        """The tests, by the offset of the instruction that performs each."""
        self.calls: dict[int, CallExpression] = {}
        """The calls that occur in the operands of tests, by offset. The watcher records their results."""
        self.stops: frozenset[int] = frozenset()
        """The offsets of both the tests and those calls: the instructions at which the watcher stops."""
        self.stores: defaultdict[str, list[Expression]] = defaultdict(list)
        """Every expression that is assigned to each variable. `None` is an unknown one, such as an argument."""
        self.keeps_none = False
        """Whether the code puts `None` in a variable, an attribute or a container, itself or through `zip_longest`."""


@functools.lru_cache(maxsize=1024)
def analyse(code: CodeType) -> CodeAnalysis:
    return _Analyser(code).analyse()


def bind_calls(analysis: CodeAnalysis, expression: Expression) -> list[CallExpression]:
    """Return the `.bind` calls that an expression's value comes from, or `[]` if it may come from anything else."""
    sources = [expression]
    if isinstance(expression, Variable):
        sources = [] if expression.is_global else analysis.stores.get(expression.name, [])
    calls = [source for source in sources if isinstance(source, CallExpression) and source.name == "bind"]
    return calls if len(calls) == len(sources) else []


def is_always_a_node(analysis: CodeAnalysis, expression: Expression, seen: frozenset[str] = frozenset()) -> bool:
    """Return whether an expression can only be the result of a `.bind`, or a selection from one."""
    match expression:
        case Attribute(owner) | Subscript(owner):
            return is_always_a_node(analysis, owner, seen)
        case Variable(name, False) if sources := analysis.stores.get(name):
            return name in seen or all(is_always_a_node(analysis, source, seen | {name}) for source in sources)
    return isinstance(expression, CallExpression) and expression.name == "bind"


class _Analyser:
    """Interprets one code object symbolically, in a single pass over its instructions."""

    def __init__(self, code: CodeType) -> None:
        self._code = code
        self._analysis = CodeAnalysis()
        self._stack: list[Expression] = []
        self._offsets: list[int] = []
        """The offsets of the current instruction and its `EXTENDED_ARG` prefixes. Python 3.11 traces only the first."""
        self._line = code.co_firstlineno
        self._assertions: set[int] = set()
        """The offsets of the instructions that test `assert ... is not None`."""
        self._type_lookups: list[int] = []
        """The offsets of `type(x)` and `x.__class__` in the current expression. If only logged, they are not tests."""

    def analyse(self) -> CodeAnalysis:
        code, analysis = self._code, self._analysis
        for name in (*_parameters(code), *code.co_freevars, *_assigned_inside(code)):
            analysis.stores[name].append(None)
        instructions = list(dis.get_instructions(code))
        self._assertions = set(_assertions_of_not_none(instructions))
        analysis.keeps_none = "zip_longest" in code.co_names
        # For each jump target, the stacks with which jumps arrive there.
        arrivals: defaultdict[int, list[list[Expression]]] = defaultdict(list)
        for instruction in instructions:
            # A backward jump leads to the top of a loop, where nothing is known of the stack.
            if instruction.opcode in dis.hasjrel and instruction.argval <= instruction.offset:
                arrivals[instruction.argval].append([])
        previous = instructions[0]
        for instruction in instructions:
            if ways := arrivals.pop(instruction.offset, None):
                self._stack = _common_top(ways if previous.opname in _ENDS else [*ways, self._stack])
            self._offsets = (
                [*self._offsets, instruction.offset] if previous.opname == "EXTENDED_ARG" else [instruction.offset]
            )
            self._line = (instruction.positions and instruction.positions.lineno) or self._line
            if (
                previous.opname == "LOAD_CONST"
                and previous.argval is None
                and instruction.opname.startswith(_KEEPS_A_VALUE)
            ):
                analysis.keeps_none = True
            self._follow(instruction)
            if instruction.opname.startswith(_USES_A_VALUE):
                self._type_lookups.clear()
            if instruction.opcode in dis.hasjrel:
                arrivals[instruction.argval].append(self._stack.copy())
            if instruction.opname in _ENDS:
                self._stack = []
            previous = instruction
        analysis.stops = frozenset([*analysis.tests, *analysis.calls])
        return analysis

    def _follow(self, instruction: dis.Instruction) -> None:
        """Apply an instruction to the stack. Each `_follow_*` method returns whether it recognised the instruction."""
        if not (
            self._follow_variable(instruction) or self._follow_test(instruction) or self._follow_operation(instruction)
        ):
            self._stack = []

    def _follow_variable(self, instruction: dis.Instruction) -> bool:
        name = instruction.opname
        variables = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        if name == "STORE_FAST_LOAD_FAST":
            self._store(variables[0])
            self._stack.append(Variable(variables[1]))
        elif name.startswith(("STORE_FAST", "STORE_DEREF")):
            for variable in variables:
                self._store(variable)
        elif name.startswith(_LOADS) and name != "LOAD_FAST_AND_CLEAR":
            self._stack += map(Variable, variables)
        elif name == "LOAD_GLOBAL":
            # Keep the variable on top, as one of its attributes may be the callee. `_call` accepts `NULL` on any side.
            self._stack += [_NULL] * (_effect(instruction) - 1) + [Variable(instruction.argval, is_global=True)]
        else:
            return False
        return True

    def _follow_test(self, instruction: dis.Instruction) -> bool:
        name = instruction.opname
        if name == "IS_OP":
            left, right = self._pop(2)
            # pytest rewrites an `assert` so that its operands are in variables with these names.
            is_rewritten = isinstance(right, Variable) and right.name.startswith("@py_assert")
            self._add_test("is", left, right, is_assertion=is_rewritten and instruction.arg == 1)
            self._stack.append(None)
        elif name.startswith("POP_JUMP_"):
            (subject,) = self._pop(1)
            if name.endswith("_NONE"):
                self._add_test("is", subject, Literal(None), is_assertion=instruction.offset in self._assertions)
        elif name == "MATCH_CLASS":
            self._add_test("match", self._pop(3)[0], None)
            self._stack.append(None)
        elif name in ("MATCH_SEQUENCE", "MATCH_MAPPING"):
            (subject,) = self._pop(1)
            self._add_test("match", subject, None)
            self._stack += subject, None
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            (owner,) = self._pop(1)
            if instruction.argval == "__class__":
                self._add_test("__class__", owner, None)
            self._push_callee(Attribute(owner, instruction.argval), _effect(instruction) == 1)
        elif name in ("CALL", "CALL_KW"):
            self._call(instruction.argval, has_names=name == "CALL_KW")
        else:
            return False
        return True

    def _follow_operation(self, instruction: dis.Instruction) -> bool:
        name, stack = instruction.opname, self._stack
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(Literal(instruction.argval))
        elif name == "PUSH_NULL":
            stack.append(_NULL)
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]"):
            stack.append(Subscript(*self._pop(2)))
        elif name in ("BUILD_TUPLE", "BUILD_LIST"):
            stack.append(Display(tuple(self._pop(instruction.argval))))
        elif name == "UNPACK_SEQUENCE":
            (whole,) = self._pop(1)
            stack += [Subscript(whole, Literal(index)) for index in reversed(range(instruction.argval))]
        elif name == "COPY":
            top = self._pop(instruction.argval)
            stack += *top, top[0]
        elif name == "SWAP":
            top = self._pop(instruction.argval)
            top[0], top[-1] = top[-1], top[0]
            stack += top
        elif name == "POP_TOP":
            self._pop(1)
        elif name == "GET_LEN" or name.startswith(_ONE_RESULT):
            self._pop(1 - _effect(instruction))
            stack.append(None)
        else:
            return name in _IDLE or name == "JUMP_FORWARD"
        return True

    def _pop(self, count: int) -> list[Expression]:
        """Pop expressions, and return them deepest first. Whatever lies below the known top of the stack is `None`."""
        return [self._stack.pop() if self._stack else None for _ in range(count)][::-1]

    def _push_callee(self, expression: Expression, with_null: bool) -> None:
        self._stack += (expression, _NULL) if with_null else (expression,)

    def _store(self, name: str) -> None:
        """Assign the top of the stack to a variable, and forget the stacked expressions that used its old value."""
        (value,) = self._pop(1)
        self._analysis.stores[name].append(value)
        variable = Variable(name)
        for index, other in enumerate(self._stack):
            if value is not None and other is value:  # The copy that `:=` leaves on the stack.
                self._stack[index] = variable
            elif any(isinstance(part, Variable) and part.name == name for part in _parts(other)):
                self._stack[index] = None

    def _call(self, count: int, has_names: bool) -> None:
        first, second, *args = self._pop(count + 2 + has_names)
        callee = second if first is _NULL else first if second is _NULL else None
        call = CallExpression(callee, tuple(args[:count]), self._offsets[0])
        if isinstance(callee, Variable) and callee.name in _BUILTINS and _is_a_test(callee.name, count):
            self._add_test(callee.name, args[0], callee, args[1] if callee.name == "isinstance" else None)
        elif call.name in _LOGGING:
            for offset in self._type_lookups:
                self._analysis.tests.pop(offset, None)
        elif call.name == "bind":
            self._type_lookups.clear()
        self._stack.append(call)

    def _add_test(
        self, form: str, subject: Expression, other: Expression, classes: Expression = None, is_assertion: bool = False
    ) -> None:
        test = TypeTest(form, subject, other, self._line, classes, is_assertion)
        self._analysis.tests.update(dict.fromkeys(self._offsets, test))
        if form in ("type", "__class__"):
            self._type_lookups += self._offsets
        for part in (*_parts(subject), *_parts(other)):
            if isinstance(part, CallExpression):
                self._analysis.calls[part.offset] = part


def _assertions_of_not_none(instructions: list[dis.Instruction]) -> Iterator[int]:
    """Yield the offset of each jump that leads straight to a failed `assert` when its operand is `None`."""
    significant = [instruction for instruction in instructions if instruction.opname not in _IDLE]
    failures = {
        instruction.offset
        for instruction in significant
        if instruction.opname == "LOAD_ASSERTION_ERROR"
        or (instruction.opname, instruction.argrepr) == ("LOAD_COMMON_CONSTANT", "AssertionError")
    }
    for instruction, following in itertools.pairwise(significant):
        if instruction.opname.endswith("_NONE"):
            if_none = following.offset if instruction.opname.endswith("_NOT_NONE") else instruction.argval
            if if_none in failures:
                yield instruction.offset


def _is_a_test(builtin: str, count: int) -> bool:
    """Return whether a call of a builtin with `count` arguments is a test.

    `getattr` tests for an attribute only if it is given a default, and `type` with three arguments creates a class.
    """
    return count == {"type": 1, "callable": 1, "getattr": 3}.get(builtin, 2)


def _effect(instruction: dis.Instruction) -> int:
    return dis.stack_effect(instruction.opcode, instruction.arg)


def _common_top(stacks: list[list[Expression]]) -> list[Expression]:
    """Merge the stacks of the paths that meet at an instruction. An entry on which they disagree becomes unknown."""
    columns = zip(*map(reversed, stacks), strict=False)
    return [first if all(other is first for other in others) else None for first, *others in columns][::-1]


def _parts(expression: Expression) -> Iterator[Expression]:
    """Yield an expression and all of its subexpressions."""
    waiting = [expression]
    while waiting:
        yield (part := waiting.pop())
        match part:
            case Attribute():
                waiting.append(part.owner)
            case Subscript():
                waiting += part
            case Display():
                waiting += part.items
            case CallExpression():
                waiting += part.callee, *part.args


def _parameters(code: CodeType) -> tuple[str, ...]:
    starred = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]


def inner_codes(code: CodeType) -> Iterator[CodeType]:
    """Yield the code of the functions, lambdas and comprehensions inside a function, at any depth."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from inner_codes(constant)


def _assigned_inside(code: CodeType) -> Iterator[str]:
    """Yield the closure variables that inner functions assign to, as they do with `nonlocal`."""
    for inner in inner_codes(code) if code.co_cellvars else ():
        yield from (
            instruction.argval for instruction in dis.get_instructions(inner) if instruction.opname == "STORE_DEREF"
        )
