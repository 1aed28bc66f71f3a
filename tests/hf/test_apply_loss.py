"""Under `apply`, a training step gives the stock loss and gradients: fused with the head, or by a reported fallback."""

import copy
import functools
import warnings

import pytest
import torch
from hf.configs import VOCABULARY, WIDTH
from hf.exact import IDS, assert_step, oracle_of
from hf.models import tiny
from hf.observing import calls_to, fused_heads, relative_error, step
from torch import nn

import softfuse
from softfuse.hf import apply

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
