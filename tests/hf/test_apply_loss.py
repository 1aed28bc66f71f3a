"""Under `apply`, a training step gives the stock loss and gradients: fused with the head, or by a reported fallback."""

import copy
import dataclasses
import functools
import warnings

import pytest
import torch
import transformers
from hf.configs import VOCABULARY, WIDTH
from hf.inputs import tokens
from hf.models import tiny
from hf.observing import calls_to, fused_heads, relative_error, step
from torch import nn
from torch.utils.checkpoint import checkpoint

import softfuse
from softfuse.hf import apply

IDS = tokens(2, 9)


def exact_loss(logits, labels, vocab_size, num_items_in_batch=None, label_smoothing=0.0, z_loss=0.0, **ignored):
    logits, labels = logits[:, :-1].double().flatten(0, 1), labels[:, 1:].flatten()
    total = nn.functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=label_smoothing)
    total = total + z_loss * logits[labels >= 0].logsumexp(-1).square().sum()
    return total / (num_items_in_batch or (labels >= 0).sum())


def oracle_of(model, **options):
    """A copy in float64. Make it before `apply`."""
    oracle = copy.deepcopy(model).double()
    oracle.loss_function = functools.partial(exact_loss, **options)
    return oracle


def assert_step(model, oracle, is_fused, allowed=2e-5, **arguments):
    ids = IDS.to(model.device)
    with fused_heads() as fused, warnings.catch_warnings():
        warnings.filterwarnings("error" if is_fused else "always", "softfuse.hf.apply")
        output, found = step(model, ids, **arguments)
    stock, expected = step(oracle, ids, **arguments)
    assert (len(fused), output.logits is None, "logits" in output) == (is_fused, is_fused, not is_fused)
    assert type(output) is type(stock)
    assert relative_error(found, expected) < allowed
    if not is_fused:
        assert type(output.logits) is torch.Tensor
        assert relative_error([output.logits], [stock.logits]) < allowed
    return fused


HEADS = {
    "untied": ("llama", {"tie_word_embeddings": False}, {"logit_scale": 1}),
    "tied": ("llama", {"tie_word_embeddings": True}, {"logit_scale": 1}),
    "biased": ("phi", {}, {"logit_scale": 1}),
    "multiplied": ("cohere", {"logit_scale": 0.25}, {"logit_scale": 0.25}),
    "divided": ("granite", {"logits_scaling": 0.5}, {"logit_scale": 2}),
    "capped": ("gemma2", {"final_logit_softcapping": 0.5}, {"logit_scale": 1, "softcap": 0.5}),
}


@pytest.mark.parametrize("head", HEADS)
def test_each_kind_of_head_is_fused(head):
    kind, changes, expected = HEADS[head]
    oracle = oracle_of(model := tiny(kind, **changes))
    assert apply(model).loss
    with softfuse.use_backend("cpu"):
        (call,) = assert_step(model, oracle, True, labels=IDS.masked_fill(IDS % 3 == 0, -100), num_items_in_batch=40)
    assert {name: call.kwargs[name] for name in ("logit_scale", "softcap") if name in call.kwargs} == expected
    assert (call.kwargs["linear_bias"] is not None) == (head == "biased")


@pytest.mark.parametrize("autocasts", [False, True], ids=["bfloat16", "autocast"])
def test_the_fused_kernels_serve(fused_device, autocasts):
    model = tiny("gemma2", final_logit_softcapping=2.0).to(fused_device, torch.float32 if autocasts else torch.bfloat16)
    oracle = oracle_of(model)
    apply(model, attention=False)
    torch.use_deterministic_algorithms(False)  # cuBLAS would refuse.
    with torch.autocast(fused_device.type, torch.bfloat16, enabled=autocasts):
        (call,) = assert_step(model, oracle, True, allowed=4e-2)
    assert softfuse.explain(softfuse.linear_cross_entropy, *call.args, **call.kwargs).schedule == "fused"


def test_an_auxiliary_loss_is_added():
    oracle = oracle_of(model := tiny("mixtral", output_router_logits=True, router_aux_loss_coef=0.5))
    oracle.set_experts_implementation("eager")
    assert apply(model).loss
    assert_step(model, oracle, True)


def test_the_options_hold_in_training_and_in_evaluation():
    options = {"label_smoothing": 0.1, "z_loss": 0.01}
    oracle = oracle_of(model := tiny(), **options)
    apply(model, **options, max_memory=2**20)
    (call,) = assert_step(model, oracle, True)
    assert call.kwargs["max_memory"] == 2**20
    assert_step(model.eval(), oracle, False)


def test_arguments_that_the_stock_loss_ignores_stay_ignored():
    oracle = oracle_of(model := tiny())
    apply(model)
    assert_step(model, oracle, True, reduction="sum")


def test_a_bound_loss_keeps_its_options():
    oracle = oracle_of(model := tiny(), label_smoothing=0.2)
    model.loss_function = bound = functools.partial(softfuse.hf.causal_lm_loss, label_smoothing=0.2)
    assert apply(model).loss
    assert_step(model, oracle, True)
    softfuse.hf.remove(model)
    assert model.loss_function is bound


def test_shifted_and_positional_labels_and_a_tuple():
    stock = copy.deepcopy(model := tiny())
    apply(model)
    shifted = {"labels": IDS, "shift_labels": IDS.flip(1), "return_dict": False}
    found, expected = model(IDS, **shifted), stock(IDS, **shifted)
    assert (type(found), len(found), found[1]) == (tuple, len(expected), None)
    torch.testing.assert_close(found[0], expected[0])
    assert model(IDS, None, None, None, None, IDS).logits is None


def test_without_labels_or_in_evaluation_the_logits_are_stock():
    stock = copy.deepcopy(model := tiny())
    apply(model)
    with fused_heads() as fused:
        outputs = [model(IDS), model.eval()(IDS, labels=IDS)]
    assert not fused
    assert all(type(x.logits) is torch.Tensor and torch.equal(x.logits, stock(IDS).logits) for x in outputs)


def test_a_frozen_head_and_a_step_without_gradients():
    model = tiny(tie_word_embeddings=False)
    model.lm_head.requires_grad_(False)
    oracle = oracle_of(model)
    apply(model)
    assert_step(model, oracle, True)
    with torch.no_grad():
        assert relative_error([model(IDS, labels=IDS).loss], [oracle(IDS, labels=IDS).loss]) < 1e-6


class Quantised(nn.Linear):
    """Like bitsandbytes' layers, it is an `nn.Linear` whose weight is not what it multiplies by."""

    def __init__(self, weight):
        super().__init__(WIDTH, VOCABULARY, bias=False)
        self.weight = nn.Parameter((weight * 100).round().to(torch.int8), requires_grad=False)

    def forward(self, x):
        return nn.functional.linear(x, self.weight.to(x.dtype) / 100)


def quantised(model):
    model.lm_head = Quantised(model.lm_head.weight)


def hooked(model):
    model.lm_head.register_forward_hook(lambda module, args, logits: logits.flip(-1))


def normalised(model):
    nn.utils.parametrizations.weight_norm(model.lm_head)
    model.lm_head.parametrizations.weight.original0.data.mul_(2)


@pytest.mark.parametrize("is_before", [True, False], ids=["before apply", "after apply"])
@pytest.mark.parametrize(("change", "reason"), [(quantised, "Quantised"), (hooked, "hooks"), (normalised, "Param")])
def test_a_head_that_is_more_than_its_weight_falls_back(change, reason, is_before):
    stock = copy.deepcopy(model := tiny(tie_word_embeddings=False))
    change(stock)
    if is_before:
        change(model)
    report = apply(model, label_smoothing=0.1)
    if not is_before:
        change(model)
    assert not report.loss
    assert reason in str(report)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_step(model, oracle_of(stock, label_smoothing=0.1), False)
    assert sum(reason in str(each.message) for each in caught) == (not is_before)


@pytest.mark.parametrize("is_before", [True, False], ids=["peft first", "apply first"])
@pytest.mark.parametrize(
    ("options", "is_fused"),
    [
        ({"target_modules": ["q_proj"]}, True),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, True),
        ({"target_modules": ["q_proj", "lm_head"]}, False),
    ],
    ids=["in the layers", "a trained copy of the head", "on the head"],
)
@pytest.mark.filterwarnings("ignore:softfuse.hf.apply.*lora")
def test_lora(options, is_fused, is_before):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options))
        for parameter in filter(lambda x: x.requires_grad, model.parameters()):
            parameter.data.mul_(1.5)
        return model

    oracle = oracle_of(model := tiny(tie_word_embeddings=False))
    oracle = adapted(oracle.float()).double()
    report = None if is_before else apply(model)
    model = adapted(model)
    report = report or apply(model)
    assert report.loss == is_fused
    with fused_heads() as fused:
        output, found = step(model, IDS)
    assert (len(fused), output.logits is None) == (is_fused, is_fused)
    assert relative_error(found, step(oracle, IDS)[1]) < 2e-5


def test_a_resized_head_is_adopted():
    apply(model := tiny(tie_word_embeddings=False))
    model.set_output_embeddings(nn.Linear(WIDTH, VOCABULARY))
    oracle = copy.deepcopy(model)
    softfuse.hf.remove(oracle)
    assert_step(model, oracle_of(oracle), True)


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


def test_training_that_bypasses_the_loss_is_reported():
    report = apply(model := tiny(), label_smoothing=0.1)
    for run in (model, model.model):
        model(IDS, labels=IDS)
        with torch.no_grad():
            run(IDS)
        assert report.loss
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run(IDS)
        assert "no labels" in report.reasons["loss"]
        assert sum("label_smoothing has no effect" in str(each.message) for each in caught) == (run is model)


@pytest.mark.filterwarnings("ignore:softfuse.hf.apply")
def test_the_report_follows_changes_after_a_step():
    report = apply(model := tiny())
    hook = model.lm_head.register_forward_hook(lambda *_: None)
    model(IDS, labels=IDS)
    assert not report.loss
    hook.remove()
    assert report.loss
    model(IDS, labels=IDS)
    model.loss_function = lambda logits, **kwargs: logits.sum()
    assert "loss_function has been replaced" in report.reasons["loss"]


def test_a_loss_of_the_users_own_stays():
    model = tiny()
    model.loss_function = own = lambda logits, labels, **kwargs: logits.square().mean()
    assert "loss_function is not" in apply(model).reasons["loss"]
    assert model.loss_function is own
    output = model(IDS, labels=IDS)
    assert torch.equal(output.loss, output.logits.square().mean())


@pytest.mark.parametrize(("kind", "task"), [("bart", "seq2seq"), ("whisper", "speech"), ("bert", "masked")])
def test_an_option_that_cannot_take_effect_is_refused(kind, task):
    model = tiny(kind, task=task)
    assert not apply(model).loss
    with pytest.raises(NotImplementedError, match="label_smoothing would have no effect"):
        apply(model, label_smoothing=0.1)


def test_an_option_is_refused_once_the_loss_has_been_replaced():
    apply(model := tiny(), z_loss=1e-4)
    model.loss_function = lambda logits, **kwargs: logits.sum()
    with pytest.raises(NotImplementedError, match="z_loss would have no effect"):
        model(IDS, labels=IDS)


def test_a_failed_step_leaves_the_head_as_it_was():
    apply(model := tiny())
    with pytest.raises(ValueError, match="labels needs one entry for each token"):
        model(IDS, labels=IDS[:, 1:])
    assert type(model.lm_head(torch.ones(2, WIDTH))) is torch.Tensor


def test_no_logits_are_computed():
    apply(model := tiny())
    with calls_to("torch.nn.functional.linear") as products:
        step(model, IDS)
    assert products
    assert all(call.args[1] is not model.lm_head.weight for call in products)
