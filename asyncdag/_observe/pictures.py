"""Renders a `Diagram` as a Mermaid flowchart, or as an image file through Graphviz."""

from __future__ import annotations

import os
import pathlib
import re

from .._plan.plan import Carries
from .diagrams import RESULT, Diagram

INK, ACTOR_FILL, LOOP_FILL, END_FILL = "#33415c", "#dfe7f5", "#f4f7fc", "#fdf0d0"

_FORMATS = ("svg", "png", "pdf")
_MERMAID_ARROWS = {Carries.VALUE: "-->", Carries.STREAM: "==>", Carries.SIGNAL: "-.->"}
_DOT_ARROWS = {Carries.VALUE: "solid", Carries.STREAM: "bold", Carries.SIGNAL: "dashed"}
# Mermaid reads labels as HTML and as Markdown, where an underscore is markup unless it is inside a word.
_MERMAID_MARKUP = re.compile(r"[^\w .,()]|(?<![^\W_])_|_(?![^\W_])")


def to_mermaid(diagram: Diagram) -> str:
    lines = ["flowchart LR"]
    lines += [f"  {key}([{_for_mermaid(diagram.labels[key])}])" for key in (*diagram.inputs, RESULT)]
    for index, (actor, loops) in enumerate(diagram.actors.items()):
        lines.append(f"  subgraph a{index}[{_for_mermaid(actor)}]")
        for loop, nodes in loops.items():
            lines.append(f"    subgraph loop_{nodes[0]}[{_for_mermaid(loop)}]")
            lines += [f"      {key}[{_for_mermaid(diagram.labels[key])}]" for key in nodes]
            lines.append("    end")
        lines.append("  end")
    lines += [f"  {source} {_MERMAID_ARROWS[carries]} {target}" for source, target, carries in diagram.arrows]
    return "\n".join(lines) + "\n"


def _for_mermaid(label: str) -> str:
    """Quote a label, with a numeric entity in place of each character that Mermaid could take for markup."""
    return '"' + _MERMAID_MARKUP.sub(lambda match: f"#{ord(match[0])};", label) + '"'


def draw(diagram: Diagram, path: str | os.PathLike[str]) -> None:
    """Write an image of the diagram, in the format that the file's suffix names."""
    file = pathlib.Path(path)
    kind = file.suffix[1:].lower()
    if kind not in _FORMATS:
        raise ValueError(f"draw cannot tell a format from the name {file.name!r}. End it with .svg, .png or .pdf.")
    try:
        import graphviz
    except ImportError as error:
        error.add_note("draw needs Graphviz: pip install graphviz, and the program dot.")
        raise

    def text(label: str) -> object:
        return graphviz.escape(label.replace("&", "&amp;"))  # dot expands entities even in plain labels.

    look = {"fontname": "Helvetica", "fontsize": "11", "color": INK, "style": "rounded,filled"}
    picture = graphviz.Digraph(
        graph_attr={**look, "rankdir": "LR", "label": text(diagram.title), "labelloc": "t", "labeljust": "l"},
        node_attr={**look, "shape": "box", "fillcolor": "white", "height": "0.35"},
        edge_attr={"color": INK, "arrowsize": "0.7"},
    )
    for key in (*diagram.inputs, RESULT):
        picture.node(key, text(diagram.labels[key]), shape="ellipse", fillcolor=END_FILL)
    for index, (actor, loops) in enumerate(diagram.actors.items()):
        with picture.subgraph(name=f"cluster_a{index}") as outer:
            outer.attr(label=text(actor), fillcolor=ACTOR_FILL)
            for loop, nodes in loops.items():
                with outer.subgraph(name=f"cluster_{nodes[0]}") as inner:
                    inner.attr(label=text(loop), fillcolor=LOOP_FILL, color=LOOP_FILL)
                    for key in nodes:
                        inner.node(key, text(diagram.labels[key]))
    for source, target, carries in diagram.arrows:
        picture.edge(source, target, style=_DOT_ARROWS[carries])
    file.write_bytes(picture.pipe(format=kind))
