"""Dropout: its seed or its given pattern, and the pattern that a seed stands for."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from fulmen import _core
from fulmen._arrays import checked, with_axes
from fulmen._framework import Framework, framework_of, is_jax_array, is_tensor
from fulmen._numbers import is_integer, to_float, to_integer
from fulmen._terms import OVER_SCORES
from fulmen._types import INT32_MAX, Array, Fields


@dataclass(frozen=True, eq=False)
class Dropout:
    """Sets weights to 0 with probability `p`, and divides the others by 1 - p.

    At most one of `seed`, `keep` and `keep_bits` is given. With none, a seed is drawn.

    Args:
        seed: An integer, or an int64 array on q's device that holds a seed and an offset.
            With JAX arrays it may be a key of `jax.random`, and there is no generator to draw from.
        offset: Picks one of an integer seed's 2**64 patterns.
        keep: Booleans that broadcast to (batch, heads, queries, keys), true where a weight is kept.
        keep_bits: The same as uint8, eight keys to a byte and the least significant bit first.
    """

    p: float
    _: KW_ONLY
    seed: Any = None
    offset: int = 0
    keep: Array | None = None
    keep_bits: Array | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class DropoutPart(Dropout):
    """Draws the pattern of a larger problem. fulmen.h describes the fields."""

    first_query: int = 0
    first_key: int = 0
    heads_before: int = 0
    heads_after: int = 0


def add_dropout(framework: Framework, fields: Fields, dropout: Any) -> bool:
    """Return whether a seed has yet to be drawn."""
    if not isinstance(dropout, Dropout):
        dropout = Dropout(dropout)
    p, q = _probability(dropout), fields["q"]
    fields["dropout"] = p
    if isinstance(dropout, DropoutPart):
        for name in "first_query", "first_key", "heads_before", "heads_after":
            fields[f"dropout_{name}"] = getattr(dropout, name)
    if dropout.keep is not None:
        keep = checked(framework, "Dropout's keep", dropout.keep, q, ("bool",))
        fields["dropout_mask"] = with_axes("Dropout's keep", keep, OVER_SCORES)
    elif dropout.keep_bits is not None:
        fields["dropout_mask"] = _bits(framework, fields, dropout.keep_bits)
    elif dropout.seed is None:
        return p != 0
    elif is_integer(dropout.seed) or not hasattr(dropout.seed, "shape"):
        seed, offset = _signed("seed", dropout.seed), _signed("offset", dropout.offset)
        if p != 0:
            fields["seed"], fields["seed_offset"] = seed, offset
    else:
        seed = _seed_array(framework, dropout.seed, q)
        if p != 0:
            fields["dropout_seed"] = seed
    return False


def _seed_array(framework: Framework, seed: Array, q: Array) -> Array:
    if not is_jax_array(q):
        return checked(framework, "Dropout's seed", seed, q, ("int64",))
    from fulmen._jax.arrays import seed_words

    framework.check("attention: Dropout's seed", seed, q)
    return seed_words("attention: Dropout's seed", seed)


def _probability(dropout: Dropout) -> float:
    """Also checks that the pattern has one source."""
    p = to_float("attention: dropout", dropout.p)
    if not 0 <= p <= 1:
        raise ValueError(f"attention: dropout is {p}, but must be from 0 to 1.")
    if sum([x is not None for x in (dropout.seed, dropout.keep, dropout.keep_bits)]) > 1:
        raise ValueError("Dropout: give only one of seed, keep and keep_bits.")
    if not is_integer(dropout.seed) and to_integer("Dropout: offset", dropout.offset) != 0:
        raise ValueError(f"Dropout: offset is {dropout.offset}, but needs an integer seed.")
    return p


def _signed(name: str, value: Any) -> int:
    number = to_integer(f"Dropout: {name}", value)
    if not -(2**63) <= number < 2**64:
        raise ValueError(f"Dropout: {name} is {number}, which does not fit 64 bits.")
    return number - 2**64 if number >= 2**63 else number


def _bits(framework: Framework, fields: Fields, given: Any) -> Array:
    name, keys = "Dropout's keep_bits", fields["k"].shape[1]
    bits = checked(framework, name, given, fields["q"], ("uint8",))
    bits = with_axes(name, bits, (*OVER_SCORES[:3], "keys / 8"), least=1)
    if "q_offsets" not in fields and bits.shape[3] != (keys + 7) // 8:
        raise ValueError(
            f"attention: {name} is {list(given.shape)}, but {keys} keys take {(keys + 7) // 8} "
            "bytes in each row."
        )
    return framework.contiguous(bits)


def dropout_pattern(
    dropout: Dropout, shape: Sequence[int], *, first_query: int = 0, first_key: int = 0
) -> Array:
    """Return which weights `dropout` keeps, on every back end. It is worked out on the host.

    Args:
        dropout: With a seed.
        shape: (batch, heads, queries, keys). The heads must be those of the call. Packed sequences
            take the place of the batch.
        first_query, first_key: Where in each sequence the result starts.

    Returns:
        Booleans of that shape: a tensor on the seed's device if the seed is a tensor, and
        otherwise a NumPy array.
    """
    if not isinstance(dropout, Dropout):
        raise TypeError(
            f"dropout_pattern: dropout must be a Dropout, not {type(dropout).__name__}."
        )
    p, seed = _probability(dropout), dropout.seed
    if seed is None:
        raise ValueError("dropout_pattern: dropout has no seed.")
    if is_integer(seed) or not hasattr(seed, "shape"):
        words = [_signed("seed", seed), _signed("offset", dropout.offset)]
    elif is_jax_array(seed):
        words = np.array(_seed_array(framework_of(seed), seed, seed)).view(np.int64).tolist()
    else:
        host = framework_of(seed, "dropout_pattern: the seed").to_host(seed)
        if host.dtype != np.int64 or host.shape != (2,):
            raise ValueError(
                f"dropout_pattern: the seed is {host.dtype} {list(host.shape)}, not two int64."
            )
        words = host.tolist()
    sizes = [to_integer("dropout_pattern: an extent", n) for n in shape]
    first = [to_integer("dropout_pattern: a position", n) for n in (first_query, first_key)]
    if len(sizes) != 4 or not all(0 <= n <= INT32_MAX for n in sizes + first):
        raise ValueError(
            f"dropout_pattern: shape is {sizes} and the first query and key are {first}, but they "
            f"must be [batch, heads, queries, keys] and two positions, all from 0 to {INT32_MAX}."
        )

    kept = np.empty((sizes[0] * sizes[1], *sizes[2:]), np.uint8)
    for head, rectangle in enumerate(kept):
        _core.dropout_pattern(rectangle, p, words[0], words[1], head, first[0], first[1])
    pattern = kept.view(np.bool_).reshape(sizes)
    return framework_of(seed).xp.from_numpy(pattern).to(seed.device) if is_tensor(seed) else pattern
