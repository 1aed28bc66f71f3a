"""`token_logprobs` for K tokens a row, along the last dim.

The one-token kernels make the pass over the logits, with a token that lies outside every row. Torch's operations then
do the work at the K tokens. reference/logits.py gives the fields of the state and of the record.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from softfuse.core.call import IGNORED, IN_EARLIER_SLICE, Call, Options, Results, Tensors
from softfuse.ops.rows import sums
from softfuse.reference import logits, repeats, transform

NAME = "token_logprobs_multi"
"""The name of the call and of its operator. No backend has a kernel of this name."""

_Compute = Callable[[Call, Tensors], Results]
_SAME_SIZE_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def one_token_name(name: str) -> str:
    """The name of the same pass for one token. The name of any other call comes back unchanged."""
    return name.replace(NAME, "token_logprobs")


def record(call: Call, tensors: Tensors, compute: _Compute) -> Tensor:
    dim, rest = call.dim, _row_pass("token_logprobs", call, tensors, compute)[..., 1:]
    _, top, log_sum = rest.split(1, dim)
    token_logit, classes = _token_logits(call, tensors, compute), tensors["input"].shape[dim]
    logprobs = logits.token_logprobs(call, tensors, token_logit, top, log_sum, classes)
    return torch.cat([logprobs, rest], dim).contiguous()


def state(call: Call, tensors: Tensors, compute: _Compute) -> Tensor:
    """The state of one slice of a sharded vocabulary."""
    found = _row_pass("token_logprobs_shard", call, tensors, compute)
    return torch.cat([found[..., :2], _token_logits(call, tensors, compute), found[..., 3:]], call.dim)


def gradient(call: Call, tensors: Tensors, compute: _Compute) -> Tensor:
    """The kernel writes the softmax's part of the gradient. Each token's entry is then replaced, and not added to, so
    that it is rounded only once."""
    dim, input, token = call.dim, tensors["input"], tensors["token"]
    logprobs, entropy, top, log_sum = logits.record_fields(call, tensors, tensors["record"])
    grad, grad_entropy = logits.upstream(call, tensors)
    # Of a log-probability, the kernel asks only whether it is NaN. It reads only the first two fields of "grad".
    joint, total = logprobs.sum(dim, keepdim=True), sums.pairwise(grad, dim)
    as_one_token = {
        "record": torch.cat([joint, entropy, top, log_sum], dim),
        "grad": torch.cat([total, grad_entropy] * 2, dim),
    }
    result = _row_pass("token_logprobs_backward", call, tensors | as_one_token, compute)
    if not (result.numel() and token.numel()):
        return result

    is_inside = (token >= 0) & (token < input.shape[dim]) & ~logits.is_ignored(call, token)
    ascending, order = token.long().where(is_inside, -1).contiguous().sort(dim=dim, stable=True)
    softmax_part = logits.softmax_part(logprobs.gather(dim, order), joint, entropy, total, grad_entropy)
    dz = repeats.running_sums(ascending, grad.gather(dim, order), dim) - softmax_part
    x = input.gather(dim, ascending.clamp(min=0)).to(dz.dtype)
    _write_last_of_each_run(result, ascending, transform.backward(call, tensors, x, dz, None).to(result.dtype))
    return result


PASSES = {"token_logprobs": record, "token_logprobs_shard": state, "token_logprobs_backward": gradient}
"""What takes the place of each one-token kernel."""


def _row_pass(name: str, call: Call, tensors: Tensors, compute: _Compute) -> Tensor:
    """Runs a one-token kernel on the logits. It skips each row whose tokens are all ignored."""
    token, is_skipped = tensors["token"], logits.is_skipped(call, tensors["token"])
    outside = token.new_full((*token.shape[:-1], 1), IN_EARLIER_SLICE, dtype=torch.int64)
    if is_skipped is not None:
        outside.masked_fill_(is_skipped, IGNORED)
    options = call.options._replace(ignore_index=None if is_skipped is None else IGNORED)
    return compute(call._replace(name=name, options=options), tensors | {"token": outside})[0]


def _token_logits(call: Call, tensors: Tensors, compute: _Compute) -> Tensor:
    """The u of each token, as reference/transform.py defines it, or 0 for a token outside the row."""
    input, token, dtype = tensors["input"], tensors["token"], call.dtype
    if not input.shape[-1]:
        return input.new_zeros(token.shape, dtype=dtype)
    stored = logits.picked(input, call.dim, token).to(dtype)
    if call.options.softcap is None:
        return stored
    # A token's tanh must round as the maximum's did, or a low temperature would magnify the difference. So the same
    # kernel computes it, from a row that holds only that token.
    alone = Call("token_logprobs_shard", 1, dtype, Options(softcap=call.options.softcap))
    (states,) = compute(alone, {"input": stored.reshape(-1, 1), "token": token.new_zeros(1, 1)})
    return states[:, 2].view(token.shape)


def _write_last_of_each_run(result: Tensor, ascending: Tensor, values: Tensor) -> None:
    """Sets `result` at each position in `ascending` to the last of that position's values. Position -1 sets nothing.

    A scatter writes at every index, in no fixed order, so all the writes to one place must carry the same value. An
    entry of -1 therefore repeats its row's last write or, if the row has none, rewrites the row's first value.
    """
    positions = ascending.where(ascending >= 0, ascending[..., -1:])
    last = torch.searchsorted(ascending, positions, right=True) - 1
    values = values.gather(-1, last).where(positions >= 0, result[..., :1])
    # On a CPU, a scatter into 16-bit floats goes through a float32 copy of the whole result.
    integers = _SAME_SIZE_INTEGERS[result.itemsize]
    result.view(integers).scatter_(-1, positions.clamp(min=0), values.view(integers))
