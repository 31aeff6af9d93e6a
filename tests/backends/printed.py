"""What `programs/printing.py` has to show."""

import collections
import re

_OF_AN_ACTOR = re.compile(r"^\(.*pid=(\d+).*?\) (.*)$", re.MULTILINE)
_CHATTER = "".join(f"line {number}" for number in range(20_000))

ENVIRONMENT = {"RAY_DEDUP_LOGS": "0", "RAY_COLOR_PREFIX": "0"}


def _said_by_each_actor(output):
    """Join each actor's lines. Ray's log monitor breaks a line in two if it reads while the actor is writing it."""
    lines = collections.defaultdict(list)
    for pid, line in _OF_AN_ACTOR.findall(output):
        lines[pid].append(line)
    texts = ["".join(parts).replace(_CHATTER, "<chatter>") for parts in lines.values()]
    return sorted(text if len(text) < 200 else f"{text[:100]}<{len(text)} in all>{text[-100:]}" for text in texts)


def check_shows_everything_once(program):
    before, after = program.finish().split("returned\n")
    assert _said_by_each_actor(before) == [
        "crashing crashes",
        "kept speaks<chatter>kept leaves",
        "rank leaves",
        "rank leaves",
        "stopped leaves",
    ]
    assert _said_by_each_actor(program.stderr) == [
        "crashing crashes on stderr",
        "kept speaks on stderrkept leaves on stderr",
        "rank leaves on stderr",
        "rank leaves on stderr",
        "stopped leaves on stderr",
    ]
    assert "asyncdag.shutdown" not in before + after + program.stderr
