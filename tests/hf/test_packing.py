"""Packed and padded batches on `attn_implementation="softfuse"`, against each sequence run alone in float64."""

import functools
import itertools
from unittest import mock

import pytest
import torch
from hf.inputs import call, tokens
from hf.models import Family
from hf.observing import Squares, attention_calls, is_dense, is_varlen, relative_error
from hf.scenarios import packing
from support.attention import TOLERANCE, exact, inputs
from transformers import DataCollatorWithFlattening

from softfuse.hf import boundaries
from softfuse.hf.attention import like_eager
from softfuse.hf.mask_function import create_mask
from softfuse.lab import accuracy

pytestmark = [pytest.mark.usefixtures("eager_in_float64"), pytest.mark.filterwarnings("error:.*cu_seq_lens_q")]

ROWS, LENGTH = 2, 11
ENDS = (0, 7, 8, 11, 13, 22)
SPANS = list(itertools.pairwise(ENDS))
PADDED = torch.tensor([[0, 0] + [1] * 9, [1] * 8 + [0] * 3])
family_of = functools.cache(lambda kind: Family(kind, "causal"))


def assert_as_if_alone(kind, spans, **given):
    """Compares the logits and gradients of these spans of the flattened batch. Returns the calls and the squares."""
    family, ids = family_of(kind), tokens(ROWS, LENGTH)
    ours, eager = family.get("softfuse"), family.get("eager").double()
    eager.set_experts_implementation("eager")  # The grouped matmul does not support float64.

    def results(model, logits):
        gradients = torch.autograd.grad(logits.square().sum(), list(model.parameters()))
        return [logits, torch.cat([x.flatten() for x in gradients])]

    with attention_calls() as calls, Squares(LENGTH) as squares:
        logits = call(ours, input_ids=ids, **given).logits.flatten(0, 1)
    alone = torch.cat([eager(ids.view(1, -1)[:, start:stop]).logits[0] for start, stop in spans])
    found = results(ours, torch.cat([logits[start:stop] for start, stop in spans]))
    assert relative_error(found, results(eager, alone)) < 1e-4
    return calls, squares.found


def packed(ends=ENDS, **options):
    return packing(family_of("llama").get("eager"), (ROWS, LENGTH), ends, **options)


def cut_at(*ends):
    return {"cu_seq_lens_q": torch.tensor(ends), "cu_seq_lens_k": torch.tensor(ends)}


@pytest.mark.parametrize(
    ("kind", "positions", "ends", "others"),
    [
        ("gemma2", True, False, {"use_cache": False}),
        ("gpt_oss", True, True, {"use_cache": True}),
        ("llama", True, True, {"use_cache": False}),
        ("llama", True, True, {"attention_mask": torch.ones(ROWS, LENGTH)}),
        ("llama", False, True, {}),
    ],
    ids=["positions", "boundaries with a cache", "both", "a mask of ones", "boundaries alone"],
)
def test_packed_sequences_need_no_mask(kind, positions, ends, others):
    given = packed(boundaries=ends) if positions else cut_at(*ENDS)
    calls, squares = assert_as_if_alone(kind, SPANS, **given, **others)
    assert [is_varlen(call) for call in calls] == [True, True]
    assert not squares


@pytest.mark.parametrize("padded", [False, True], ids=["packed", "padded"])
def test_a_layer_runs_on_the_hopper_kernels(hopper_device, padded):
    """The "cuda" backend is forced, and it would refuse a mask."""
    is_real = (PADDED if padded else torch.ones_like(PADDED)).bool().to(hopper_device)
    mask = create_mask(ROWS, LENGTH, LENGTH, attention_mask=is_real, device=hopper_device)
    q, k, v = inputs(hopper_device, LENGTH, LENGTH, 64, batch=ROWS)
    output = like_eager(torch.nn.Module(), q, k.contiguous(), v, mask, **({} if padded else cut_at(*ENDS)))[0]
    keep = is_real[:, None] if padded else causal_within(*ENDS).to(hopper_device)
    truth = exact(q, k, v, keep[:, None], is_causal=True)[0].transpose(1, 2)
    assert accuracy.norm_error(output[is_real], truth[is_real]) < TOLERANCE[q.dtype]


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_padding_needs_no_mask(kind):
    calls, squares = assert_as_if_alone(kind, [(2, 11), (11, 19)], attention_mask=PADDED)
    assert [is_varlen(call) for call in calls] == [True, True]
    assert not squares


def test_chunked_attention_keeps_sequences_apart_with_a_mask():
    model, ids = family_of("llama4_text").get("softfuse"), tokens(ROWS, LENGTH)
    changed = ids.clone()
    changed[0, :7] += 1
    with attention_calls() as calls:
        before, after = (model(x, **packed()).logits.flatten(0, 1) for x in (ids, changed))
    assert any(map(is_dense, calls))
    assert relative_error([before[7:]], [after[7:]]) < 1e-5 < relative_error([before[:7]], [after[:7]])


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_collators_batch_trains_with_checkpointing_and_is_read_once(reentrant):
    family, examples = Family("llama", "causal"), tokens(1, 11)[0].split([6, 2, 3])
    batch = DataCollatorWithFlattening(return_flash_attn_kwargs=True)([{"input_ids": x} for x in examples])
    ours, eager = family.get("softfuse").train(), family.get("eager").double()
    getattr(ours, "activation_checkpointing_enable", ours.gradient_checkpointing_enable)({"use_reentrant": reentrant})
    with attention_calls() as calls, mock.patch.object(boundaries, "_separated", wraps=boundaries._separated) as read:
        ours(**batch).loss.backward()
    sum(eager(x[None], labels=x[None], num_items_in_batch=8).loss for x in examples).backward()
    assert relative_error(*([x.grad for x in model.parameters()] for model in (ours, eager))) < 1e-4
    assert [call["cu_seq_q"].tolist() for call in calls] == [[0, 6, 8, 11]] * 4
    assert read.call_count == 1


@pytest.mark.parametrize("others", [{"use_cache": True}, {"use_cache": False, "attention_mask": torch.ones(2, 11)}])
def test_positions_alone_separate_nothing_where_transformers_does_not_read_them_so(others):
    family, given = family_of("llama"), packed(boundaries=False) | others | {"input_ids": tokens(ROWS, LENGTH)}
    with attention_calls() as calls:
        ours, eager = (call(family.get(name), **given).logits for name in ("softfuse", "eager"))
    assert [is_varlen(call) for call in calls] == [False, False]
    assert relative_error([ours], [eager]) < 1e-4


def attend(mask, queries=LENGTH, module=None, **given):
    """Runs one layer. Returns its call, and the keys that each query attended to, which one-hot values reveal."""
    q, k, _ = inputs("cpu", queries, LENGTH, dtype=torch.float64, batch=ROWS, heads=(1, 1))
    one_hot = torch.eye(LENGTH, dtype=torch.float64).expand(ROWS, 1, -1, -1)
    with attention_calls() as calls:
        weights = like_eager(module or torch.nn.Module(), q, k, one_hot, mask, **given)[0]
    return calls[0], weights[:, :, 0] > 0


def causal_mask(queries=LENGTH, **options):
    return create_mask(ROWS, queries, LENGTH, q_offset=LENGTH - queries, dtype=torch.float64, **options)


def causal_within(*ends):
    ids = torch.repeat_interleave(torch.tensor(ends).diff()).view(ROWS, LENGTH, 1)
    return (ids == ids.mT).tril()


@pytest.mark.parametrize("gap", [False, True])
def test_boundaries_and_padding_both_apply(gap):
    is_real = (PADDED.roll(4, 1) if gap else PADDED).bool()
    call, attended = attend(causal_mask(attention_mask=is_real), **cut_at(*ENDS))
    assert torch.equal(attended[is_real], (causal_within(*ENDS) & is_real[:, None])[is_real])
    assert is_varlen(call) == (not gap)


def test_boundaries_and_positions_both_apply():
    assert_as_if_alone("llama", SPANS, **packed((0, 7, 11, 22)) | cut_at(0, 8, 13, 22), use_cache=False)


def test_what_varlen_cannot_express_gets_a_mask():
    edited, expected = causal_mask(), causal_within(*ENDS)
    edited[:, :, 5, 1] = -torch.inf
    call, attended = attend(edited, is_causal=True, **cut_at(*ENDS))
    assert is_dense(call)
    assert (attended != expected).nonzero().tolist() == [[0, 5, 1]]

    call, attended = attend(causal_mask(), position_bias=torch.ones(LENGTH, LENGTH), **cut_at(*ENDS))
    assert is_dense(call)
    assert torch.equal(attended, expected)

    call, attended = attend(causal_mask(), dropout=0.5, **cut_at(*ENDS))
    assert is_dense(call)
    assert not (attended & ~expected).any()
    assert 0 < attended.sum() < expected.sum()


@pytest.mark.parametrize(
    "given",
    [
        cut_at(0, 7, 11, 20),
        cut_at(0, 7, 11, 30),
        cut_at(1, 7, 11, 22),
        cut_at(0, 11, 7, 22),
        cut_at(0, 7, 11, 22) | {"cu_seq_lens_k": torch.tensor([0, 6, 11, 22])},
        cut_at(0, 7, 11, 22) | {"cu_seq_lens_k": torch.tensor([0, 11, 22])},
    ],
    ids=["short", "long", "late", "falling", "other keys", "fewer keys"],
)
def test_boundaries_that_count_other_tokens_are_ignored_with_a_warning(given):
    with pytest.warns(UserWarning, match="does not keep packed sequences apart.*must rise from 0 to 22"):
        assert torch.equal(attend(causal_mask(), **given)[1], causal_within(0, 11, 22))


def test_boundaries_are_ignored_with_a_warning_after_a_cache_and_without_causality():
    with pytest.warns(UserWarning, match="Module is not causal self-attention, or has cached keys"):
        assert torch.equal(attend(causal_mask(4), 4, **cut_at(0, 1, 4, 8))[1], causal_within(0, 11, 22)[:, -4:])
    with pytest.warns(UserWarning, match="Module is not causal self-attention"):
        assert attend(None, **cut_at(*ENDS))[1].all()


def test_a_mask_that_is_used_again_follows_new_boundaries():
    mask, given = causal_mask(), cut_at(0, 7, 11, 22)
    assert torch.equal(attend(mask, **given)[1], causal_within(0, 7, 11, 22))
    given["cu_seq_lens_q"][1] = given["cu_seq_lens_k"][1] = 3
    assert torch.equal(attend(mask, **given)[1], causal_within(0, 3, 11, 22))
    assert torch.equal(attend(mask, **cut_at(*ENDS))[1], causal_within(*ENDS))
    assert torch.equal(attend(mask)[1], causal_within(0, 11, 22))


def test_the_spy_sees_a_square_mask():
    q, k, v = inputs("cpu", LENGTH, LENGTH, dtype=torch.float64, batch=ROWS)
    with Squares(LENGTH) as squares:
        output = like_eager(torch.nn.Module(), q, k, v, causal_mask() + 0)[0]
    assert accuracy.norm_error(output.transpose(1, 2), exact(q, k, v, is_causal=True)[0]) < 1e-13
    assert squares.found
