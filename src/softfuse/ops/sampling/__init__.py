"""Token sampling."""

from softfuse.ops.sampling.function import Sampled, sample  # Released pickles look these names up here.

__all__ = ["Sampled", "sample"]
