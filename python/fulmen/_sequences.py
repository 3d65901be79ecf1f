"""Sequences packed along one token axis."""

import numpy as np

from fulmen._framework import Framework, is_compiling, is_tensor
from fulmen._integers import Integers, IntegersLike, beside, hold
from fulmen._numbers import to_integer
from fulmen._status import check_word
from fulmen._types import Array


class Sequences:
    """Where each sequence lies on the token axis of packed q, k and v.

    Sequence n starts at token `offsets[n]`. It has `lengths[n]` tokens, or all those up to
    `offsets[n + 1]` where no lengths are given. Tokens in no sequence are never read; their outputs
    and gradients are 0. With a `Cache`, only q is packed.

    Lists and NumPy arrays are copied. Tensors must be on q's device and are read at every call, so
    a captured CUDA graph follows changes made to them in place.

    Args:
        q_offsets: One more non-decreasing integer than there are sequences.
        k_offsets: The same for k and v. If None, they are laid out like q, and `k_lengths` defaults
            to `q_lengths`.
        q_lengths: The tokens of q that each sequence uses.
        k_lengths: The tokens of k and v that each sequence uses.
        max_q_length, max_k_length: No sequence is longer. They size the attention weights, which
            need them if offsets or lengths are tensors.
        status: A tensor of one int32 on q's device. Bad offsets and lengths raise ValueError where
            the host can read them. On a GPU they are clamped into the tensors instead, and
            `BAD_QUERIES` or `BAD_KEYS` is ORed into this word: see `check_status`.
    """

    BAD_QUERIES = 1
    BAD_KEYS = 2

    __slots__ = (
        "_has_keys",
        "_is_fixed",
        "_k_lengths",
        "_k_offsets",
        "_longest",
        "_q_lengths",
        "_q_offsets",
        "_reach",
        "_status",
    )

    def __init__(
        self,
        q_offsets: IntegersLike,
        k_offsets: IntegersLike | None = None,
        *,
        q_lengths: IntegersLike | None = None,
        k_lengths: IntegersLike | None = None,
        max_q_length: int | None = None,
        max_k_length: int | None = None,
        status: Array | None = None,
    ) -> None:
        self._q_offsets = _hold("q_offsets", q_offsets)
        self._q_lengths = None if q_lengths is None else _hold("q_lengths", q_lengths)
        self._k_offsets = self._q_offsets if k_offsets is None else _hold("k_offsets", k_offsets)
        if k_lengths is not None:
            self._k_lengths = _hold("k_lengths", k_lengths)
        else:
            self._k_lengths = self._q_lengths if k_offsets is None else None
        self._has_keys = not (k_offsets is None and k_lengths is None and max_k_length is None)
        self._status = status

        count = self._q_offsets.shape[0] - 1
        if count < 0:
            raise ValueError("Sequences: q_offsets is empty; it needs one entry more than batch.")
        _check_count("k_offsets", self._k_offsets, count + 1, count)
        _check_count("q_lengths", self._q_lengths, count, count)
        _check_count("k_lengths", self._k_lengths, count, count)
        if status is not None:
            check_word("Sequences", status)
        if max_k_length is None and k_offsets is None and k_lengths is None:
            max_k_length = max_q_length
        q_reach, q_longest = _check_values("q", self._q_offsets, self._q_lengths)
        k_reach, k_longest = _check_values("k", self._k_offsets, self._k_lengths)
        self._reach = q_reach, k_reach
        self._longest = _bound("q", max_q_length, q_longest), _bound("k", max_k_length, k_longest)
        held = self._q_offsets, self._k_offsets, self._q_lengths, self._k_lengths
        self._is_fixed = not any(is_tensor(values) for values in held)

    def __repr__(self) -> str:
        return f"<Sequences: {self._q_offsets.shape[0] - 1} packed>"

    def _resolve(self, framework: Framework, q: Array, k: Array) -> tuple[Array | None, ...]:
        """Return q_offsets, k_offsets, q_lengths and k_lengths as int32 beside q."""
        _check_reach("q", self._reach[0], q)
        _check_reach("k", self._reach[1], k)
        return (
            beside(self._q_offsets, framework, q),
            beside(self._k_offsets, framework, q),
            beside(self._q_lengths, framework, q),
            beside(self._k_lengths, framework, q),
        )

    def _is_on_host(self) -> bool:
        held = self._q_offsets, self._k_offsets, self._q_lengths, self._k_lengths
        return self._is_fixed and all(x is None or x.on_host() is not None for x in held)

    def _queries_of(self, q: Array) -> dict[str, Array]:
        """Return what is held of q_offsets and q_lengths, for a call with a cache."""
        if self._has_keys:
            raise ValueError(
                "attention: with a cache, Sequences describes only q. Leave out k_offsets, "
                "k_lengths and max_k_length."
            )
        _check_reach("q", self._reach[0], q)
        if self._q_lengths is None:
            return {"q_offsets": self._q_offsets}
        return {"q_offsets": self._q_offsets, "q_lengths": self._q_lengths}


def _check_reach(name: str, reach: int, array: Array) -> None:
    if not is_compiling() and reach and reach > array.shape[1]:
        raise ValueError(
            f"attention: {name}_offsets end at {reach}, but {name} has only {array.shape[1]} "
            "tokens."
        )


def _hold(name: str, values: IntegersLike) -> Array:
    return hold(f"Sequences: {name}", values)


def _check_count(name: str, held: Array | None, expected: int, sequences: int) -> None:
    if held is not None and held.shape[0] != expected:
        raise ValueError(
            f"Sequences: {name} has {held.shape[0]} entries, but needs {expected} for the "
            f"{sequences} sequences of q_offsets."
        )


def _bound(side: str, given: int | None, longest: int | None) -> int | None:
    if given is None:
        return longest
    given = to_integer(f"Sequences: max_{side}_length", given)
    if given < (longest or 0):
        raise ValueError(
            f"Sequences: max_{side}_length is {given}, but must be at least {longest or 0}."
        )
    return given


def _check_values(
    side: str, held_offsets: Array, held_lengths: Array | None
) -> tuple[int, int | None]:
    """Check what came from lists and arrays.

    Return the last offset and the greatest length, or 0 and None where they are not known.
    """
    offsets = held_offsets.on_host() if isinstance(held_offsets, Integers) else None
    if offsets is None:
        return 0, None
    steps = np.diff(offsets.astype(np.int64), prepend=0)
    if (steps < 0).any():
        n = int(np.argmax(steps < 0))
        raise ValueError(
            f"Sequences: {side}_offsets must start at 0 or above and never decrease, but "
            f"{side}_offsets[{n}] is {offsets[n]}" + (f", after {offsets[n - 1]}." if n else ".")
        )
    lengths = held_lengths.on_host() if isinstance(held_lengths, Integers) else None
    if lengths is not None and (bad := (lengths < 0) | (lengths > steps[1:])).any():
        n = int(np.argmax(bad))
        raise ValueError(
            f"Sequences: {side}_lengths[{n}] is {lengths[n]}, but {side}_offsets leave room for "
            f"0 to {steps[n + 1]} tokens."
        )
    used = steps[1:] if held_lengths is None else lengths
    return int(offsets[-1]), None if used is None else int(used.max(initial=0))
