"""Tensors that hold q, k and v, or k and v. Their gradients are written in place too."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fulmen._torch.tracing import is_traced
from fulmen._types import Fields, Placement


def unpack(
    name: str, packed: Tensor, heads_of_q: int | None = None, is_varlen: bool = False
) -> tuple[Tensor, ...]:
    """Return the views that "qkv" or "kv" holds, on an axis of their own or that of the heads."""
    if not isinstance(packed, Tensor):
        raise TypeError(f"{name} must be a tensor, not a {type(packed).__name__}.")
    heads = None
    if heads_of_q is not None and packed.ndim == 4:
        kv_heads, odd = divmod(packed.shape[2] - heads_of_q, 2)
        if odd or kv_heads < 1:
            raise ValueError(
                f"qkv has {packed.shape[2]} heads, which is not num_heads_q, {heads_of_q}, and "
                "then as many of k as of v."
            )
        heads = [heads_of_q, kv_heads, kv_heads]
    elif packed.ndim != (4 if is_varlen else 5) or packed.shape[-3] != len(name):
        form = f"[{'' if is_varlen else 'batch, '}tokens, {len(name)}, heads, dim]"
        raise ValueError(f"{name} is {list(packed.shape)}, but must be {form}.")
    if is_traced(packed) or not (packed.requires_grad and torch.is_grad_enabled()):
        return _views(packed, heads)
    return _Unpack.apply(packed, name, heads)  # type: ignore[no-any-return,no-untyped-call]


def placement_for(k: Tensor) -> Placement | None:
    """If k comes from `unpack`, the gradients should lie as it and the other views do."""
    if is_traced(k):
        return None
    node: Any = k.grad_fn
    is_unpacked = isinstance(node, _Unpack._backward_cls)
    return Placement(new_gradients=node.new_gradients) if is_unpacked else None


def _views(packed: Tensor, heads: list[int] | None) -> tuple[Tensor, ...]:
    return packed.unbind(-3) if heads is None else packed.split_with_sizes(heads, 2)


def _new_gradients(new: Callable[[], Tensor], name: str, heads: list[int] | None) -> Fields:
    views = zip(name, _views(new(), heads), strict=True)
    return {f"d{part}": view if view.ndim == 4 else view[None] for part, view in views}


class _Unpack(torch.autograd.Function):
    """PyTorch's own views would copy their gradients into one tensor."""

    @staticmethod
    def forward(ctx: Any, packed: Tensor, name: str, heads: list[int] | None) -> Any:
        new = partial(torch.empty, packed.shape, dtype=packed.dtype, device=packed.device)
        ctx.new_gradients = partial(_new_gradients, new, name, heads)
        ctx.shape, ctx.heads = packed.shape, heads
        return _views(packed, heads)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        # The views reach no code but attention's, so a base of this shape is its doing.
        whole = gradients[0]._base
        if (
            whole is None
            or whole.shape != ctx.shape
            or any(x._base is not whole for x in gradients)
        ):
            whole = torch.stack(gradients, -3) if ctx.heads is None else torch.cat(gradients, 2)
        return whole, None, None
