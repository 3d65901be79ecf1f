"""The forms of pse, as score terms."""

import math
from typing import Any, NamedTuple

import numpy as np

import fulmen
from fulmen._types import Array
from fulmen.compat._ascend import sparse
from fulmen.compat._ascend.arguments import Arguments, Shape, choice, integers

_COMPRESSED_ROWS = 1024


class Term(NamedTuple):
    """At most one of the two is given."""

    bias: fulmen.Bias | fulmen.RelativeBias | None = None
    alibi: fulmen.Alibi | None = None


def term_of(a: Arguments, shape: Shape) -> Term:
    kind = choice("pse_type", a.pse_type, 3)
    if a.pse is None:
        if kind >= 2:
            raise ValueError(f"pse_type is {kind}, but pse, which holds the slopes, is None.")
        return Term()
    shape.framework.check("pse", a.pse, a.query)
    if kind >= 2:
        return Term(alibi=_alibi(a, a.pse, shape, is_sqrt=kind == 3))
    factor = a.scale if kind == 1 else 1.0
    if _is_compressed(a.pse, shape):
        return Term(_table(a, a.pse, shape, factor))
    values = a.pse
    if shape.is_packed:
        values = shape.padded(values.reshape(-1), _blocks(values, shape))
    elif values.ndim != 4 or values.shape[3] != shape.keys:
        raise ValueError(
            f"pse is {list(values.shape)}, but must be [batch or 1, heads, queries or 1, keys]."
        )
    return Term(fulmen.Bias(values, factor) if factor != 0 and shape.scores else None)


def gradient_of(pse: Array, shape: Shape, dbias: Array | None) -> Array:
    if dbias is None:
        return shape.framework.full(tuple(pse.shape), 0, pse, pse.dtype)
    if shape.is_packed:
        dbias = shape.flattened(dbias, _blocks(pse, shape)).reshape(pse.shape)
    return shape.framework.cast(dbias, pse.dtype)


def _blocks(pse: Array, shape: Shape) -> list[tuple[int, int]]:
    count, by_key = math.prod(pse.shape), shape.heads * sum([keys for _, keys in shape.lengths])
    if count not in (shape.scores, by_key):
        raise ValueError(
            f"pse is {list(pse.shape)}, but packed sequences need {shape.scores} elements, one for "
            f"each score, or {by_key}, one for each head and key, or the compressed "
            f"[batch or 1, heads, {_COMPRESSED_ROWS}, keys]."
        )
    return shape.lengths if count == shape.scores else [(1, keys) for _, keys in shape.lengths]


def _is_compressed(pse: Array, shape: Shape) -> bool:
    has_shape = pse.ndim == 4 and pse.shape[2] == _COMPRESSED_ROWS
    return bool(has_shape and (shape.is_packed or shape.queries > _COMPRESSED_ROWS))


def _table(a: Arguments, pse: Array, shape: Shape, factor: float) -> fulmen.RelativeBias:
    is_square = all(queries == keys for queries, keys in shape.lengths)
    if not (is_square and sparse.is_causal(a) and pse.shape[3] >= shape.keys):
        raise ValueError(
            f"pse is {list(pse.shape)}, which is compressed ALiBi. That needs a causal sparse_mode "
            "with its atten_mask, as many queries as keys, and a column for each key."
        )
    framework = shape.framework
    row = framework.cast(framework.constant(pse)[:, :, -1], framework.xp.float32)
    return fulmen.RelativeBias(framework.xp.flip(row, (2,)) * factor, 0, align="top_left")


def _start(name: str, given: Any) -> int:
    values = integers(name, given)
    if len(values) > 1 or any(abs(value) > 10**9 // 2 for value in values):
        raise ValueError(f"{name} is {given}, but must hold one position, of at most 5e8.")
    return sum(values)


def _alibi(a: Arguments, slopes: Array, shape: Shape, is_sqrt: bool) -> fulmen.Alibi:
    if tuple(slopes.shape) not in ((shape.heads,), (shape.batch, shape.heads)):
        raise ValueError(
            f"pse is {list(slopes.shape)}, but pse_type {a.pse_type} needs slopes of "
            f"[{shape.heads}] or [{shape.batch}, {shape.heads}]."
        )
    offset: Any = _start("q_start_idx", a.q_start_idx) - _start("kv_start_idx", a.kv_start_idx)
    if offset and sparse.mode_of(a) == 8:
        offset = shape.beside(np.array([offset] + [0] * (shape.batch - 1), np.int32))
    slopes = shape.framework.constant(slopes)
    return fulmen.Alibi(slopes, sqrt=is_sqrt, align="top_left", offset=offset)
