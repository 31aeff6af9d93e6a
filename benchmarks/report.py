"""Markdown tables and the plot. Every figure is the median of the rounds."""

import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.runner import Results
from benchmarks.suites import CONTENDERS, US, Suite

METRICS = {
    "median": "median",
    "p99": "p99",
    "rate": "rate",
    "ratio": "of the ideal",
    "cpu": "CPU each",
    "growth": "growth",
    "resident": "memory",
    "bare": "CPU, no graph",
    "added": "CPU added",
}


def figure(results: Results, row: str, name: str, metric: str) -> float | None:
    values = [figures[metric] for figures in results.get(row, {}).get(name, []) if figures and metric in figures]
    return statistics.median(values) if values else None


def show(value: float | None, metric: str) -> str:
    if value is None:
        return ""
    if metric == "ratio":
        return f"{value:.2f}x"
    if metric == "rate":
        return f"{value:,.0f}/s"
    if metric in ("growth", "resident"):
        return f"{value / 2**20:.2f} MiB"
    if metric in ("bare", "added"):
        return f"{value:.2%}"
    scale, unit = (1e6, "µs") if value < 0.9995e-3 else (1e3, "ms") if value < 0.9995 else (1, "s")
    return f"{value * scale:.3g} {unit}"


def table(head: list[str], lines: Iterable[list[str]]) -> str:
    body = list(lines)
    if not body:
        return ""
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [head, ["---"] * len(head), *body]) + "\n"


def verdict(met: bool) -> str:
    return "yes" if met else "**no**"


def figure_table(suite: Suite, results: Results) -> str:
    pairs = [(row, name) for row, entries in results.items() for name in entries]
    metrics = [m for m in METRICS if any(figure(results, *pair, m) is not None for pair in pairs)]

    def line(row: str, name: str) -> list[str]:
        rounds = results[row][name]
        title = suite.rows[row].title if name == next(iter(results[row])) else ""
        note = f" (failed {rounds.count(None)} of {len(rounds)})" if None in rounds else ""
        return [title, name + note, *(show(figure(results, row, name, m), m) for m in metrics)]

    return table(["workload", "contender", *(METRICS[m] for m in metrics)], (line(*pair) for pair in pairs))


class Lead(NamedTuple):
    ours: float
    peer: str
    theirs: float
    ratio: float


def lead_of(results: Results, row: str, metric: str) -> Lead | None:
    ours = figure(results, row, US, metric)
    peers = {n: value for n in results[row] if CONTENDERS[n].peer and (value := figure(results, row, n, metric))}
    if not (ours and peers):
        return None
    best = (max if metric == "rate" else min)(peers, key=peers.get)
    return Lead(ours, best, peers[best], ours / peers[best] if metric == "rate" else peers[best] / ours)


def lead_lines(suite: Suite, results: Results) -> Iterator[list[str]]:
    for key in results:
        row = suite.rows[key]
        for metric, target in ({row.metric: row.lead} | ({"p99": 1} if row.p99 else {})).items():
            if target and (lead := lead_of(results, key, metric)):
                cells = [
                    show(lead.ours, metric),
                    f"{show(lead.theirs, metric)} ({lead.peer})",
                    show(lead.ratio, "ratio"),
                ]
                yield [f"{row.title}: {metric}", *cells, f"{target:g}x", verdict(lead.ratio >= target)]


def bound_lines(suite: Suite, results: Results) -> Iterator[list[str]]:
    for bound in suite.bounds:
        row = suite.rows[bound.row]
        metric = bound.metric or row.metric
        value = figure(results, bound.row, row.contenders[0], metric)
        base = figure(results, *bound.over, metric) if bound.over else 1
        if value is None or not base:
            continue
        value, unit = value / base, "ratio" if bound.over else metric
        if bound.at_most is None:
            target, met = f"at least {show(bound.at_least, unit)}", value >= bound.at_least
        else:
            target, met = f"at most {show(bound.at_most, unit)}", value <= bound.at_most
        yield [bound.title, show(value, unit), target, verdict(met)]


def markdown(title: str, suite: Suite, results: Results) -> str:
    return (
        f"## {title}\n\n"
        + figure_table(suite, results)
        + table(["workload", US, "best peer", "lead", "target", "met"], lead_lines(suite, results))
        + table(["claim", "measured", "target", "met"], bound_lines(suite, results))
    )


def plot(suite: Suite, results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    leads = {row.title: lead for key, row in suite.rows.items() if (lead := lead_of(results, key, row.metric))}
    titles = sorted(leads, key=lambda title: leads[title].ratio)
    picture = Figure(figsize=(10, 0.3 * len(leads) + 0.8), layout="constrained")
    axes = picture.subplots()
    colours = ["#1f6feb" if leads[title].ratio >= 1 else "#8c959f" for title in titles]
    bars = axes.barh(titles, [leads[title].ratio - 1 for title in titles], left=1, color=colours)
    axes.bar_label(bars, [f"{leads[title].ratio:.1f}x {leads[title].peer}" for title in titles], padding=3, fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.2, 50), xlabel="asyncdag's speed, as a multiple of the best peer's")
    axes.set_xticks(ticks := [0.5, 1, 2, 5, 10, 20], [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(exist_ok=True)
    picture.savefig(path, dpi=110)
