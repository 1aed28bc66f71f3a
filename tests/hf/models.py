"""Builds tiny models with random weights, as transformers ships them and as users alter them."""

import copy
import itertools
import sys
import types

import torch
import transformers
from hf.configs import tiny_config
from transformers.models.auto import modeling_auto as auto

import softfuse

TASKS = {
    "image-text": (auto.AutoModelForImageTextToText, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    "seq2seq": (auto.AutoModelForSeq2SeqLM, auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "speech": (auto.AutoModelForSpeechSeq2Seq, auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES),
    "masked": (auto.AutoModelForMaskedLM, auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "causal": (auto.AutoModelForCausalLM, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "base": (auto.AutoModel, auto.MODEL_MAPPING_NAMES),
}
MOST_PARAMETERS = 110_000_000
_files = itertools.count()


def model_types():
    return sorted({kind for _, table in TASKS.values() for kind in table})


def tasks_of(kind):
    """One task for each model class that the auto tables list for this type, or "base" if no class has a head."""
    tasks = {}
    for task, (_, table) in TASKS.items():
        if kind in table and not (task == "base" and tasks):
            tasks.setdefault(table[kind], task)
    return list(tasks.values())


class Family:
    """Models of one type and task that all have the same weights."""

    def __init__(self, kind, task, **changes):
        softfuse.hf.register()
        self.auto, self.weights, self.built = TASKS[task][0], None, {}
        fields = getattr(transformers.CONFIG_MAPPING[kind], "__dataclass_fields__", {})
        as_decoder = task == "causal" and "is_decoder" in fields
        changes |= {name: True for name in ("is_decoder", "add_cross_attention") if as_decoder and name in fields}
        self.config = tiny_config(kind, **changes)
        with torch.device("meta"):
            count = sum(x.numel() for x in self._new("eager").parameters())
        if count > MOST_PARAMETERS:
            raise MemoryError(f"{count:,} parameters are left after shrinking")

    def get(self, implementation, variant="stock"):
        if (implementation, variant) not in self.built:
            torch.manual_seed(0)  # Some buffers are random, and are not in the state dict.
            model = getattr(self, f"_{variant}")(implementation)
            if self.weights is None:
                _randomize(model)
                self.weights = copy.deepcopy(model.state_dict())
            model.load_state_dict(self.weights)
            self.built[implementation, variant] = model.eval()
        return self.built[implementation, variant]

    def _new(self, implementation):
        config = copy.deepcopy(self.config)
        return self.auto.from_config(config, attn_implementation=implementation, dtype=torch.float32)

    _stock = _new

    def _switched(self, implementation):
        model = self._new("eager")
        model.set_attn_implementation(implementation)
        return model

    def _subclassed_model(self, implementation):
        stock = self.get("eager")
        config = copy.deepcopy(self.config if type(self.config) is type(stock.config) else stock.config)
        config.__class__, model_class = _in_a_users_file(type(config), type(stock))
        model_class.config_class = type(config)
        return model_class._from_config(config, attn_implementation=implementation, dtype=torch.float32)

    def _subclassed_layers(self, implementation):
        """Subclasses the attention layers in a user's module, which also holds a model with no `_supports_*` flags."""
        model = self._new(implementation)
        layers = [layer for layer in model.modules() if type(layer).__name__.endswith("Attention")]
        bases = list(dict.fromkeys(map(type, layers)))
        subclasses = dict(zip(bases, _in_a_users_file(*bases, transformers.PreTrainedModel), strict=False))
        for layer in layers:
            layer.__class__ = subclasses[type(layer)]
        return model


def tiny(kind="llama", implementation="eager", task="causal", **changes):
    """One model in training mode, without dropout."""
    model = Family(kind, task, **changes).get(implementation).train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


def _in_a_users_file(*bases):
    """Subclasses that change nothing, in a new module outside transformers."""
    module = types.ModuleType(f"users_file_{next(_files)}")
    module.__file__ = __file__  # Transformers reads the source of a model's module.
    sys.modules[module.__name__] = module
    subclasses = [type(f"My{base.__name__}", (base,), {"__module__": module.__name__}) for base in bases]
    vars(module).update({subclass.__name__: subclass for subclass in subclasses})
    return subclasses


@torch.no_grad()
def _randomize(model):
    """Sets weights so that the attention scores have a standard deviation near 1.

    Gates, sinks and layer scales are randomised too: at their initial values near 0, they would hide attention errors.
    """
    for name, x in model.named_parameters():
        if not x.is_floating_point() or x.numel() == 0:
            continue
        if x.squeeze().dim() > 1:
            is_convolution = x.dim() > 2 and name.endswith("weight")
            x.normal_(std=(x[0].numel() if is_convolution else x.shape[-1]) ** -0.5)
        elif name.endswith("bias"):
            x.normal_(std=0.1)
        elif not 0.2 < x.abs().max() < 100:
            x.uniform_(0.5, 1)
