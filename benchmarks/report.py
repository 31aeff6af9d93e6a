"""Markdown tables and the plot. Every figure is the median of the rounds."""

import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.runner import Results
from benchmarks.suites import CONTENDERS, US, Suite

METRICS = {
    "median": "median",
    "p99": "p99",
    "rate": "rate",
    "cpu": "CPU each",
    "growth": "growth",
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
    if metric == "growth":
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


def lead_lines(suite: Suite, results: Results) -> Iterator[list[str]]:
    for key, entries in results.items():
        row = suite.rows[key]
        targets = {row.metric: row.lead} | ({"p99": 1} if row.p99 else {})
        for metric, target in targets.items():
            ours = figure(results, key, US, metric)
            peers = {n: value for n in entries if CONTENDERS[n].peer and (value := figure(results, key, n, metric))}
            if target and ours and peers:
                best = (max if metric == "rate" else min)(peers, key=peers.get)
                lead = ours / peers[best] if metric == "rate" else peers[best] / ours
                cells = [show(ours, metric), f"{show(peers[best], metric)} ({best})", show(lead, "ratio")]
                yield [f"{row.title}: {metric}", *cells, f"{target:g}x", verdict(lead >= target)]


def bound_lines(suite: Suite, results: Results) -> Iterator[list[str]]:
    for bound in suite.bounds:
        row = suite.rows[bound.row]
        value = figure(results, bound.row, row.contenders[0], row.metric)
        base = figure(results, *bound.over, row.metric) if bound.over else 1
        if value is None or not base:
            continue
        value, unit = value / base, "ratio" if bound.over else row.metric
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

    rows = {key: row for key, row in suite.rows.items() if row.lead}
    picture = Figure(figsize=(11, 1.05 * len(rows) + 0.5), layout="constrained")
    for axes, (key, row) in zip(picture.subplots(len(rows) // 2, 2).flat, rows.items(), strict=True):
        values = {name: value for name in results[key] if (value := figure(results, key, name, row.metric))}
        names = sorted(values, key=values.get, reverse=row.metric != "rate")
        colours = ["#1f6feb" if name == US else "#8c959f" if CONTENDERS[name].peer else "#d8dee4" for name in names]
        bars = axes.barh(names, [values[name] for name in names], color=colours)
        axes.bar_label(bars, [show(values[name], row.metric) for name in names], padding=3, fontsize=9)
        reading = "rate, longer is better" if row.metric == "rate" else "median latency, shorter is better"
        axes.set_title(f"{row.title}\n{reading}", loc="left", fontsize=10)
        axes.set_xticks([])
        axes.margins(x=0.2)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    path.parent.mkdir(exist_ok=True)
    picture.savefig(path, dpi=110)
