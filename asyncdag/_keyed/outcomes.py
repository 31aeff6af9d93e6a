"""`Outcome`, which makes the stored answer of a call that changes nothing, and the functions that replay an answer.

A caller that is repeated gets the stored answers of the calls that have changed a state. If its other calls ran again,
they would meet the state that its *later* calls have left, and could undo their work. So those calls have answers too.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .._errors import Error, RecoveryFailed, Return
from .._store import values
from .protocol import Terms
from .tables import Answer

RESULT, RETURN, ERROR, STREAM, EMPTY_STREAM, LOST = "result", "return", "error", "stream", "empty stream", "lost"
"""The kinds of stored answer.

`RETURN` has the value of a `Return`. The two kinds of stream have changed the state, and their items are not stored.
`LOST` stands for a result or for items that could not be stored.
"""


class Outcome:
    """What a call has given its caller so far. It becomes the call's answer if the state stays as it was."""

    __slots__ = ("_items", "_name", "_size", "_terms")

    def __init__(self, terms: Terms, name: str) -> None:
        self._terms, self._name = terms, name
        self._items: list[bytes] | None = []
        """A stream's items as stored values, or `None` once they cannot all be stored."""
        self._size = 0

    def add(self, item: object) -> None:
        if self._items is not None:
            try:
                self._items.append(values.dump(item, "An item"))
                self._size += len(self._items[-1])
            except Error:
                self._items = None
            if self._size > values.MAX_BYTES:
                self._items = None

    def of_result(self, kind: str, result: object) -> Answer:
        try:
            return self._answer(kind, values.dump(result, "The result"), None)
        except Error:
            return Answer(self._terms.digest, LOST, b"")

    def of_error(self, error: Exception) -> Answer:
        try:
            return self._answer(ERROR, values.dump_exception(error, self._name), self._terms.retry)
        except Error:
            return Answer(self._terms.digest, LOST, b"", None, self._terms.retry)

    def _answer(self, kind: str, value: bytes, raised_at: int | None) -> Answer:
        if self._items is None:
            raise Error("The items cannot be stored.")
        items = values.dump(self._items, "The items") if self._items else None
        return Answer(self._terms.digest, kind, value, items, raised_at)


def replay_items(answer: Answer, name: str) -> Iterator[Any]:
    """Yield the items that a stream's answer has. `replay` then gives the stream's end."""
    for item in _load(answer.items, name) if answer.items else ():
        yield _load(item, name)


def replay(answer: Answer, name: str) -> Any:
    """Return or raise what the call that has stored an answer did."""
    if answer.kind == STREAM:
        raise RecoveryFailed(f"The stream {name} has taken effect, but its items were lost on the way.")
    if answer.kind == LOST:
        raise RecoveryFailed(
            f"{name} repeats a call whose outcome could not be stored, and running it again could give another. Have "
            "the method give plain data, of at most 64 MiB."
        )
    if answer.kind == ERROR:
        try:
            raise values.load_exception(answer.value, f"{name} has raised already, but its stored exception")
        except values.Unreadable as error:
            raise Error(*error.args) from None
    value = _load(answer.value, name)
    if answer.kind == RETURN:
        raise Return(value)
    return value


def last_items(answer: Answer | None, name: str) -> list[Any] | None:
    """If a stream has stored a change, return the items that follow its end: the value of its `Return`, or none."""
    return _load(answer.value, name) or [] if answer is not None and answer.kind == STREAM else None


def _load(value: bytes, name: str) -> Any:
    try:
        return values.load(value, f"{name} has taken effect, but its stored result")
    except values.Unreadable as error:
        raise Error(*error.args) from None
