"""A `sys.settrace` function that stops at each identity or type test in the user's code while a graph is being built.

`bytecode.py` says which instructions to stop at, and a `TypeTestChecker` judges each test. Only the frames that contain
a test are traced instruction by instruction.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FrameType, FunctionType
from typing import Any, TypeAlias, cast

from .bytecode import CodeAnalysis, analyse
from .callables import layers
from .expressions import CallExpression, Namespaces
from .type_tests import TypeTestChecker

TraceFunction: TypeAlias = Callable[[FrameType, str, Any], Any]

_LIBRARIES = frozenset([*sys.stdlib_module_names, "ray"])
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_PROMPTS = ("<stdin", "<python-input", "<ipython-input")
"""How the file names of code that was typed at an interactive prompt begin."""
_DEBUGGER = ("pdb", "bdb")
_OWN_PACKAGE = __name__.partition(".")[0]


class InstructionWatcher:
    """Traces the calling thread for the length of a `with` block.

    A trace function that was already installed, such as a debugger's or coverage's, is the *outer* one. It still gets
    every event that it would have got.
    """

    def __init__(self, function: object, checker: TypeTestChecker) -> None:
        self.checker = checker
        self.watching: set[_FrameWatcher] = set()
        self.expected: tuple[CallExpression, dict[int, object]] | None = None
        """A call in a test's operand that is about to start, and the table in which to record its result."""
        functions = [layer for layer in layers(function) if isinstance(layer, FunctionType)]
        self._file = functions[-1].__code__.co_filename if functions else ""
        self._package = _package(functions[-1].__globals__) if functions else ""
        self._library_files: set[str] = set()
        """The files that are known not to be the user's code."""
        self._analyses: dict[int, tuple[object, CodeAnalysis]] = {}
        """By the `id` of the code, because hashing code is slow. The code is stored too, so its `id` is not reused."""
        self._outer: TraceFunction | None = None
        self._installed: TraceFunction | None = None

    def __enter__(self) -> None:
        if not isinstance(sys.settrace, BuiltinFunctionType):  # pydevd replaces `settrace`, and forbids its use.
            return
        self._outer = cast("TraceFunction | None", sys.gettrace())
        self._installed = self._on_call if self._outer is None else self._on_call_with_outer
        # Python 3.12 sends opcode events only if some frame has set `f_trace_opcodes` before `settrace` is called.
        if sys.version_info[:2] == (3, 12):
            frame = sys._getframe()
            frame.f_trace_opcodes, frame.f_trace_opcodes = True, frame.f_trace_opcodes
            del frame  # Break the reference cycle, which would keep the locals of all the callers.
        sys.settrace(self._installed)

    def __exit__(self, *exc_info: object) -> None:
        # Python removes a trace function that raises. Any other replacement was made by a debugger, and must stay.
        if self._installed is not None and (sys.gettrace() is self._installed or self.checker.interrupted):
            sys.settrace(self._outer)
        self._installed = self.expected = None
        for watcher in list(self.watching):
            watcher.leave()

    def _on_call(self, frame: FrameType, event: str, arg: object) -> TraceFunction | None:
        if frame.f_code.co_filename in self._library_files and self.expected is None:
            return None
        return self._watch(frame, None)

    def _on_call_with_outer(self, frame: FrameType, event: str, arg: object) -> TraceFunction | None:
        assert self._outer is not None
        local = self._outer(frame, event, arg)
        if sys.gettrace() is self._outer:  # Coverage's tracer reinstalls itself whenever it is called.
            sys.settrace(self._installed)
        return self._watch(frame, local)

    def _watch(self, frame: FrameType, outer: TraceFunction | None) -> TraceFunction | None:
        """Return the local trace function for a new frame: a `_FrameWatcher`'s if it needs one, or else `outer`."""
        code = frame.f_code
        expected, self.expected = self.expected, None
        # Another name means that the expected callee was a builtin, and that this frame is something else.
        if expected is not None and expected[0].name != code.co_name:
            expected = None
        if code.co_name == "set_trace" and _package(frame.f_globals) in _DEBUGGER:
            self.__exit__()  # pdb is taking over the frames, and does not expect opcode events.
            return outer
        analysis = self._analysis(frame)
        if expected is None and not (analysis and analysis.tests):
            return outer
        return _FrameWatcher(self, frame, analysis or CodeAnalysis(), expected, outer).on_event

    def _analysis(self, frame: FrameType) -> CodeAnalysis | None:
        """Return the analysis of a frame's code, or `None` for a library, which may test types for its own reasons."""
        code = frame.f_code
        if known := self._analyses.get(id(code)):
            return known[1]
        # `dataclasses` generates its methods inside a function named `__create_fn__`.
        if code.co_filename in self._library_files or code.co_qualname.startswith("__create_fn__"):
            return None
        if not self._is_users(code.co_filename, package := _package(frame.f_globals)):
            if package not in _DEBUGGER:
                self._library_files.add(code.co_filename)
            return None
        analysis = analyse(code)
        self._analyses[id(code)] = code, analysis
        self.checker.has_own_none |= analysis.keeps_none
        return analysis

    def _is_users(self, file: str, package: str) -> bool:
        """Return whether code is in the traced function's package, or else in no standard or installed library."""
        if package == _OWN_PACKAGE:
            return False
        if file.startswith("<"):  # Generated code, such as attrs makes, can have the user's module as its globals.
            return file == self._file or file.startswith(_PROMPTS)
        return package == self._package or not (package in _LIBRARIES or _INSTALLED.search(file))


class _FrameWatcher:
    """The local trace function of a frame that contains tests, or whose return value is an operand of a test."""

    __slots__ = ("_analysis", "_expected", "_frame", "_outer", "_outer_opcodes", "_results", "_stops", "_watcher")

    def __init__(
        self,
        watcher: InstructionWatcher,
        frame: FrameType,
        analysis: CodeAnalysis,
        expected: tuple[CallExpression, dict[int, object]] | None,
        outer: TraceFunction | None,
    ) -> None:
        self._watcher = watcher
        self._frame = frame
        self._analysis = analysis
        self._stops = analysis.stops
        self._expected = expected
        self._results: dict[int, object] = {}
        self._outer = outer
        self._outer_opcodes = frame.f_trace_opcodes
        watcher.watching.add(self)
        frame.f_trace = self.on_event  # From Python 3.13, this must be set before `f_trace_opcodes`.
        if analysis.tests:
            frame.f_trace_opcodes = True

    def on_event(self, frame: FrameType, event: str, arg: object) -> None:
        """Handle an event, and pass it on to the outer trace function. Returning `None` keeps this one installed."""
        if event == "opcode":
            if frame.f_lasti in self._stops:
                self._stop(frame)
            if not self._outer_opcodes:
                return
        if self._outer is not None:
            self._outer = self._outer(frame, event, arg) or self._outer
        if event == "return":
            if self._expected is not None:
                call, results = self._expected
                results[call.offset] = arg
            self.leave()

    def _stop(self, frame: FrameType) -> None:
        """Judge the test at the current instruction, or prepare to record the result of the call that it makes."""
        analysis, offset = self._analysis, frame.f_lasti
        if (test := analysis.tests.get(offset)) is not None:
            namespaces = Namespaces(frame.f_locals, frame.f_globals, frame.f_builtins, self._results)
            self._watcher.checker.judge(test, namespaces, analysis, frame.f_code)
        if (call := analysis.calls.get(offset)) is not None:
            self._results.pop(offset, None)
            self._watcher.expected = call, self._results

    def leave(self) -> None:
        """Hand the frame back to the outer trace function."""
        self._watcher.watching.discard(self)
        frame = self._frame
        if frame.f_trace == self.on_event:
            frame.f_trace_opcodes = self._outer_opcodes
            frame.f_trace = self._outer


def _package(namespace: dict[str, Any]) -> str:
    """Return the top-level package of the module that has these globals."""
    return str(namespace.get("__name__")).partition(".")[0]
