"""Plain torch formulas: the specification, and the fallback on any device."""

from collections.abc import Callable

import torch
from torch import Tensor

from softfuse.call import Call, Tensors
from softfuse.reference import logits, rows, transform

FORMULAS: dict[str, Callable[[Call, Tensors], Tensor]] = {
    "softmax": rows.softmax,
    "log_softmax": rows.log_softmax,
    "logsumexp": rows.logsumexp,
    "rms_softmax": rows.rms_softmax,
    "softmax_backward": rows.softmax_backward,
    "log_softmax_backward": rows.log_softmax_backward,
    "logsumexp_backward": rows.logsumexp_backward,
    "rms_softmax_backward": rows.rms_softmax_backward,
    "cross_entropy": logits.forward,
    "cross_entropy_shard": logits.state,
    "cross_entropy_backward": logits.backward,
    "token_logprobs": logits.forward,
    "token_logprobs_shard": logits.state,
    "token_logprobs_backward": logits.backward,
}


def run(call: Call, tensors: Tensors) -> Tensor:
    """The formula in float32 or wider, as a contiguous tensor of the call's dtype."""
    wide = torch.promote_types(call.dtype, torch.float32)
    if "mask" in tensors:
        wide = torch.promote_types(wide, tensors["mask"].dtype)
    widened = {role: t.to(wide) if t.is_floating_point() or t.is_complex() else t for role, t in tensors.items()}
    return FORMULAS[call.name](call, widened).to(call.dtype).contiguous()


def run_row_by_row(call: Call, tensors: Tensors) -> Tensor:
    """Torch picks an order of summation from the whole shape and the address, so each row goes alone, in new memory."""
    input = tensors["input"]
    if input.dim() == 0 or input.numel() == 0 or input.is_meta:
        return run(call, tensors)
    if call.options.causal:
        lengths = transform.causal_lengths(call, input)
        tensors = {**tensors, "lengths": lengths.minimum(tensors.get("lengths", lengths))}
    batch = input.movedim(call.dim, -1).shape[:-1]
    moved = [tensor.movedim(call.dim, -1).expand(*batch, -1) for tensor in tensors.values()]
    alone = call._replace(dim=0, options=call.options._replace(causal=None))
    results = [
        run(alone, {role: part.clone() for role, part in zip(tensors, row, strict=True)})
        for row in zip(*[tensor.reshape(-1, tensor.shape[-1]).unbind() for tensor in moved], strict=True)
    ]
    return torch.stack(results).view(*batch, -1).movedim(-1, call.dim).contiguous()
