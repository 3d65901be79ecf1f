"""fulmen.attention."""

from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

import numpy as np

from fulmen import _request
from fulmen._framework import framework_of
from fulmen._sequences import Sequences
from fulmen._types import Array
from fulmen.masks import Mask

if TYPE_CHECKING:
    import torch

_Array = TypeVar("_Array", "torch.Tensor", np.ndarray[Any, Any])


@overload
def attention(
    q: _Array,
    k: _Array,
    v: _Array,
    *,
    mask: Mask | None = None,
    sequences: Sequences | None = None,
    scale: float | None = None,
    bias: None = None,
    softcap: float | None = None,
    alibi: None = None,
    sinks: None = None,
    dropout: float = 0.0,
    deterministic: bool = False,
    return_lse: Literal[False] = False,
) -> _Array: ...
@overload
def attention(
    q: _Array,
    k: _Array,
    v: _Array,
    *,
    mask: Mask | None = None,
    sequences: Sequences | None = None,
    scale: float | None = None,
    bias: None = None,
    softcap: float | None = None,
    alibi: None = None,
    sinks: None = None,
    dropout: float = 0.0,
    deterministic: bool = False,
    return_lse: Literal[True],
) -> tuple[_Array, _Array]: ...
@overload
def attention(
    q: _Array,
    k: _Array,
    v: _Array,
    *,
    mask: Mask | None = None,
    sequences: Sequences | None = None,
    scale: float | None = None,
    bias: None = None,
    softcap: float | None = None,
    alibi: None = None,
    sinks: None = None,
    dropout: float = 0.0,
    deterministic: bool = False,
    return_lse: bool,
) -> _Array | tuple[_Array, _Array]: ...
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Mask | None = None,
    sequences: Sequences | None = None,
    scale: float | None = None,
    bias: None = None,
    softcap: float | None = None,
    alibi: None = None,
    sinks: None = None,
    dropout: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Array | tuple[Array, Array]:
    """Compute softmax(scale * q k^T) v over the keys that each query sees.

    Inputs may have any strides. A query that sees no key gets output 0, LSE -inf and zero
    gradients.

    Args:
        q: (batch, queries, heads, dim): float16, bfloat16 or float32.
        k: (batch, keys, kv_heads, dim). `heads` must be a multiple of `kv_heads`.
        v: (batch, keys, kv_heads, v_dim).
        mask: From `fulmen.masks`.
        sequences: Makes the token axis hold packed sequences. The batch axis is then 1 or left out,
            in the results too.
        scale: Of any sign. The default is 1 / sqrt(dim).
        bias, softcap, alibi, sinks, dropout: Not supported: anything but their neutral values
            raises NotImplementedError.
        deterministic: Make the gradients on a GPU repeat bit for bit, as all other results do.
        return_lse: Also return the log of each row's sum of exponentials. It is differentiable.

    Returns:
        The output, contiguous, as (batch, queries, heads, v_dim), of the same kind and type as q;
        with `return_lse`, also the LSE as float32 (batch, heads, queries).
    """
    if bias is not None or alibi is not None or sinks is not None or softcap or dropout:
        _request.refuse_unsupported(bias, softcap, alibi, sinks, dropout)
    if scale is not None and type(scale) is not float:
        scale = _request.to_scale(scale)
    framework = framework_of(q)
    q, k, v = framework.operands(q, k, v)
    batched = q.ndim == k.ndim == v.ndim == 4
    if not batched:
        q, k, v = _request.add_batch_axis(q, k, v, sequences)
    indices, band = _request.visibility(framework, q, k, mask, sequences)
    status = None if sequences is None else sequences._status

    out, lse = framework.attention(
        q, k, v, indices, band, scale, bool(deterministic), status, bool(return_lse)
    )

    if lse is None:
        return out if batched else out.squeeze(0)
    return (out, lse) if batched else (out.squeeze(0), lse.squeeze(0))
