"""Runs of the study as plots."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from softfuse.lab import drawing
from softfuse.lab.study.compare import HYPOTHESIS, Comparison, Figure
from softfuse.lab.study.samples import LAUNCHES
from softfuse.lab.tables import printable

Series = dict[str, tuple[str, str]]
"""Maps the label of each series to its launch kind and its clock."""

_LAUNCH_LABELS = {"ordinary": "ordinary launches", "graph": "graph replay"}
_COLOURS = tuple(drawing.COLOURS[number] for number in (8, 2, 6, 4))


def draw(comparison: Comparison) -> dict[str, bytes]:
    """The PNG content of each plot, by file name."""
    events, evicted = ({label: (key, clock) for key, label in _LAUNCH_LABELS.items()} for clock in ("event", "evicted"))
    panels = {"event": ("Event interval", events), "evicted": ("One call from an emptied L2 cache", evicted)}
    for launch, label in _LAUNCH_LABELS.items():
        clocks = {clock: (launch, clock) for clock in ("event", "one_call", "enqueue", "batch")}
        panels[f"clocks-{launch}"] = (f"The four clocks, with {label}", clocks)
    size = (max(2 + 2.3 * len(comparison.row_counts), 8), 5.2)
    files = {f"{name}.png": drawing.png(partial(_panels, comparison, *panel), size) for name, panel in panels.items()}
    return files | {"hypothesis.png": drawing.png(partial(_hypothesis, comparison), (7, 4))}


def _cards(comparison: Comparison) -> str:
    names = (printable(record.machine.get("device", "an unnamed card"))[:40] for record in comparison.records)
    return " and ".join(dict.fromkeys(names))[:100]


def _whiskers(figures: Sequence[Figure]) -> list[list[float]]:
    return [[max(f.middle - f.low, 0) for f in figures], [max(f.high - f.middle, 0) for f in figures]]


def _panels(comparison: Comparison, title: str, series: Series, canvas: Canvas) -> None:
    # An empty call's event time is next to nothing, and would stretch the scale.
    variants = [name for name in comparison.families if name != "empty"]
    row: Sequence[Axes] = list(canvas.subplots(1, len(comparison.row_counts), sharey=True, squeeze=False)[0])
    for axes, rows in zip(row, comparison.row_counts, strict=True):
        for number, (label, (launch, clock)) in enumerate(series.items()):
            shift = (number - (len(series) - 1) / 2) * 0.8 / len(series)
            found = ((y + shift, comparison.figure(rows, name, launch, clock)) for y, name in enumerate(variants))
            points = {y: figure for y, figure in found if figure and figure.middle}
            figures, colour = list(points.values()), _COLOURS[number]
            style: dict[str, Any] = {
                "color": colour,
                "markersize": 3.5,
                "capsize": 2,
                "label": label if axes is row[0] else None,
            }
            axes.errorbar([f.middle for f in figures], list(points), xerr=_whiskers(figures), fmt="o", **style)
            if len(series) <= 2:
                for y, f in points.items():
                    axes.annotate(
                        f" {f.middle:.1f}", (f.high, y), (3, -2.5), "data", "offset points", color=colour, size=7
                    )
        axes.set(xscale="log", xlabel="µs per call", title=f"{rows} × {comparison.method.width}")
        axes.margins(x=0.22 if len(series) <= 2 else 0.05)
        axes.set_yticks([y + 0.5 for y in range(len(variants))], minor=True)
        axes.grid(axis="y", which="major", visible=False)
        axes.grid(axis="y", which="minor")
        axes.tick_params(axis="y", which="both", length=0)
        drawing.plain_log_ticks(axes.xaxis, (1, 3))
    labels = [printable(name)[:40] + " (teaching)" * (comparison.families[name] == "baseline") for name in variants]
    row[0].set_yticks(range(len(variants)), labels)
    row[0].set_ylim(len(variants) - 0.5, -0.5)
    canvas.suptitle(f"{title}: rms_softmax on {_cards(comparison)}\n{comparison.spread}")
    canvas.legend(loc="outside lower center", ncols=len(series))


def _hypothesis(comparison: Comparison, canvas: Canvas) -> None:
    axes, counts = canvas.subplots(), comparison.row_counts
    for number, launch in enumerate(LAUNCHES):
        contests = [contest for contest in comparison.hypothesis() if contest.launch == launch]
        places = [counts.index(contest.rows) + 0.36 * (number - 0.5) for contest in contests]
        ratios = [Figure.spanning(contest.ratios) for contest in contests]
        style: dict[str, Any] = {
            "yerr": _whiskers(ratios),
            "capsize": 3,
            "color": _COLOURS[number],
            "label": _LAUNCH_LABELS[launch],
        }
        bars = axes.bar(places, [ratio.middle for ratio in ratios], 0.34, **style)
        axes.bar_label(bars, fmt="%.2f", label_type="center", color="white")
    axes.axhline(HYPOTHESIS, color="black", linestyle="--", linewidth=1, label=f"the hypothesis, {HYPOTHESIS}")
    axes.set_xticks(range(len(counts)), map(str, counts))
    axes.grid(axis="x", visible=False)
    axes.set(xlabel=f"rows of {comparison.method.width:,}", ylabel="best local time / best retained time")
    axes.set_title(f"Retained against local, by event time\n{_cards(comparison)}; whiskers span the runs")
    canvas.legend(loc="outside lower center", ncols=3)
