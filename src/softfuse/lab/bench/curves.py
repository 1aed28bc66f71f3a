"""A benchmark run as one curve for each contender: its share of a copy's speed, against the width of a row."""

from collections.abc import Sequence
from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from softfuse.lab import drawing
from softfuse.lab.bench.runs import YARDSTICKS, Result, Run
from softfuse.lab.tables import printable

NAMES = {"compile": "torch.compile", "quack": "QuACK", "liger": "Liger", "scipy": "SciPy"}
PEER_COLOURS = ("#777777", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#7B3294")
INCHES = (8, 4.2)
"""At this size the text stays legible when a page shows the image 800 pixels wide."""


def image(run: Run, format: str) -> bytes:
    results = longest_series(run)
    case, card = results[0].case, printable(run.machine.get("device", "an unnamed device"))[:60]
    measured = dict.fromkeys(name for result in results for name in result.measurements)
    peers = [name for name in measured if name not in ("softfuse", *YARDSTICKS)]
    # Many kernels lose their vector loads at other widths, so one curve through all the widths would zigzag.
    panels = {
        "widths that are a multiple of 8": [result for result in results if result.case.shape[1] % 8 == 0],
        "other widths": [result for result in results if result.case.shape[1] % 8],
    }
    panels = {title: shown for title, shown in panels.items() if shown}

    def draw(figure: Figure) -> None:
        figure.suptitle(f"{case.title} in {case.dtype} on {card}", size=13)
        every = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
        for axes, (title, shown) in zip(every, panels.items(), strict=True):
            _panel(axes, shown, peers)
            axes.set_title(title, size=11)
        every[0].set_ylim(bottom=0)
        every[0].set_ylabel("speed, as a share of a memory copy's", size=11)
        figure.legend(handles=every[0].lines, loc="outside lower center", ncols=6, fontsize=11, columnspacing=1.2)

    return drawing.image(draw, INCHES, format)


def longest_series(run: Run) -> list[Result]:
    """The case with the most rows at each width, of the operation and dtype with most widths. bfloat16 wins ties."""
    series: dict[tuple[str, str], dict[int, Result]] = {}
    for result in sorted((r for r in run.results if r.case.is_matrix and r.share_of_copy), key=lambda r: r.case.shape):
        series.setdefault((result.case.title, result.case.dtype), {})[result.case.shape[1]] = result
    chosen = max(series, key=lambda key: (len(series[key]), key[1] == "bfloat16"), default=None)
    if chosen is None or len(series[chosen]) < 2:
        raise ValueError("needs cases of ROWSxWIDTH at two or more widths, in which softfuse and a copy were timed")
    return [result for _, result in sorted(series[chosen].items())]


def _panel(axes: Axes, results: Sequence[Result], peers: Sequence[str]) -> None:
    """A contender has no point at a width where it failed or was wrong."""
    ours = _points(results, "softfuse")
    axes.plot(*ours, "o-", color="#0072B2", markersize=4, linewidth=2.5, zorder=3, label="softfuse")
    for name, colour, marker in zip(peers, cycle(PEER_COLOURS), cycle(drawing.MARKERS)):
        label = NAMES.get(name, printable(name)[:20])
        axes.plot(*_points(results, name), color=colour, marker=marker, markersize=3.5, linewidth=1.2, label=label)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="a copy")
    axes.set_xscale("log")
    axes.set_xlabel("width: the values in a row", size=11)
    axes.tick_params(labelsize=10)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    drawing.plain_log_ticks(axes.xaxis, (1,))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _points(results: Sequence[Result], name: str) -> tuple[list[int], list[float]]:
    shares = {result.case.shape[1]: share for result in results if (share := result.share_of_copy_for(name))}
    return list(shares), list(shares.values())
