"""Memory hazards: tensors whose storage has been freed, and logits that `inplace_backward` must not overwrite."""

import pytest
import torch
from support import exact_loss, logits
from support.calls import EXAMPLES, assert_agree

import softfuse


def free(tensor):
    tensor.untyped_storage().resize_(0)


def with_offset(x, offset):
    return torch.cat([x.new_zeros(offset), x.flatten()])[offset:].view(x.shape)


@pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)
@pytest.mark.parametrize("offset", [0, 16])
def test_a_freed_argument_raises_on_the_first_call_and_on_a_repeat(example, offset):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for is_repeat in (False, True):
        for which in range(len(example.roles.split())):
            tensors = [with_offset(x, offset) for x in example.inputs(device)]
            for _ in range(2 * is_repeat):
                example.results(*tensors)
            free(tensors[which])
            # Torch itself refuses to make a view of it, as the examples of losses do.
            with pytest.raises(RuntimeError, match=r"its storage has been freed|for storage of size 0"):
                example.results(*tensors)


@pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)
def test_a_freed_tensor_subclass_raises(example):
    class Tagged(torch.Tensor):
        pass

    first, *others = example.inputs("cuda" if torch.cuda.is_available() else "cpu")
    tagged = first.clone().as_subclass(Tagged)
    free(tagged)
    with pytest.raises(RuntimeError, match=r"its storage has been freed|for storage of size 0"):
        example.results(tagged, *others)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp", "rms_softmax"])
def test_a_freed_out_or_saved_tensor_raises(any_kernels, name):
    function, x = getattr(softfuse, name), logits(3, 64, device=any_kernels)
    out = function(x)
    free(out)
    with pytest.raises(RuntimeError, match=r"out has shape .* freed"):
        function(x, out=out)
    result = function(x.requires_grad_())
    upstream = torch.ones_like(result)
    free(x), free(result)
    with pytest.raises(RuntimeError, match="its storage has been freed"):
        result.backward(upstream)


@pytest.mark.parametrize("role", ["input", "target", "weight"])
def test_a_freed_argument_of_a_loss_raises(any_kernels, role):
    given = {"input": torch.randn(4, 64), "target": torch.arange(4), "weight": torch.rand(64)}
    given = {name: x.to(any_kernels) for name, x in given.items() if name != "weight" or role == "weight"}
    softfuse.cross_entropy(**given)
    free(given[role])
    with pytest.raises(RuntimeError, match=f"{role} has shape .* freed"):
        softfuse.cross_entropy(**given)


def exact_gradient(x, tokens):
    x = x.detach().double().requires_grad_()
    return torch.autograd.grad(exact_loss(x, tokens), x)[0]


@pytest.mark.parametrize("seen_as", [lambda x: x, lambda x: x.view(-1, 64)], ids=["the leaf", "a view of it"])
def test_a_refilled_leaf_accumulates_both_gradients(any_kernels, seen_as):
    buffer, tokens = torch.empty(4, 64, device=any_kernels, requires_grad=True), torch.arange(4, device=any_kernels)
    batches = torch.randn(2, 4, 64).to(any_kernels)
    for batch in batches:
        buffer.detach().copy_(batch)
        softfuse.cross_entropy(seen_as(buffer), tokens, inplace_backward=True).backward()
    assert_agree([buffer.grad], [sum(exact_gradient(batch, tokens) for batch in batches)])


def test_a_refilled_buffer_does_not_become_the_gradient_of_a_leaf_that_was_added_to_it(any_kernels):
    buffer, bias = torch.empty(4, 64, device=any_kernels), torch.zeros(4, 64, device=any_kernels, requires_grad=True)
    batches, tokens = torch.randn(2, 4, 64).to(any_kernels), torch.arange(4, device=any_kernels)
    for batch in batches:
        softfuse.cross_entropy(buffer.detach().copy_(batch).add_(bias), tokens, inplace_backward=True).backward()
    assert_agree([bias.grad], [sum(exact_gradient(batch, tokens) for batch in batches)])


@pytest.mark.parametrize("parts", [lambda x: x.chunk(2), lambda x: (x[:2], x[2:])], ids=["chunks", "slices"])
def test_losses_of_disjoint_views(any_kernels, parts):
    leaf, tokens = torch.randn(4, 64).to(any_kernels).requires_grad_(), torch.arange(2, device=any_kernels)
    sum(softfuse.cross_entropy(part, tokens, inplace_backward=True) for part in parts(leaf * 1)).backward()
    assert_agree([leaf.grad], [torch.cat([exact_gradient(part, tokens) for part in parts(leaf)])])


@pytest.mark.parametrize("seen_as", [lambda x: x, lambda x: x.view(-1, 64), lambda x: x[:-1]], ids=range(3))
@pytest.mark.parametrize("made", [lambda x: x * 1, lambda x: (x * 2).div_(2)], ids=["new", "scaled in place"])
def test_logits_that_nothing_else_needs_are_still_overwritten(any_kernels, seen_as, made):
    leaf = torch.randn(4, 64).to(any_kernels).requires_grad_()
    x, tokens = made(leaf), torch.arange(len(seen_as(leaf)), device=any_kernels)
    softfuse.cross_entropy(seen_as(x), tokens, inplace_backward=True).backward()
    assert_agree([seen_as(x), seen_as(leaf.grad)], [exact_gradient(seen_as(leaf), tokens)] * 2)
