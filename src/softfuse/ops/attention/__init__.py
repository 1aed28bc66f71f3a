"""Attention, paged attention and the merge of partial results."""

from typing import Any

from softfuse.ops.attention.dense import Attended, _attend, attention  # Released pickles look the public names up here.

__all__ = ["Attended", "attention"]


def _attention(key: object, given: object, *arguments: Any) -> Any:
    """A `torch.fx` graph that was traced with the released version calls this."""
    return _attend(*arguments)
