"""The attention functions of paddle.nn.functional, on CPU and CUDA tensors in dynamic mode.

docs/compatibility.md lists the differences.
"""

import math
import os
from typing import Any

import numpy as np
import paddle

import fulmen
from fulmen import _core
from fulmen._numbers import is_integer, to_float, to_integer
from fulmen._types import BOTTOM_RIGHT, INT32_MAX, TOP_LEFT, UNBOUNDED, Fields

__all__ = ["flash_attention", "flash_attn_unpadded", "flashmask_attention"]

if not hasattr(paddle.Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"Fulmen needs Paddle 3.3 or later, but this is {paddle.__version__}.")

_BLOCK = 128
_DEFAULT_THREADS = 0


def flash_attention(
    query: Any,
    key: Any,
    value: Any,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    *,
    fixed_seed_offset: Any = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
    softmax_scale: float | None = None,
) -> tuple[Any, Any]:
    """Return the output for (batch, tokens, heads, dim), and the softmax or None.

    `causal` aligns top-left, or bottom-right if FLAGS_flash_attn_version is 3.
    """
    _check_operands(4, query=query, key=key, value=value)
    fields = _dropout(query, dropout, training, fixed_seed_offset, rng_name)
    fields["band"] = _band(causal, 2 if _is_deterministic() else _version())
    if softmax_scale is not None:
        fields["scale"] = to_float("softmax_scale", softmax_scale)
    scores = (query.shape[0], query.shape[2], query.shape[1], key.shape[1])
    return _with_softmax(query, key, value, fields, scores if return_softmax else None)


def flash_attn_unpadded(
    query: Any,
    key: Any,
    value: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    scale: float,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    fixed_seed_offset: Any = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
) -> tuple[Any, Any]:
    """Return the output for packed (tokens, heads, dim), and the softmax or None.

    `causal` aligns top-left. The maxima only size the softmax.
    """
    _check_operands(3, query=query, key=key, value=value)
    _check_indices(1, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    fields = _dropout(query, dropout, training, fixed_seed_offset, rng_name)
    fields |= {"q_offsets": cu_seqlens_q, "k_offsets": cu_seqlens_k, "band": _band(causal, 2)}
    fields["scale"] = to_float("scale", scale)
    scores = None
    if return_softmax:
        longest = max(int(max_seqlen_q), 2), max(int(max_seqlen_k), 2)  # An extent of 1 would sum.
        scores = (cu_seqlens_q.shape[0] - 1, query.shape[1], *longest)
    q, k, v = (x.unsqueeze(0) for x in (query, key, value))
    out, softmax = _with_softmax(q, k, v, fields, scores)
    return out.squeeze(0), softmax


def flashmask_attention(
    query: Any,
    key: Any,
    value: Any,
    startend_row_indices: Any = None,
    *,
    dropout: float = 0.0,
    causal: bool = False,
    window_size: int | tuple[int, int] | None = None,
    return_softmax_lse: bool = False,
    return_seed_offset: bool = False,
    fixed_seed_offset: Any = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
    softmax_scale: float | None = None,
    block_mask: Any = None,
) -> Any:
    """Return the output, or a list of it, the LSE and the seed with its offset, as asked.

    Row j of `startend_row_indices` gives the ranges of queries from which key j is hidden.
    """
    _check_operands(4, query=query, key=key, value=value)
    fields = _dropout(query, dropout, training, fixed_seed_offset, rng_name)
    is_masked = startend_row_indices is not None or window_size is not None
    version = _version() if is_masked and not (_is_deterministic() and key.shape[3] > 128) else 2
    fields["band"] = _band(causal, version)
    if window_size is not None:
        if startend_row_indices is not None:
            raise ValueError("give either window_size or startend_row_indices, not both.")
        fields["band"] = _in_window(fields["band"], window_size)
    if startend_row_indices is not None:
        fields["hidden_queries"] = _hidden_queries(startend_row_indices, causal)
    if block_mask is not None:
        fields |= _blocks(block_mask, query.shape[2])
    if softmax_scale is not None:
        fields["scale"] = to_float("softmax_scale", softmax_scale)

    extras = {}
    if return_softmax_lse:
        extras["lse"] = _new(query, (query.shape[0], query.shape[2], query.shape[1]), "float32")
    results = [_Attention.apply(query, key, value, fields, extras)]
    if return_softmax_lse:
        lse = extras["lse"]
        results.append(lse.masked_fill(lse == -math.inf, math.inf) if version == 2 else lse)
    if return_seed_offset:
        results.append(paddle.to_tensor(_seed_and_offset(fields), "int64", paddle.CPUPlace()))
    return results if len(results) > 1 else results[0]


class _Attention(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, fields: Fields, extras: Fields) -> Any:
        """It also fills `extras`, which have no gradient."""
        batch, queries, heads, _ = q.shape
        out = _new(q, (batch, queries, heads, v.shape[3]), q.dtype)
        rows = {
            name: _new(q, (batch, heads, queries), "float32") for name in ("row_max", "row_sum")
        }
        ctx.fields = fields | rows
        _run({"q": q, "k": k, "v": v, "out": out} | ctx.fields | extras, backward=False)
        ctx.save_for_backward(q, k, v, out.detach())  # `out` itself would keep its own node alive.
        ctx.is_needed = [not x.stop_gradient for x in (q, k, v)]
        return out

    @staticmethod
    def backward(ctx: Any, dout: Any) -> tuple[Any, ...]:
        if paddle.is_grad_enabled():
            raise NotImplementedError("attention: double backward is not supported.")
        q, k, v, out = ctx.saved_tensor()
        dq, dk, dv = (_new(q, x.shape, x.dtype) for x in (q, k, v))
        tensors = {"q": q, "k": k, "v": v, "out": out, "dout": dout, "dq": dq, "dk": dk, "dv": dv}
        _run(tensors | ctx.fields | {"deterministic": int(_is_deterministic())}, backward=True)
        needed = zip((dq, dk, dv), ctx.is_needed, strict=True)
        return tuple([x if is_needed else None for x, is_needed in needed])


def _new(like: Any, shape: Any, dtype: Any) -> Any:
    return paddle.empty(list(shape), dtype, device=like.place)


def _run(fields: Fields, backward: bool) -> None:
    _core.run(fields, backward, _DEFAULT_THREADS, lambda like, n: _new(like, (n,), "int32"))


def _check_tensor(name: str, x: Any, rank: int, types: tuple[Any, ...]) -> None:
    if not isinstance(x, paddle.Tensor) or not paddle.in_dynamic_mode():
        raise TypeError(f"{name} must be a paddle.Tensor in dynamic mode, not {type(x).__name__}.")
    if x.dtype not in types:
        raise TypeError(f"{name} is {x.dtype}, but must be {' or '.join(map(str, types))}.")
    if x.ndim != rank:
        raise ValueError(f"{name} is {list(x.shape)}, but must have {rank} axes.")


def _check_operands(rank: int, **tensors: Any) -> None:
    for name, x in tensors.items():
        _check_tensor(name, x, rank, (paddle.float16, paddle.bfloat16, paddle.float32))


def _check_indices(rank: int, **tensors: Any) -> None:
    for name, x in tensors.items():
        _check_tensor(name, x, rank, (paddle.int32,))


def _flag(name: str, default: str) -> str:
    try:
        return str(paddle.get_flags([name])[name]).lower()
    except ValueError:  # Paddle for CPUs lacks these flags, which GPU builds read from here.
        return os.environ.get(name, default).lower()


def _is_deterministic() -> bool:
    return _flag("FLAGS_cudnn_deterministic", "0") in ("1", "true")


def _version() -> int:
    version = _flag("FLAGS_flash_attn_version", "2")
    if version not in ("2", "3"):
        raise ValueError(f"FLAGS_flash_attn_version is {version}, but must be 2 or 3.")
    return int(version)


def _band(causal: bool, version: int) -> tuple[int, ...]:
    anchor = TOP_LEFT if version == 2 else BOTTOM_RIGHT
    return UNBOUNDED, 0, anchor if causal else UNBOUNDED, 0


def _in_window(band: tuple[int, ...], size: Any) -> tuple[int, ...]:
    sides = (size, size) if is_integer(size) else size
    if not isinstance(sides, (tuple, list)) or len(sides) != 2:
        raise ValueError(f"window_size is {size!r}, but must be an integer or a pair.")
    left, right = (to_integer("window_size", side) for side in sides)
    return TOP_LEFT, left, *(band[2:] if band[2] != UNBOUNDED else (TOP_LEFT, right))


def _hidden_queries(indices: Any, causal: bool) -> Any:
    _check_indices(4, startend_row_indices=indices)
    short, whole = (1, 2) if causal else (2, 4)
    if indices.shape[3] == whole:
        return indices
    if indices.shape[3] != short:
        raise ValueError(
            f"startend_row_indices is {list(indices.shape)}, but with causal={causal} its last "
            f"axis must have extent {short} or {whole}."
        )
    start = indices[..., :1]
    columns = [start, paddle.full_like(start, INT32_MAX)]
    columns += [] if causal else [paddle.zeros_like(start), indices[..., 1:]]
    return paddle.concat(columns, axis=3)


def _blocks(block_mask: Any, heads: int) -> Fields:
    _check_indices(4, block_mask=block_mask)
    groups = block_mask.shape[1]
    if 1 < groups < heads and heads % groups == 0:
        block_mask = block_mask.repeat_interleave(heads // groups, axis=1)
    return {"blocks": block_mask, "block_queries": _BLOCK, "block_keys": _BLOCK}


def _dropout(query: Any, dropout: float, training: bool, fixed: Any, rng_name: str) -> Fields:
    p = to_float("dropout", dropout)
    if not 0 <= p <= 1:
        raise ValueError(f"dropout is {p}, but must be from 0 to 1.")
    if p == 0 or not training:
        return {}
    if fixed is not None:
        _check_tensor("fixed_seed_offset", fixed, 1, (paddle.int64,))
        if fixed.shape[0] != 2:
            raise ValueError(f"fixed_seed_offset is {list(fixed.shape)}, but must be [2].")
        seed, offset = fixed.tolist()
    elif rng_name:
        seed, offset = paddle.base.core.get_random_seed_generator(rng_name).random() // 2, 0
    else:
        return {"dropout": p, "dropout_seed": paddle.randint(0, INT32_MAX, [2]).to(query.place)}
    return {"dropout": p, "seed": seed, "seed_offset": offset}


def _seed_and_offset(fields: Fields) -> list[int]:
    if "dropout_seed" in fields:
        return list(fields["dropout_seed"].tolist())
    return [fields.get("seed", 0), fields.get("seed_offset", 0)]


def _with_softmax(
    q: Any, k: Any, v: Any, fields: Fields, scores: tuple[int, ...] | None
) -> tuple[Any, Any]:
    if scores is None:
        return _Attention.apply(q, k, v, fields, {}), None
    weights = _new(q, scores, "float32")
    out = _Attention.apply(q, k, v, fields, {"weights": weights})
    signed = weights.numpy()
    if "dropout" in fields:
        seed, offset = _seed_and_offset(fields)
        pattern = fulmen.Dropout(fields["dropout"], seed=seed, offset=offset)
        signed = np.where(fulmen.dropout_pattern(pattern, scores), signed, -signed)
    padded = np.pad(signed, [(0, 0), (0, 0), *[(0, -n % _BLOCK) for n in scores[2:]]])
    return out, paddle.to_tensor(padded, place=q.place).astype(q.dtype)
