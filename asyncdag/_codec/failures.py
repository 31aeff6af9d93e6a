"""An exception on its way to a caller, with its traceback, even if it does not pickle."""

from __future__ import annotations

import traceback

from .._errors import Error, RemoteTraceback
from .._interfaces import Payload
from .exceptions import set_attributes
from .values import decode, encode


def pack_failure(error: BaseException, where: str) -> Payload:
    text = "".join(traceback.format_exception(error))
    summary = traceback.format_exception_only(error)[0].strip()
    notes = [*map(str, getattr(error, "__notes__", ())), f"Raised in {where}."]
    payload = None
    if not isinstance(error, Exception) or isinstance(error, StopAsyncIteration | StopIteration):
        # Raised as itself, it would cancel the caller, end its process, or pass for the end of a stream.
        problem = "cannot be raised in its caller"
    else:
        try:
            payload, problem = encode(error, True), ""
        except Exception as reason:
            problem = f"cannot be pickled ({reason})"
    return encode((where, summary, text, notes, payload, problem), True)


def unpack_failure(failure: Payload) -> Exception:
    where, summary, text, notes, payload, problem = decode(failure)
    error = None
    try:
        error = decode(payload)
    except Exception as reason:
        problem = f"cannot be unpickled ({reason})"
    if not isinstance(error, Exception):
        error = Error(f"{where} raised {summary}, which {problem or 'does not unpickle as an exception'}.")
    set_attributes(error, {"__notes__": notes, "__cause__": RemoteTraceback(f"\n{text.rstrip()}")})
    return error


def unsendable(what: str, error: BaseException) -> Error:
    return Error(f"{what} cannot be pickled: {error}")


def unreadable(what: str, error: BaseException) -> Error:
    return Error(f"{what} cannot be unpickled: {type(error).__name__}: {error}")
