"""Plain torch formulas: the specification, and the fallback on any device."""

from collections.abc import Callable

import torch
from torch import Tensor

from softfuse.core.attention import SAVED, Attention, Keys, Merge
from softfuse.core.call import Call, Tensors
from softfuse.core.tensors import without_autocast
from softfuse.reference import attention, decoding, logits, packed, prefill, rows, transform


def mean_loss(call: Call, tensors: Tensors) -> Tensor:
    """The mean of a batch's losses, and the sum of the weights, which is the mean's denominator."""
    weight = tensors["weights"].sum()
    return torch.stack([tensors["input"].sum() / weight, weight])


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
    "mean_loss": mean_loss,
    "token_logprobs": logits.forward,
    "token_logprobs_shard": logits.state,
    "token_logprobs_backward": logits.backward,
    "token_logprobs_multi": logits.forward,
    "token_logprobs_multi_backward": logits.backward,
}


def run(call: Call, tensors: Tensors) -> Tensor:
    """Evaluates the formula in float32 or wider, and returns a contiguous tensor of the call's dtype."""
    wide = torch.promote_types(call.dtype, torch.float64 if call.options.float64_reason else torch.float32)
    if "mask" in tensors:
        wide = torch.promote_types(wide, tensors["mask"].dtype)
    widened = {role: t.to(wide) if t.is_floating_point() or t.is_complex() else t for role, t in tensors.items()}
    return FORMULAS[call.name](call, widened).to(call.dtype).contiguous()


def run_row_by_row(call: Call, tensors: Tensors) -> Tensor:
    """Runs each row alone, in new memory, because torch's order of summation depends on the shape and the address."""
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
        for row in zip(*[tensor.reshape(batch.numel(), tensor.shape[-1]).unbind() for tensor in moved], strict=True)
    ]
    return torch.stack(results).view(*batch, -1).movedim(-1, call.dim).contiguous()


def attend(call: Attention | Merge, tensors: Tensors, reads_boundaries: bool = False) -> list[Tensor]:
    """Returns an attention call's outputs, or the gradients in `call.wanted`. The arithmetic is float32 or wider.

    `reads_boundaries` lets the host read the boundaries and the lengths of a call that has "cu_seq_q". Each sequence
    then costs only its own scores.
    """
    first = next(iter(tensors.values()))
    wide = torch.promote_types(first.dtype, torch.float32)
    with without_autocast(first.device):
        if isinstance(call, Attention) and call.keys is Keys.PAGED:
            with_boundaries = prefill.by_sequence if reads_boundaries else prefill.by_token
            results = (with_boundaries if "cu_seq_q" in tensors else decoding.paged)(call, tensors, wide)
        else:
            # A mask may be as large as the scores, so it is widened only where it is added.
            inputs = {
                role: tensor.to(wide) if tensor.is_floating_point() and role != "mask" else tensor
                for role, tensor in tensors.items()
                if role not in SAVED
            }
            if isinstance(call, Merge):
                results = decoding.merge_backward(call, inputs) if call.wanted else decoding.merge(inputs)
            elif call.keys is Keys.PACKED:
                results = (packed.by_sequence if reads_boundaries else packed.by_key_ranges)(call, inputs)
            else:
                results = attention.backward(call, inputs) if call.wanted else attention.forward(call, inputs)
    dtypes = [tensors[role].dtype for role in call.wanted] or [first.dtype, wide, wide]
    return [result.to(dtype) for result, dtype in zip(results, dtypes, strict=False)]


def attend_one_by_one(call: Attention | Merge, tensors: Tensors) -> list[Tensor]:
    """Runs each sequence alone, in new memory, because the slabs and torch's order of summation depend on the batch."""
    if "cu_seq_q" in tensors:
        return attend(call, tensors, reads_boundaries=True)
    dim, is_paged = int(isinstance(call, Merge)), isinstance(call, Attention) and call.keys is Keys.PAGED
    batch = next(iter(tensors.values())).shape[dim]
    if batch == 0:
        return attend(call, tensors)

    def is_shared(role: str) -> bool:
        is_cache = is_paged and role in ("key", "value")
        return role in ("sinks", "k_scale", "v_scale") or is_cache or (role == "mask" and tensors[role].shape[0] == 1)

    def of_sequence(role: str, i: int) -> Tensor:
        if is_shared(role):
            return tensors[role]
        return tensors[role].narrow(0 if "grad" in role else dim, i, 1).clone(memory_format=torch.contiguous_format)

    results = zip(*(attend(call, {role: of_sequence(role, i) for role in tensors}) for i in range(batch)), strict=True)
    if not call.wanted:
        return [torch.cat(each) for each in results]
    pairs = zip(call.wanted, results, strict=True)
    return [torch.stack(each).sum(0) if is_shared(role) else torch.cat(each, dim) for role, each in pairs]
