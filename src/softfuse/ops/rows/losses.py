"""cross_entropy and token_logprobs."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softfuse.core.call import Call, Results, Tensors
from softfuse.dispatch import modes, routes
from softfuse.dispatch.replay import key_of, replay
from softfuse.dispatch.settings import current
from softfuse.dispatch.sites import Site, ValueCheck
from softfuse.ops import checks
from softfuse.ops.checks import transforms
from softfuse.ops.checks.spellings import as_float, as_int, current_reduction
from softfuse.ops.rows import functions, multi_token, shards, sums
from softfuse.ops.rows.family import ROWS
from softfuse.ops.rows.reduction import Reduction
from softfuse.reference import transform

REDUCTIONS = ("mean", "sum", "none")


class TokenLogprobs(NamedTuple):
    logprobs: Tensor
    entropy: Tensor


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    z_loss: float = 0.0,
    softcap: float | None = None,
    inplace_backward: bool = False,
    group: "torch.distributed.ProcessGroup | None" = None,
    vocab_start: int | None = None,
) -> Tensor:
    """A drop-in for `torch.nn.functional.cross_entropy`, which reads the logits once. 16-bit input gives float32.

    `softcap` first turns the logits into `softcap * tanh(input / softcap)`. `z_loss` adds `z_loss * logsumexp**2` for
    each row that is not ignored. With `inplace_backward`, the backward pass may write the gradient over the logits.

    The ranks of `group` hold consecutive slices of the classes, while `target` and `weight` are whole. `vocab_start`,
    this rank's first class, is learnt on the first call unless it is given.
    """
    reduction = current_reduction(size_average, reduce, reduction)
    options = (ignore_index, reduction, label_smoothing, z_loss, softcap, inplace_backward, group, vocab_start)
    return _cross_entropy(input, target, weight, *options)


def token_logprobs(
    logits: Tensor,
    tokens: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    ignore_index: int | None = None,
    group: "torch.distributed.ProcessGroup | None" = None,
    vocab_start: int | None = None,
) -> TokenLogprobs:
    """The log-probabilities of `tokens`, (...) or (..., K), under `logits` (..., V), and each row's entropy.

    Both are in nats, differentiable, and float32 for 16-bit logits, which are read once. A token equal to
    `ignore_index` gives 0. A row whose tokens are all ignored has an entropy of 0 and a gradient of zeros, whatever it
    holds. The other options are those of `softmax` and `cross_entropy`.
    """
    both = _token_logprobs(logits, tokens, temperature, softcap, group, vocab_start, ignore_index)
    return TokenLogprobs(both[0], both[1])


def check_loss_options(
    name: str, ignore_index: int, reduction: str, label_smoothing: float, z_loss: float, inplace_backward: bool
) -> dict[str, Any]:
    checks.check_choice(name, "reduction", reduction, REDUCTIONS)
    checks.check_flag(name, "inplace_backward", inplace_backward)
    smoothing = checks.check_number(name, "label_smoothing", as_float(label_smoothing))
    if not 0.0 <= smoothing <= 1.0:
        raise ValueError(f"{name}: label_smoothing must be between 0 and 1, not {smoothing}")
    return {
        "ignore_index": checks.check_integer(name, "ignore_index", as_int(ignore_index)),
        "label_smoothing": smoothing,
        "z_loss": checks.check_number(name, "z_loss", z_loss, "zero or positive"),
        "inplace_backward": bool(inplace_backward),
    }


def check_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    z_loss: float,
    softcap: float | None,
    inplace_backward: bool,
    group: object,
    vocab_start: int | None,
) -> tuple[Call, Tensors]:
    """Targets that are probabilities get the role "probabilities" in place of "token"."""
    name = "cross_entropy"
    dtype = checks.check_logits(name, "input", input)
    checks.check_companion(name, "target", target, input)
    dim, soft = min(input.dim() - 1, 1), target.is_floating_point() and target.shape == input.shape
    options = check_loss_options(name, ignore_index, reduction, label_smoothing, z_loss, inplace_backward)
    if soft and group is not None:
        raise NotImplementedError(f"{name}: group= needs class indices as target, not probabilities")
    if soft and ignore_index >= 0:
        raise RuntimeError(f"{name}: ignore_index needs class indices as target, not probabilities")
    if soft:
        dtype = torch.promote_types(dtype, target.dtype)
        dtype = torch.float64 if isinstance(weight, Tensor) and weight.dtype == torch.float64 else dtype
    else:
        target = _check_target(name, target.squeeze(0) if input.dim() == target.dim() == 1 else target, input, dim)
    # If the classes are contiguous, as in logits.transpose(1, 2), moving them last makes them so in the gradient too.
    # Ranks must agree on the layout of their states, whatever their strides.
    if input.dim() > 2 and (group is not None or input.stride(1) == 1):
        input, target, dim = input.movedim(1, -1), target.movedim(1, -1), input.dim() - 1

    call, tensors = transforms.scaled(Call(name, dim, dtype), input, 1.0, softcap, 1.0)
    call = call._replace(options=call.options._replace(**options, **check_group(name, group, vocab_start)))
    tensors["probabilities" if soft else "token"] = target
    if not soft:
        return call, with_classes(call, tensors, weight)
    if weight is not None:
        if isinstance(weight, Tensor) and not weight.is_complex():  # Here torch takes integers too.
            weight = weight.to(dtype)
        tensors["weight"] = _check_weight(call, weight, input)
    return call, tensors


def with_classes(call: Call, tensors: Tensors, weight: Tensor | None) -> Tensors:
    """Checks the tokens and the class weights against the logits, and returns the tensors with the weights added."""
    input = tensors["input"]
    if weight is not None:
        checked = _check_weight(call, weight, input)
        if modes.wants_gradient([weight]):
            raise RuntimeError(f"{call.name}: with class indices there is no gradient for weight; pass weight.detach()")
        token_weight = checked.take(tensors["token"].long().clamp(0, max(weight.numel() - 1, 0)))
        tensors = {**tensors, "weight": checked, "token_weight": token_weight}
    if call.options.group is None:
        checks.check_classes(call, tensors, input.shape[call.dim])
    return tensors


def check_token_logprobs(
    logits: Tensor,
    tokens: Tensor,
    temperature: float | Tensor,
    softcap: float | None,
    ignore_index: int | None,
    group: object,
    vocab_start: int | None,
) -> tuple[Call, Tensors]:
    """The tokens come back with shape (..., K)."""
    name = "token_logprobs"
    dtype = checks.check_logits(name, "logits", logits)
    checks.check_companion(name, "tokens", tokens, logits)
    call, tensors = transforms.scaled(Call(name, logits.dim() - 1, dtype), logits, 1.0, softcap, temperature)
    options = {"ignore_index": check_ignore_index(name, ignore_index), **check_group(name, group, vocab_start)}
    call = call._replace(options=call.options._replace(**options))
    check_token_dtype(name, "tokens", tokens, "")
    rows, has_k = tuple(logits.shape[:-1]), tokens.dim() == logits.dim()
    if tuple(tokens.shape[:-1] if has_k else tokens.shape) != rows:
        raise ValueError(
            f"{name}: tokens must have shape {rows}, with or without a last dim for K tokens,"
            f" for logits of shape {tuple(logits.shape)}, not {tuple(tokens.shape)}"
        )
    tensors["token"] = checks.as_indices(tokens if has_k else tokens.unsqueeze(call.dim))
    return call, with_classes(call, tensors, None)


@torch.fx.wrap
def _cross_entropy(input: Tensor, target: Tensor, *options: Any) -> Tensor:
    weight, ignore_index, reduction, label_smoothing, z_loss, softcap, *rest = options
    given, numbers = (input, target), (ignore_index, label_smoothing, z_loss, softcap)
    key = key_of("cross_entropy", (weight, reduction, *rest), numbers)
    if (result := replay(key, given, numbers)) is not None:
        return result  # type: ignore[no-any-return]

    call, tensors = check_cross_entropy(input, target, *options)
    if "probabilities" in tensors:
        soft = _soft_losses(call, tensors)
        if reduction == "none":
            return soft
        total = sums.total(soft, range(soft.dim())).sum()
        return total if reduction == "sum" else total / soft.numel()
    site = Site(key, ("input", "token"), given, numbers, _with_loss_numbers, _token_checks(call, tensors))
    finish = Reduction(ROWS, call.dim, reduction)
    return routes.forward(ROWS, call, tensors, current.settings, finish, site)  # type: ignore[no-any-return]


def _with_loss_numbers(call: Call, ignore_index: int, smoothing: float, z_loss: float, softcap: float | None) -> Call:
    options = check_loss_options(call.name, ignore_index, "mean", smoothing, z_loss, call.options.inplace_backward)
    softcap = None if softcap is None else checks.check_number(call.name, "softcap", softcap, "positive")
    return call._replace(options=call.options._replace(softcap=softcap, **options))


@torch.fx.wrap
def _token_logprobs(
    logits: Tensor,
    tokens: Tensor,
    temperature: float | Tensor,
    softcap: float | None,
    group: object,
    vocab_start: int | None,
    ignore_index: int | None = None,  # Released `torch.fx` graphs do not pass it.
) -> tuple[Tensor, Tensor]:
    given: tuple[Any, ...] = (logits, tokens)
    roles: tuple[str, ...] = ("input", "token")
    numbers: tuple[Any, ...] = (ignore_index, softcap, temperature)
    if isinstance(temperature, Tensor):
        given, roles, numbers = (*given, temperature), (*roles, "temperatures"), (ignore_index, softcap, None)
    key = key_of(("token_logprobs", roles), (group, vocab_start), numbers)
    if (result := replay(key, given, numbers)) is not None:
        return result  # type: ignore[no-any-return]

    call, tensors = check_token_logprobs(logits, tokens, temperature, softcap, ignore_index, group, vocab_start)
    count = tensors["token"].shape[-1]
    finish = partial(_logprobs_and_entropy, count) if tokens.dim() == logits.dim() else _first_two_fields
    if count != 1:
        call, site = call._replace(name=multi_token.NAME), None
    else:
        value_checks = transforms.value_checks(roles, tensors) + _token_checks(call, tensors)
        site = Site(key, roles, given, numbers, _with_logprob_numbers, value_checks)
    return routes.forward(ROWS, call, tensors, current.settings, finish, site)  # type: ignore[no-any-return]


def _with_logprob_numbers(
    call: Call, ignore_index: int | None, softcap: float | None, temperature: float | None
) -> Call | None:
    scaled = transforms.with_scaling(call, 1.0, softcap, temperature)
    if scaled is None or ignore_index is None:
        return scaled
    return scaled._replace(options=scaled.options._replace(ignore_index=check_ignore_index(call.name, ignore_index)))


def _logprobs_and_entropy(count: int, results: Results) -> tuple[Tensor, Tensor]:
    """Like `_first_two_fields`, for tokens that have a last dim of `count`."""
    (record,) = results
    dim, contiguous = record.dim() - 1, torch.contiguous_format
    logprobs, entropy = record.narrow(dim, 0, count), record.select(dim, count)
    return logprobs.clone(memory_format=contiguous), entropy.clone(memory_format=contiguous)


def _first_two_fields(results: Results) -> tuple[Tensor, Tensor]:
    """As contiguous tensors that the caller may change in place."""
    (record,) = results
    dim = record.dim() - 1  # DTensor gives a wrong gradient for a `select` along a negative dim.
    first, second = record.select(dim, 0), record.select(dim, 1)
    if record.requires_grad or not modes.is_direct(record):
        return first.clone(), second.clone()
    return first.data.contiguous(), second.data.contiguous()  # To autograd, `.data` is not a view.


def _token_checks(call: Call, tensors: Tensors) -> tuple[ValueCheck, ...]:
    """For a replay whose second tensor is the tokens."""
    if not modes.can_read_values(tensors["token"]):
        return ()
    classes = tensors["input"].shape[call.dim]
    return (lambda call, given: checks.check_within(call, given[1], classes),)


def _soft_losses(call: Call, tensors: Tensors) -> Tensor:
    input, dim, options = tensors["input"], call.dim, call.options
    aims = tensors["probabilities"].to(call.dtype)
    if options.label_smoothing:
        aims = aims * (1 - options.label_smoothing) + options.label_smoothing / max(input.shape[dim], 1)
    logprobs = functions.log_softmax(input, dim, call.dtype, softcap=options.softcap)
    terms = logprobs * (aims * tensors["weight"] if "weight" in tensors else aims)
    losses = -(sums.pairwise(terms, dim) if current.settings.invariant else sums.total(terms, [dim])).squeeze(dim)
    if options.z_loss:
        losses = (
            losses + options.z_loss * functions.logsumexp(transform.capped(call, input.to(call.dtype)), dim).square()
        )
    return losses


def check_token_dtype(name: str, argument: str, tokens: Tensor, alternative: str) -> None:
    """`alternative` ends the message's list of what the argument may be."""
    if tokens.dtype not in (torch.int64, torch.int32, torch.uint8):
        raise RuntimeError(f"{name}: {argument} must be int64 or int32 class indices{alternative}, not {tokens.dtype}")


def check_ignore_index(name: str, ignore_index: int | None) -> int | None:
    return None if ignore_index is None else checks.check_integer(name, "ignore_index", ignore_index)


def _check_target(name: str, target: Tensor, logits: Tensor, dim: int) -> Tensor:
    """Returns the target with a dim of size 1 at `dim`."""
    check_token_dtype(name, "target", target, ", or probabilities of the input's shape")
    rows = tuple(size for d, size in enumerate(logits.shape) if d != dim)
    if tuple(target.shape) != rows:
        raise ValueError(
            f"{name}: target must have shape {rows} for logits of shape {tuple(logits.shape)},"
            f" whose classes are dim {dim}, not {tuple(target.shape)}"
        )
    return checks.as_indices(target).unsqueeze(dim)


def _check_weight(call: Call, weight: Tensor, input: Tensor) -> Tensor:
    name, classes, sharded = call.name, input.shape[call.dim], call.options.group is not None
    checks.check_companion(name, "weight", weight, input)
    if weight.dtype not in checks.FLOATS:
        raise TypeError(f"{name}: weight must be floating, not {weight.dtype}")
    if weight.dim() != 1 or (weight.numel() < max(classes, 1) if sharded else weight.numel() != classes):
        expected = "each class of the whole vocabulary" if sharded else f"each of {classes} classes"
        raise RuntimeError(f"{name}: weight must have one entry for {expected}, not shape {tuple(weight.shape)}")
    return weight.to(call.dtype).view([weight.numel() if d == call.dim else 1 for d in range(input.dim())])


def check_group(name: str, group: object, vocab_start: int | None) -> dict[str, Any]:
    if vocab_start is not None:
        vocab_start = checks.check_integer(name, "vocab_start", vocab_start)
        if group is None or not 0 <= vocab_start < shards.MAX_START:
            raise ValueError(f"{name}: vocab_start needs a group, and must be from 0 to 2^40, not {vocab_start}")
    return {"group": None if group is None else shards.group_name(name, group), "vocab_start": vocab_start}
