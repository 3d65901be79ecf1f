"""torch.nn.functional.scaled_dot_product_attention, on Fulmen."""

import math
import sys

import torch
from torch import Tensor

import fulmen
from fulmen import masks
from fulmen._torch.dense_mask import ranges_of_mask

__all__ = ["scaled_dot_product_attention"]

_NAME = "scaled_dot_product_attention"


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's function: inputs are (..., heads, tokens, dim), and `is_causal` aligns top-left.

    `attn_mask` may be a causal bias from `torch.nn.attention.bias`, or a boolean tensor, or a float
    one of 0 and -inf, that leaves each query one interval of keys, the same for all heads. Checking
    a tensor waits for its device. Other masks, and dropout, raise NotImplementedError.
    """
    if dropout_p != 0:
        raise NotImplementedError(f"{_NAME}: dropout_p is not supported, but is {dropout_p}.")
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{_NAME}: {name} must be a tensor, not a {type(x).__name__}.")
        if x.is_nested:
            raise NotImplementedError(f"{_NAME}: {name} is a nested tensor; use fulmen.Sequences.")
        if x.ndim < (3 if enable_gqa else 2):
            raise ValueError(f"{_NAME}: {name} has too few axes: it is {list(x.shape)}.")
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ValueError(
            f"{_NAME}: key must have query's dim and value's tokens, but query is "
            f"{list(query.shape)}, key is {list(key.shape)} and value is {list(value.shape)}."
        )

    rank = max(query.ndim, key.ndim, value.ndim)
    # Without grouped heads, the one leading axis of rank 3 is a batch, whose rows may differ in
    # their masks.
    has_heads = rank > 3 or enable_gqa
    q, k, v = (x if has_heads else x.unsqueeze(-3) for x in (query, key, value))
    q, k, v = (x[None] if x.ndim == 2 else x for x in (q, k, v))
    q, k, v = _match_heads(q, k, v, enable_gqa)
    batch = _broadcast_batch(q, k, v)

    mask = masks.causal(align="top_left") if is_causal else None
    if attn_mask is not None:
        given = _causal_bias(attn_mask, q, k, is_causal)
        if given is None:
            given = _tensor_mask(attn_mask, q, k, batch, has_heads)
        mask = given if mask is None else mask & given

    heads = q.shape[-3]
    q, k, v = (_flatten_batch(x, batch) for x in (q, k, v))
    # Callers may view() the result of a contiguous query. Heads that pass for rows of the batch
    # come out in that order without a copy.
    if attn_mask is None and heads == k.shape[1] and all(x.is_contiguous() for x in (q, k, v)):
        q, k, v = (x.flatten(0, 1).unsqueeze(1) for x in (q, k, v))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = fulmen.attention(q, k, v, mask=mask, scale=scale).transpose(1, 2)
    out = out.reshape(*batch, heads, *out.shape[2:])
    out = out if has_heads else out.squeeze(-3)
    return out.contiguous() if query.is_contiguous() else out


def _match_heads(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, ...]:
    """Give k and v one number of heads, which divides q's."""
    heads, k_heads, v_heads = q.shape[-3], k.shape[-3], v.shape[-3]
    if heads == k_heads == v_heads:
        return q, k, v
    if enable_gqa:
        if k_heads == 0 or v_heads == 0 or heads % k_heads or heads % v_heads:
            raise ValueError(
                f"{_NAME}: the heads of key and value, {k_heads} and {v_heads}, must divide the "
                f"{heads} of query."
            )
    else:
        most = heads if heads != 1 else k_heads if k_heads != 1 else v_heads
        if any(count != 1 and count != most for count in (k_heads, v_heads)):
            raise ValueError(
                f"{_NAME}: query, key and value have {heads}, {k_heads} and {v_heads} heads, which "
                "do not broadcast. For grouped heads, pass enable_gqa=True."
            )
        q = _repeat_heads(q, most)
    shared = k_heads if k_heads == v_heads else math.lcm(k_heads, v_heads)
    return q, _repeat_heads(k, shared), _repeat_heads(v, shared)


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    if x.shape[-3] == heads:
        return x
    if x.shape[-3] == 1:
        return x.expand(*x.shape[:-3], heads, -1, -1)
    return x.repeat_interleave(heads // x.shape[-3], dim=-3)


def _broadcast_batch(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, ...]:
    shapes = [tuple(x.shape)[:-3] for x in (q, k, v)]
    if shapes[0] == shapes[1] == shapes[2]:
        return shapes[0]
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        raise ValueError(
            f"{_NAME}: the batch axes of query, key and value do not broadcast: they are "
            f"{list(shapes[0])}, {list(shapes[1])} and {list(shapes[2])}."
        ) from None


def _flatten_batch(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    if x.ndim == 4 and (x.shape[0],) == batch:
        return x
    last = x.shape[-3:]
    return x.expand(*batch, *last).reshape(math.prod(batch), *last)


def _causal_bias(attn_mask: Tensor, q: Tensor, k: Tensor, is_causal: bool) -> masks.Mask | None:
    # Importing this module takes seconds, and no CausalBias exists until someone has.
    bias = sys.modules.get("torch.nn.attention.bias")
    if bias is None or not isinstance(attn_mask, bias.CausalBias):
        return None
    if is_causal:
        raise ValueError(f"{_NAME}: attn_mask is a causal bias, so is_causal must be False.")
    if attn_mask.variant == bias.CausalVariant.UPPER_LEFT or (
        attn_mask.seq_len_q == attn_mask.seq_len_kv
    ):
        return masks.causal(align="top_left")
    if (attn_mask.seq_len_q, attn_mask.seq_len_kv) != (q.shape[-2], k.shape[-2]):
        raise ValueError(
            f"{_NAME}: attn_mask is for {attn_mask.seq_len_q} queries and {attn_mask.seq_len_kv} "
            f"keys, but there are {q.shape[-2]} and {k.shape[-2]}."
        )
    return masks.causal()


def _tensor_mask(
    attn_mask: Tensor, q: Tensor, k: Tensor, batch: tuple[int, ...], has_heads: bool
) -> masks.Mask:
    if not isinstance(attn_mask, Tensor):
        raise TypeError(f"{_NAME}: attn_mask must be a tensor, not a {type(attn_mask).__name__}.")
    if attn_mask.dtype != torch.bool and not attn_mask.is_floating_point():
        raise TypeError(f"{_NAME}: attn_mask must be boolean or float, not {attn_mask.dtype}.")
    if attn_mask.device != q.device:
        raise ValueError(
            f"{_NAME}: attn_mask is on {attn_mask.device}, but query is on {q.device}."
        )
    if attn_mask.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(f"{_NAME}: a gradient for attn_mask is not supported.")
    scores = (*batch, *([q.shape[-3]] if has_heads else []), q.shape[-2], k.shape[-2])
    if attn_mask.ndim > len(scores) or any(
        size != 1 and size != full
        for size, full in zip(attn_mask.shape[::-1], scores[::-1], strict=False)
    ):
        raise ValueError(
            f"{_NAME}: attn_mask is {list(attn_mask.shape)}, which does not broadcast to the "
            f"scores, {list(scores)}."
        )
    dense = attn_mask.detach()[(None,) * (len(scores) - attn_mask.ndim)]
    dense = dense if has_heads else dense.unsqueeze(-3)
    ranges = ranges_of_mask(dense.expand(*dense.shape[:-1], k.shape[-2]))
    return masks.key_ranges(_flatten_batch(ranges, batch))
