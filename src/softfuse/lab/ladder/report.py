"""A run of the ladder, and the model's predictions, as tables."""

from collections.abc import Callable, Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table

from softfuse.lab import tables
from softfuse.lab.ladder import rungs
from softfuse.lab.ladder.model import Prediction
from softfuse.lab.ladder.runs import Climb, Run, Step
from softfuse.lab.tables import figure, heading, text

LEGEND = (
    "GB/s is modelled bytes over time, so it can exceed the copy's when a cache serves a second read. "
    "'Of copy' is the copy's time over the rung's. Speed-up is over unfused_chain."
)


def render(run: Run) -> Iterator[RenderableType]:
    yield text(tables.machine(run.machine))
    first = run.climbs[0]
    yield heading(f"softmax of {first.rows} × {first.width} float32")
    headings = ("rung", "error", "modelled bytes", "µs", "GB/s", "of copy", "speed-up")
    copy = ("a copy", "", "", figure(first.copy_microseconds), figure(first.copy_gb_per_s, ",.0f"), "", "")
    yield tables.table(headings, [*(_line(first, step) for step in first.steps), copy])
    yield text(LEGEND)

    if len(run.climbs) > 1:
        yield heading(f"Share of copy by width, with about {first.rows * first.width:,} values")
        yield _by_width(run, _share)
    for climb in run.by_width:
        yield from (text(f"{step.rung} {step.note}") for step in climb.steps if step.note)
    if any(step.counters for step in first.steps):
        yield heading("DRAM bytes by Nsight Compute, over modelled bytes")
        yield _by_width(run, lambda _, step: figure(_dram(step), ".2f"))
        yield heading("Times that the matrix is read: from the L2 cache / from DRAM")
        yield _by_width(run, _reads)

    barriers = rungs.BARRIERS_PER_TREE
    yield heading(f"Two trees ({2 * barriers} barriers a row) and one tree ({barriers})")
    lines = [(c.input, *map(_error, (c.difference, c.two_trees_error, c.one_tree_error))) for c in run.trees]
    yield tables.table(("input", "largest difference", "error of two", "error of one"), lines)

    yield heading("Without subtracting the maximum")
    yield tables.table(
        ("input", "NaN", "zero", "error", "error with it"),
        [
            (
                f"logits {c.shift:+g}",
                f"{c.nan_share:.1%}",
                f"{c.zero_share:.1%}",
                _error(c.error_without),
                _error(c.error_with),
            )
            for c in run.shifts
        ],
    )


def predictions(found: Sequence[Prediction]) -> Table:
    return tables.table(
        ("rung", "bytes", "FLOP/byte", "speed-up at most", "µs at least"),
        [
            (
                one.name + " (refuses this width)" * (not one.fits),
                f"{one.bytes:,}",
                f"{one.flops_per_byte:.3f}",
                f"{one.speedup_ceiling:.2f}×",
                f"{one.least_microseconds:,.2f}",
            )
            for one in found
        ],
    )


def _line(climb: Climb, step: Step) -> tuple[object, ...]:
    time, chain = step.microseconds, climb.steps[0].microseconds
    modelled = f"{step.bytes / (climb.rows * climb.width):g}MN = {step.bytes:,}"
    if time is None:
        return (step.rung, "", modelled, _share(climb, step), "", "", "")
    rate, speedup = f"{step.bytes / time / 1000:,.0f}", f"{chain / time:.2f}×" if chain else ""
    return (step.rung, _error(step.error), modelled, figure(time), rate, _share(climb, step), speedup)


def _share(climb: Climb, step: Step) -> object:
    share = climb.share_of_copy(step)
    if share is None:
        return text(str(step.note).partition(":")[0], "yellow")
    return format(share, ".2f" if share >= 0.1 else ".3f")


def _by_width(run: Run, cell: Callable[[Climb, Step], object]) -> Table:
    climbs = run.by_width
    lines = [(step.rung, *(cell(c, c.steps[number]) for c in climbs)) for number, step in enumerate(climbs[0].steps)]
    return tables.table(("rung", *(climb.width for climb in climbs)), lines)


def _dram(step: Step) -> float | None:
    return (step.counters.dram_read + step.counters.dram_written) / step.bytes if step.counters else None


def _reads(climb: Climb, step: Step) -> str:
    size = 4 * climb.rows * climb.width
    return f"{step.counters.l2_read / size:.1f}/{step.counters.dram_read / size:.1f}" if step.counters else "-"


def _error(error: float | None) -> str:
    return "not finite" if error is None else f"{error:.1e}"
