"""`Identity`, the name of an actor or a pool in the step ids inside a durable run."""

from __future__ import annotations

from collections.abc import Callable


class Identity:
    """Is the same for an actor that a later process starts in the same way. `str` gives its text.

    The text may take a digest of the arguments of `__init__`, which most programs never need. So it can be given as a
    function, which is called when the text is first asked for. Any thread may ask.
    """

    __slots__ = ("_text",)

    def __init__(self, text: str | Callable[[], str]) -> None:
        self._text = text

    def __str__(self) -> str:
        if not isinstance(text := self._text, str):
            self._text = text = text()
        return text
