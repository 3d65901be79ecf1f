"""The five functions of flash_attn_2_cuda, the original's extension module."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from fulmen.compat._flash import Call, attend, attend_with_weights, backward
from fulmen.compat._flash.layout import locate
from fulmen.compat._flash.statistics import softmax_d

__all__ = ["bwd", "fwd", "fwd_kvcache", "varlen_bwd", "varlen_fwd"]

_Four: TypeAlias = tuple[Tensor, Tensor, Tensor, Tensor]


def fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    alibi_slopes: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    return_softmax: bool,
    generator: torch.Generator | None,
) -> _Four:
    """Return out, lse, S_dmask and rng_state."""
    call = Call(
        2, q, k, v, softmax_scale, causal, (window_size_left, window_size_right), softcap,
        alibi_slopes=alibi_slopes, dropout_p=dropout_p, generator=generator,
    )  # fmt: skip
    return _forward(call, out, return_softmax)


def varlen_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_k: Tensor | None,
    leftpad_k: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    zero_tensors: bool,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    return_softmax: bool,
    generator: torch.Generator | None,
    num_splits: int = 0,
) -> _Four:
    """Tokens in no sequence always get output 0. `zero_tensors` makes their LSE -inf."""
    call = Call(
        2, q, k, v, softmax_scale, causal, (window_size_left, window_size_right), softcap,
        alibi_slopes=alibi_slopes, dropout_p=dropout_p, batch_invariant=num_splits == 1,
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, seqused_k=seqused_k,
        leftpad_k=leftpad_k, max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k,
        page_table=block_table, generator=generator,
    )  # fmt: skip
    out, lse, weights, rng_state = _forward(call, out, return_softmax)
    if zero_tensors:
        lse = lse.where(locate(cu_seqlens_q, len(q))[2], -math.inf)
    return out, lse, weights, rng_state


def bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    alibi_slopes: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    deterministic: bool,
    generator: torch.Generator | None,
    rng_state: Tensor | None,
) -> _Four:
    """Return dq, dk, dv and softmax_d."""
    call = Call(
        2, q, k, v, softmax_scale, causal, (window_size_left, window_size_right), softcap,
        alibi_slopes=alibi_slopes, dropout_p=dropout_p, deterministic=deterministic,
        generator=generator,
    )  # fmt: skip
    dq, dk, dv = backward(call, dout, out, softmax_lse, (dq, dk, dv), rng_state)
    return dq, dk, dv, softmax_d(call, dout, out)


def varlen_bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    alibi_slopes: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    zero_tensors: bool,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    deterministic: bool,
    generator: torch.Generator | None,
    rng_state: Tensor | None,
) -> _Four:
    """Tokens in no sequence get zeros, whatever `zero_tensors` is."""
    call = Call(
        2, q, k, v, softmax_scale, causal, (window_size_left, window_size_right), softcap,
        alibi_slopes=alibi_slopes, dropout_p=dropout_p, deterministic=deterministic,
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k, generator=generator,
    )  # fmt: skip
    dq, dk, dv = backward(call, dout, out, softmax_lse, (dq, dk, dv), rng_state)
    return dq, dk, dv, softmax_d(call, dout, out)


def fwd_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cache_seqlens: int | Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    out: Tensor | None,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    rotary_interleaved: bool,
    num_splits: int,
) -> tuple[Tensor, Tensor]:
    """Return out and lse."""
    call = cache_call(
        q, k_cache, v_cache, k, v, cache_seqlens, rotary_cos, rotary_sin, cache_batch_idx,
        cache_leftpad, block_table, alibi_slopes, softmax_scale, causal,
        (window_size_left, window_size_right), softcap, rotary_interleaved, num_splits,
    )  # fmt: skip
    with torch.no_grad():
        return attend(call, True, out)[:2]


def cache_call(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cache_seqlens: int | Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    rotary_interleaved: bool,
    num_splits: int,
) -> Call:
    return Call(
        2, q, k_cache, v_cache, softmax_scale, causal, window_size, softcap,
        alibi_slopes=alibi_slopes, batch_invariant=num_splits == 1, seqused_k=cache_seqlens,
        leftpad_k=cache_leftpad, is_cache=True, page_table=block_table,
        kv_batch_idx=cache_batch_idx, k_new=k, v_new=v, rotary_cos=rotary_cos,
        rotary_sin=rotary_sin, rotary_interleaved=rotary_interleaved,
    )  # fmt: skip


def _forward(call: Call, out: Tensor | None, return_softmax: bool) -> _Four:
    with torch.no_grad():
        if return_softmax:
            out, lse, seed, weights = attend_with_weights(call, out)
        else:
            (out, lse, seed), weights = attend(call, True, out), call.q.new_empty(0)
    return out, lse, weights, call.q.new_zeros(2, dtype=torch.int64) if seed is None else seed
