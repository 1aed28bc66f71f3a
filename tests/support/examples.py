"""The scripts in examples/, and tiny stand-ins for the tokenizers and models that they and the manual download."""

import runpy
from pathlib import Path

import pytest


def load_example(name):
    """The script's global names, without running its `main`."""
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


def character_tokenizer(vocabulary, **special_tokens):
    """A tokenizer whose token n is `vocabulary[n]`. It skips the test if transformers is not installed."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    characters = tokenizers.Tokenizer(tokenizers.models.BPE({token: n for n, token in enumerate(vocabulary)}, []))
    characters.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=characters, **special_tokens)


def tiny_gpt2(**sizes):
    """A GPT-2 of one layer and one attention head, which has dropout and a tied LM head. Token 0 ends a sequence."""
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config)
