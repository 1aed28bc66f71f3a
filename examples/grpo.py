"""GRPO (Shao and others, 2024) on `linear_token_logprobs`: teaches a model to answer in about 20 characters.

    pip install transformers
    python examples/grpo.py                   # downloads HuggingFaceTB/SmolLM2-135M-Instruct (Apache 2.0)
    python examples/grpo.py --model FOLDER    # a saved model and its tokenizer, on a host with no network

Each step samples a group of completions for every question, and then updates the model once for each group.
"""

import argparse
import copy
import os

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

import softfuse

MODEL, IGNORED = "HuggingFaceTB/SmolLM2-135M-Instruct", -100
QUESTIONS = ("What is the capital of France?", "What colour is the sky?")
CHARACTERS, GROUP, NEW_TOKENS, TEMPERATURE, CLIP, KL_WEIGHT = 20, 8, 16, 0.9, 0.2, 0.04


def rollout(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, question: str) -> tuple[Tensor, Tensor, Tensor]:
    """A group's tokens, its labels, in which the prompt and the padding are ignored, and its rewards."""
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": question}]
        question = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    prompt = tokenizer([question] * GROUP, add_special_tokens=False, return_tensors="pt").input_ids.to(model.device)
    # The ratio in the loss assumes that the tokens came from the whole distribution, so the filters are off.
    settings = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
    ends = dict.fromkeys(("eos_token_id", "pad_token_id"), tokenizer.eos_token_id)
    tokens = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=NEW_TOKENS, **settings, **ends
    )
    completions = tokens[:, prompt.shape[1] :]
    is_end = completions == tokenizer.eos_token_id
    is_padding = is_end.cumsum(1) > is_end  # The first end token is the model's choice, so it is trained.
    labels = torch.cat([torch.full_like(prompt, IGNORED), completions.masked_fill(is_padding, IGNORED)], 1)
    rewards = [-abs(len(text) - CHARACTERS) for text in tokenizer.batch_decode(completions, skip_special_tokens=True)]
    return tokens, labels, torch.tensor(rewards, dtype=torch.float32, device=model.device)


def logprobs_of(model: PreTrainedModel, tokens: Tensor, labels: Tensor) -> Tensor:
    """The log-probability of each next token, and 0 where its label is ignored. No tensor holds all the logits."""
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
        hidden, head = model.base_model(tokens, use_cache=False).last_hidden_state, model.get_output_embeddings()
        options = {"linear_bias": head.bias, "temperature": TEMPERATURE, "ignore_index": IGNORED}
        return softfuse.linear_token_logprobs(hidden[:, :-1], head.weight, labels[:, 1:], **options).logprobs


def grpo_loss(new: Tensor, old: Tensor, reference: Tensor, labels: Tensor, rewards: Tensor) -> Tensor:
    """Takes the log-probabilities under the model in training, the one that sampled, and the initial one."""
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4))[:, None]
    ratio, mask = (new - old).exp(), labels[:, 1:] != IGNORED
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    kl = (reference - new).expm1() - (reference - new)
    return (((KL_WEIGHT * kl - gain) * mask).sum(1) / mask.sum(1)).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=os.path.expanduser, default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    options = parser.parse_args()
    if options.steps < 1 or not options.learning_rate > 0:
        parser.error("--steps and --learning-rate must be positive")
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {options.model}: {str(error).splitlines()[0]}")
    model.to("cuda" if torch.cuda.is_available() else "cpu").eval()  # Dropout would put noise into the ratio.
    initial, optimiser = copy.deepcopy(model), torch.optim.AdamW(model.parameters(), options.learning_rate, fused=True)
    torch.manual_seed(0)
    for step in range(options.steps):
        groups = [rollout(model, tokenizer, question) for question in QUESTIONS]
        with torch.no_grad():
            fixed = [[logprobs_of(each, tokens, labels) for each in (model, initial)] for tokens, labels, _ in groups]
        for (tokens, labels, rewards), (old, reference) in zip(groups, fixed, strict=True):
            grpo_loss(logprobs_of(model, tokens, labels), old, reference, labels, rewards).backward()
            optimiser.step()
            optimiser.zero_grad()
        reward = torch.cat([rewards for *_, rewards in groups]).mean()
        text = tokenizer.decode(tokens[0][labels[0] != IGNORED], skip_special_tokens=True)
        print(f"step {step:3}  mean reward {reward:6.1f}  {text!r}", flush=True)


if __name__ == "__main__":
    main()
