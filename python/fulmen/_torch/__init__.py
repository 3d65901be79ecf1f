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
from fulmen._torch.buffers import attend_into, attention_with_buffers, signature_of
from fulmen._torch.dispatch import attend_directly, attention, attention_backward, build_tile_map
from fulmen._torch.launch import describe, needs_gradient
from fulmen._torch.tensors import (
    autocast,
    cast,
    check,
    constant,
    contiguous,
    draw_seed,
    full,
    plain_operands,
    type_name,
)
from fulmen._torch.tracing import is_traced

__all__ = [
    "arange",
    "attend_directly",
    "attend_into",
    "attention",
    "attention_backward",
    "attention_with_buffers",
    "autocast",
    "build_tile_map",
    "cast",
    "check",
    "constant",
    "contiguous",
    "count_at_most",
    "describe",
    "draw_seed",
    "full",
    "is_traced",
    "may_wait",
    "needs_gradient",
    "place",
    "plain_operands",
    "remember",
    "signature_of",
    "take",
    "to_host",
    "to_int32",
    "type_name",
    "widened_dtype",
    "xp",
]

if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"Fulmen needs PyTorch 2.10 or later, but this is {torch.__version__}.")

xp = torch
widened_dtype = torch.bfloat16
