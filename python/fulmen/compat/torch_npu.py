"""The fused attention functions of torch_npu, on CPU and CUDA tensors.

docs/compatibility.md lists the differences. As in the original, `padding_mask` and `softmax_in` are
unused, and `gen_mask_parallel` and `sync` change no result.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from fulmen.compat import _ascend
from fulmen.compat._ascend import MOST_TOKENS

__all__ = [
    "npu_fusion_attention",
    "npu_fusion_attention_grad",
    "npu_fusion_attention_grad_v2",
    "npu_fusion_attention_v2",
]

_Integers: TypeAlias = Sequence[int] | Tensor | None
_Results: TypeAlias = tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]


def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = MOST_TOKENS,
    next_tockens: int = MOST_TOKENS,
    inner_precise: int = 0,
    prefix: _Integers = None,
    actual_seq_qlen: _Integers = None,
    actual_seq_kvlen: _Integers = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> _Results:
    """Return out, softmax_max, softmax_sum, an empty tensor, seed, offset and the count of scores.

    `pse` is added before the scale. In `atten_mask`, 1 hides a key, and without it `sparse_mode`
    has no effect. The output is differentiable.
    """
    return npu_fusion_attention_v2(
        query, key, value, head_num, input_layout, pse=pse, atten_mask=atten_mask, scale=scale,
        keep_prob=keep_prob, pre_tokens=pre_tockens, next_tokens=next_tockens,
        inner_precise=inner_precise, prefix=prefix, actual_seq_qlen=actual_seq_qlen,
        actual_seq_kvlen=actual_seq_kvlen, sparse_mode=sparse_mode, softmax_layout=softmax_layout,
        sink=sink, dropout_mask=dropout_mask, seed=seed, offset=offset,
    )  # fmt: skip


def npu_fusion_attention_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tokens: int = MOST_TOKENS,
    next_tokens: int = MOST_TOKENS,
    inner_precise: int = 0,
    prefix: _Integers = None,
    actual_seq_qlen: _Integers = None,
    actual_seq_kvlen: _Integers = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    pse_type: int = 1,
    q_start_idx: _Integers = None,
    kv_start_idx: _Integers = None,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
    d_scale_q: Tensor | None = None,
    d_scale_k: Tensor | None = None,
    d_scale_v: Tensor | None = None,
    p_scale: Tensor | None = None,
    out_dtype: int | None = None,
) -> _Results:
    """`npu_fusion_attention` with rope parts, every `pse_type` and 8-bit inputs.

    The arguments from `d_scale_q` on are those of Ascend's C interface. uint8 inputs are HiFloat8.
    """
    _check_cancelling("p_scale", p_scale)
    a = _ascend.Arguments(
        query, key, value, head_num, input_layout, pse=pse, atten_mask=atten_mask,
        query_rope=query_rope, key_rope=key_rope, scale=scale, keep_prob=keep_prob,
        pre_tokens=pre_tokens, next_tokens=next_tokens, inner_precise=inner_precise, prefix=prefix,
        actual_seq_qlen=actual_seq_qlen, actual_seq_kvlen=actual_seq_kvlen, sparse_mode=sparse_mode,
        pse_type=pse_type, q_start_idx=q_start_idx, kv_start_idx=kv_start_idx,
        softmax_layout=softmax_layout, sink=sink, dropout_mask=dropout_mask, seed=seed,
        offset=offset, d_scale_q=d_scale_q, d_scale_k=d_scale_k, d_scale_v=d_scale_v,
        out_dtype=out_dtype,
    )  # fmt: skip
    shape = _ascend.Shape(a)
    if keep_prob != 1 and dropout_mask is None and seed == 0:
        seed, offset = _draw(query.device, _ascend.drawn_scores(shape))
        a = dataclasses.replace(a, seed=seed, offset=offset)
    out, softmax_max, softmax_sum = _ascend.forward(a, shape)
    return out, softmax_max, softmax_sum, out.new_empty(0), seed, offset, shape.scores


def npu_fusion_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None,
    softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = MOST_TOKENS,
    next_tockens: int = MOST_TOKENS,
    inner_precise: int = 0,
    seed: int = 0,
    offset: int = 0,
    numels: int = 0,
    prefix: _Integers = None,
    actual_seq_qlen: _Integers = None,
    actual_seq_kvlen: _Integers = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """Return dq, dk, dv, dpse and dsink.

    The statistics and `attention_in` may cover more keys than this call has. `numels` follows from
    the shapes, and is not read.
    """
    dq, dk, dv, dpse, _, _, dsink = npu_fusion_attention_grad_v2(
        query, key, value, dy, head_num, input_layout, pse=pse, atten_mask=atten_mask,
        softmax_max=softmax_max, softmax_sum=softmax_sum, attention_in=attention_in,
        scale_value=scale_value, keep_prob=keep_prob, pre_tokens=pre_tockens,
        next_tokens=next_tockens, inner_precise=inner_precise, seed=seed, offset=offset,
        prefix=prefix, actual_seq_qlen=actual_seq_qlen, actual_seq_kvlen=actual_seq_kvlen,
        sparse_mode=sparse_mode, softmax_layout=softmax_layout, sink=sink,
        dropout_mask=dropout_mask,
    )  # fmt: skip
    return dq, dk, dv, dpse, dsink


def npu_fusion_attention_grad_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None,
    softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tokens: int = MOST_TOKENS,
    next_tokens: int = MOST_TOKENS,
    inner_precise: int = 0,
    seed: int = 0,
    offset: int = 0,
    numels: int = 0,
    prefix: _Integers = None,
    actual_seq_qlen: _Integers = None,
    actual_seq_kvlen: _Integers = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    pse_type: int = 1,
    q_start_idx: _Integers = None,
    kv_start_idx: _Integers = None,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    d_scale_q: Tensor | None = None,
    d_scale_k: Tensor | None = None,
    d_scale_v: Tensor | None = None,
    d_scale_dy: Tensor | None = None,
    d_scale_o: Tensor | None = None,
    ds_scale: Tensor | None = None,
    p_scale: Tensor | None = None,
    out_dtype: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor, Tensor, Tensor]:
    """Return dq, dk, dv, dpse, dq_rope, dk_rope and dsink. The last three are empty if unused."""
    _check_cancelling("ds_scale", ds_scale)
    _check_cancelling("p_scale", p_scale)
    a = _ascend.Arguments(
        query, key, value, head_num, input_layout, pse=pse, atten_mask=atten_mask,
        query_rope=query_rope, key_rope=key_rope, scale=scale_value, keep_prob=keep_prob,
        pre_tokens=pre_tokens, next_tokens=next_tokens, inner_precise=inner_precise, prefix=prefix,
        actual_seq_qlen=actual_seq_qlen, actual_seq_kvlen=actual_seq_kvlen, sparse_mode=sparse_mode,
        pse_type=pse_type, q_start_idx=q_start_idx, kv_start_idx=kv_start_idx,
        softmax_layout=softmax_layout, sink=sink, dropout_mask=dropout_mask, seed=seed,
        offset=offset, d_scale_q=d_scale_q, d_scale_k=d_scale_k, d_scale_v=d_scale_v,
        out_dtype=out_dtype,
    )  # fmt: skip
    with torch.no_grad():
        dq, dk, dv, dpse, *rest = _ascend.backward(
            a, _ascend.Shape(a), dy, attention_in, softmax_max, softmax_sum, d_scale_dy, d_scale_o
        )
    dq_rope, dk_rope, dsink = (dq.new_empty(0) if x is None else x for x in rest)
    return dq, dk, dv, dpse, dq_rope, dk_rope, dsink


def _draw(device: torch.device, scores: int) -> tuple[int, int]:
    """Return a seed and an offset from the device's generator, without waiting for the device."""
    if device.type != "cuda":
        return int(torch.randint(1, 2**62, (), device="cpu")), 0
    generator = torch.cuda.default_generators[device.index]
    offset = generator.get_offset()
    generator.set_offset(offset + scores)
    return generator.initial_seed(), offset


def _check_cancelling(name: str, scale: Tensor | None) -> None:
    """Ascend multiplies by it before rounding to 8 bits, and divides by it afterwards."""
    if scale is None:
        return
    if not isinstance(scale, Tensor) or scale.dtype != torch.float32 or scale.numel() != 1:
        raise TypeError(f"{name} must be a tensor of one float32.")
    if scale.device.type == "cpu" and not 0 < scale.item() < math.inf:
        raise ValueError(f"{name} is {scale.item()}, but must be positive and finite.")
