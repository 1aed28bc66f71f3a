import copy

import pytest
import torch
from support import assert_right, logits

from softfuse import nn


@pytest.mark.parametrize(("module", "name"), [(nn.Softmax, "softmax"), (nn.LogSoftmax, "log_softmax")])
def test_modules_take_the_place_of_torchs(device, module, name):
    x = logits(21, 64, device=device)
    assert_right(name, module()(x), x)
    assert_right(name, copy.deepcopy(module(dim=0))(x), x, 0)
    assert module(dtype=torch.float32)(x.half()).dtype == torch.float32
    assert repr(module(1)) == repr(getattr(torch.nn, module.__name__)(1))
    assert not module().state_dict()


def test_rms_softmax_keeps_its_eps(device):
    module, x = nn.RMSSoftmax(eps=100.0), logits(3, 64, device=device)
    assert_right("rms_softmax", module(x), x, eps=100.0)
    assert repr(module) == "RMSSoftmax(dim=-1, eps=100.0)"
