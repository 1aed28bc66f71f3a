"""`apply` on models that have code of their own around the head and the loss."""

import dataclasses
import warnings

import pytest
import torch
import transformers
from hf.configs import VOCABULARY
from hf.exact import IDS, assert_step, oracle_of
from hf.models import tiny
from hf.observing import relative_error, step
from torch.utils.checkpoint import checkpoint

from softfuse.hf import apply


def with_tail(before=lambda logits: logits, after=lambda loss, logits: loss, is_foreseen=True):
    """A user's model, with code of its own before and after the loss. `apply` can rehearse it only if `is_foreseen`."""

    class Model(transformers.LlamaForCausalLM):
        def __init__(self, config, known=is_foreseen):
            assert known
            super().__init__(config)

        def forward(self, input_ids, labels=None, **kwargs):
            logits = before(self.lm_head(self.model(input_ids).last_hidden_state))
            loss = after(self.loss_function(logits=logits, labels=labels, vocab_size=VOCABULARY), logits)
            return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)

    return Model(tiny(initializer_range=0.3).config, True).train()


@pytest.mark.parametrize(
    "before",
    [
        lambda x: 3 * torch.tanh((x.float() * 4).contiguous() / 2) / 2,
        lambda x: x.to(x.device).mul(-2).tanh() * -3,
        lambda x: x.tanh(),
    ],
)
def test_any_spelling_of_a_scale_and_a_cap_is_fused(before):
    oracle = oracle_of(model := with_tail(before))
    assert apply(model).loss
    assert_step(model, oracle, True)


def edited_in_place(logits):
    earlier = logits * 2
    logits[..., :5] = -30
    return logits + earlier


def read_without_gradients(logits):
    with torch.no_grad():
        logits.argmax()
    return logits


TAILS = {
    "a shift": {"before": lambda x: x + torch.arange(VOCABULARY, device=x.device) / 100},
    "two caps": {"before": lambda x: (x.tanh() * 5).tanh()},
    "a rounded quotient": {"before": lambda x: x + x.div(1e-3, rounding_mode="floor").detach() * 0},
    "a scale of zero": {"before": lambda x: x * 0 + x.flip(-1)},
    "an edit": {"before": edited_in_place},
    "a metric": {"before": read_without_gradients},
    "a second loss": {"after": lambda loss, x: loss + x.logsumexp(-1).square().mean()},
}


@pytest.mark.parametrize("is_foreseen", [True, False], ids=["foreseen", "found in the step"])
@pytest.mark.parametrize("tail", TAILS)
def test_any_other_use_of_the_logits_gets_their_values(tail, is_foreseen):
    oracle = oracle_of(model := with_tail(**TAILS[tail], is_foreseen=is_foreseen))
    report = apply(model)
    assert report.loss != is_foreseen
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        output, found = step(model, IDS)
    stock, expected = step(oracle, IDS)
    assert type(output.logits) is torch.Tensor
    assert relative_error([*found, output.logits], [*expected, stock.logits]) < 2e-5
    assert "does more with its logits" in report.reasons["loss"]
    assert sum("is not fused" in str(each.message) for each in caught) == (not is_foreseen)


@pytest.mark.filterwarnings("ignore:softfuse.hf.apply")
def test_a_gradient_that_bypasses_the_stand_in_raises():
    class Twice(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x * 2)

    assert not apply(with_tail(Twice.apply)).loss
    apply(model := with_tail(Twice.apply, is_foreseen=False))
    with pytest.raises(NotImplementedError, match="loss=False"):
        step(model, IDS)


class Checkpointed(transformers.LlamaForCausalLM):
    """Its config says which part of the tail is in a checkpoint, and of which kind."""

    def forward(self, input_ids, labels=None, **kwargs):
        hidden, (has_loss, reenters) = self.model(input_ids).last_hidden_state, self.config.tail

        def loss(logits):
            return self.loss_function(logits, labels, VOCABULARY)

        if has_loss:
            return (checkpoint(lambda x: loss(self.lm_head(2 * x)), hidden, use_reentrant=reenters),)
        return (loss(checkpoint(lambda x: self.lm_head(2 * x), hidden, use_reentrant=reenters)),)


@pytest.mark.parametrize("has_loss", [False, True])
@pytest.mark.parametrize("reenters", [False, True])
def test_a_head_in_a_checkpoint_is_not_fused(has_loss, reenters):
    config = tiny().config
    config.tail = (has_loss, reenters)
    oracle = oracle_of(model := Checkpointed(config).train())
    assert "checkpoint" in apply(model).reasons["loss"]
    for each in (model, oracle):
        each(IDS, labels=IDS)[0].backward()
    assert relative_error(*([x.grad for x in each.parameters()] for each in (model, oracle))) < 1e-4


@dataclasses.dataclass(frozen=True)
class Output:
    loss: torch.Tensor
    logits: torch.Tensor


def test_what_a_subclass_adds_to_the_output_stays():
    class Model(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None):
            output = super().forward(input_ids, labels=labels)
            output.note, output["plain"], output["own"] = 1, {"x": output.logits}, Output(output.loss, output.logits)
            self.kept = output.logits
            return output

    apply(model := Model(tiny().config).train())
    output = model(IDS, labels=IDS)
    assert (output.logits, output.note, output["plain"], output["own"].logits) == (None, 1, {"x": None}, None)
    model.lm_head.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="changed in place"):
        model.kept.sum()
