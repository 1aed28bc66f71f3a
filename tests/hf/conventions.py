"""The two cases in which softfuse treats a mask as sdpa does, and eager attention differs because it adds the mask.

Each context manager makes softfuse's attention function imitate eager attention in one case, and changes nothing else.
If a model agrees with eager attention only inside that context, then that case is the only cause of the difference.
"""

from unittest import mock

import torch

from softfuse.hf import attention as hook


def adding_boolean_masks():
    """Eager attention adds a boolean mask to the scores as ones and zeros, so the mask hides no key."""
    split_mask = hook._split_mask

    def as_numbers(mask, *sizes):
        return split_mask(mask.float() if mask is not None and mask.dtype == torch.bool else mask, *sizes)

    return mock.patch.object(hook, "_split_mask", as_numbers)


def averaging_for_queries_without_keys():
    """Where all of a query's scores are rounded to `finfo.min`, eager attention gives the mean of all the values."""
    attend = hook._attend

    def filled(module, query, key, value, pattern, *args, **kwargs):
        output, _ = attend(module, query, key, value, pattern, *args, **kwargs)
        has_key = pattern.dense(query.shape[2], key.shape[2], query.device).any(-1, keepdim=True)
        mean = value.mean(2, keepdim=True).repeat_interleave(query.shape[1] // value.shape[1], 1)
        return output.where(has_key.transpose(1, 2), mean.transpose(1, 2)), None

    return mock.patch.object(hook, "_attend", filled)


CONVENTIONS = {
    "the model makes a boolean mask": adding_boolean_masks,
    "real tokens read the result of a query without keys": averaging_for_queries_without_keys,
}
