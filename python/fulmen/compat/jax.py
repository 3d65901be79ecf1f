"""jax.nn.dot_product_attention, which is also an `attention_fn` for Flax."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp

from fulmen import masks
from fulmen._attention import attention
from fulmen._dropout import Dropout
from fulmen._types import FLOATS, Array

__all__ = ["dot_product_attention"]

_NAME = "dot_product_attention"


def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: Array | None = None,
    key_value_seq_lengths: Array | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    broadcast_dropout: bool = True,
    deterministic: bool | None = None,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    qk_attn_weights_einsum: None = None,
    attn_weights_value_einsum: None = None,
) -> Any:
    """Attend over (batch..., tokens, heads, dim). A query that sees no key gets 0.

    The arguments up to `return_residual` are JAX's, and the rest are those that Flax passes.
    `implementation` and `precision` are hints of speed, and change nothing.
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f"{_NAME}: implementation is {implementation!r}, not 'xla' or 'cudnn'.")
    if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
        raise NotImplementedError(f"{_NAME}: a fused kernel cannot use an einsum of the caller's.")
    q, k, v = (jnp.asarray(x, dtype) for x in (query, key, value))
    if deterministic is not None:  # Flax, unlike JAX, brings the three to one type.
        q, k, v = (x.astype(jnp.result_type(q, k, v)) for x in (q, k, v))
    shape = q.shape
    rows = shape[:-3] or (1,)
    q, k, v = (_of_tokens(*x, rows) for x in (("query", q), ("key", k), ("value", v)))

    seen = _band(is_causal, local_window_size)
    if query_seq_lengths is not None or key_value_seq_lengths is not None:
        seen &= _within(query_seq_lengths, key_value_seq_lengths, rows, q.shape[1], k.shape[1])
    if mask is not None:
        mask = jnp.asarray(mask)
        # Flax's masks are ones and zeros. From another caller, numbers may be an additive mask.
        seen &= _of_scores("mask", mask if deterministic is None else mask.astype(bool), rows)
    if bias is not None:
        bias = _of_scores("bias", jnp.asarray(bias), rows)
        bias = bias if bias.dtype.name in FLOATS else bias.astype(jnp.float32)
    if isinstance(scale, jax.core.Tracer):
        q, scale = (q * scale).astype(q.dtype), 1.0
    dropout = None
    if dropout_rate != 0 and not deterministic:
        dropout = _dropout(dropout_rate, dropout_rng, broadcast_dropout, q.shape[1], k.shape[1])

    names = ("lse",) * return_residual + ("weights",) * (module is not None)
    results = attention(
        q, k, v, mask=seen, bias=bias, scale=None if scale is None else float(scale),
        dropout=dropout, extras=names,
    )  # fmt: skip
    out, *extras = results if names else (results,)
    out = out.reshape(*shape[:-1], out.shape[-1])
    extras = jax.lax.stop_gradient(extras)
    if module is not None:
        _sow(module, extras[-1].reshape(*shape[:-3], *extras[-1].shape[1:]))
    if return_residual:
        return out, extras[0].swapaxes(1, 2).astype(out.dtype).reshape(shape[:-1])
    return out


def _of_tokens(name: str, x: Array, rows: tuple[int, ...]) -> Array:
    if x.ndim < 2 or (x.shape[:-3] or (1,)) != rows:
        raise ValueError(
            f"{_NAME}: {name} is {list(x.shape)}, but must be [batch..., tokens, heads, dim] with "
            f"the batch {list(rows)}."
        )
    return x.reshape(math.prod(rows), *(1, *x.shape)[-3:])


def _of_scores(name: str, x: Array, rows: tuple[int, ...]) -> Array:
    """Join the axes of the batch."""
    own, last = x.shape[:-3], (1, 1, 1, *x.shape)[-3:]
    if len(own) > len(rows) or any(
        a not in (1, b) for a, b in zip(own[::-1], rows[::-1], strict=False)
    ):
        raise ValueError(
            f"{_NAME}: {name} is {list(x.shape)}, but must broadcast to [batch..., heads, queries, "
            f"keys] with the batch {list(rows)}."
        )
    if math.prod(own) == 1:
        return x.reshape(1, *last)
    return jnp.broadcast_to(x, (*rows, *last)).reshape(math.prod(rows), *last)


def _band(is_causal: bool, window: Any) -> masks.Mask:
    seen = masks.window(None, 0 if is_causal else None, align="top_left")
    if window is None:
        return seen
    left, right = window if isinstance(window, (tuple, list)) else (window, window)
    return seen & masks.window(left, right, align="top_left")


def _within(
    of_queries: Array | None, of_keys: Array | None, rows: tuple[int, ...], queries: int, keys: int
) -> masks.Mask:
    ends = jnp.full((math.prod(rows), 1), keys)
    if of_keys is not None:
        ends = _lengths("key_value_seq_lengths", of_keys, rows)
    if of_queries is not None:
        ends = ends * (jnp.arange(queries) < _lengths("query_seq_lengths", of_queries, rows))
    return masks.key_ranges(jnp.stack([jnp.zeros_like(ends), ends], -1))


def _lengths(name: str, given: Array, rows: tuple[int, ...]) -> Array:
    lengths = jnp.asarray(given)
    if lengths.shape != rows or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(
            f"{_NAME}: {name} is {lengths.dtype} {list(lengths.shape)}, but must be integers of "
            f"the shape {list(rows)}."
        )
    return lengths.reshape(math.prod(rows), 1)


def _dropout(rate: float, rng: Array | None, is_shared: bool, queries: int, keys: int) -> Dropout:
    if rng is None:
        raise ValueError(f"{_NAME}: dropout_rate is {rate}, but dropout_rng is None.")
    if is_shared:
        return Dropout(rate, keep=jax.random.bernoulli(rng, 1 - rate, (queries, keys)))
    return Dropout(rate, seed=rng)


def _sow(module: Any, weights: Array) -> None:
    from flax import nnx

    where = nnx.Intermediate if isinstance(module, nnx.Module) else "intermediates"
    module.sow(where, "attention_weights", weights)
