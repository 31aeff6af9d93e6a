"""What `programs/printing.py` has to show."""

import collections
import re

_OF_AN_ACTOR = re.compile(r"^\(.*pid=\d+.*?\) (.+)$", re.MULTILINE)

ENVIRONMENT = {"RAY_DEDUP_LOGS": "0", "RAY_COLOR_PREFIX": "0"}


def check_shows_everything_once(program):
    before, after = program.finish().split("returned\n")
    said = ["kept speaks", "kept leaves", "stopped leaves", "crashing crashes", "rank leaves", "rank leaves"]
    expected = [*said, *[f"line {number}" for number in range(20_000)]]
    assert collections.Counter(_OF_AN_ACTOR.findall(before)) == collections.Counter(expected)
    assert sorted(_OF_AN_ACTOR.findall(program.stderr)) == sorted(f"{words} on stderr" for words in said)
    assert "asyncdag.shutdown" not in before + after + program.stderr
