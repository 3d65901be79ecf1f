"""The `Framework` for PyTorch tensors."""

import torch

from fulmen._torch.arrays import (
    arange,
    count_at_most,
    may_wait,
    place,
    remember,
    take,
    to_host,
    to_int32,
)
from fulmen._torch.dispatch import attention, operands
from fulmen._torch.launch import describe
from fulmen._torch.tracing import is_traced

__all__ = [
    "arange",
    "attention",
    "count_at_most",
    "describe",
    "is_traced",
    "may_wait",
    "operands",
    "place",
    "remember",
    "take",
    "to_host",
    "to_int32",
    "xp",
]

if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"Fulmen needs PyTorch 2.10 or later, but this is {torch.__version__}.")

xp = torch
