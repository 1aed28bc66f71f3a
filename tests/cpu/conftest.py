import pytest
import torch

import softfuse


@pytest.fixture(autouse=True)
def _forced():
    """A fallback raises, and a test may change the number of threads."""
    threads = torch.get_num_threads()
    with softfuse.use_backend("cpu"):
        yield
    torch.set_num_threads(threads)
