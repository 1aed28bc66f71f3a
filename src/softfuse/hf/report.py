"""What `apply` returns."""

import weakref
from typing import Any

from softfuse.cuda import hopper
from softfuse.hf import auto, head, internals, overrides, state, switching

REMOVED = "softfuse.hf.remove has been called"


class Report:
    """What is in effect on a model. Print it for the reasons.

    It describes the model as it is now, so it follows a move to the GPU, a new adapter, and what the last training
    step did.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._name = weakref.ref(model), type(model).__name__
        self._read()

    def _read(self) -> None:
        """A report does not keep the model's memory alive. Once the model is gone, the last reading stands."""
        if (model := self._model()) is not None:
            applied = state.of(model)
            parts = {"attention": _why_no_attention, "loss": _why_no_loss, "sampler": _why_no_sampler}
            self._reasons = {name: why_not(model, applied) if applied else REMOVED for name, why_not in parts.items()}
            self._is_forced = switching.FORCED in _implementations(model)

    @property
    def attention(self) -> bool:
        return self.reasons["attention"] is None

    @property
    def loss(self) -> bool:
        """Whether a training step fuses the head with the loss."""
        return self.reasons["loss"] is None

    @property
    def sampler(self) -> bool:
        return self.reasons["sampler"] is None

    @property
    def reasons(self) -> dict[str, str | None]:
        """For each of the three parts, why it is not in effect, or None if it is."""
        self._read()
        return dict(self._reasons)

    def __repr__(self) -> str:
        reasons, sizes = self.reasons, f"causal batches of {auto.MIN_TOKENS:,} tokens or more"
        effects = {
            "attention": f"in {'every call' if self._is_forced else sizes}",
            "loss": "fused with the head in training, where the logits are None",
            "sampler": "in generate(do_sample=True)",
        }
        lines = (f"  {x:<9}  {f'off: {why}' if why else f'on, {effects[x]}'}" for x, why in reasons.items())
        return "\n".join([f"softfuse in {self._name}", *lines])


def _implementations(model: Any) -> set[str]:
    return {config._attn_implementation for config in switching.configs_of(model)}


def _why_no_attention(model: Any, applied: state.Applied) -> str | None:
    names, device = _implementations(model), model.device
    if switching.FORCED in names:
        return None
    if names.isdisjoint(auto.NAMES.values()):
        return applied.why_no_attention or "another implementation has been set since"
    if not hopper.is_hopper(device):
        return f"the model is on {device}; it will be on once the model is on a Hopper GPU"
    is_mixed = internals.ACCELERATE_FORWARD in vars(model)
    if not (auto.is_16_bit(model.dtype, device) or is_mixed):
        return f"the model is {model.dtype}; it will be on in 16 bits, or under autocast"
    return None


def _why_no_loss(model: Any, applied: state.Applied) -> str | None:
    if not applied.loss:
        return "loss=False"
    linears, reason = head.linears_of(model)
    # FSDP shards the parameters between steps, and gathers them for each.
    gathered = (x for x in linears if not hasattr(x.weight, "device_mesh"))
    if reason := applied.why_no_loss or reason or next(filter(None, map(head.why_not_plain, gathered)), None):
        return reason
    if not isinstance(vars(model).get(internals.LOSS_FUNCTION), head.Loss):
        return "the model's loss_function has been replaced since"
    if applied.last_step is not None:
        return applied.last_step[0]
    if not overrides.is_installed(model, "forward"):
        return "another library, such as TRL, has replaced the model's forward; the first training step will tell"
    return None


def _why_no_sampler(model: Any, applied: state.Applied) -> str | None:
    if not applied.sampler:
        return "sampler=False"
    if not overrides.is_installed(model, internals.GET_PROCESSORS):
        return "the model does not generate"
    from softfuse.hf.generation import unsupported_reason

    return unsupported_reason(model.device)
