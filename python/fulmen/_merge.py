"""fulmen.merge."""

import math
from collections.abc import Iterable
from typing import Any

from fulmen._arrays import one_of
from fulmen._framework import Framework, framework_of
from fulmen._types import FLOATS, Array


def merge(parts: Iterable[tuple[Array, Array]], *, out_dtype: Any = None) -> tuple[Array, Array]:
    """Combine the results of the same queries over disjoint sets of keys. It is differentiable.

    The sum is taken in float32 and rounded once. Ask `attention` for float32 parts, and the error
    does not grow with their number. Sinks belong in just one of the parts.

    Args:
        parts: Pairs of out, (..., queries, heads, v_dim), and float32 lse, (..., heads, queries).
        out_dtype: The default is the first part's.

    Returns:
        The output and the LSE over all the keys.
    """
    pairs = list(parts)
    framework = _check(pairs, out_dtype)
    xp = framework.xp
    lses = xp.stack([lse for _, lse in pairs])
    # A row that sees no key in any part takes harmless values, so that no gradient is NaN.
    most = xp.amax(framework.constant(lses), 0)
    is_blind = most == -math.inf
    shift = xp.where(is_blind, 0, most)
    shares = xp.exp(lses - shift)
    total = xp.where(is_blind, 1, shares.sum(0))
    weights = (shares / total).swapaxes(-1, -2)[..., None]

    out = weights[0] * framework.cast(pairs[0][0], xp.float32)
    for n in range(1, len(pairs)):
        out = out + weights[n] * framework.cast(pairs[n][0], xp.float32)
    lse = xp.where(is_blind, -math.inf, shift + xp.log(total))
    return framework.cast(out, pairs[0][0].dtype if out_dtype is None else out_dtype), lse


def _check(pairs: list[tuple[Array, Array]], out_dtype: Any) -> Framework:
    if not pairs or not all(isinstance(x, (tuple, list)) and len(x) == 2 for x in pairs):
        raise ValueError("merge: parts must be one or more pairs of out and lse.")
    first = pairs[0][0]
    framework = framework_of(first, "merge: out")
    for n, (out, lse) in enumerate(pairs):
        for name, array, types in ("out", out, FLOATS), ("lse", lse, ("float32",)):
            framework.check(f"merge: {name} of part {n}", array, first)
            if (found := framework.type_name(array.dtype)) not in types:
                raise TypeError(f"merge: {name} of part {n} is {found}, not {one_of(types)}.")
        shape = tuple(first.shape)
        rows = (*shape[:-3], shape[-2], shape[-3]) if len(shape) >= 3 else None
        if tuple(out.shape) != shape or tuple(lse.shape) != rows:
            raise ValueError(
                f"merge: part {n} has out {list(out.shape)} and lse {list(lse.shape)}, but must "
                "have [..., queries, heads, dim] and [..., heads, queries], as the first part's "
                f"out, {list(shape)}, gives them."
            )
    if out_dtype is not None and framework.type_name(out_dtype) not in FLOATS:
        raise TypeError(f"merge: out_dtype is {out_dtype!r}; it must be the type {one_of(FLOATS)}.")
    return framework
