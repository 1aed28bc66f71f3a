"""A benchmark run as tables."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from softfuse.lab import tables
from softfuse.lab.bench import overheads
from softfuse.lab.bench.cases import DECODE, FUSED, HEAD, PACKED, PREFILL, SAMPLING, SERVING
from softfuse.lab.bench.lm_head import GRADIENTS
from softfuse.lab.bench.runs import HEAD_YARDSTICKS, TIE_RATIO, YARDSTICKS, Measurement, Result, Run
from softfuse.lab.tables import text

LEGEND = "Times are µs per call. In brackets, softfuse's speed-up: below 1 it loses."
ERROR_YARDSTICKS = {"torch": "torch", "cudnn": "cuDNN"}
"""The peers whose error softfuse's is compared with, mapped to their names in a sentence."""
COLUMN_LEGEND = {
    "dense": "`dense` is softfuse's `attention` on a contiguous copy.",
    "apart": "`apart` is one call of softfuse for the chunk, and one for the decodes.",
    "unquantized": "`unquantized` is softfuse on the same values, in the queries' dtype. No peer takes an fp8 cache.",
    "fa4_tma": "`fa4_tma` gets the same keys in pages of 128, which it loads by TMA.",
    "unpenalised": "`unpenalised` is softfuse with the same filters, but with no penalty and no grammar mask.",
}
"""What a contender's column holds, where its name does not say."""


def render(run: Run) -> Iterator[RenderableType]:
    yield text(tables.machine(run.machine))
    groups: dict[str, list[Result]] = {}
    for result in run.results:
        groups.setdefault(result.case.title, []).append(result)
    for title, results in groups.items():
        yield tables.heading(title)
        yield _table(results)
        if results[0].case.operation in (*FUSED, *PREFILL, PACKED):
            yield from _figures("peak MiB beyond the inputs", results, lambda each: _mib(each.peak_bytes))
        if results[0].case.operation in HEAD:
            yield from _figures("peak MiB beyond the gradients", results, lambda each: _mib(each.extra_bytes))
            for name in dict.fromkeys(
                name for r in results for each in r.measurements.values() for name in _errors(each)
            ):
                yield from _figures(f"error of {name}", results, partial(_error, name))
        yield from map(text, _summary(results))
        if sustained := [result.sustained for result in results if result.sustained.measurements]:
            yield tables.heading(f"{title}, sustained")
            yield _table(sustained)
            yield from map(text, _summary(sustained))
    if lines := list(_host_time_lines(run)):
        yield tables.heading("Host time of an eager call")
        yield tables.table(("call", "softfuse µs", "torch µs", "ratio"), lines)
    yield Text()
    yield from map(text, _footer(run))


def _table(results: Sequence[Result]) -> Table:
    names = dict.fromkeys(name for result in results for name in result.measurements)
    peers = [name for name in names if name not in ("copy", "softfuse")]
    if results[0].case.is_prefill:
        return tables.table(("input", "softfuse", "TFLOP/s", *peers), (_prefill_line(r, peers) for r in results))
    if results[0].case.operation in HEAD:
        floors = [name for name in HEAD_YARDSTICKS if name in names]
        peers = [name for name in peers if name not in floors]
        headings = ("input", "path", "softfuse", *(each for name in floors for each in (name, f"of {name}")), *peers)
        return tables.table(headings, (_head_line(result, floors, peers) for result in results))
    if results[0].case.operation in SAMPLING:
        lines = (
            (r.case, _cell(r, "softfuse"), *(_cell(r, name, r.time("softfuse")) for name in peers)) for r in results
        )
        return tables.table(("input", "softfuse", *peers), lines)
    return tables.table(("input", "copy", "softfuse", "GB/s", "of copy", *peers), (_line(r, peers) for r in results))


def _figures(title: str, results: Sequence[Result], figure: Callable[[Measurement], str]) -> Iterator[Table]:
    """A table of one figure for each contender, if softfuse has that figure."""

    def cell(result: Result, name: str) -> str:
        return figure(result.measurements.get(name, Measurement()))

    names = dict.fromkeys(name for result in results for name in result.measurements if name not in YARDSTICKS)
    if any(cell(result, "softfuse") != "-" for result in results):
        yield tables.table((title, *names), ((r.case, *(cell(r, name) for name in names)) for r in results))


def _mib(size: int | None) -> str:
    return tables.figure(size and size / 2**20)


def _errors(measurement: Measurement) -> dict[str, float]:
    return measurement.errors or {}


def _error(name: str, measurement: Measurement) -> str:
    return tables.figure(_errors(measurement).get(name), ".1e")


def _line(result: Result, peers: Sequence[str]) -> tuple[object, ...]:
    ours, share = result.time("softfuse"), result.share_of_copy
    return (
        result.case,
        _cell(result, "copy"),
        _cell(result, "softfuse"),
        f"{result.case.least_bytes / ours / 1000:,.0f}" if ours else "",
        f"{share:.2f}" if share else "",
        *(_cell(result, name, versus=ours) for name in peers),
    )


def _prefill_line(result: Result, peers: Sequence[str]) -> tuple[object, ...]:
    ours = result.time("softfuse")
    rate = f"{result.case.flops / ours / 1e6:,.{2 if result.backend == 'reference' else 0}f}" if ours else ""
    return (result.case, _cell(result, "softfuse"), rate, *(_cell(result, name, versus=ours) for name in peers))


def _head_line(result: Result, floors: Sequence[str], peers: Sequence[str]) -> tuple[object, ...]:
    ours, path = result.time("softfuse"), (result.schedule or result.backend).partition(":")[0]
    cells: list[object] = [result.case, path, _cell(result, "softfuse")]
    for name in floors:
        floor = result.time(name)
        cells += [_cell(result, name), f"{ours / floor:.3f}" if ours and floor else ""]
    return (*cells, *(_cell(result, name, versus=ours) for name in peers))


def _cell(result: Result, name: str, versus: float | None = None) -> Text:
    if name not in result.measurements:
        return Text("-", "dim")
    time = result.time(name)
    if time is None:
        return text(str(result.measurements[name].note).partition(":")[0], "yellow")
    if versus is None:
        return Text(f"{time:,.1f}")
    return Text(f"{time:,.1f} ({time / versus:.2f}×)", "red" if round(time / versus, 2) < 1 else "")


def _summary(results: Sequence[Result]) -> Iterator[str]:
    if results[0].case.operation in (*DECODE, *SERVING):
        yield f"softfuse's backend: {', '.join(dict.fromkeys(result.backend for result in results))}."
    large = [result for result in results if result.case.is_large]
    shares = [share for result in large or results if (share := result.share_of_copy)]
    if len(shares) > 1:
        among = f", in the {len(large)} large cases" if 0 < len(large) < len(results) else ""
        yield f"Share of copy{among}: {_spread(shares)}."
    leads = [lead for result in results if (lead := result.lead)]
    if len(leads) > 1:
        losses = sum(lead < TIE_RATIO for lead in leads)
        yield f"Speed over the best peer: {_spread(leads)}; below {TIE_RATIO} in {losses} of {len(leads)} cases."
    for peer, label in ERROR_YARDSTICKS.items():
        ratios = [
            ratio
            for result in results
            if (ours := result.measurements.get("softfuse")) and ours.microseconds
            if (theirs := result.measurements.get(peer))
            for ratio in _error_ratios(ours, theirs)
        ]
        if ratios:
            yield f"Error against float64: at most {max(ratios):#.3g} times {label}'s."
    notes: dict[str, list[str]] = {}
    for result in results:
        for name, measurement in result.measurements.items():
            if measurement.note:
                notes.setdefault(f"{name} {measurement.note}", []).append(str(result.case))
    for note, cases in notes.items():
        yield f"{note} ({'; '.join(cases)})"


def _error_ratios(ours: Measurement, theirs: Measurement) -> list[float]:
    """The gradients of an LM head are compared one by one."""
    pairs = [(_errors(ours)[name], _errors(theirs).get(name)) for name in GRADIENTS if name in _errors(ours)]
    return [error / other for error, other in pairs or [(ours.error or 0.0, theirs.error)] if other]


def _spread(ratios: Sequence[float]) -> str:
    return f"lowest {min(ratios):.3f}, geometric mean {statistics.geometric_mean(ratios):.3f}"


def _host_time_lines(run: Run) -> Iterator[tuple[str, ...]]:
    for case in overheads.CASES:
        ours, theirs = map(run.overheads.get, case.keys)
        if ours and theirs:
            yield case.title, f"{ours:,.1f}", f"{theirs:,.1f}", f"{ours / theirs:.2f}"


def _footer(run: Run) -> Iterator[str]:
    yield LEGEND
    if any(result.case.operation in DECODE for result in run.results):
        yield "In decoding, torch's backends read an unpaged copy of the cache, with one call for each distinct length."
    names = {name for result in run.results for name in result.measurements}
    yield from (sentence for name, sentence in COLUMN_LEGEND.items() if name in names)
    if any(result.case.operation == "windowed_attention" for result in run.results):
        yield "Torch's backends get the sliding window as a dense boolean mask, as they have no argument for one."
    if any(result.case.operation in HEAD for result in run.results):
        yield "`products` is the matrix products alone, and `of products` is softfuse's time over theirs."
        yield "An LM head's error is relative for a gradient, and otherwise the largest absolute one."
    if slow := sum(result.backend == "reference" for result in run.results):
        yield f"In {slow} of {len(run.results)} cases softfuse ran torch formulas, not kernels: see `softfuse info`."
    if seconds := run.overheads.get("first_call_seconds"):
        yield f"First call with a cold cache: {seconds:.2f} s."
    if seconds := run.overheads.get("cached_first_call_seconds"):
        yield f"First call of a new process, from the cache: {seconds:.2f} s."
    for first in overheads.FIRST_ATTENTION_CALLS:
        if seconds := run.overheads.get(first.key):
            yield f"First call of {first.title} with a cold cache: {seconds:.2f} s."
