"""The style that all plots share. Importing this file loads matplotlib."""

import io
import warnings
from collections.abc import Callable

import matplotlib
from matplotlib.figure import Figure

COLOURS = ("#777777", "#E69F00", "#D55E00", "#56B4E9", "#CC79A7", "#7B3294", "#009E73", "#999933", "#0072B2")
MARKERS = "sv^DPXd*o"

_STYLE = {
    "text.parse_math": False,  # Labels come from saved runs, so a $ in one must not start mathtext.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


def png(draw: Callable[[Figure], None], size: tuple[float, float]) -> bytes:
    return image(draw, size, "png")


def image(draw: Callable[[Figure], None], size: tuple[float, float], format: str) -> bytes:
    """`size` is in inches, and `format` is one of matplotlib's, such as "svg"."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure, content = Figure(size, dpi=120), io.BytesIO()
        draw(figure)
        figure.savefig(content, format=format)
    return content.getvalue()


def plain_log_ticks(axis: matplotlib.axis.Axis, steps: tuple[float, ...] = (1, 2, 5)) -> None:
    """Labels a log axis with plain numbers, such as 0.1 and 1,000. The default labels need mathtext, which is off."""
    axis.set_major_locator(matplotlib.ticker.LogLocator(subs=steps, numticks=100))
    axis.set_major_formatter(lambda value, _: f"{value:,g}")
    axis.set_minor_locator(matplotlib.ticker.NullLocator())
