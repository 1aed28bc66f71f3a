"""Pickles that a released version wrote still load, although the modules that they name have moved."""

import io
import pickle
import subprocess
import sys

import pytest
import torch

import softfuse

PUBLIC = {
    "ops.attention": ["attention", "Attended"],
    "ops.decoding": ["merge_attention", "paged_attention"],
    "ops.explain": ["explain", "Explanation"],
    "ops.logits": ["cross_entropy", "token_logprobs", "TokenLogprobs"],
    "ops.rows": ["softmax", "log_softmax", "logsumexp", "rms_softmax"],
    "ops.sampling": ["sample", "Sampled"],
    "ops.settings": ["batch_invariant", "use_backend"],
}
INSIDE_AN_EXPLANATION = {
    "common.layout": ["Layout", "Operand"],
    "common.operations": ["Operation"],
    "cpu.plan": ["Schedule"],
    "cuda.plan": ["Kernel", "Plan", "ReadAhead"],
    "cuda.schedule": ["Schedule"],
    "triton.plan": ["Plan"],
    "triton.tuning": ["Card", "Tiles"],
}


def unpickled(module, name):
    return pickle.loads(f"csoftfuse.{module}\n{name}\n.".encode())


@pytest.mark.parametrize("module", PUBLIC)
def test_public_names(module):
    assert [unpickled(module, name) for name in PUBLIC[module]] == [getattr(softfuse, name) for name in PUBLIC[module]]


@pytest.mark.parametrize("module", INSIDE_AN_EXPLANATION)
def test_the_classes_inside_an_explanation(module):
    names = INSIDE_AN_EXPLANATION[module]
    assert [unpickled(module, name).__name__ for name in names] == names


def test_a_released_path_can_be_a_programs_first_import():
    code = (
        "from softfuse.cuda.schedule import Schedule; import softfuse.ops.settings as s; print(s.use_schedule.__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "use_schedule\n"


def test_the_calls_in_a_released_fx_graph():
    x, t, q = torch.randn(4, 30), torch.arange(4), torch.randn(1, 2, 4, 8)
    unmasked, roles = (None, False, "top_left", None, None), dict.fromkeys(("query", "key", "value"), q)
    found = [
        unpickled("ops.rows", "_softmax")("softmax", x, -1, None, 1.0, None, 0.5, *unmasked),
        unpickled("ops.rows", "_rms_softmax")(x, -1, None, 1e-05, None),
        unpickled("ops.rows", "_logsumexp")(x, 1, False),
        unpickled("ops.logits", "_cross_entropy")(x, t, None, -100, "mean", 0.1, 0.0, None, False, None, None),
        unpickled("ops.logits", "_token_logprobs")(x, t, 1.0, None, None, None)[1],
        unpickled("ops.attention", "_attention")(
            None, roles, q, q, q, None, 0.0, True, None, False, "top_left", None, None, None, False
        ),
    ]
    expected = [
        softfuse.softmax(x, temperature=0.5),
        softfuse.rms_softmax(x),
        softfuse.logsumexp(x, 1),
        softfuse.cross_entropy(x, t, label_smoothing=0.1),
        softfuse.token_logprobs(x, t).entropy,
        softfuse.attention(q, q, q, is_causal=True),
    ]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("module", "name"), [("ops.attention", "Attended"), ("ops.logits", "TokenLogprobs"), ("ops.sampling", "Sampled")]
)
def test_a_result_is_saved_under_its_released_name_and_loads_with_weights_only(module, name):
    kind, file = getattr(softfuse, name), io.BytesIO()
    torch.save(kind(torch.ones(2), torch.zeros(2)), file)
    assert f"softfuse.{module}\n{name}".encode() in file.getvalue()
    with torch.serialization.safe_globals([kind]):
        assert type(torch.load(io.BytesIO(file.getvalue()), weights_only=True)) is kind
