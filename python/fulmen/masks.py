"""Which keys each query sees. Masks combine with `&`, and take memory linear in the length.

A mask is an immutable value: it copies the lengths and ranges that it is made from. Make it once
and pass it to every layer, and what the kernels need is built once.
"""

import operator
from collections.abc import Hashable
from typing import Any, Literal, NoReturn

from fulmen import _ranges
from fulmen._framework import Framework
from fulmen._integers import Integers, IntegersLike
from fulmen._types import BOTTOM_RIGHT, TOP_LEFT, UNBOUNDED, Array, Band

__all__ = ["Mask", "causal", "documents", "key_ranges", "padding", "window"]

_Align = Literal["bottom_right", "top_left"]
_Window = tuple[int | None, int | None]  # The left and right distances; None is unbounded.

_OPEN: _Window = (None, None)
_FAR = 2**40  # Further than any sequence is long, and safe to add to an int64.


class Mask:
    """Made by this module's functions, and by `&`."""

    __slots__ = ("_band", "_bottom_right", "_built", "_terms", "_top_left")
    __array_ufunc__ = None  # Makes `array & mask` reach __rand__.

    def __init__(
        self,
        *,
        _bottom_right: _Window = _OPEN,
        _top_left: _Window = _OPEN,
        _terms: tuple[_ranges.RangeTerm, ...] = (),
    ) -> None:
        self._bottom_right = _bottom_right
        self._top_left = _top_left
        self._terms = _terms
        self._band = _band_of(_bottom_right, _top_left)
        self._built: dict[Hashable, Array] = {}

    def __and__(self, other: "Mask") -> "Mask":
        other = _as_mask(other)
        return Mask(
            _bottom_right=_tighter(self._bottom_right, other._bottom_right),
            _top_left=_tighter(self._top_left, other._top_left),
            _terms=self._terms + other._terms,
        )

    __rand__ = __and__

    def __or__(self, other: object) -> NoReturn:
        raise NotImplementedError("masks: `|` is not supported; masks combine with `&` only.")

    __ror__ = __or__

    def __bool__(self) -> NoReturn:
        raise TypeError("masks: a mask is neither true nor false; combine masks with `&`.")

    def __repr__(self) -> str:
        parts = []
        for bounds, align in ((self._bottom_right, ""), (self._top_left, "align='top_left'")):
            if bounds == (None, 0):
                parts.append(f"causal({align})")
            elif bounds != _OPEN:
                parts.append(f"window({bounds[0]}, {bounds[1]}{', ' if align else ''}{align})")
        return " & ".join(parts + [repr(term) for term in self._terms]) or "window(None, None)"

    def _resolve(
        self, framework: Framework, q: Array, k: Array, q_offsets: Array | None
    ) -> tuple[Band, Array | None]:
        """Return the C ABI's band and key ranges."""
        band = self._band
        ranges = self._key_ranges(framework, q, k, q_offsets is not None) if self._terms else None
        if band is not None:
            return band, ranges

        # One side has a bound from each diagonal, and the C ABI takes only one.
        left, right = self._top_left
        if q_offsets is None:
            shift = k.shape[1] - q.shape[1]
            moved = None if left is None else left + shift, None if right is None else right - shift
            return _anchored(_tighter(self._bottom_right, moved)), ranges
        # The diagonals of packed sequences lie apart by amounts that only the device knows.
        parts = [_ranges.top_left_window(framework, q, q_offsets, left, right)]
        if ranges is not None:
            parts.append(ranges[:, 0])
        return _anchored(self._bottom_right), _ranges.intersect(framework, parts)

    def _key_ranges(self, framework: Framework, q: Array, k: Array, packed: bool) -> Array:
        if packed and not all(isinstance(term, _ranges.KeyRanges) for term in self._terms):
            raise ValueError(
                "attention: masks.documents and masks.padding describe the rows of a batch, and "
                "do not apply to packed sequences. Use the offsets and lengths of Sequences."
            )
        keys = k.shape[1]

        def build() -> Array:
            parts = [term.build(framework, q, keys) for term in self._terms]
            return _ranges.intersect(framework, parts)

        return framework.remember(self._built, (q.shape[0], q.shape[1], keys), q, build)


def _as_mask(mask: object) -> Mask:
    if isinstance(mask, Mask):
        return mask
    if hasattr(mask, "dtype"):
        raise NotImplementedError(
            "mask: boolean and other tensors are not supported as masks; describe it with "
            "fulmen.masks (causal, window, documents, padding, key_ranges)."
        )
    raise TypeError(f"mask must be made by fulmen.masks, not a {type(mask).__name__}.")


def _tighter(first: _Window, second: _Window) -> _Window:
    left, right = (
        b if a is None else a if b is None else min(a, b)
        for a, b in zip(first, second, strict=True)
    )
    return left, right


def _anchored(bounds: _Window, anchor: int = BOTTOM_RIGHT) -> Band:
    left, right = ((UNBOUNDED, 0) if bound is None else (anchor, bound) for bound in bounds)
    return (*left, *right)


def _band_of(bottom_right: _Window, top_left: _Window) -> Band | None:
    """The C ABI's band, unless one side has a bound from each diagonal."""
    band: tuple[int, ...] = ()
    for from_end, from_start in zip(bottom_right, top_left, strict=True):
        if from_start is None:
            band += (UNBOUNDED, 0) if from_end is None else (BOTTOM_RIGHT, from_end)
        elif from_end is None:
            band += (TOP_LEFT, from_start)
        else:
            return None
    return band


def _distance(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"window: {name} must be an integer or None, not {value!r}.")
    return max(-_FAR, min(value if isinstance(value, int) else operator.index(value), _FAR))


def _bad_align(function: str, align: object) -> ValueError:
    return ValueError(f"{function}: align must be 'bottom_right' or 'top_left', not {align!r}.")


def _lengths(function: str, lengths: IntegersLike) -> Integers:
    held = Integers(f"{function}: lengths", lengths)
    host = held.on_host()
    if host is not None and (least := host.min(initial=0)) < 0:
        raise ValueError(f"{function}: lengths must not be negative, but one is {least}.")
    return held


_CAUSAL = Mask(_bottom_right=(None, 0))
_CAUSAL_TOP_LEFT = Mask(_top_left=(None, 0))


def causal(*, align: _Align = "bottom_right") -> Mask:
    """Each query sees the keys up to its own position.

    With "bottom_right" the last query sits at the last key, as decoding with a cache needs. With
    "top_left" the first query sits at the first key, as in PyTorch's `is_causal`.
    """
    if align == "bottom_right":
        return _CAUSAL
    if align == "top_left":
        return _CAUSAL_TOP_LEFT
    raise _bad_align("causal", align)


def window(left: int | None, right: int | None, *, align: _Align = "bottom_right") -> Mask:
    """The query at position p sees the keys from p - left to p + right, inclusive.

    A model's "sliding window of W tokens" is `window(W - 1, 0)`. None leaves a side open. Negative
    bounds are bounds like any other: `window(None, -1)` is causal without the diagonal.
    """
    bounds = _distance("left", left), _distance("right", right)
    if bounds[0] is not None and bounds[1] is not None and bounds[0] + bounds[1] < 0:
        raise ValueError(
            f"window: left is {left} and right is {right}, which hides every key. To leave a side "
            "open, pass None, not -1."
        )
    if align == "bottom_right":
        return Mask(_bottom_right=bounds)
    if align == "top_left":
        return Mask(_top_left=bounds)
    raise _bad_align("window", align)


def documents(lengths: IntegersLike) -> Mask:
    """Tokens see only their own document. Documents follow each other from the first key.

    `lengths` is (documents,) for every row alike, or (batch, documents). Lists may be ragged; pad
    a tensor with zeros. Tokens after the last document see nothing and are not seen. If there are
    fewer queries than keys, they are the last tokens.
    """
    if isinstance(lengths, list | tuple) and lengths:
        rows = [row for row in lengths if isinstance(row, list | tuple)]
        if len(rows) == len(lengths):
            most = max(len(row) for row in rows)
            lengths = [[*row, *[0] * (most - len(row))] for row in rows]
    held = _lengths("documents", lengths)
    if len(held.shape) not in (1, 2):
        raise ValueError(
            f"documents: lengths must be [documents] or [batch, documents], not {list(held.shape)}."
        )
    return Mask(_terms=(_ranges.Documents(held),))


def padding(lengths: IntegersLike, *, side: Literal["right", "left"] = "right") -> Mask:
    """Row b has `lengths[b]` real keys. The rest, on the given side, are hidden."""
    if side not in ("right", "left"):
        raise ValueError(f"padding: side must be 'right' or 'left', not {side!r}.")
    held = _lengths("padding", lengths)
    if len(held.shape) != 1:
        raise ValueError(f"padding: lengths must be [batch], not {list(held.shape)}.")
    return Mask(_terms=(_ranges.Padding(held, side),))


def key_ranges(ranges: IntegersLike) -> Mask:
    """Each query sees the keys j with begin <= j < end.

    `ranges` holds (begin, end) pairs as (queries, 2), (batch, queries, 2) or
    (batch, 1, queries, 2), where batch and queries may be 1. A range may be empty or reach past
    the keys. With packed sequences there is one for each token of q, and j counts from the start
    of that token's sequence.
    """
    held = Integers("key_ranges: ranges", ranges)
    shape = held.shape
    if not (len(shape) in (2, 3) or (len(shape) == 4 and shape[1] == 1)) or shape[-1] != 2:
        raise ValueError(
            "key_ranges: ranges must be [queries, 2], [batch, queries, 2] or "
            f"[batch, 1, queries, 2], not {list(shape)}."
        )
    return Mask(_terms=(_ranges.KeyRanges(held),))
