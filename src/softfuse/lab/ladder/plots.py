"""A run of the ladder as plots."""

import math
from functools import partial
from typing import Any

from matplotlib.figure import Figure

from softfuse.lab import drawing
from softfuse.lab.ladder.model import FLOPS_PER_VALUE
from softfuse.lab.ladder.runs import Run
from softfuse.lab.tables import printable


def draw(run: Run) -> dict[str, bytes]:
    """The PNG content of each plot, by file name."""
    return {
        "speed-by-width.png": drawing.png(partial(_speed_by_width, run), (9, 4.8)),
        "roofline.png": drawing.png(partial(_roofline, run), (9, 4.8)),
    }


def _style(number: int, rung: str) -> dict[str, Any]:
    pick = number % len(drawing.COLOURS)
    return {"color": drawing.COLOURS[pick], "marker": drawing.MARKERS[pick], "label": printable(rung)[:40]}


def _card(run: Run) -> str:
    return printable(run.machine.get("device", "an unnamed card"))[:60]


def _speed_by_width(run: Run, figure: Figure) -> None:
    axes, climbs = figure.subplots(), run.by_width
    widths = [climb.width for climb in climbs]
    for number, step in enumerate(climbs[0].steps):
        shares = [climb.share_of_copy(climb.steps[number]) or math.nan for climb in climbs]
        axes.plot(widths, shares, markersize=5, **_style(number, step.rung))
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="a copy")
    values = run.climbs[0].rows * run.climbs[0].width
    axes.set(xscale="log", xlabel="width", ylabel="share of copy speed", ylim=(0, None))
    axes.set_title(f"Softmax of about {values:,} float32 values on {_card(run)}")
    axes.set_xticks(widths, [f"{width:,}" for width in widths], rotation=30)
    axes.minorticks_off()
    figure.legend(loc="outside right center", reverse=True)


def _roofline(run: Run, figure: Figure) -> None:
    axes, climb = figure.subplots(), run.climbs[0]
    flops, peak, bandwidth = FLOPS_PER_VALUE * climb.rows * climb.width, run.matmul_gflops, climb.copy_gb_per_s
    for number, step in enumerate(climb.steps):
        if step.microseconds:
            point = (flops / step.bytes, flops / step.microseconds / 1000)
            axes.plot(*point, linestyle="", markersize=8, fillstyle="none", **_style(number, step.rung))
    intensities = sorted([0.08, peak / bandwidth, max(3 * peak / bandwidth, 1)])
    label = f"copy, {bandwidth:,.0f} GB/s; matrix\nproduct, {peak / 1000:,.1f} TFLOP/s"
    axes.plot(intensities, [min(peak, bandwidth * i) for i in intensities], color="black", linewidth=1, label=label)
    axes.set(xscale="log", yscale="log", xlabel="FLOP per modelled byte", ylabel="GFLOP/s")
    axes.set_title(f"Roofline for {climb.rows} × {climb.width} float32 on {_card(run)}")
    drawing.plain_log_ticks(axes.xaxis)
    drawing.plain_log_ticks(axes.yaxis)
    figure.legend(loc="outside right center", reverse=True)
