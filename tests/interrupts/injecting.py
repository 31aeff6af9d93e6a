"""Raising an exception at the n-th step that a thread takes in the library's own code."""

import contextlib
import dis
import os
import traceback

import asyncdag

LIBRARY = os.path.dirname(asyncdag.__file__) + os.sep
RESUME = dis.opmap["RESUME"]


def runs_signal_handlers(frame, event, argument):
    """CPython does as a function starts and as a builtin returns, but not as a coroutine comes back from an await."""
    if event != "call":
        return event == "c_return"
    operation, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return operation == RESUME and argument & 3 < 2


def frame_of(function, frame):
    """Return the frame of a function's running call, looking outwards from this one, or `None`."""
    while frame is not None and frame.f_code is not function.__code__:
        frame = frame.f_back
    return frame


class Injector:
    """A function for `sys.setprofile`. Python removes it once it has raised."""

    def __init__(self, error, step, is_step):
        self.error = error
        self.place = None
        """Where it raised, if the work had that many steps."""
        self._steps_left = step
        self._is_step = is_step

    def __call__(self, frame, event, argument):
        if frame.f_code.co_filename.startswith(LIBRARY) and self._is_step(frame, event, argument):
            self._steps_left -= 1
            if self._steps_left < 0:
                stack = [f"{caller.f_code.co_qualname}:{line}" for caller, line in traceback.walk_stack(frame)]
                self.place = f"{event} {getattr(argument, '__name__', '')} in {' < '.join(stack[:4])}"
                raise self.error("interrupted")

    @contextlib.contextmanager
    def blamed(self):
        """Have a failure in the block say where the exception was injected."""
        try:
            yield
        except Exception as failure:
            failure.add_note(f"{self.error.__name__} was injected at: {self.place}")
            raise
