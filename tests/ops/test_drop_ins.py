"""The drop-ins take every call that torch's functions and modules of the same name take."""

import inspect
import itertools
from functools import partial

import numpy as np
import pytest
import torch
from support.calls import EXAMPLES, assert_agree
from torch.nn import functional as F

import softfuse

pytestmark = pytest.mark.filterwarnings("ignore:.*(Implicit dimension|dim=None|size_average|elementwise_mean|nested)")
X, Y = torch.randn(3, 5, 4, generator=torch.Generator().manual_seed(0)), torch.arange(12).view(3, 4) % 5
Q, K, V = torch.randn(3, 2, 2, 4, 8, generator=torch.Generator().manual_seed(1))
VALUES = {
    "input": [X],
    "dim": [1, None],
    "_stacklevel": [5],
    "dtype": [torch.float64, None],
    "keepdim": [True],
    "target": [Y, X.softmax(1)],
    "weight": [torch.arange(5.0), None],
    "size_average": [None, False],
    "ignore_index": [-100, 3],
    "reduce": [None, False],
    "reduction": ["sum"],
    "label_smoothing": [0.25],
    "query": [Q],
    "key": [K],
    "value": [V],
    "attn_mask": [None, Q[0, :, :, :4]],
    "dropout_p": [0.0],
    "is_causal": [False, True],
    "scale": [0.3],
    "enable_gqa": [True],
}
"""Values for each of torch's parameters. A parameter that torch adds later is missing here, and fails the tests."""


def schema(operator):
    """The signature of a function that is written in C++."""
    kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return inspect.Signature(
        inspect.Parameter(
            "input" if each.name == "self" else each.name,
            kinds[each.kwarg_only],
            default=each.default_value if each.has_default_value() else inspect.Parameter.empty,
        )
        for each in operator._schema.arguments
    )


def spellings(signature):
    """Yields calls with each number of positional arguments, and the others as keywords: singly, and all together."""
    parameters = list(signature.parameters.values())
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    required = {each.name for each in parameters if each.default is each.empty} | ({"dim"} & set(signature.parameters))
    for count in range(len(positional) + 1):
        rest = [each.name for each in parameters[count:]]
        for chosen in {frozenset(rest), *(frozenset((name,)) for name in rest), frozenset()}:
            names = [*positional[:count], *(name for name in rest if name in chosen | required)]
            for values in itertools.product(*(VALUES[name] for name in names)):
                yield values[:count], dict(zip(names[count:], values[count:], strict=True))


def assert_same_calls(ours, theirs, calls):
    accepted = 0
    for arguments, options in calls:
        try:
            expected = theirs(*arguments, **options)
        except (TypeError, RuntimeError):
            continue
        torch.testing.assert_close(ours(*arguments, **options), expected, msg=f"{arguments}, {options}")
        accepted += 1
    assert accepted >= 3


FUNCTIONS = [
    (softfuse.softmax, torch.softmax, schema(torch.ops.aten.softmax.int)),
    (softfuse.softmax, torch.special.softmax, schema(torch.ops.aten.special_softmax.default)),
    (softfuse.softmax, F.softmax, inspect.signature(F.softmax)),
    (softfuse.log_softmax, torch.log_softmax, schema(torch.ops.aten.log_softmax.int)),
    (softfuse.log_softmax, F.log_softmax, inspect.signature(F.log_softmax)),
    (softfuse.logsumexp, torch.logsumexp, schema(torch.ops.aten.logsumexp.default)),
    (softfuse.cross_entropy, F.cross_entropy, inspect.signature(F.cross_entropy)),
    (softfuse.attention, F.scaled_dot_product_attention, schema(torch.ops.aten.scaled_dot_product_attention.default)),
]


@pytest.mark.parametrize(("ours", "theirs", "signature"), FUNCTIONS, ids=lambda each: getattr(each, "__name__", ""))
def test_every_spelling_of_torchs_signature(ours, theirs, signature):
    assert_same_calls(ours, theirs, spellings(signature))


@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax", "CrossEntropyLoss"])
def test_every_spelling_of_a_modules_signature(name):
    ours, theirs = getattr(softfuse.nn, name), getattr(torch.nn, name)
    assert isinstance(ours(), theirs)

    def applied(module, *arguments, **options):
        return module(*arguments, **options)(*((X, Y) if name == "CrossEntropyLoss" else (X,)))

    assert_same_calls(partial(applied, ours), partial(applied, theirs), spellings(inspect.signature(theirs)))


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_numpys_names(name):
    calls = [((), {alias: X, "axis": 1}) for alias in ("input", "x", "a", "x1")] + [((X, 0), {"keepdims": True})]
    assert_same_calls(getattr(softfuse, name), getattr(torch, name), calls)
    assert softfuse.explain(name, x=X, axis=1) == softfuse.explain(name, X, 1)
    with pytest.raises(TypeError, match="dim is given twice, once as axis"):
        getattr(softfuse, name)(X, 1, axis=1)


@pytest.mark.parametrize("rank", range(5))
def test_dim_none_chooses_as_torch_does_and_warns(rank):
    x = torch.randn((2, 3, 4, 5)[:rank])
    with pytest.warns(UserWarning, match="dim=None"):
        torch.testing.assert_close(softfuse.softmax(x, None), F.softmax(x, None))
    torch.testing.assert_close(softfuse.logsumexp(x, None), x.flatten().logsumexp(0))


def test_numbers_of_other_types():
    scalars = [((X, Y), {"label_smoothing": value}) for value in (np.float32(0.25), torch.tensor(0.25), 1, True)]
    scalars += [((X, Y), {"ignore_index": value}) for value in (np.int32(3), torch.tensor(3))]
    assert_same_calls(softfuse.cross_entropy, F.cross_entropy, [*scalars, ((X, Y), {"reduction": "elementwise_mean"})])
    scales = [((Q, K, V), {"scale": value}) for value in (np.float32(0.25), torch.tensor(0.25), 2, True)]
    assert_same_calls(softfuse.attention, F.scaled_dot_product_attention, scales)
    assert softfuse.softmax(X, 1, float).dtype == torch.softmax(X, 1, float).dtype


def test_numpys_bools_are_flags():
    assert softfuse.logsumexp(X, 1, np.True_).shape == (3, 1, 4)
    assert torch.equal(softfuse.softmax(X, is_causal=np.True_), softfuse.softmax(X, is_causal=True))
    flags = {"is_causal": np.True_, "enable_gqa": np.False_, "return_lse": np.True_}
    assert torch.equal(softfuse.attention(Q, K, V, **flags).output, softfuse.attention(Q, K, V, is_causal=True))
    assert softfuse.cross_entropy(X, Y, inplace_backward=np.False_) == softfuse.cross_entropy(X, Y)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_an_empty_out_is_resized(any_backend, name):
    x, out = X.to(any_backend), torch.empty(0, device=any_backend)
    assert getattr(softfuse, name)(x, 1, out=out) is out
    torch.testing.assert_close(out, getattr(torch, name)(x, 1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_logsumexp_takes_the_dtype_of_out(dtype):
    out = softfuse.logsumexp(X, (0, 2), out=torch.empty(5, dtype=dtype))
    torch.testing.assert_close(out, X.double().logsumexp((0, 2)).to(dtype))


def test_logsumexp_may_write_into_its_input_and_refuses_an_unfit_out(any_backend):
    x = X.to(any_backend, copy=True)
    torch.testing.assert_close(softfuse.logsumexp(x, 2, out=x[..., 1]).cpu(), X.logsumexp(2))
    for out, complaint in ((x.new_zeros(4), "out has shape"), (x.new_zeros(3, 5).long(), "out has dtype")):
        with pytest.raises(RuntimeError, match=complaint):
            softfuse.logsumexp(x, 2, out=out)
        assert not out.any()


def test_nested_tensors_go_to_torch():
    nested = torch.nested.nested_tensor([X[0], X[1, :2]], layout=torch.jagged)
    torch.testing.assert_close(softfuse.softmax(nested).values(), nested.softmax(-1).values())
    heads = torch.nested.nested_tensor([Q[0].transpose(0, 1), K[0, :, :3].transpose(0, 1)], layout=torch.jagged)
    heads = heads.transpose(1, 2)
    expected = F.scaled_dot_product_attention(heads, heads, heads)
    torch.testing.assert_close(softfuse.attention(heads, heads, heads).values(), expected.values())
    with softfuse.use_backend("cpu"), pytest.raises(RuntimeError, match="dense tensor"):
        softfuse.softmax(nested)


@pytest.mark.filterwarnings("ignore:.*MaskedTensor")
def test_masked_tensors_go_to_torch():
    masked = torch.masked.masked_tensor(X, X > -1)
    assert torch.equal(softfuse.softmax(masked, 1).to_tensor(0), F.softmax(masked, 1).to_tensor(0))


def test_a_float64_weight_widens_a_loss_on_probabilities():
    arguments = (X, X.flip(0).softmax(1), torch.rand(X.shape[1], dtype=torch.float64))
    ours, theirs = softfuse.cross_entropy(*arguments), F.cross_entropy(*arguments)
    assert ours.dtype == theirs.dtype == torch.float64
    torch.testing.assert_close(ours, F.cross_entropy(*(x.double() for x in arguments)))


@pytest.fixture
def replace_torchs(monkeypatch):
    def replace():
        for name in ("softmax", "log_softmax", "logsumexp", "cross_entropy"):
            for owner in (torch, F, torch.special, torch.Tensor):
                if hasattr(owner, name):
                    monkeypatch.setattr(owner, name, getattr(softfuse, name))
        monkeypatch.setattr(F, "scaled_dot_product_attention", softfuse.attention)

    return replace


@pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)
def test_no_formula_calls_what_a_drop_in_replaces(replace_torchs, example):
    tensors = [x.requires_grad_(x.is_floating_point()) for x in example.inputs()]
    exact = example.exact(*tensors)
    replace_torchs()
    found = example.exact(*tensors)
    assert_agree(found, exact)
    if found[0].requires_grad:
        assert_agree(*(torch.autograd.grad(each[0].square().sum(), tensors[0]) for each in (found, exact)))


def test_a_torch_layer_trains_on_the_drop_ins(replace_torchs):
    layer, x = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.25), Q[0]
    expected = torch.manual_seed(1) and layer(x)
    replace_torchs()
    torch.testing.assert_close(torch.manual_seed(1) and layer(x), expected)
