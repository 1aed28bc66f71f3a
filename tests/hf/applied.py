"""Compares a model under `softfuse.hf.apply` with the stock model, for one model type."""

import contextlib
import copy
import warnings
from unittest import mock

import torch
import transformers
from hf.inputs import LENGTH, ROWS, call, moved, parameters_of, tokens
from hf.models import Family, tasks_of
from hf.observing import attention_calls, calls_to, relative_error
from hf.scenarios import Inapplicable, Inputs, mask_for, packing, require
from hf.verdicts import AGREES, CRASHED, NOT_RUN, TOLERANCE, WRONG, Result, described

import softfuse
from softfuse.hf import auto

OUTCOMES = ("fused", "reported fallback", "fallback at the first step", "wrong", "crashed", "cannot train when stock")


@contextlib.contextmanager
def pretending_that_attention_is_faster():
    """Makes `attention="auto"` take every causal batch of several tokens, in any dtype and on any device."""
    hopper = mock.Mock(is_hopper=lambda device: True)
    with (
        mock.patch.multiple(auto, MIN_TOKENS=0, MIN_QUERIES=2, is_16_bit=lambda *_: True, hopper=hopper),
        mock.patch.multiple("softfuse.hf.switching", hopper=hopper),
    ):
        yield


def _step(model, arguments, **more):
    """The loss, and all gradients in one tensor. Dropout stays on, and must draw what it draws in the stock model."""
    require("labels" in parameters_of(model))
    labels = arguments.get("decoder_input_ids", arguments.get("input_ids"))
    require(labels is not None)
    labels = labels.clone()
    labels[:, :2] = -100
    if "attention_mask" in more and more["attention_mask"].shape == labels.shape:
        labels[more["attention_mask"] == 0] = -100
    output = call(model.train(), **arguments, labels=labels, **more)
    found = torch.autograd.grad(output.loss, [x for x in model.parameters() if x.requires_grad], allow_unused=True)
    return [output.loss, torch.cat([x.flatten() for x in found if x is not None])], output.get("logits") is None


def _packed(model, inputs):
    require(set(inputs.plain) == {"input_ids"})
    return _step(model, {"input_ids": tokens(1, LENGTH)}, **packing(model, (1, LENGTH), (0, 5, 7, 12)), use_cache=False)


def _with_router_loss(model, inputs):
    require(hasattr(model.config.get_text_config(), "output_router_logits"))
    return _step(model, inputs.plain, output_router_logits=True)


@torch.no_grad()
def _sampled(model, inputs):
    """Top-k of 1 leaves nothing to chance, so the tokens must be the stock model's."""
    require(model.can_generate())
    options = {"do_sample": True, "top_k": 1, "temperature": 0.5, "num_beams": 1, "max_new_tokens": 3}
    options |= {"eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    if model.config.is_encoder_decoder and model.generation_config.decoder_start_token_id is None:
        options["decoder_start_token_id"] = 1
    output = model.eval().generate(**moved(model, inputs.plain), **options)
    return [output["sequences"].double(), *output["logits"]], None


SCENARIOS = {
    "step": lambda model, inputs: _step(model, inputs.plain),
    "accumulated": lambda model, inputs: _step(model, inputs.plain, num_items_in_batch=torch.tensor(3 * ROWS * LENGTH)),
    "padded": lambda model, inputs: _step(model, inputs.plain, attention_mask=mask_for(model, inputs.plain, "right")),
    "packed": _packed,
    "image": lambda model, inputs: _step(model, inputs.image),
    "router loss": _with_router_loss,
    "sampled": _sampled,
}


def results_of(kind, device="cpu", announce=lambda task, scenario, implementation: None):
    """Yields a result for each task with a head, and each scenario, from both of the stock attention functions."""
    for task in (task for task in tasks_of(kind) if task != "base"):
        announce(task, "build", "eager")
        try:
            family = Family(kind, task)
            inputs = Inputs(family.get("eager"))
        except Exception as error:
            yield Result(task, "build", NOT_RUN, described(error))
            continue
        for implementation in ("eager", "sdpa"):
            try:
                model = family.get(implementation)
            except Exception:  # Not every model has sdpa.
                continue
            for name, scenario in SCENARIOS.items():
                step = (task, f"{name} ({implementation})")
                with contextlib.suppress(Inapplicable):
                    yield Result(
                        *step, *_judge(model, scenario, inputs, device, lambda x, step=step: announce(*step, x))
                    )


def _judge(model, scenario, inputs, device, announce):
    def run(model):
        transformers.set_seed(0)  # Speech models draw their masks from NumPy.
        return scenario(model, inputs)

    announce("eager")
    try:
        expected, stock_has_no_logits = run(copy.deepcopy(model).to(device))
    except Inapplicable:
        raise
    except Exception as error:
        return NOT_RUN, described(error)
    if any(x.isnan().any() or x.isposinf().any() for x in expected):
        return NOT_RUN, "the stock results are not finite"

    announce("softfuse")
    ours, heads = copy.deepcopy(model).to(device), calls_to("softfuse.hf.loss.linear_cross_entropy")
    with (
        pretending_that_attention_is_faster(),
        attention_calls() as attended,
        heads as fused,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "softfuse.hf.apply")
        try:
            report = softfuse.hf.apply(ours)
            promised = report.loss
            found, has_no_logits = run(ours)
        except Exception as error:
            return CRASHED, described(error)
    if (error := relative_error(found, expected)) > TOLERANCE:
        repeats = relative_error(run(copy.deepcopy(model).to(device))[0], expected) < TOLERANCE / 10
        return (WRONG, f"error {error:.2g}") if repeats else (NOT_RUN, "the stock model does not repeat its results")
    if has_no_logits is None:
        return AGREES, "", bool(attended)
    if report.loss != (bool(fused) and has_no_logits) or (has_no_logits and not (report.loss or stock_has_no_logits)):
        return WRONG, f"the report says {report.reasons['loss'] or 'fused'}, but the step did otherwise"
    return AGREES, OUTCOMES[0 if report.loss else 1 + promised], bool(attended)


def outcome(results):
    verdicts, details = {result.verdict for result in results}, {result.detail for result in results}
    if WRONG in verdicts or CRASHED in verdicts:
        return "wrong" if WRONG in verdicts else "crashed"
    return next((name for name in OUTCOMES[:3] if name in details), OUTCOMES[-1])
