"""Whatever a model does with a `LazyMask`, it gets what it would from eager attention's mask."""

import copy

import pytest
import torch
from hf.observing import attention_calls, is_dense, is_varlen
from support.attention import exact, inputs
from transformers import masking_utils as stock

from softfuse.hf.attention import like_eager
from softfuse.hf.mask_function import create_mask
from softfuse.hf.masks import Pattern
from softfuse.lab import accuracy

MIN = torch.finfo(torch.float64).min
PADDING = torch.arange(9) >= torch.tensor([[0], [2]])
WINDOW = {"mask_function": stock.sliding_window_causal_mask_function(3), "local_size": 3}
SEQUENCES = torch.tensor([[0, 0, 0, 0, 0, 1, 2, 2, 2], [0] * 9])
CAUSAL = stock.causal_mask_function


def packed(function, ids=SEQUENCES):
    return stock.and_masks(function, stock.packed_sequence_mask_function(ids))


DESCRIBED = {
    "causal": {},
    "padded": {"attention_mask": PADDING},
    "a gap": {"attention_mask": PADDING.roll(3, 1)},
    "window": WINDOW | {"attention_mask": PADDING},
    "after a cache": {"q_length": 6, "q_offset": 3},
    "static cache": {"q_length": 6, "q_offset": torch.tensor(1), "attention_mask": PADDING[:, :7]},
    "sliding cache": WINDOW | {"q_length": 7, "q_offset": 12, "kv_offset": 10},
    "bidirectional": {"mask_function": stock.bidirectional_mask_function, "attention_mask": PADDING},
}
DENSE = {
    "chunks": {"mask_function": stock.chunked_causal_mask_function(3, torch.tensor([0, 0])), "local_size": 3},
    "another window": WINDOW | {"local_size": 4},
    "packed chunks": {"mask_function": packed(stock.chunked_causal_mask_function(3, torch.tensor([0, 0])))},
    "packed blocks": {"mask_function": packed(stock.or_masks(CAUSAL, stock.blockwise_overlay(SEQUENCES - 1)))},
    "a model's own ids": {"mask_function": packed(CAUSAL, SEQUENCES % 2), "use_vmap": True},
    "an unknown operation": {"mask_function": stock.and_masks(CAUSAL, lambda b, h, q, k: k % 3 < 2)},
    "packed and padded": {"mask_function": packed(CAUSAL), "attention_mask": PADDING},
}
PACKED = {
    "packed": {"mask_function": packed(CAUSAL)},
    "packed window": WINDOW | {"mask_function": packed(WINDOW["mask_function"])},
    "packed bidirectional": {"mask_function": packed(stock.bidirectional_mask_function)},
}
each_mask = pytest.mark.parametrize("kind", DESCRIBED | DENSE)


def both(kind):
    options = {"batch_size": 2, "q_length": 9, "kv_length": 9, "dtype": torch.float64}
    options |= (DESCRIBED | DENSE | PACKED)[kind]
    return create_mask(**options), stock.eager_mask(**options)


def assert_attends_alike(ours, eager):
    """Compares attention for the queries that are not fully masked, and then the values of the two masks.

    Returns whether `softfuse.attention` was given a dense mask.
    """
    q, k, v = inputs("cpu", *eager.shape[2:], dtype=torch.float64, batch=len(eager))
    with attention_calls() as calls:
        output = like_eager(torch.nn.Module(), q, k, v, ours)[0]
    real = (eager > -1e4).any(-1)[:, 0]
    assert accuracy.norm_error(output[real], exact(q, k, v, eager.double())[0].transpose(1, 2)[real]) < 1e-13
    assert ours.dtype == eager.dtype
    assert torch.equal(ours, eager)
    return is_dense(calls[0])


FREE = {
    "nothing": lambda mask: mask,
    "last queries": lambda mask: mask[:, :, -4:],
    "first queries": lambda mask: mask[..., :4, :],
    "first keys": lambda mask: mask[..., :8],
    "twice": lambda mask: mask[:, :, 1:, 1:][..., 2:5, :],
    "float32": lambda mask: mask.to(torch.float32),
    "unchanged": lambda mask: mask.to("cpu").contiguous().detach(),
}


@each_mask
@pytest.mark.parametrize("use", FREE)
def test_slices_and_moves_need_no_dense_mask(kind, use):
    dense = assert_attends_alike(*map(FREE[use], both(kind)))
    # Without the last key, the last query's diagonal lies beyond the keys, which neither alignment can express.
    assert dense == (kind in DENSE) or use == "first keys"


@pytest.mark.parametrize("kind", PACKED)
def test_a_packed_mask_is_dense_only_once_it_is_cut(kind):
    uses = FREE | {"all keys": lambda mask: mask[..., :9]}
    lazy = [name for name, use in uses.items() if not assert_attends_alike(*map(use, both(kind)))]
    assert lazy == ["nothing", "float32", "unchanged", "all keys"]


@pytest.mark.parametrize("window", [{}, WINDOW], ids=["causal", "window"])
@pytest.mark.parametrize(
    ("queries", "cached", "unwritten", "right", "varlen"),
    [(9, 0, 2, 1, True), (5, 4, 3, 0, True), (5, 4, 0, 1, False), (3, 6, 0, 0, False), (1, 8, 0, 0, False)],
)
def test_a_padded_prefill_needs_no_mask_and_right_padding_stays_eagers(
    window, queries, cached, unwritten, right, varlen
):
    spans = torch.tensor([[0, 9], [3, 9], [0, 9 - 3 * right], [5, 9 - right], [0, 9 - 7 * right], [0, 0]])
    is_real = (spans[:, :1] <= torch.arange(9)) & (torch.arange(9) < spans[:, 1:])
    options = {"q_offset": cached, "attention_mask": is_real, "dtype": torch.float64} | window
    ours, eager = (make(6, queries, 9 + unwritten, **options) for make in (create_mask, stock.eager_mask))
    q, k, v = inputs("cpu", queries, 9 + unwritten, dtype=torch.float64, batch=6)
    with attention_calls() as calls:
        output, real = like_eager(torch.nn.Module(), q, k, v, ours)[0], (eager == 0).any(-1)[:, 0]
    assert accuracy.norm_error(output[real], exact(q, k, v, eager)[0].transpose(1, 2)[real]) < 1e-13
    assert (is_varlen(calls[0]), is_dense(calls[0])) == (varlen, False)
    assert not varlen or not output[~real].any()


@pytest.mark.parametrize("options", [{"attention_mask": PADDING[1:]}, {"mask_function": packed(CAUSAL, SEQUENCES[:1])}])
def test_a_mask_of_one_row_broadcasts_over_the_batch(options):
    ours, eager = (make(1, 9, 9, dtype=torch.float64, **options) for make in (create_mask, stock.eager_mask))
    q, k, v = inputs("cpu", 9, 9, dtype=torch.float64, batch=3)
    output = like_eager(torch.nn.Module(), q, k, v, ours)[0].transpose(1, 2)
    assert accuracy.norm_error(output[:, :, 2:], exact(q, k, v, eager)[0][:, :, 2:]) < 1e-13


def edited(mask):
    mask[:, :, :, 3] = 0
    return mask


def edited_through_a_slice(mask):
    mask[:, :, :4].zero_()
    return mask


def slice_of_one_edited_later(mask):
    part = mask[:, :, 2:]
    edited(mask)
    return part


def copy_of_one_edited_later(mask):
    other = mask.to(torch.float32)
    edited(mask)
    return other


def original_of_edited_copies(mask):
    for other in (mask[..., 1:].contiguous(), mask.to(torch.float32), mask.clone()):
        edited(other)
    return mask


def edited_through_numpy(mask):
    mask.numpy()[..., 3] = 0
    return mask


def written_as_an_output(mask):
    torch.clamp(mask, min=-1, out=mask)
    return mask


COSTLY = {
    "added to": lambda mask: mask + torch.linspace(0, 1, 9),
    "joined": lambda mask: torch.cat([mask, mask[..., :2]], -1),
    "filled": lambda mask: mask.masked_fill(torch.arange(9) == 4, MIN),
    "one row": lambda mask: mask[1:],
    "every other query": lambda mask: mask[:, :, ::2],
    "chosen queries": lambda mask: mask[:, :, torch.tensor([4, 2])],
    "late keys": lambda mask: mask[..., 4:],
    "copied": copy.deepcopy,
}
EDITS = [edited, edited_through_a_slice, slice_of_one_edited_later, copy_of_one_edited_later]
EDITS += [original_of_edited_copies, edited_through_numpy, written_as_an_output]
COSTLY |= {edit.__name__: edit for edit in EDITS}


@pytest.mark.parametrize("use", COSTLY)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_any_other_use_gives_eagers_values(use, mode):
    for kind in DESCRIBED | DENSE | PACKED:
        with mode():
            assert_attends_alike(*map(COSTLY[use], both(kind)))


@pytest.mark.parametrize("use", ["nothing", "last queries", "float32"])
def test_a_checkpointed_layer_runs_again_after_the_mask_was_read(attention_device, use):
    """DeepSeek-V4 passes the mask on in some layers, and extends it in later ones."""
    mask = create_mask(2, 9, 9, dtype=torch.float32 if use != "float32" else torch.bfloat16, device=attention_device)
    q, k, v = inputs(attention_device, FREE[use](mask).shape[2], 9, dtype=torch.float32, batch=2)

    def layer(q):
        return like_eager(torch.nn.Module(), q, k, v, FREE[use](mask))[0]

    (expected,) = torch.autograd.grad(layer(q.requires_grad_()).square().sum(), q)
    output = torch.utils.checkpoint.checkpoint(layer, q, use_reentrant=False)
    torch.cat([mask, mask], -1)
    assert torch.equal(torch.autograd.grad(output.square().sum(), q)[0], expected)


def test_a_learned_bias_of_zeros_that_is_added_in_place_gets_its_gradient():
    q, k, v = inputs("cpu", 9, 9, dtype=torch.float64, batch=2)
    bias, gradients = torch.zeros(9, dtype=torch.float64, requires_grad=True), []
    for mask in both("causal"):
        mask.add_(bias)
        gradients += torch.autograd.grad(like_eager(torch.nn.Module(), q, k, v, mask)[0].square().sum(), bias)
    assert gradients[0].any()
    assert torch.equal(*gradients)


def test_a_change_to_the_callers_padding_comes_too_late():
    padding = PADDING.clone()
    masks = [make(2, 9, 9, attention_mask=padding, dtype=torch.float64) for make in (create_mask, stock.eager_mask)]
    padding.fill_(True)
    assert_attends_alike(*masks)


def test_a_long_causal_mask_takes_no_memory():
    mask = create_mask(4, 2**20, 2**20)[:, :, 5:].to(torch.bfloat16)
    assert (mask.shape, mask.dim(), mask.dtype, mask.get_device()) == ((4, 1, 2**20 - 5, 2**20), 4, torch.bfloat16, -1)
    assert mask.pattern == Pattern(diagonal=5)
    assert mask.is_described()
