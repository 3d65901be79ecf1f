"""The results that a caller asks for, in terms of those that the kernels write."""

import math
from collections.abc import Sequence
from typing import Any

from fulmen._arrays import one_of
from fulmen._cache_values import capacity
from fulmen._framework import Framework
from fulmen._sequences import Sequences
from fulmen._types import FLOATS, Array, Fields, Results, Wanted

EXTRAS = ("lse", "row_max", "row_sum", "max_logit", "weights", "column_sums", "dropout_seed")


def names_of(function: str, extras: Any, known: tuple[str, ...]) -> tuple[str, ...]:
    if not isinstance(extras, (str, tuple, list)):
        raise TypeError(
            f"{function}: extras must be a name or a tuple of them, not {type(extras).__name__}."
        )
    names = (extras,) if isinstance(extras, str) else tuple(extras)
    for name in names:
        if name not in known:
            raise ValueError(f"{function}: extras may name {one_of(known)}, not {name!r}.")
    return names


def result_dtype(framework: Framework, fields: Fields, asked: Any) -> Any:
    """Return the type of out, or of dq, dk and dv. None stands for q's."""
    is_eight_bit = "format" in fields
    if asked is None:
        return framework.widened_dtype if is_eight_bit else None
    own = framework.type_name(fields["q"].dtype)
    allowed = FLOATS if is_eight_bit else (own,) if own == "float32" else (own, "float32")
    if framework.type_name(asked) not in allowed:
        raise TypeError(
            f"attention: out_dtype is {asked!r}; it must be the type {one_of(allowed)}."
        )
    return asked


def wanted_for(
    framework: Framework,
    fields: Fields,
    sequences: Sequences | None,
    out_dtype: Any,
    names: Sequence[str],
) -> Wanted:
    dtype = result_dtype(framework, fields, out_dtype)
    statistics = "row_max" in names or "row_sum" in names or "max_logit" in names
    if "weights" not in names and "column_sums" not in names:
        return Wanted("lse" in names, statistics, dtype)

    batch, queries, heads, _ = fields["q"].shape
    keys = capacity(fields)
    if sequences is not None:
        # The kernels would take an extent of 1 as a request to sum, whatever the lengths are.
        batch = fields["q_offsets"].shape[0] - 1
        queries = max(_longest(sequences, 0), 2) if "weights" in names else 1
        keys = keys if "cache_lengths" in fields else max(_longest(sequences, 1), 2)
    shape = (batch, heads, queries if "weights" in names else 1, keys)
    out = fields["q"].dtype if dtype is None else dtype
    weights_dtype = framework.xp.float32 if "column_sums" in names else out
    return Wanted("lse" in names, statistics, dtype, shape, weights_dtype)


def _longest(sequences: Sequences, side: int) -> int:
    longest = sequences._longest[side]
    if longest is None:
        raise ValueError(
            "attention: the weights of packed sequences are as large as the longest, which the "
            f"host does not know. Give Sequences a max_{'qk'[side]}_length."
        )
    return longest


def arranged(
    framework: Framework,
    fields: Fields,
    sequences: Sequences | None,
    batched: bool,
    names: Sequence[str],
    results: Results,
) -> tuple[Array, ...]:
    """Return out, and the results that `names` asks for."""
    by_token = {"out": results[0], "lse": results[1], "row_max": results[2], "row_sum": results[3]}
    weights: Array = results[4]
    if sequences is not None and weights is not None and "cache_lengths" not in fields:
        weights = weights[..., : _longest(sequences, 1)]

    def result(name: str) -> Array:
        if name in by_token:
            array: Array = by_token[name]
            return array if batched else array.squeeze(0)
        if name == "max_logit":
            return _largest_by_head(framework, by_token["row_max"])
        if name == "column_sums":
            return weights.sum(2) if "weights" in names else framework.contiguous(weights[:, :, 0])
        if name == "weights":
            rows = weights if sequences is None else weights[:, :, : _longest(sequences, 0)]
            return framework.contiguous(framework.cast(rows, results[0].dtype))
        return fields.get(name)

    return tuple([result(name) for name in ("out", *names)])


def _largest_by_head(framework: Framework, row_max: Array) -> Array:
    batch, heads, queries = row_max.shape
    if batch == 0 or queries == 0:
        return framework.full((heads,), -math.inf, row_max, row_max.dtype)
    return framework.xp.amax(row_max, (0, 2))
