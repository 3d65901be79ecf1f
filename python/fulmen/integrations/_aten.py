"""ATen's flash attention operators.

They run below autograd, and their results must have the strides that PyTorch's meta functions
declare. The dispatcher leaves out arguments that have their defaults, so the signatures of the
newest release serve the older ones. An argument that is unknown here raises TypeError.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fulmen
from fulmen import masks
from fulmen.compat._flash import Call, attend, attend_with_weights, backward

_MOST_HEAD_DIM = 1024


def override(library: torch.library.Library) -> None:
    kernels: dict[str, Callable[..., Any]] = {
        "_flash_attention_forward": _forward,
        "_flash_attention_forward.quantized": _forward_quantized,
        "_flash_attention_forward_no_dropout_inplace": _forward_into,
        "_flash_attention_backward": _backward,
        "_scaled_dot_product_flash_attention": _sdpa,
        "_scaled_dot_product_flash_attention.quantized": _sdpa_quantized,
        "_scaled_dot_product_flash_attention_backward": _sdpa_backward,
    }
    for name, kernel in kernels.items():
        operator, _, overload = name.partition(".")
        if hasattr(getattr(torch.ops.aten, operator, None), overload or "default"):
            # PyTorch has these only for CUDA. On the CPU they give it varlen_attn.
            for device in "CUDA", "CPU":
                library.impl(name, torch.no_grad()(kernel), device)
    for name, kernel, query in (
        ("_scaled_dot_product_flash_attention_for_cpu", _cpu_sdpa, 0),
        ("_scaled_dot_product_flash_attention_for_cpu_backward", _cpu_sdpa_backward, 1),
    ):
        stock = torch.library.get_kernel(f"aten::{name}", "CPU")
        library.impl(
            name, functools.partial(_or_stock, kernel, stock, query), "CPU", with_keyset=True
        )


def _new_output(q: Tensor, v: Tensor) -> Tensor:
    """With q's order of axes."""
    dtype = torch.bfloat16 if q.element_size() == 1 else q.dtype
    if q.shape[-1] == v.shape[-1]:
        return torch.empty_like(q, dtype=dtype)
    order = sorted(range(q.ndim), key=lambda axis: q.stride(axis) or math.inf)[::-1]
    return torch.empty_permuted((*q.shape[:-1], v.shape[-1]), order, dtype=dtype, device=q.device)


def _heads_second(*tensors: Tensor) -> list[Tensor]:
    """Between SDPA's (batch, heads, tokens, dim) and (batch, tokens, heads, dim)."""
    return [x.transpose(1, 2) for x in tensors]


def _call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Call:
    """Here `is_causal` aligns bottom-right. SDPA comes only where that is top-left as well."""
    window = [-1 if side is None else side for side in (window_size_left, window_size_right)]
    return Call(
        2, q, k, v, scale, is_causal, window, 0.0, alibi_slopes=alibi_slopes, dropout_p=dropout_p,
        batch_invariant=num_splits == 1, cu_seqlens_q=cum_seq_q, cu_seqlens_k=cum_seq_k,
        seqused_k=seqused_k, max_seqlen_q=max_q, max_seqlen_k=max_k, page_table=block_table,
    )  # fmt: skip


def _run(call: Call, return_debug_mask: bool, out: Tensor) -> tuple[Tensor, ...]:
    """Write `out`, and return the LSE, rng_state, an unused number and the debug mask."""
    if return_debug_mask:
        _, lse, seed, weights = attend_with_weights(call, out)
    else:
        (_, lse, seed), weights = attend(call, True, out), out.new_empty(0)
    state = out.new_empty(2, dtype=torch.uint64) if seed is None else seed.view(torch.uint64)
    return lse, state, out.new_empty((), dtype=torch.uint64), weights


def _forward(*arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    return _forward_quantized(*arguments, None, None, None, **options)


def _forward_quantized(*arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    """The arguments are those of `_call`, return_debug_mask, and the three descales."""
    call = _call(*arguments[:-4], **options)
    call.descales = arguments[-3:]
    out = _new_output(call.q, call.v)
    return (out, *_run(call, arguments[-4], out))


def _forward_into(out: Tensor, *arguments: Any, **options: Any) -> Tensor:
    call = _call(*arguments[:-1], **options)
    if call.dropout_p or arguments[-1]:
        raise ValueError("This operator returns neither dropout's seed nor a debug mask.")
    return _run(call, False, out)[0]


def _backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *arguments: Any,
    grad_logsumexp: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, ...]:
    """The arguments are the rest of `_call`'s, rng_state and an unused number."""
    call = _call(q, k, v, *arguments[:-2], **options)
    seed = arguments[-2].view(torch.int64) if call.dropout_p else None
    buffers = [torch.empty_like(x) for x in (q, k, v)]
    return tuple(backward(call, dout, out, lse, buffers, seed, grad_logsumexp))


def _sdpa(q: Tensor, k: Tensor, v: Tensor, *flags: Any, **options: Any) -> tuple[Any, ...]:
    return _sdpa_quantized(q, k, v, None, None, None, *flags, **options)


def _sdpa_quantized(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    out, longest = _new_output(q, v), (q.shape[2], k.shape[2])
    q, k, v = _heads_second(q, k, v)
    call = _call(q, k, v, None, None, *longest, dropout_p, is_causal, scale=scale)
    call.descales = q_descale, k_descale, v_descale
    lse, *rest = _run(call, return_debug_mask, out.transpose(1, 2))
    return (out, lse, None, None, *longest, *rest)


def _sdpa_backward(*arguments: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    """The arguments are those of `_backward`, with the first five in SDPA's layout."""
    gradients = _backward(*_heads_second(*arguments[:5]), *arguments[5:], scale=scale)
    return tuple(_heads_second(*gradients))


def _or_stock(
    kernel: Callable[..., Any], stock: Any, query: int, keys: Any, *arguments: Any, **options: Any
) -> Any:
    """On the CPU, PyTorch also sends what Fulmen has no kernel for."""
    q, scale = arguments[query], options.get("scale")
    has_kernel = q.dtype != torch.float64 and q.numel() > 0 and q.shape[-1] <= _MOST_HEAD_DIM
    if not has_kernel or not (scale is None or math.isfinite(scale)):
        return stock.call_boxed(keys, *arguments, **options)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return kernel(*arguments, **options)


def _cpu_options(
    dropout_p: float, is_causal: bool, attn_mask: Tensor | None, scale: float | None
) -> dict[str, Any]:
    if dropout_p:
        raise ValueError("PyTorch's flash attention for CPUs has no dropout: it keeps no seed.")
    mask = masks.causal(align="top_left") if is_causal else None
    return {"mask": mask, "bias": attn_mask, "scale": scale}


def _cpu_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    out = _new_output(q, v)
    lse = q.new_empty(q.shape[0], q.shape[2], q.shape[1], dtype=torch.float32).transpose(1, 2)
    plan = fulmen.plan(**_cpu_options(dropout_p, is_causal, attn_mask, scale))
    plan.run(*_heads_second(q, k, v), out=out.transpose(1, 2), lse=lse)
    # Here a row that sees no key has the LSE 0.
    return out, lse if attn_mask is None else lse.nan_to_num_(math.nan, math.inf, 0)


def _cpu_sdpa_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    tensors = _heads_second(dout, q, k, v, out)
    dq, dk, dv = (x.new_empty(x.shape) for x in tensors[1:4])
    options = _cpu_options(dropout_p, is_causal, attn_mask, scale)
    fulmen.attention_backward(*tensors, lse=lse, dq=dq, dk=dk, dv=dv, **options)
    return tuple(_heads_second(dq, dk, dv))
