"""fulmen.attention."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, TypeVar, overload

import numpy as np

from fulmen import _results
from fulmen._cache import Cache, Rotary
from fulmen._dropout import Dropout
from fulmen._framework import framework_of
from fulmen._operands import WRAPPERS
from fulmen._request import translate
from fulmen._sequences import Sequences
from fulmen._serving import Serving
from fulmen._terms import Alibi, Bias, RelativeBias
from fulmen._types import ONLY_OUT, OUT_AND_LSE, Array, Fields, Placement
from fulmen.masks import Mask

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack

_Array = TypeVar("_Array", "torch.Tensor", np.ndarray[Any, Any])
_AnyArray: TypeAlias = "torch.Tensor | np.ndarray[Any, Any]"
_Bias: TypeAlias = "_AnyArray | Bias | RelativeBias"
MaskLike: TypeAlias = "Mask | _AnyArray"
BiasLike: TypeAlias = "_Bias | Sequence[_Bias]"
AlibiLike: TypeAlias = "_AnyArray | Alibi"


class _Options(TypedDict, total=False):
    mask: "MaskLike | None"
    sequences: Sequences | None
    scale: float | None
    bias: "BiasLike | None"
    softcap: float | None
    alibi: "AlibiLike | None"
    sinks: Array | None
    dropout: float | Dropout | None
    deterministic: bool
    cache: Cache | None
    new_k: Any
    new_v: Any
    rotary: Rotary | None
    batch_invariant: bool
    free_multiprocessors: int
    out_dtype: Any
    _placement: Placement | None
    _private: Fields | None


@overload
def attention(
    q: _Array,
    k: _Array,
    v: _Array,
    *,
    return_lse: Literal[False] = False,
    **options: "Unpack[_Options]",
) -> _Array: ...
@overload
def attention(
    q: _Array, k: _Array, v: _Array, *, return_lse: Literal[True], **options: "Unpack[_Options]"
) -> tuple[_Array, _Array]: ...
@overload
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    return_lse: bool = False,
    extras: str | Sequence[str] = (),
    **options: "Unpack[_Options]",
) -> Any: ...
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: "MaskLike | None" = None,
    sequences: Sequences | None = None,
    scale: float | None = None,
    bias: "BiasLike | None" = None,
    softcap: float | None = None,
    alibi: "AlibiLike | None" = None,
    sinks: Array | None = None,
    dropout: float | Dropout | None = 0.0,
    deterministic: bool = False,
    cache: Cache | None = None,
    new_k: Any = None,
    new_v: Any = None,
    rotary: Rotary | None = None,
    batch_invariant: bool = False,
    free_multiprocessors: int = 0,
    out_dtype: Any = None,
    return_lse: bool = False,
    extras: str | Sequence[str] = (),
    _placement: Placement | None = None,
    _private: Fields | None = None,
) -> Any:
    """Compute softmax(scale * q k^T) v over the keys that each query sees.

    The scaled scores get the softcap first, then ALiBi and the biases. Inputs may have any strides.
    A query that sees no key gets output 0, LSE -inf and zero gradients.

    Args:
        q: (batch, queries, heads, dim): float16, bfloat16, float32 or 8-bit (see `Quantized`).
        k: (batch, keys, kv_heads, dim). `heads` must be a multiple of `kv_heads`. q and k may both
            be pairs of column parts, which act as if joined along the last axis.
        v: (batch, keys, kv_heads, v_dim).
        mask: From `fulmen.masks`, or booleans that broadcast to (batch, heads, queries, keys).
        sequences: Makes the token axis hold packed sequences. The batch axis is then 1 or left out,
            in the results too.
        scale: Of any sign. The default is 1 / sqrt(dim).
        bias: An array that broadcasts to (batch, heads, queries, keys), a `Bias`, a `RelativeBias`,
            or a tuple of at most two of the former and one of the latter.
        softcap: Turns a score s into softcap * tanh(s / softcap). 0 is the same as None.
        alibi: Slopes of shape (heads,) or (batch, heads), or an `Alibi`.
        sinks: (heads,). One more score in each row, which has no value.
        dropout: The probability of dropping a weight, or a `Dropout`.
        deterministic: Make the gradients on a GPU repeat bit for bit, as all other results do.
        cache: Makes k and v a KV cache, (pages, page_size, kv_heads, dim), which may have 8 bits
            under a wider q. There are no gradients. If v is a view of k's first columns, as in
            latent attention, they are read once.
        new_k, new_v: (batch, tokens, kv_heads, dim), or packed: written into the cache first.
            Where v is part of k, there is no `new_v`.
        rotary: Rotates q and `new_k`.
        batch_invariant: Make the bits of a sequence's results independent of the other sequences,
            and of the cache's capacity, pages and padding. Gradients are not affected.
        free_multiprocessors: How many of a GPU's to leave to other work.
        out_dtype: q's type or float32. With 8-bit inputs, any of the three.
        return_lse: Also return the log of each row's sum of exponentials. It is differentiable.
        extras: The names of more results. "lse", "row_max" and "row_sum" are float32
            (batch, heads, queries). "max_logit" is float32 (heads,). "weights", the softmax before
            dropout, is (batch, heads, queries, keys), and its "column_sums" are float32
            (batch, heads, keys). "dropout_seed" is the array that was drawn or given, or None.

    Returns:
        The output, contiguous, as (batch, queries, heads, v_dim), of the same kind and type as q.
        With `return_lse` or `extras`, a tuple of it, then the LSE, then the extras in their order.
    """
    serving = None
    is_plain = cache is new_k is new_v is rotary is _private is None  # type: ignore[comparison-overlap]
    if not is_plain or batch_invariant or free_multiprocessors:
        serving = Serving(
            cache, new_k, new_v, rotary, batch_invariant, free_multiprocessors, _private
        )
    # A small call takes longer on the host than on a GPU, so the commonest has a way of its own.
    if (
        serving is sequences is bias is softcap is alibi is sinks is out_dtype is _placement is None  # type: ignore[comparison-overlap]
        and type(dropout) is float
        and not (dropout or deterministic)
        and extras == ()
        and (scale is None or type(scale) is float)
        and (mask is None or (type(mask) is Mask and mask._band is not None))
        and type(q) not in WRAPPERS
    ):
        band = None if mask is None else mask._band.band  # type: ignore[union-attr]
        result = framework_of(q).attend_directly(q, k, v, band, scale, return_lse)
        if result is not None:
            return result

    framework, fields, batched = translate(
        "forward", q, k, v, mask, sequences, scale, bias, softcap, alibi, sinks, dropout,
        deterministic, serving,
    )  # fmt: skip
    if batched and out_dtype is _placement is None and extras == () and "format" not in fields:
        if return_lse:
            return framework.attention(fields, OUT_AND_LSE)[:2]
        return framework.attention(fields, ONLY_OUT)[0]

    names = _results.names_of("attention", extras, _results.EXTRAS)
    names = ("lse", *names) if return_lse else names
    wanted = _results.wanted_for(framework, fields, sequences, out_dtype, names)
    if _placement is not None:
        wanted = wanted._replace(placement=_placement)
    results = framework.attention(fields, wanted)
    arranged = _results.arranged(framework, fields, sequences, batched, names, results)
    return arranged if names else arranged[0]
