"""Strides, dims and alignment: the same values as a contiguous copy, and no copy made."""

import random

import pytest
import torch
from support import NAMES, assert_right, assert_right_gradient, bits, logits, short

import softfuse

VIEWS = {
    "drop the last position": lambda make: make(3, 5, 4099)[:, :-1],
    "vocabulary sliced from a padded one": lambda make: make(6, 4160)[:, :4099],
    "swapped leading dims": lambda make: make(3, 4, 4099).transpose(0, 1),
    "one element in": lambda make: make(6 * 4096 + 1)[1:].view(6, 4096),
    "expanded": lambda make: make(1, 4099).expand(5, 4099),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views(any_kernels, view):
    x = VIEWS[view](lambda *shape: logits(*shape, dtype=torch.bfloat16, device=any_kernels))
    assert_right_gradient("log_softmax", x)
    assert softfuse.log_softmax(x).is_contiguous()


@pytest.mark.parametrize("view", VIEWS)
def test_views_are_read_once_and_written_once_in_vectors(emulate, view):
    traffic = emulate().traffic
    x = VIEWS[view](lambda *shape: logits(*shape, dtype=torch.bfloat16))
    with torch.profiler.profile() as profile:
        softfuse.log_softmax(x)
    operations = {event.name for event in profile.events() if event.name.startswith("aten::")}
    assert [name for name in operations if "empty" not in name] == []
    assert traffic["loaded"] == traffic["stored"] == x.numel() * 2
    assert traffic["vector_loaded"] > 0.99 * traffic["loaded"]
    assert traffic["vector_stored"] > 0.95 * traffic["stored"]


@pytest.mark.parametrize(("shape", "dim"), [((2, 50257), 1), ((2, 262208), 1), ((1, 2**22), 1), ((700, 40), 0)])
def test_explain_counts_the_bytes_that_move(emulate, shape, dim):
    traffic = emulate().traffic
    x = logits(*shape)
    explanation = softfuse.explain(softfuse.softmax, x, dim)
    softfuse.softmax(x, dim)
    assert traffic["stored"] == explanation.bytes_written + explanation.plan.scratch_bytes
    assert traffic["loaded"] == explanation.bytes_read + explanation.plan.scratch_bytes * explanation.plan.parts


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("shape", "dim"), [((4, 9, 50257), 2), ((2, 65, 262208), 2), ((3, 8193, 500), 1)])
def test_no_memory_beyond_the_output(device, name, shape, dim):
    x = torch.randn(shape, dtype=torch.bfloat16, device=device)[:, :-1]
    torch.cuda.reset_peak_memory_stats()
    result = getattr(softfuse, name)(x, dim)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert_right(name, result, x, dim)


@pytest.mark.parametrize(("shape", "dim"), [((700, 45), 0), ((2, 21, 9, 10), 1), ((5, 300, 3), -2), ((8200, 33), 0)])
@pytest.mark.parametrize(("name", "dtype"), [("rms_softmax", torch.float32), ("logsumexp", torch.bfloat16)], ids=short)
def test_a_dim_that_is_not_the_last(device, name, dtype, shape, dim):
    x = logits(*shape, dtype=dtype, device=device) / 2
    assert softfuse.explain(name, x, dim).schedule == "column"
    assert_right_gradient(name, x, dim)


def test_channels_last(any_kernels):
    x = logits(2, 21, 9, 10, device=any_kernels).contiguous(memory_format=torch.channels_last)
    assert_right_gradient("log_softmax", x, 1)


@pytest.mark.parametrize("seed", range(24))
def test_random_views(any_kernels, seed):
    chance = random.Random(seed)

    def view_of(shape, fill):
        order = chance.sample(range(len(shape)), len(shape))
        cuts = [(chance.randint(0, 2), chance.choice([1, 1, 2])) for _ in shape]
        base = fill([cuts[d][0] + shape[d] * cuts[d][1] for d in order])
        whole = base.permute([order.index(d) for d in range(len(shape))])
        return base, whole[tuple(slice(start, None, step) for start, step in cuts)]

    shape = [chance.choice([1, 2, 3, 8, 37]) for _ in range(chance.randint(1, 4))]
    dim, dtype = chance.randrange(len(shape)), chance.choice([torch.float16, torch.float32])
    _, x = view_of(shape, lambda size: logits(*size, dtype=dtype, device=any_kernels))
    canvas, out = view_of(shape, lambda size: torch.full(size, 7.0, dtype=dtype, device=any_kernels))
    assert_right("log_softmax", softfuse.log_softmax(x, dim, out=out), x, dim)
    out.fill_(7.0)
    assert (canvas == 7).all()


@pytest.mark.parametrize("width", [4096, 131072])
def test_aligned_rows_are_batch_invariant_anyway(any_kernels, width):
    x = logits(5, width + 4, device=any_kernels)[:, :width]
    assert torch.equal(bits(softfuse.softmax(x)[3]), bits(softfuse.softmax(x[3].clone())))


@pytest.mark.parametrize(
    ("name", "width"), [("softmax", 21), ("rms_softmax", 1003), ("log_softmax", 50257), ("logsumexp", 50257)]
)
def test_batch_invariant(any_backend, name, width):
    def run(x, upstream, dim):
        x = x.detach().requires_grad_()
        with softfuse.batch_invariant():
            result = getattr(softfuse, name)(x, dim)
        return result, torch.autograd.grad(result, x, upstream)[0]

    x = logits(4, width, device=any_backend)
    upstream = torch.randn(4 if name == "logsumexp" else (4, width)).to(any_backend)
    together = run(x, upstream, 1)
    across = run(x.t().contiguous(), upstream.t().contiguous(), 0)
    for i in range(4):
        for alone, rows, columns in zip(run(x[i].clone(), upstream[i].clone(), 0), together, across, strict=True):
            assert torch.equal(bits(alone), bits(rows[i]))
            assert torch.equal(bits(alone), bits(columns.t()[i]))
