"""How a caller describes a KV cache, and the rotary embedding of what goes into it."""

from typing import Any, Literal

from fulmen._integers import IntegersLike, hold
from fulmen._numbers import is_integer, to_integer
from fulmen._status import check_word
from fulmen._types import COUNTINGS, INT32_MAX, Array


class Cache:
    """Makes k and v a cache, (pages, page_size, kv_heads, dim), and says where the sequences lie.

    Slot s of sequence n is token `s % page_size` of page `pages[n, s // page_size]`. Without
    `pages`, sequence n has just page n, so the cache is (batch, capacity, kv_heads, dim). Slots
    that no sequence uses may hold anything. One Cache serves every layer of a step.

    Lists and NumPy arrays are copied. Tensors must be on q's device and are read at every call, so
    a captured CUDA graph follows changes made to them in place. No call changes them.

    Args:
        lengths: How many slots each sequence uses, or one number for all.
        pages: (sequences, columns). Sequences may share pages, and unused columns may hold
            anything. (sequences,) names each one's only page: a batch index. With `page_offsets`
            it is the pages of all sequences, end to end.
        page_offsets: (sequences + 1,): where each one's entries of `pages` start.
        starts: Each sequence's first slot. Those before it are padding, which `lengths` includes.
        new_offsets: (sequences + 1,): where each one's tokens start in packed `new_k` and `new_v`.
            With packed queries, the default is their offsets.
        counts: What `lengths` counts. "old": the slots before `new_k`, which follows them. "all":
            those with `new_k`, which is the last. "last_page": as "all", but only in the last page.
        status: A tensor of one int32 on q's device. Bad values raise ValueError where the host can
            read them. On a GPU they are clamped instead, and noted here for `check_status`.
    """

    __slots__ = ("_checked", "_counting", "_held", "_length", "_status")

    def __init__(
        self,
        lengths: int | IntegersLike,
        pages: IntegersLike | None = None,
        *,
        page_offsets: IntegersLike | None = None,
        starts: IntegersLike | None = None,
        new_offsets: IntegersLike | None = None,
        counts: Literal["old", "all", "last_page"] = "old",
        status: Array | None = None,
    ) -> None:
        if counts not in COUNTINGS:
            raise ValueError(f"Cache: counts must be one of {list(COUNTINGS)}, not {counts!r}.")
        if counts == "last_page" and page_offsets is None:
            raise ValueError("Cache: counts is 'last_page', which needs page_offsets.")
        if page_offsets is not None and pages is None:
            raise ValueError("Cache: page_offsets point into pages, but pages is None.")
        if status is not None:
            check_word("Cache", status)
        self._counting = COUNTINGS.index(counts)
        self._status = status
        self._checked: Any = None  # The last call whose values were checked on the host.

        # By their names in the C ABI.
        self._held: dict[str, Array] = {}
        self._length: int | None = None
        if is_integer(lengths):
            self._length = to_integer("Cache: lengths", lengths)
            if not 0 <= self._length <= INT32_MAX:
                raise ValueError(f"Cache: lengths is {lengths}, not from 0 to {INT32_MAX}.")
        else:
            self._held["cache_lengths"] = hold("Cache: lengths", lengths)
        if pages is not None:
            axes = (1, 2) if page_offsets is None else (1,)
            self._held["page_table"] = hold("Cache: pages", pages, axes)
        if page_offsets is not None:
            self._held["page_offsets"] = hold("Cache: page_offsets", page_offsets)
        if starts is not None:
            self._held["cache_starts"] = hold("Cache: starts", starts)
        if new_offsets is not None:
            self._held["new_offsets"] = hold("Cache: new_offsets", new_offsets)

    def __repr__(self) -> str:
        return f"<Cache: {'paged' if 'page_table' in self._held else 'contiguous'}>"


class Rotary:
    """Rotates q and `new_k` in a call with a cache, which then holds rotated keys.

    A pair of columns (a, b) becomes (a cos - b sin, a sin + b cos). Token t of either is at its
    sequence's first position plus t.

    Args:
        cos, sin: (positions, pairs), of one floating-point type. 2 * pairs columns are rotated.
        interleaved: Pair r is columns 2r and 2r + 1, as in GPT-J, not r and pairs + r, as in Llama.
        column: The first that is rotated. If q is a pair of parts, the second's follow the first's.
        positions: Each sequence's first position. The default is the slot after its old keys.
        same_position: Every query is at the first position.
    """

    __slots__ = ("_column", "_cos", "_interleaved", "_positions", "_same_position", "_sin")

    def __init__(
        self,
        cos: Array,
        sin: Array,
        *,
        interleaved: bool = False,
        column: int = 0,
        positions: IntegersLike | None = None,
        same_position: bool = False,
    ) -> None:
        self._cos = cos
        self._sin = sin
        self._interleaved = interleaved
        self._column = to_integer("Rotary: column", column)
        self._positions = None if positions is None else hold("Rotary: positions", positions)
        self._same_position = same_position

    def __repr__(self) -> str:
        return f"<Rotary: {'interleaved' if self._interleaved else 'by halves'}>"
