"""Compares `attn_implementation="softfuse"` with eager attention, for one model type."""

import contextlib
import itertools
import traceback
from pathlib import Path
from typing import NamedTuple

import torch
from hf.conventions import CONVENTIONS
from hf.models import Family, tasks_of
from hf.observing import attention_calls, is_needlessly_dense, relative_error
from hf.scenarios import SCENARIOS, VARIANTS, Inapplicable, Inputs
from torch.nn import Module

AGREES, REFUSED, WRONG, CRASHED, NOT_RUN = "agrees", "refused", "WRONG", "CRASHED", "not run"
LIKE_SDPA = "like sdpa"
"""The result differs from eager attention's, and one of `CONVENTIONS` accounts for the whole difference."""
TOLERANCE = 2e-4
OUTCOMES = ("agree", "differ as sdpa does", "refused in some", "refused in all", "wrong", "crashed")
OUTCOMES += ("never call the hook", "cannot run under eager")


class Result(NamedTuple):
    task: str
    scenario: str
    verdict: str
    detail: str = ""
    reached: bool = False
    """Whether this is its task's first result that both agrees and changes when `softfuse.attention` is corrupted."""
    dense: bool = False
    """Whether any call to `softfuse.attention` had a queries × keys mask that encodes only causality and padding."""


def results_of(kind, device="cpu", announce=lambda task, scenario, implementation: None):
    """Yields a result for each task and each scenario that applies. `announce` is called before each run."""
    for task in tasks_of(kind):
        announce(task, "build", "eager")
        try:
            family = Family(kind, task)
            inputs = Inputs(family.get("eager"))  # Probe on the CPU: on a GPU, a bad index would end the process.
        except Exception as error:
            yield Result(task, "build", NOT_RUN, described(error))
            continue
        verdicts, reached = {}, False
        for name in SCENARIOS:

            def run(implementation, variant, cast=Module.float, family=family, inputs=inputs, task=task, name=name):
                announce(task, name, implementation)
                return _run(SCENARIOS[name], cast(family.get(implementation, variant)).to(device), inputs)

            with contextlib.suppress(Inapplicable):
                result = Result(task, name, *_judge(run, VARIANTS.get(name, "stock"), prove=not reached))
                reached |= result.reached
                stock_agrees = verdicts.get("plain") == verdicts.get("right-padded", AGREES) == AGREES
                if name.startswith("subclassed") and result.verdict == REFUSED and stock_agrees:
                    result = result._replace(verdict=WRONG, detail=f"only the subclass is refused: {result.detail}")
                verdicts[name] = result.verdict
                yield result


def outcome(results):
    """The overall outcome for a model type. It is "agree" only if an agreeing result depends on softfuse's output."""
    verdicts = {result.verdict for result in results}
    if WRONG in verdicts or CRASHED in verdicts:
        return "wrong" if WRONG in verdicts else "crashed"
    reached = any(result.reached and result.verdict == AGREES for result in results)
    if REFUSED in verdicts:
        return "refused in some" if reached else "refused in all"
    if LIKE_SDPA in verdicts:
        return "differ as sdpa does"
    if AGREES in verdicts:
        return "agree" if reached else "never call the hook"
    return "cannot run under eager"


def _run(scenario, model, inputs):
    for module in model.modules():
        if getattr(module, "rope_deltas", None) is not None:  # Models like Qwen2-VL cache this from the last image.
            module.rope_deltas = None
    torch.manual_seed(0)
    with torch.no_grad():
        return scenario(model, inputs)


def _judge(run, variant, prove):
    try:
        expected = run("eager", "stock")
    except Inapplicable:
        raise
    except Exception as error:
        return NOT_RUN, described(error)
    if not any(x.any() for x in expected) or any(x.isnan().any() or x.isposinf().any() for x in expected):
        return NOT_RUN, "eager's results are all zero, or not finite"

    with attention_calls() as calls:
        try:
            error = relative_error(run("softfuse", variant), expected)
            verdict, detail = AGREES if error <= TOLERANCE else WRONG, f"error {error:.2g}"
        except Exception as error:
            refused = isinstance(error, NotImplementedError) and 'attn_implementation="softfuse"' in str(error)
            verdict, detail = (REFUSED, str(error)) if refused else (CRASHED, described(error))
    if verdict == WRONG and (reason := _convention_that_explains(run, variant)):
        return LIKE_SDPA, reason
    if verdict in (WRONG, CRASHED):
        try:
            if relative_error(run("eager", variant), expected) > TOLERANCE / 10:
                return NOT_RUN, "eager does not repeat its own results"
        except Exception as error:
            return NOT_RUN, described(error)
    reached = prove and verdict == AGREES and bool(calls) and _depends_on_attention(run, variant, expected)
    return verdict, detail, reached, any(map(is_needlessly_dense, calls))


def _convention_that_explains(run, variant):
    """The entry of `CONVENTIONS` that accounts for the whole difference from eager attention, or None.

    It tries both dtypes: Grounding DINO amplifies float32's rounding past the tolerance, and many other models cannot
    run in float64.
    """
    for cast, (reason, imitating_eager) in itertools.product((Module.float, Module.double), CONVENTIONS.items()):
        with imitating_eager(), contextlib.suppress(RuntimeError):
            if relative_error(run("softfuse", variant, cast), run("eager", "stock", cast)) <= TOLERANCE:
                return reason
    return None


def _depends_on_attention(run, variant, expected):
    """Whether corrupting attention changes the results. With a zero gate or a skipped layer, anything would agree."""
    with attention_calls(corrupt=lambda output: output.flip(-1)):
        try:
            return relative_error(run("softfuse", variant), expected) > 10 * TOLERANCE
        except Exception:  # The corruption can change the generated tokens, which the model may then reject.
            return False


def described(error):
    place = traceback.extract_tb(error.__traceback__)
    place = next((frame for frame in reversed(place) if "torch" not in Path(frame.filename).parts), place[-1])
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]} ({Path(place.filename).name}:{place.lineno})"
