"""Cutting a folder of text files into passages that are short enough for the models."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

DEFAULT_FOLDER = Path(__file__).resolve().parents[2] / "docs"
SUFFIXES = (".md", ".rst", ".txt")
PASSAGE_CHARACTERS = 600


class BadFolder(Exception):
    pass


@dataclass(frozen=True)
class Passage:
    file: str
    line: int
    text: str


def read_passages(folder: Path) -> list[Passage]:
    if not folder.is_dir():
        raise BadFolder(f"{folder} is not a folder.")
    passages = []
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        hidden = any(part.startswith(".") for part in name.parts)
        if path.suffix.lower() in SUFFIXES and path.is_file() and not hidden:
            try:
                text = path.read_text(encoding="utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise BadFolder(f"Cannot read {path} as UTF-8 text: {error}") from error
            passages.extend(Passage(name.as_posix(), line, part) for line, part in split(text))
    if not passages:
        raise BadFolder(f"{folder} has no text in files that end in {', '.join(SUFFIXES)}.")
    return passages


def split(text: str) -> Iterator[tuple[int, str]]:
    """Yield each passage with its first line's number. One that is half full ends with its paragraph."""
    first, passage = 0, ""
    for number, line in enumerate(text.split("\n"), start=1):
        for piece in textwrap.wrap(line, PASSAGE_CHARACTERS) or [""]:
            limit = PASSAGE_CHARACTERS if piece else PASSAGE_CHARACTERS // 2
            if passage and len(passage) + len(piece) > limit:
                yield first, passage.strip()
                passage = ""
            if passage:
                passage += "\n" + piece
            else:
                first, passage = number, piece
    if passage:
        yield first, passage.strip()
