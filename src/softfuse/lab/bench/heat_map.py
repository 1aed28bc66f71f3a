"""A benchmark run as a heat map, with a column for each width and a line for each operation, dtype and row count."""

import math
from collections.abc import Callable, Sequence

import numpy
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from softfuse.lab import drawing, tables
from softfuse.lab.bench.cases import CPU_VALUES, Case
from softfuse.lab.bench.runs import TIE_RATIO, Result, Run

Cells = dict[tuple[str, int], float]
"""A speed ratio for each line and width. Where cases share a cell, it holds the worst of them."""
MAX_SIDE = 200
CELL_INCHES = (0.33, 0.21)


def image(run: Run, format: str) -> bytes:
    matrices = [result for result in run.results if result.case.is_matrix]
    most = max((math.prod(result.case.shape) for result in matrices), default=0)

    def is_large(case: Case) -> bool:
        """Also true of the run's biggest cases, so that a sweep that shrank to fit memory keeps its "large" lines."""
        return case.is_large or 4 * math.prod(case.shape) > 3 * max(most, CPU_VALUES)

    def worst(results: Sequence[Result], ratio_of: Callable[[Result], float | None]) -> Cells:
        cells: Cells = {}
        for result in results:
            at = _line(result.case, is_large(result.case)), result.case.shape[1]
            if ratio := ratio_of(result):
                cells[at] = min(ratio, cells.get(at, ratio))
        return cells

    large = [result for result in matrices if is_large(result.case)]
    leads, shares = worst(matrices, lambda r: r.lead), worst(large, lambda r: r.share_of_copy)
    if not leads:
        raise ValueError("needs a case of ROWSxWIDTH in which softfuse and a peer were both timed")
    panels = {"Speed over the best correct peer": (leads, 3.0), "Large inputs: share of a copy's speed": (shares, 2.0)}
    panels = {title: panel for title, panel in panels.items() if panel[0]}
    widths = sorted({width for _, width in (*leads, *shares)})
    heights = [len({line for line, _ in cells}) for cells, _ in panels.values()]
    if max(len(widths), sum(heights)) > MAX_SIDE:
        raise ValueError(f"draws at most {MAX_SIDE} widths and {MAX_SIDE} lines")

    def draw(figure: Figure) -> None:
        figure.suptitle(f"{tables.printable(run.machine.get('device', ''))}. In bold: below {TIE_RATIO}")
        every = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
        for axes, (title, (cells, reach)) in zip(every, panels.items(), strict=True):
            _panel(axes, cells, widths, reach)
            axes.set_title(title, loc="left")
        every[-1].set_xlabel("width")

    size = (4 + CELL_INCHES[0] * max(len(widths), 10), 0.6 + 1.1 * len(panels) + CELL_INCHES[1] * sum(heights))
    return drawing.image(draw, size, format)


def _line(case: Case, is_large: bool) -> str:
    rows = "large" if is_large else f"{case.shape[0]:,} row{'s' * (case.shape[0] > 1)}"
    return f"{case.operation}{' + backward' * case.backward}, {case.dtype}, {rows}"


def _panel(axes: Axes, cells: Cells, widths: Sequence[int], reach: float) -> None:
    """Draws one grid of cells. The colour scale runs from 1 / `reach` to `reach`."""
    lines = list(dict.fromkeys(line for line, _ in cells))
    grid = numpy.array([[cells.get((line, width), numpy.nan) for width in widths] for line in lines])
    axes.pcolormesh(grid, cmap="RdBu", norm=LogNorm(1 / reach, reach), edgecolors="white", linewidth=0.5)
    for (y, x), value in numpy.ndenumerate(grid):
        if value > 0:
            style = {"weight": "bold" if value < TIE_RATIO else "normal"}
            colour = "white" if max(value, 1 / value) > reach**0.6 else "black"
            label = f"{value:.2f}" if value < 9.995 else f"{value:.0f}"
            axes.text(x + 0.5, y + 0.5, label, style, color=colour, size=7, ha="center", va="center")
    axes.set_xticks(numpy.arange(len(widths)) + 0.5, [f"{width:,}" for width in widths], rotation=90)
    axes.set_yticks(numpy.arange(len(lines)) + 0.5, lines)
    axes.invert_yaxis()
    axes.grid(False)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
