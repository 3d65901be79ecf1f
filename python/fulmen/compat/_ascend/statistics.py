"""softmax_max and softmax_sum, from and to Fulmen's (batch, heads, tokens)."""

import math
from typing import Any

import numpy as np

from fulmen._types import Array
from fulmen.compat._ascend import eight_bit
from fulmen.compat._ascend.arguments import Arguments, Shape

_LARGEST = float(np.finfo(np.float32).max)


def exported(a: Arguments, shape: Shape, row_max: Array, row_sum: Array) -> list[Array]:
    framework, xp = shape.framework, shape.framework.xp
    row_max, row_sum = framework.constant(row_max), framework.constant(row_sum)
    is_empty = row_sum == 0
    places = _places(a, shape)
    copies = 1 if eight_bit.is_hifloat8(shape, shape.q) else 8
    results = []
    for rows in xp.where(is_empty, -_LARGEST, row_max), xp.where(is_empty, _LARGEST, row_sum):
        if places is not None:
            flat = xp.empty_like(rows).reshape(-1)
            flat[places] = rows[0]
            rows = flat.reshape(rows.shape[2], shape.heads)
        elif shape.is_packed:
            rows = rows[0].T
        results.append(
            framework.contiguous(xp.broadcast_to(rows[..., None], (*rows.shape, copies)))
        )
    return results


def imported(a: Arguments, shape: Shape, softmax_max: Any, softmax_sum: Any) -> list[Array]:
    batch, tokens = shape.q.shape[:2]
    wanted = (tokens, shape.heads) if shape.is_packed else (batch, shape.heads, tokens)
    places = _places(a, shape)
    results = []
    for name, given in ("softmax_max", softmax_max), ("softmax_sum", softmax_sum):
        shape.framework.check(name, given, shape.like)
        if tuple(given.shape) not in ((*wanted, 8), (*wanted, 1)):
            raise ValueError(f"{name} is {list(given.shape)}, but must be {[*wanted, 8]}.")
        rows = given[..., 0]
        if shape.is_packed:
            rows = (rows.T if places is None else rows.reshape(-1)[places])[None]
        results.append(rows)
    is_empty, xp = results[1] == _LARGEST, shape.framework.xp
    return [xp.where(is_empty, -math.inf, results[0]), xp.where(is_empty, 0.0, results[1])]


def _places(a: Arguments, shape: Shape) -> Array | None:
    """If each sequence has a block of (heads, queries): where (head, token) lies in the whole."""
    if a.softmax_layout not in ("", "TND") or (a.softmax_layout and not shape.is_packed):
        raise ValueError(
            f"softmax_layout is {a.softmax_layout!r}, but must be '', or 'TND' with that "
            "input_layout."
        )
    if a.softmax_layout or not shape.is_packed:
        return None
    offsets = np.array([*shape.q_offsets, shape.q.shape[1]], np.int64)
    counts = np.diff(offsets)
    by_token = np.repeat([offsets[:-1] * (shape.heads - 1), counts], counts, axis=1)
    by_token[0] += np.arange(offsets[-1])
    of_first_head, lengths = shape.beside(by_token)
    return of_first_head + shape.framework.arange(shape.heads, shape.like)[:, None] * lengths
