"""torch.nn.functional.scaled_dot_product_attention, on Fulmen."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

import fulmen
from fulmen import masks
from fulmen._torch.tensors import autocast
from fulmen.masks._bias import shown_by

__all__ = ["scaled_dot_product_attention"]

_NAME = "scaled_dot_product_attention"
_MOST_HEAD_DIM = 1024
_LARGEST_SCALE = torch.finfo(torch.float32).max

# Under this name it stays PyTorch's own even if a user has put ours into torch.nn.functional.
_pytorch = torch._C._nn.scaled_dot_product_attention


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

    What Fulmen has no kernel for is handed to PyTorch's own function: float64, head dims of 0 or
    above 1024, a scale that is not finite, other devices than the CPU and CUDA, and nested tensors
    other than jagged (batch, heads, tokens, dim) ones without holes.
    """
    _check_options(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    scale = None if scale is None else float(scale)
    causal_bias = _is_causal_bias(attn_mask)
    if not _has_kernel(query, key, value, is_causal, scale, enable_gqa):
        options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
        if causal_bias:
            attn_mask = attn_mask._materialize(query.device)  # type: ignore[union-attr]
        out: Tensor = _pytorch(query, key, value, attn_mask, dropout_p, is_causal, **options)
        return out
    mask = masks.causal(align="top_left") if is_causal else None
    if query.is_nested:
        return _jagged(query, key, value, mask, dropout_p, scale)
    _check_shapes(query, key, value)

    rank = max(query.ndim, key.ndim, value.ndim)
    # Without grouped heads, the one leading axis of rank 3 is a batch, whose rows may differ in
    # their masks.
    has_heads = rank > 3 or enable_gqa
    q, k, v = (autocast(x) for x in (query, key, value))
    q, k, v = (x if has_heads else x.unsqueeze(-3) for x in (q, k, v))
    q, k, v = (x[None] if x.ndim == 2 else x for x in (q, k, v))
    q, k, v = _match_heads(q, k, v, enable_gqa)
    batch = _broadcast_batch(q, k, v)

    dense = None
    if causal_bias:
        mask = _causal_bias(attn_mask, q, k)
    elif attn_mask is not None:
        dense = autocast(attn_mask)
        _check_mask(dense, query, key, q.dtype, enable_gqa)
        dense = _flatten_mask(dense, batch, has_heads)

    heads = q.shape[-3]
    q, k, v = (_flatten_batch(x, batch) for x in (q, k, v))
    # Callers may view() the result of a contiguous query. Heads that pass for rows of the batch
    # come out in that order without a copy.
    if dense is None and heads == k.shape[1] and all(x.is_contiguous() for x in (q, k, v)):
        q, k, v = (x.flatten(0, 1).unsqueeze(1) for x in (q, k, v))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    bias = None if dense is None or dense.dtype == torch.bool else dense
    seen = mask if dense is None else dense if bias is None else shown_by(bias, q, k, scale)
    out = fulmen.attention(q, k, v, mask=seen, bias=bias, dropout=dropout_p, scale=scale)
    out = out.transpose(1, 2)
    out = out.reshape(*batch, heads, *out.shape[2:])
    out = out if has_heads else out.squeeze(-3)
    return out.contiguous() if query.is_contiguous() else out


def _check_options(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    enable_gqa: bool,
) -> None:
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{_NAME}: {name} must be a tensor, not a {type(x).__name__}.")
        if x.is_nested != query.is_nested:
            raise ValueError(f"{_NAME}: query, key and value must be all nested, or none.")
        if x.ndim < (3 if enable_gqa else 2):
            raise ValueError(f"{_NAME}: {name} has too few axes: it has {x.ndim}.")
    for name, flag in (("is_causal", is_causal), ("enable_gqa", enable_gqa)):
        if not isinstance(flag, bool):
            raise TypeError(f"{_NAME}: {name} must be True or False, not {flag!r}.")
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"{_NAME}: dropout_p is {dropout_p}, but must be from 0 to 1.")
    if attn_mask is None:
        return
    if not isinstance(attn_mask, Tensor):
        raise TypeError(f"{_NAME}: attn_mask must be a tensor, not a {type(attn_mask).__name__}.")
    if is_causal:
        raise ValueError(f"{_NAME}: attn_mask is given, so is_causal must be False.")
    if query.is_nested or (not _is_causal_bias(attn_mask) and attn_mask.is_nested):
        raise ValueError(f"{_NAME}: attn_mask neither goes with nested tensors nor may be one.")


def _has_kernel(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None, gqa: bool
) -> bool:
    if query.dtype == torch.float64 or query.device.type not in ("cpu", "cuda", "meta"):
        return False
    if scale is not None and not abs(scale) <= _LARGEST_SCALE:
        return False
    if query.is_nested and not _are_packed(query, key, value, is_causal, gqa):
        return False
    if query.ndim > 2 and query.shape[-3] == 0:
        return False
    return 0 < query.shape[-1] <= _MOST_HEAD_DIM and 0 < value.shape[-1] <= _MOST_HEAD_DIM


def _are_packed(query: Tensor, key: Tensor, value: Tensor, is_causal: bool, gqa: bool) -> bool:
    tensors: tuple[Any, ...] = (query, key, value)
    for x in tensors:
        if x.layout != torch.jagged or x.ndim != 4 or x._ragged_idx != 2 or x.lengths() is not None:
            return False
    return (
        query.shape[0] == key.shape[0]
        and key.shape[:3] == value.shape[:3]
        and (gqa or query.shape[1] == key.shape[1])
        and (not is_causal or query.shape[2] == key.shape[2])
    )


def _jagged(
    query: Any, key: Any, value: Any, mask: masks.Mask | None, dropout: float, scale: float | None
) -> Tensor:
    q, k, v = (x.transpose(1, 2).values() for x in (query, key, value))
    sequences = fulmen.Sequences(query.offsets(), key.offsets())
    out = fulmen.attention(q, k, v, mask=mask, sequences=sequences, dropout=dropout, scale=scale)
    # The same offsets give the same ragged size, so the result combines with query.
    return torch.nested.nested_tensor_from_jagged(
        out,
        query.offsets(),
        min_seqlen=query._maybe_min_seqlen,
        max_seqlen=query._maybe_max_seqlen,
    ).transpose(1, 2)


def _check_shapes(query: Tensor, key: Tensor, value: Tensor) -> None:
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ValueError(
            f"{_NAME}: key must have query's dim and value's tokens, but query is "
            f"{list(query.shape)}, key is {list(key.shape)} and value is {list(value.shape)}."
        )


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


def _is_causal_bias(attn_mask: Tensor | None) -> bool:
    # Importing this module takes seconds, and no CausalBias exists until someone has.
    bias = sys.modules.get("torch.nn.attention.bias")
    return bias is not None and isinstance(attn_mask, bias.CausalBias)


def _causal_bias(bias: Any, q: Tensor, k: Tensor) -> masks.Mask:
    variants = sys.modules["torch.nn.attention.bias"].CausalVariant
    if bias.variant == variants.UPPER_LEFT or bias.seq_len_q == bias.seq_len_kv:
        return masks.causal(align="top_left")
    if (bias.seq_len_q, bias.seq_len_kv) != (q.shape[-2], k.shape[-2]):
        raise ValueError(
            f"{_NAME}: attn_mask is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, but "
            f"there are {q.shape[-2]} and {k.shape[-2]}."
        )
    return masks.causal()


def _check_mask(mask: Tensor, query: Tensor, key: Tensor, dtype: torch.dtype, gqa: bool) -> None:
    if mask.dtype not in (torch.bool, torch.float32, dtype):
        raise TypeError(
            f"{_NAME}: attn_mask must be boolean, float32 or query's {dtype}, not {mask.dtype}."
        )
    if mask.device != query.device:
        raise ValueError(f"{_NAME}: attn_mask is on {mask.device}, but query is on {query.device}.")
    # The scores do not have the axes that only value brings.
    of_keys = (*key.shape[:-3], 1) if gqa else key.shape[:-2]
    scores = (*torch.broadcast_shapes(query.shape[:-2], of_keys), query.shape[-2], key.shape[-2])
    if mask.ndim > len(scores) or any(
        size != 1 and size != full
        for size, full in zip(mask.shape[::-1], scores[::-1], strict=False)
    ):
        raise ValueError(
            f"{_NAME}: attn_mask is {list(mask.shape)}, which does not broadcast to the scores, "
            f"{list(scores)}."
        )


def _flatten_mask(mask: Tensor, batch: tuple[int, ...], has_heads: bool) -> Tensor:
    mask = mask[(None,) * (len(batch) + (3 if has_heads else 2) - mask.ndim)]
    mask = mask if has_heads else mask.unsqueeze(-3)
    if all(size == 1 for size in mask.shape[:-3]):
        return mask.reshape(1, *mask.shape[-3:])
    return _flatten_batch(mask, batch)
