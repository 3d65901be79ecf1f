"""Ascend's dropout, by its mask or by its generator, as a given pattern."""

import math
from collections.abc import Callable

import numpy as np

import fulmen
from fulmen import _core
from fulmen._numbers import to_float, to_integer
from fulmen._types import Array
from fulmen.compat._ascend.arguments import Arguments, Shape

_WORD = 2**32 - 1
_BLOCK = 16  # The scores that one counter of Philox serves, with a byte each.
_COUNTERS_AT_ONCE = 2**22


def drawn_scores(shape: Shape) -> int:
    """How far a call advances the generator."""
    return _BLOCK * shape.heads * sum([rows * _blocks(keys) for rows, keys in shape.lengths])


def dropout_of(a: Arguments, shape: Shape) -> fulmen.Dropout | None:
    keep = to_float("keep_prob", a.keep_prob)
    if not 0 < keep <= 1:
        raise ValueError(f"keep_prob is {keep}, but must be above 0 and at most 1.")
    if keep == 1 and a.dropout_mask is not None:
        raise ValueError("a dropout mask is given, but keep_prob is 1.")
    if keep == 1 or shape.scores == 0:
        return None
    if a.dropout_mask is None:
        return fulmen.Dropout(1 - keep, keep_bits=_drawn(a, shape, keep))

    given = a.dropout_mask
    if (found := shape.type_of("the dropout mask", given)) != "uint8":
        raise TypeError(f"the dropout mask is {found}, but must be uint8.")
    if 8 * math.prod(given.shape) < shape.scores:
        raise ValueError(
            f"the dropout mask is {list(given.shape)}, but needs a bit for each of the "
            f"{shape.scores} scores."
        )
    given = given.reshape(-1)[: -(-shape.scores // 8)]
    if all(keys % 8 == 0 for _, keys in shape.lengths):
        return fulmen.Dropout(1 - keep, keep_bits=_in_rows(given, shape, lambda keys: keys // 8))
    bits = shape.beside(np.array([1 << bit for bit in range(8)], np.uint8))
    kept = ((given[:, None] & bits) != 0).reshape(-1)[: shape.scores]
    return fulmen.Dropout(1 - keep, keep=_in_rows(kept, shape, lambda keys: keys))


def _blocks(keys: int) -> int:
    return -(-keys // _BLOCK)


def _in_rows(flat: Array, shape: Shape, width_of: Callable[[int], int]) -> Array:
    """Return (sequences, heads, queries, width), from blocks whose rows have no gaps."""
    if not shape.is_packed:
        return flat.reshape(shape.batch, shape.heads, shape.queries, width_of(shape.keys))
    return shape.padded(flat, [(rows, width_of(keys)) for rows, keys in shape.lengths])


def _drawn(a: Arguments, shape: Shape, keep: float) -> Array:
    framework, xp = shape.framework, shape.framework.xp
    seed = to_integer("seed", a.seed) % 2**64
    first = _blocks(to_integer("offset", a.offset) % 2**64)
    level, count = int(255 * keep), drawn_scores(shape) // _BLOCK
    bits = framework.full((2 * count,), 0, shape.like, xp.uint8)
    if framework.is_traced(shape.like):
        _draw_by_operators(shape, bits.reshape(count, 2), seed, first, level)
    else:
        _core.draw_ascend_bits(bits, seed, first, level)
    rows = _in_rows(bits, shape, lambda keys: 2 * _blocks(keys))
    return rows[..., : -(-shape.keys // 8)]


def _draw_by_operators(shape: Shape, bits: Array, seed: int, first: int, level: int) -> None:
    """For tracing, which does not see into the extension module."""
    framework, xp, count = shape.framework, shape.framework.xp, len(bits)
    for start in range(0, count, _COUNTERS_AT_ONCE):
        counters = framework.arange(min(_COUNTERS_AT_ONCE, count - start), shape.like)
        words = _philox(framework.cast(counters, xp.int64) + (first + start), seed)
        for half in range(2):
            byte = 0
            for bit in range(8):
                draw = words[2 * half + bit // 4] >> 8 * (bit % 4) & 255
                byte = byte | framework.cast(draw <= level, xp.uint8) << bit
            bits[start : start + _COUNTERS_AT_ONCE, half] = byte


def _philox(counters: Array, seed: int) -> list[Array]:
    """Philox4x32 with 7 rounds. A product may wrap in int64, which keeps all its bits."""
    x = [counters & _WORD, counters >> 32, counters * 0, counters * 0]
    for step in range(7):
        keys = (seed + step * 0x9E3779B9) & _WORD, ((seed >> 32) + step * 0xBB67AE85) & _WORD
        a, b = x[0] * 0xD2511F53, x[2] * 0xCD9E8D57
        x = [b >> 32 ^ x[1] ^ keys[0], b, a >> 32 ^ x[3] ^ keys[1], a]
        x = [word & _WORD for word in x]
    return x
