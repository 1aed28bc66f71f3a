"""Attention, paged attention and the merge of partial results."""

# Released pickles look these names up here. Those of `torch.fx` graphs include the private one.
from softfuse.ops.attention.dense import Attended, _attention, attention

__all__ = ["Attended", "_attention", "attention"]
