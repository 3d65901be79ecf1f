"""Checks the arguments of `attention` and `explain`, and puts them into the C ABI's terms."""

from typing import Any

import numpy as np

from fulmen._framework import Framework
from fulmen._sequences import Sequences
from fulmen._types import UNBOUNDED, Array, Band, Indices
from fulmen.masks import Mask, _as_mask

_NO_BAND: Band = (UNBOUNDED, 0, UNBOUNDED, 0)
_NO_INDICES: Indices = (None,) * 5


def refuse_unsupported(
    bias: object, softcap: object, alibi: object, sinks: object, dropout: object
) -> None:
    for name, tensor in (("bias", bias), ("alibi", alibi), ("sinks", sinks)):
        if tensor is not None:
            raise NotImplementedError(f"attention: {name} is not supported; it must be None.")
    for name, number in (("softcap", softcap), ("dropout", dropout)):
        if number is not None and number != 0:
            raise NotImplementedError(f"attention: {name} is not supported, but is {number}.")


def to_scale(scale: Any) -> float:
    # An array would need a wait for its device, and would lose its gradient.
    if isinstance(scale, np.floating | np.integer) or (
        hasattr(scale, "__float__") and not hasattr(scale, "shape")
    ):
        return float(scale)
    raise TypeError(f"attention: scale must be a number or None, not a {type(scale).__name__}.")


def add_batch_axis(q: Array, k: Array, v: Array, sequences: object) -> tuple[Array, ...]:
    """For q, k and v that do not all have four axes."""
    if sequences is not None and q.ndim == k.ndim == v.ndim == 3:
        return q[None], k[None], v[None]
    raise ValueError(
        "attention: q, k and v must be [batch, tokens, heads, dim], or [tokens, heads, dim] with "
        f"`sequences`, but are {list(q.shape)}, {list(k.shape)} and {list(v.shape)}."
    )


def visibility(
    framework: Framework, q: Array, k: Array, mask: Mask | None, sequences: Sequences | None
) -> tuple[Indices, Band]:
    indices = _NO_INDICES
    if sequences is not None:
        if not isinstance(sequences, Sequences):
            raise TypeError(
                f"attention: sequences must be a fulmen.Sequences, not {type(sequences).__name__}."
            )
        indices = (*sequences._resolve(framework, q, k), None)
    if mask is None:
        return indices, _NO_BAND
    forms = _as_mask(mask)._resolve(framework, q, k, *indices[:4])
    band, ranges = forms.band, forms.key_ranges
    if any(x is not None for x in forms[2:5]) or (
        ranges is not None and (ranges.shape[1] != 1 or ranges.shape[3] != 2)
    ):
        raise NotImplementedError("attention: only one range of keys for each query is supported.")
    return indices if ranges is None else (*indices[:4], ranges), band
