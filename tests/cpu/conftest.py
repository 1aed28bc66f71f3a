import pytest
import torch

import softfuse


@pytest.fixture(autouse=True)
def _forced():
    """Forces the CPU backend, so that falling back raises, and restores the number of threads afterwards."""
    threads = torch.get_num_threads()
    with softfuse.use_backend("cpu"):
        yield
    torch.set_num_threads(threads)
