"""`apply` under transformers' `Trainer` and TRL's `SFTTrainer`, against the stock loss curve."""

import copy
import functools
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from hf.models import tiny
from hf.observing import attention_calls, fused_heads, is_varlen
from support.examples import character_tokenizer

import softfuse
from softfuse.hf import auto

pytestmark = [pytest.mark.usefixtures("accelerate"), pytest.mark.filterwarnings("error:softfuse.hf.apply")]
NAME, STEPS, ACCUMULATED = "HuggingFaceTB/SmolLM2-135M-Instruct", 3, 2
ON_GPU = torch.cuda.is_available()


@functools.cache
def fetched():
    """The pretrained model and tokenizer, or the reason that there are none."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32), tokenizer
    except OSError as error:
        return f"{NAME} cannot be fetched: {error}"


def pretrained():
    if isinstance(found := fetched(), str):
        pytest.skip(found)
    return copy.deepcopy(found[0]), found[1]


def random():
    tokenizer = character_tokenizer([chr(x) for x in range(128)], eos_token="\0", pad_token="\0")
    return tiny(implementation="sdpa"), tokenizer


def examples(tokenizer):
    """Sequences of different lengths, so that a mean of the micro-batches' means would show. Each step has them all."""
    ids = tokenizer(topics["assert"][:900]).input_ids
    return [{"input_ids": ids[20 * n : 20 * n + length]} for n, length in enumerate((5, 14, 9, 4))]


def lora():
    return pytest.importorskip("peft").LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])


def settings(folder, **changes):
    return {
        "output_dir": folder,
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": ACCUMULATED,
        "gradient_checkpointing": True,
        "learning_rate": 2e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "bf16": False,
        "dataloader_pin_memory": False,
    } | changes


def compare(make, trainer_of, allowed, is_fused=True):
    """Trains the stock model and ours, and returns ours with its report and its calls to softfuse's attention."""
    curves = []
    for is_ours in (False, True):
        torch.manual_seed(0)
        model, tokenizer = make()
        report = softfuse.hf.apply(model, attention=True) if is_ours else None
        trainer = trainer_of(model, tokenizer)
        with fused_heads() as fused, attention_calls() as attended:
            trainer.train()
        curves.append([(x["loss"], x["grad_norm"]) for x in trainer.state.log_history if "loss" in x])
    assert len(fused) == STEPS * trainer.args.gradient_accumulation_steps * is_fused
    assert all(softfuse.explain(softfuse.linear_cross_entropy, *x.args).backend != "reference" for x in fused)
    assert curves[0][-1][0] < curves[0][0][0]
    torch.testing.assert_close(torch.tensor(curves[1]), torch.tensor(curves[0]), rtol=allowed, atol=0)
    assert attended
    assert report.loss == is_fused
    return trainer, report, attended


@pytest.mark.parametrize(("make", "packs"), [(pretrained, True), (random, True), (random, False)])
def test_trainer_with_lora_accumulation_and_checkpointing(tmp_path, make, packs):
    def trainer_of(model, tokenizer):
        padding = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True) if packs else padding
        model = pytest.importorskip("peft").get_peft_model(model, lora())
        arguments = transformers.TrainingArguments(**settings(tmp_path))
        return transformers.Trainer(model, arguments, collate, examples(tokenizer))

    assert all(map(is_varlen, compare(make, trainer_of, 1e-3)[2]))


def test_trainer_in_bfloat16_evaluates_saves_and_resumes(tmp_path):
    def trainer_of(model, tokenizer):
        changes = {"bf16": True, "use_cpu": not ON_GPU, "save_strategy": "steps", "save_steps": 2}
        arguments = transformers.TrainingArguments(**settings(tmp_path, **changes))
        data = [example | {"unused": "text"} for example in examples(tokenizer)]
        return transformers.Trainer(
            model, arguments, transformers.DataCollatorForLanguageModeling(tokenizer, False), data
        )

    trainer, report, _ = compare(random, trainer_of, 3e-2)
    predicted = trainer.predict(trainer.train_dataset)
    assert predicted.predictions.shape[::2] == (4, trainer.model.config.vocab_size)
    with fused_heads() as fused:
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert (len(fused), fused[0].args[0].dtype, report.loss) == (ACCUMULATED, torch.bfloat16, True)


@pytest.mark.parametrize(("make", "is_fused"), [(pretrained, True), (random, True), (random, False)])
def test_sft_trainer_with_packing(tmp_path, make, is_fused):
    """TRL computes its own loss, unless the trainer takes `compute_loss` from `Trainer`, as the guide shows."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

    class Fused(trl.SFTTrainer):
        compute_loss = transformers.Trainer.compute_loss

    def trainer_of(model, tokenizer):
        kind = Fused if is_fused and softfuse.hf.state.of(model) else trl.SFTTrainer
        changes = {"packing": True, "max_length": 18, "per_device_train_batch_size": 1}
        data = datasets.Dataset.from_list(examples(tokenizer))
        config = trl.SFTConfig(**settings(tmp_path, **changes))
        return kind(model, config, train_dataset=data, processing_class=tokenizer, peft_config=lora())

    _, report, attended = compare(make, trainer_of, 1e-3, is_fused)
    assert all(map(is_varlen, attended))
    assert is_fused or "as TRL does" in report.reasons["loss"]


@pytest.mark.gpu
def test_the_one_line_puts_a_trainer_on_the_hopper_kernels(tmp_path, hopper_device):
    """The model is float32 and on the CPU when `apply` sees it. The CUDA backend is forced, so a fallback raises."""
    model, tokenizer = random()
    report, ids = softfuse.hf.apply(model), torch.randint(1, 128, (8, auto.MIN_TOKENS // 2 + 9))
    data = [{"input_ids": row[n:].tolist()} for n, row in enumerate(ids)]
    arguments = transformers.TrainingArguments(**settings(tmp_path, bf16=True))
    trainer = transformers.Trainer(
        model, arguments, transformers.DataCollatorForLanguageModeling(tokenizer, False), data
    )
    with fused_heads() as fused, attention_calls() as attended:
        trainer.train()
    assert (report.attention, report.loss, len(fused)) == (True, True, STEPS * ACCUMULATED)
    assert len(attended) == 2 * len(fused) * model.config.num_hidden_layers
    assert softfuse.explain(softfuse.linear_cross_entropy, *fused[0].args).schedule == "fused"
