"""The kinds of tensor: plain ones, and subclasses that implement torch's operations themselves, such as DTensor."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def holds_its_data(kind: type[Tensor]) -> bool:
    return kind in PLAIN_TYPES or kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def wraps_its_data(kind: type[Tensor]) -> bool:
    return kind not in (FakeTensor, FunctionalTensor) and not holds_its_data(kind)
