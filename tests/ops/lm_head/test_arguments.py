"""What the LM head's functions and module accept and refuse, beside torch's."""

import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from support.lm_head import head, trainable

import softfuse
from softfuse import linear_cross_entropy as loss
from softfuse import linear_token_logprobs as logprobs

needs_torchs = pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch has no such function")
X, W, TOKENS = torch.ones(3, 8), torch.ones(5, 8), torch.zeros(3, dtype=torch.int64)

SHARED_ERRORS = [
    ({"input": [1.0]}, TypeError, "input must be a Tensor"),
    ({"input": X[0, 0]}, RuntimeError, "input is 0-d"),
    ({"input": X.long()}, NotImplementedError, "input has dtype torch.int64"),
    ({"linear_weight": torch.nn.Linear(8, 5)}, TypeError, "linear_weight must be a Tensor, not Linear"),
    ({"linear_weight": W.T}, RuntimeError, r"linear_weight must have shape \(classes, 8\).*not \(8, 5\)"),
    ({"linear_weight": W[0]}, RuntimeError, "linear_weight must have shape"),
    ({"linear_weight": W.half()}, RuntimeError, "linear_weight has dtype torch.float16, but input has torch.float32"),
    ({"linear_weight": W.to(torch.uint8)}, NotImplementedError, "linear_weight has dtype torch.uint8"),
    ({"linear_weight": W.to("meta")}, RuntimeError, "linear_weight is on meta, but input is on cpu"),
    ({"linear_bias": torch.ones(4)}, RuntimeError, r"linear_bias must have shape \(5,\)"),
    ({"linear_bias": torch.ones(5).double()}, RuntimeError, "linear_bias has dtype torch.float64"),
    ({"token": TOKENS[:2]}, ValueError, r"must have shape \(3,\).*not \(2,\)"),
    ({"token": TOKENS.view(3, 1, 1)}, ValueError, r"must have shape \(3,\)"),
    ({"token": TOKENS.float()}, RuntimeError, "must be int64 or int32"),
    ({"token": TOKENS.to("meta")}, RuntimeError, "is on meta"),
    ({"token": TOKENS + 5}, IndexError, "holds 5, out of bounds for 5 classes"),
    ({"token": TOKENS - 1}, IndexError, "holds -1"),
    ({"ignore_index": 1.5}, TypeError, "ignore_index must be an int"),
    ({"logit_scale": float("nan")}, ValueError, "logit_scale must be a number"),
    ({"softcap": 0}, ValueError, "softcap must be positive"),
    ({"softcap": 1e-40}, ValueError, "softcap of 1e-40 is too near"),
    ({"max_memory": -1}, ValueError, "max_memory must be a number of bytes"),
    ({"max_memory": "1GB"}, TypeError, "max_memory must be an int, not str"),
    ({"max_memory": 100}, ValueError, r"max_memory of 100 bytes is too small for this call; pass at least \d+"),
    ({"group": 0}, TypeError, "group must be a ProcessGroup"),
    ({"vocab_start": 0}, ValueError, "vocab_start needs a group"),
]
LOSS_ERRORS = [
    ({"reduction": "max"}, ValueError, "reduction must be one of"),
    ({"label_smoothing": 2.0}, ValueError, "label_smoothing must be between"),
    ({"weight": torch.ones(4)}, RuntimeError, "weight must have one entry for each of 5"),
    ({"weight": torch.ones(5, requires_grad=True)}, RuntimeError, "no gradient for weight"),
    ({"token": torch.ones(3, 5), "ignore_index": -100}, RuntimeError, "ignore_index needs class indices"),
    ({"token": torch.ones(3, 5), "max_memory": 2**30}, NotImplementedError, "max_memory is not supported with prob"),
    ({"input": X[None], "token": torch.ones(1, 3, 5)}, RuntimeError, r"input must have shape \(N, H\)"),
]
LOGPROBS_ERRORS = [
    ({"temperature": 0.0}, ValueError, "temperature must be positive"),
    ({"temperature": torch.tensor([1.0, -1.0, 1.0])}, ValueError, "temperature must be positive"),
    ({"temperature": torch.ones(2)}, RuntimeError, "temperature must have one value for each row"),
    ({"linear_weight": torch.ones(5, 2, 8)}, RuntimeError, "linear_weight must have shape"),
    ({"token": TOKENS - 100, "ignore_index": None}, IndexError, "tokens holds -100"),
]


@pytest.mark.parametrize(
    ("function", "changes", "error", "message"),
    [
        *((loss, *case) for case in SHARED_ERRORS + LOSS_ERRORS),
        *((logprobs, *case) for case in SHARED_ERRORS + LOGPROBS_ERRORS),
    ],
)
def test_errors(function, changes, error, message):
    given = {"input": X, "linear_weight": W, "token": TOKENS} | changes
    with pytest.raises(error, match=f"^{function.__name__}: .*{message}"):
        function(given.pop("input"), given.pop("linear_weight"), given.pop("token"), **given)


def test_a_freed_head_is_refused():
    freed = W.clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"linear_weight has shape \(5, 8\), but its storage has been freed"):
        loss(X, freed, TOKENS)


def test_results_may_be_changed_in_place():
    found = logprobs(*(leaves := trainable(X, W)), TOKENS)
    found.entropy.zero_()
    doubled = torch.autograd.grad(found.logprobs.mul_(2).sum(), leaves)
    plain = torch.autograd.grad(loss(*leaves, TOKENS, reduction="none").neg_().sum(), leaves)
    torch.testing.assert_close(doubled[1], 2 * plain[1])


@needs_torchs
@pytest.mark.parametrize("kind", ["function", "module"])
def test_every_argument_of_torchs_is_ours(kind):
    ours, theirs = (
        (loss, F.linear_cross_entropy)
        if kind == "function"
        else (softfuse.nn.LinearCrossEntropyLoss, torch.nn.LinearCrossEntropyLoss)
    )
    own = inspect.signature(ours).parameters
    for name, parameter in inspect.signature(theirs).parameters.items():
        assert (own[name].kind, own[name].default) == (parameter.kind, parameter.default)


@needs_torchs
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("is_soft", [False, True])
@pytest.mark.parametrize(("rows", "more"), [((), ()), ((6,), ()), ((6,), (2, 3))])
def test_the_module_is_a_drop_in(rows, more, is_soft, reduction):
    options = {
        "out_features": more,
        "bias": True,
        "weight": torch.rand(5),
        "label_smoothing": 0.1,
        "reduction": reduction,
    }
    ours, theirs = softfuse.nn.LinearCrossEntropyLoss(8, 5, **options), torch.nn.LinearCrossEntropyLoss(8, 5, **options)
    ours.load_state_dict(theirs.state_dict())
    ours = pickle.loads(pickle.dumps(ours))
    assert isinstance(ours, torch.nn.LinearCrossEntropyLoss)
    target = torch.rand(*rows, 5, *more) if is_soft else torch.randint(5, (*rows, *more))
    x = torch.randn(*rows, 8, requires_grad=True)
    found = [
        (value := module(x, target), *torch.autograd.grad(value.sum(), [x, *module.parameters()]))
        for module in (ours, theirs)
    ]
    torch.testing.assert_close(*found)


@needs_torchs
def test_torchs_options_have_no_effect_and_torch_may_be_patched(monkeypatch):
    given = head(6, 8, 20, torch.float32)
    expected = loss(*given)
    monkeypatch.setattr(F, "linear_cross_entropy", loss)
    monkeypatch.setattr(F, "cross_entropy", softfuse.cross_entropy)
    assert torch.equal(F.linear_cross_entropy(*given, options=torch.nn.LinearCrossEntropyOptions()), expected)


def test_the_module_passes_on_its_options():
    options = {"z_loss": 0.1, "logit_scale": 0.5, "softcap": 3.0, "ignore_index": 0, "max_memory": 2**20}
    module, (x, _, target) = softfuse.nn.LinearCrossEntropyLoss(8, 5, **options), head(9, 8, 5, torch.float32)
    assert torch.equal(module(x, target), loss(x, module.linear.weight, target, **options))
    assert "ignore_index=0, z_loss=0.1, logit_scale=0.5, softcap=3.0, max_memory=1048576" in repr(module)
    module.max_memory, expected = None, module(x, target)
    module.linear.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(module(x, target), expected)
