"""The kinds of tensor: plain ones, and subclasses that implement torch's operations themselves, such as DTensor."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def wraps_its_data(kind: type[Tensor]) -> bool:
    known = kind in PLAIN_TYPES or kind in (FakeTensor, FunctionalTensor)
    return not known and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
