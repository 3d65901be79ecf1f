"""Takes a call by the shortest route that autograd, autocast and tracing allow."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_any_autocast_enabled
from torch._C._functorch import is_gradtrackingtensor
from torch.autograd import forward_ad

from fulmen._torch import launch, ops
from fulmen._torch.tracing import needs_dispatcher
from fulmen._types import Band, Indices

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def operands(q: Any, k: Any, v: Any) -> tuple[Tensor, ...]:
    if not (isinstance(k, Tensor) and isinstance(v, Tensor)):
        raise TypeError(
            f"attention: q is a tensor, but k is a {type(k).__name__} and v is a "
            f"{type(v).__name__}; q, k and v must be all tensors or all NumPy arrays."
        )
    if q.is_nested or k.is_nested or v.is_nested:
        raise NotImplementedError(
            "attention: nested tensors are not supported; pass their values, and their offsets as "
            "fulmen.Sequences."
        )
    if not q.layout == k.layout == v.layout == torch.strided:
        raise TypeError(
            f"attention: q, k and v must be strided tensors, but are {q.layout}, {k.layout} and "
            f"{v.layout}; use to_dense()."
        )
    # The extension module compares all other devices.
    if not q.is_meta == k.is_meta == v.is_meta:
        raise ValueError(
            f"attention: q, k and v are on {q.device}, {k.device} and {v.device}; use one device."
        )
    if _is_any_autocast_enabled():
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
    dtype = q.dtype
    if dtype != k.dtype or dtype != v.dtype or dtype not in _DTYPES:
        raise TypeError(
            "attention: q, k and v must have one type, which is float16, bfloat16 or float32, but "
            f"are {dtype}, {k.dtype} and {v.dtype}."
        )
    return q, k, v


def _autocast(x: Tensor) -> Tensor:
    device_type = x.device.type
    if device_type in ("cpu", "cuda") and torch.is_autocast_enabled(device_type):
        return x.to(torch.get_autocast_dtype(device_type)) if x.dtype in _DTYPES else x
    return x


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Indices,
    band: Band,
    scale: float | None,
    deterministic: bool,
    status: Tensor | None,
    return_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    if forward_ad._current_level >= 0:
        _refuse_tangents(q, k, v)
    with_gradient = launch.needs_gradient(q, k, v)
    if needs_dispatcher(q, k, v):
        if _are_functorch_transforms_active() and torch.is_grad_enabled():
            _refuse_functional_gradients(q, k, v)
            # Under vmap, a tensor does not show whether it needs a gradient.
            with_gradient = True
        wanted = (return_lse, with_gradient, status is not None)
        out, lse, _, _, faults = ops.attention(
            q, k, v, *indices, band, scale, deterministic, *wanted
        )
        if status is not None:
            status.bitwise_or_(faults.view(status.shape))
        return out, lse if return_lse else None
    options = (indices, band, scale, deterministic, status, return_lse)
    if with_gradient:
        out, lse = ops.Attention.apply(q, k, v, options)  # type: ignore[no-untyped-call]
        return out, lse
    return launch.forward(q, k, v, *options, False)[:2]


def _refuse_tangents(*tensors: Tensor) -> None:
    if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError("attention: forward-mode derivatives are not supported.")


def _refuse_functional_gradients(*tensors: Tensor) -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    if any(x.requires_grad and is_gradtrackingtensor(x) for x in tensors):
        raise NotImplementedError(
            "attention: torch.func.grad, vjp and jacrev are not supported; use torch.autograd.grad."
        )
