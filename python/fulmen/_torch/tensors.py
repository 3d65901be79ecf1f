"""Checks and small conversions of the tensors that a caller passes."""

from typing import Any

import torch
from torch import Tensor, strided
from torch._C import _is_any_autocast_enabled

from fulmen._types import Fields

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)


def plain_operands(q: Any, k: Any, v: Any) -> Fields | None:
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        return None
    if q.is_nested or k.is_nested or v.is_nested or not q.layout == k.layout == v.layout == strided:
        return None
    # The extension module compares all other devices.
    if not q.is_meta == k.is_meta == v.is_meta:
        return None
    if _is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    dtype = q.dtype
    if dtype != k.dtype or dtype != v.dtype or dtype not in FLOAT_TYPES:
        return None
    return {"q": q, "k": k, "v": v}


def check(name: str, value: Any, q: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} is a {type(value).__name__}; the arrays of a call must be all tensors or all "
            "NumPy arrays."
        )
    if value.is_nested:
        raise NotImplementedError(
            f"{name} is nested, and nested tensors are not supported; pass their values, and their "
            "offsets as fulmen.Sequences."
        )
    if value.layout != strided:
        raise TypeError(f"{name} must be strided, but is {value.layout}; use to_dense().")
    if value.device != q.device:
        raise ValueError(
            f"{name} is on {value.device}, but the first tensor is on {q.device}; use one device."
        )


def type_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else repr(dtype)


def autocast(array: Tensor) -> Tensor:
    device_type = array.device.type
    if device_type in ("cpu", "cuda") and torch.is_autocast_enabled(device_type):
        return (
            array.to(torch.get_autocast_dtype(device_type)) if array.dtype in FLOAT_TYPES else array
        )
    return array


def cast(array: Tensor, dtype: torch.dtype) -> Tensor:
    return array if array.dtype == dtype else array.to(dtype)


def contiguous(array: Tensor) -> Tensor:
    return array.contiguous()


def constant(array: Tensor) -> Tensor:
    return array.detach()


def full(shape: tuple[int, ...], value: float, like: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.full(shape, value, dtype=dtype, device=like.device)


def draw_seed(like: Tensor) -> Tensor:
    # As one of PyTorch's own operators, it is what checkpointing, torch.compile and CUDA graphs
    # know how to repeat or advance. The bound is one that Inductor's own generator can take.
    return torch.randint(2**62, (2,), dtype=torch.int64, device=like.device)
