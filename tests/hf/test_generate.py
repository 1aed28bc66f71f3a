"""Under `apply`, `generate` draws with `sample` from the stock distribution, and does all else as before."""

import copy

import pytest
import torch
import transformers
from hf.configs import VOCABULARY
from hf.inputs import tokens
from hf.models import tiny
from hf.observing import calls_to
from scipy import stats

import softfuse
from softfuse.hf import apply

IDS, STEPS = tokens(2, 5), 3


def pair(device="cpu"):
    stock = tiny(implementation="sdpa").eval().to(device)
    stock.generation_config.eos_token_id = None
    model = copy.deepcopy(stock)
    assert apply(model, attention=False).sampler
    return model, stock


def generate(model, ids=IDS, **options):
    torch.manual_seed(0)
    return model.generate(ids.to(model.device), **{"do_sample": True, "max_new_tokens": STEPS} | options)


def samples():
    return calls_to("softfuse.hf.generation.sample")


def test_the_last_processors_are_one_kernel(any_kernels, launches):
    model, settings = pair(any_kernels)[0], {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.05}
    with samples() as drawn, calls_to("torch.sort") as sorts, calls_to("torch.topk") as selections:
        first = generate(model, **settings)
    assert [call.kwargs for call in drawn] == [settings] * STEPS
    assert (launches, sorts, selections) == (["sample"] * STEPS, [], [])
    assert torch.equal(generate(model, **settings), first)


class Reversing(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores.flip(-1)


class OwnTopK(transformers.TopKLogitsWarper):
    def __call__(self, input_ids, scores):
        return -super().__call__(input_ids, -scores).nan_to_num(neginf=1e4)


def own(*processors):
    return {"top_k": 0, "logits_processor": transformers.LogitsProcessorList(processors)}


SETTINGS = {
    "no filter": ({"top_k": 0, "temperature": 0.4}, {"temperature"}),
    "all four": (
        {"temperature": 1.5, "top_k": 12, "top_p": 0.8, "min_p": 0.4},
        {"temperature", "top_k", "top_p", "min_p"},
    ),
    "a penalty first": ({"repetition_penalty": 3.0, "top_k": 5}, {"top_k"}),
    "typical-p last": ({"top_k": 9, "typical_p": 0.5}, set()),
    "renormalised": ({"top_k": 4, "renormalize_logits": True}, set()),
    "the user's processor": (own(Reversing()) | {"top_k": 6}, {"top_k"}),
    "another order": (
        own(transformers.TopPLogitsWarper(0.2), transformers.TemperatureLogitsWarper(0.3)),
        {"temperature"},
    ),
    "more tokens to keep": (own(transformers.TopPLogitsWarper(0.01, min_tokens_to_keep=4)), set()),
    "a finite filter value": (own(transformers.TopKLogitsWarper(3, filter_value=-3.0)), set()),
    "a subclass": (own(OwnTopK(3)), set()),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_tokens_follow_the_stock_scores(name):
    (model, stock), (options, fused), draws = pair(), SETTINGS[name], 3000
    options = options | {"max_new_tokens": 1}
    scores = generate(stock, IDS[:1, :2], **options, output_scores=True, return_dict_in_generate=True).scores[0][0]
    with samples() as drawn:
        counts = generate(model, IDS[:1, :2].expand(draws, -1), **options)[:, -1].bincount(minlength=VOCABULARY)
    assert [set(call.kwargs) for call in drawn] == [fused]
    expected = scores.double().softmax(-1) * draws
    assert not counts[expected == 0].any()
    bins = (expected >= 5).long() * torch.arange(1, VOCABULARY + 1)  # The rare tokens share the first.
    counts, expected = (bins.bincount(x.double()) for x in (counts, expected))
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


AS_STOCK = {
    "greedy": {"do_sample": False},
    "beams": {"num_beams": 2, "top_k": 10},
    "scores": {"top_p": 0.8, "temperature": 0.5, "output_scores": True, "return_dict_in_generate": True},
    "prompt lookup": {"prompt_lookup_num_tokens": 2, "top_k": 5},
}


@pytest.mark.parametrize("name", AS_STOCK)
def test_other_modes_give_the_stock_result(name):
    found, expected = (generate(x, IDS[:1].repeat(1, 2), **AS_STOCK[name]) for x in pair())
    if name == "scores":
        assert all(type(x) is torch.Tensor for x in found.scores)
        assert torch.equal(torch.stack(found.scores), torch.stack(expected.scores))
        found, expected = found.sequences, expected.sequences
    assert torch.equal(found, expected)


def test_an_assistant_is_verified_against_the_stock_scores():
    (model, stock), options = pair(), {"temperature": 0.5, "top_p": 0.9, "max_new_tokens": 8}
    assistant = tiny(implementation="sdpa").eval()
    assistant.lm_head.weight.data.mul_(0.5)
    expected = generate(stock, IDS[:1], assistant_model=copy.deepcopy(assistant), **options)
    apply(assistant)
    assert torch.equal(generate(model, IDS[:1], assistant_model=assistant, **options), expected)


def test_a_decoding_loop_of_the_users_own_reads_the_stock_scores():
    def loop(model, input_ids, logits_processor, **others):
        scores = logits_processor(input_ids, model(input_ids).logits[:, -1])
        probabilities = scores.softmax(-1)
        scores[:, :9] = 5
        return torch.cat(
            [scores, probabilities, torch.multinomial(probabilities, 2), scores.softmax(0).nan_to_num()], 1
        )

    assert torch.equal(*(generate(x, top_k=7, temperature=0.3, custom_generate=loop) for x in pair()))


def test_raw_logits_padding_after_the_end_and_a_static_cache():
    model, stock = pair()
    end = int(generate(stock, top_k=1)[0, -2])
    options = {"top_k": 1, "eos_token_id": end, "pad_token_id": 0, "cache_implementation": "static"}
    options |= {"output_logits": True, "return_dict_in_generate": True, "num_return_sequences": 2}
    with samples() as drawn:
        found, expected = generate(model, **options), generate(stock, **options)
    assert len(drawn) >= len(found.logits) > 0
    assert torch.equal(found.sequences, expected.sequences)
    assert torch.equal(torch.stack(found.logits), torch.stack(expected.logits))


@pytest.mark.usefixtures("_fresh_compiler")
def test_a_compiled_static_cache():
    (model, stock), graphs = pair("cuda" if torch.cuda.is_available() else "cpu"), []
    apply(model)
    config = transformers.CompileConfig(fullgraph=True, mode=None, backend=lambda x, inputs: graphs.append(x) or x)
    config._compile_all_devices = True
    with samples() as drawn:
        found = generate(model, top_k=1, cache_implementation="static", compile_config=config)
    assert (len(graphs), len(drawn)) == (1, STEPS)
    assert torch.equal(found, generate(stock, top_k=1))


def test_logits_that_are_not_numbers_raise():
    model, _ = pair()
    model.lm_head.weight.data[3] = torch.nan
    with pytest.raises(RuntimeError, match="a row of logits has NaN"):
        generate(model)


def test_through_peft_and_until_it_is_removed():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(pair()[1], peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))
    with samples() as drawn:
        for change in (apply, lambda x: apply(x, sampler=False), apply, softfuse.hf.remove):
            change(model)
            model.generate(input_ids=IDS, do_sample=True, max_new_tokens=1)
    assert len(drawn) == 2
