"""The pages of the manual, and the programs in them."""

import dataclasses
import pathlib
import re

ROOT = pathlib.Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]

FENCE = re.compile(r"^```(?P<language>\w*)\n(?P<body>.*?)^```$", re.MULTILINE | re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Block:
    page: pathlib.Path
    line: int
    source: str
    output: str | None

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def is_suite(self):
        return re.search(r"^(async )?def test_", self.source, re.MULTILINE) is not None

    @property
    def needs_ray(self):
        return self.page == README or re.search(r"^(import|from) ray\b", self.source, re.MULTILINE) is not None


def blocks(page):
    text = page.read_text()
    fences = list(FENCE.finditer(text))
    for fence, following in zip(fences, [*fences[1:], None], strict=False):
        if fence["language"] == "python":
            shown = following and following["language"] == "text" and text[fence.end() : following.start()].isspace()
            yield Block(
                page, text.count("\n", 0, fence.start()) + 1, fence["body"], following["body"] if shown else None
            )


def prose(page):
    return FENCE.sub("", page.read_text())
