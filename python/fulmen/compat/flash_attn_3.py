"""FlashAttention-3's flash_attn_interface, on CPU and CUDA tensors.

docs/compatibility.md has the differences. `pack_gqa` and `scheduler_metadata` are hints that change
no result, and are not read. So is `num_splits`, except that with a cache, 1 makes a sequence's
results independent of its batch. Callers inspect these signatures, the private ones too.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import fulmen
from fulmen.compat._flash import Call, attend, backward, unpack
from fulmen.compat._flash.layout import needs_cache
from fulmen.compat._flash.statistics import softmax_d

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]
__version__ = "3.0.0"


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over (batch, tokens, heads, dim). Masks align to the last key.

    `qv` adds qv . v to each score. The descales, (batch, kv_heads), apply to 8-bit tensors.
    Returns the output, or with `return_attn_probs` (out, lse).
    """
    call = Call(
        3, q, k, v, softmax_scale, causal, window_size, softcap, attention_chunk=attention_chunk,
        deterministic=deterministic, sm_margin=sm_margin, qv=qv,
        descales=(q_descale, k_descale, v_descale),
    )  # fmt: skip
    out, lse, _ = attend(call, return_attn_probs)
    return (out, lse) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (batch, tokens, 3, heads, dim). With `num_heads_q`, one axis may hold all heads."""
    q, k, v = unpack("qkv", qkv, num_heads_q)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size,
        attention_chunk, softcap, deterministic=deterministic, sm_margin=sm_margin,
        return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` over sequences of several lengths.

    A side with `cu_seqlens` is packed, as (tokens, heads, dim), and one without is a batch.
    `seqused` says how many of each sequence's tokens count.
    """
    call = Call(
        3, q, k, v, softmax_scale, causal, window_size, softcap, attention_chunk=attention_chunk,
        deterministic=deterministic, sm_margin=sm_margin, qv=qv,
        descales=(q_descale, k_descale, v_descale), cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k, seqused_q=seqused_q, seqused_k=seqused_k,
    )  # fmt: skip
    out, lse, _ = attend(call, return_attn_probs)
    return (out, lse) if return_attn_probs else out


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write k and v into the cache at `cache_seqlens`, then attend. There are no gradients.

    Returns the output, or with `return_softmax_lse` (out, lse) and two empty tensors.
    """
    call = Call(
        3, q, k_cache, v_cache, softmax_scale, causal, window_size, softcap,
        attention_chunk=attention_chunk, batch_invariant=num_splits == 1, sm_margin=sm_margin,
        qv=qv, descales=(q_descale, k_descale, v_descale), cu_seqlens_q=cu_seqlens_q,
        seqused_k=cache_seqlens, leftpad_k=cache_leftpad, max_seqlen_q=max_seqlen_q, is_cache=True,
        page_table=page_table, kv_batch_idx=cache_batch_idx, k_new=k, v_new=v,
        cu_seqlens_k_new=cu_seqlens_k_new, rotary_cos=rotary_cos, rotary_sin=rotary_sin,
        seqlens_rotary=rotary_seqlens, rotary_interleaved=rotary_interleaved,
    )  # fmt: skip
    out, lse, _ = attend(call, return_softmax_lse)
    return (out, lse, lse.new_empty(0), lse.new_empty(0)) if return_softmax_lse else out


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """Return batch_size + 1 zeros. The kernels balance a batch from its lengths as they run."""
    return cache_seqlens.new_zeros(batch_size + 1, dtype=torch.int32)


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merge (splits, batch, tokens, heads, dim) by (splits, batch, tokens, heads). Return both."""
    if out_partial.ndim != 5 or lse_partial.shape != out_partial.shape[:4]:
        raise ValueError(
            f"out_partial is {list(out_partial.shape)} and lse_partial {list(lse_partial.shape)}, "
            "but they must be [splits, batch, tokens, heads, dim] and its first four axes."
        )
    if out is not None:
        if out.shape != out_partial.shape[1:] or out_dtype not in (None, out.dtype):
            raise ValueError(
                f"out is {out.dtype} {list(out.shape)}, but must be {out_dtype or out.dtype} "
                f"{list(out_partial.shape[1:])}."
            )
        out_dtype = out.dtype
    # A split that has no keys is never written, so it may hold anything.
    parts = out_partial.masked_fill((lse_partial == -math.inf)[..., None], 0)
    merged, lse = fulmen.merge(zip(parts, lse_partial.mT, strict=True), out_dtype=out_dtype)
    return merged if out is None else out.copy_(merged), lse.contiguous().mT


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return out, lse, and two empty tensors in place of the splits' partial results."""
    call = Call(
        3, q, k, v, softmax_scale, causal, (window_size_left, window_size_right), softcap,
        attention_chunk=attention_chunk, sm_margin=sm_margin, qv=qv,
        descales=(q_descale, k_descale, v_descale), cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k, seqused_q=seqused_q, seqused_k=seqused_k, leftpad_k=leftpad_k,
        max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k, page_table=page_table,
        kv_batch_idx=kv_batch_idx, k_new=k_new, v_new=v_new, cu_seqlens_k_new=cu_seqlens_k_new,
        rotary_cos=rotary_cos, rotary_sin=rotary_sin, seqlens_rotary=seqlens_rotary,
        rotary_interleaved=rotary_interleaved,
    )  # fmt: skip
    call.batch_invariant = num_splits == 1 and needs_cache(call)
    out, lse, _ = attend(call, True, out_)
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Overwrite dq, dk and dv, and return softmax_d. `out` and the LSE may cover more keys."""
    call = Call(
        3, q, k, v, softmax_scale, is_causal, (window_size_left, window_size_right), softcap,
        deterministic=deterministic, sm_margin=sm_margin, cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k, seqused_q=sequed_q, seqused_k=sequed_k,
    )  # fmt: skip
    backward(call, dout, out, softmax_lse, (dq, dk, dv))
    return softmax_d(call, dout, out)
