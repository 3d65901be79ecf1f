"""The parts of a mask that leave each query one range of keys, and how such ranges combine.

Nothing here reads a value back from a device. Whether a union is one range or two follows from
what the terms are, and from lengths that are on the host.
"""

import numpy as np

from fulmen._integers import Integers
from fulmen._types import INT32_MAX, Array
from fulmen.masks import _rules
from fulmen.masks._grid import Grid
from fulmen.masks._terms import NO_SIZES, All, AnyOf, Sizes, Term, sizes_of, with_four_axes

Bounds = tuple[Array, Array]
"""begin and end, which broadcast to (batch, heads, queries)."""

MOST_RANGES = 2


class Range(Term):
    def bounds(self, grid: Grid) -> Bounds:
        raise NotImplementedError

    def limits(self, side: int) -> list["Range"]:
        """The ranges whose tightest begin (side 0) or end (side 1) is this one's, unless it is
        empty. None of them, if it reaches the first or the last key."""
        return [self]

    def holds_diagonal(self) -> bool:
        """Whether it is either empty or has the query's own bottom-right position."""
        return False

    def has_limit_of(self, other: "Range", side: int) -> bool:
        return self is other

    def over(self, grid: Grid) -> _rules.Rule:
        return _rules.Between(grid, *self.bounds(grid))


class Window(Range):
    def __init__(self, left: int | None, right: int | None, from_end: bool) -> None:
        self.distances = (left, right)
        self.from_end = from_end

    def __repr__(self) -> str:
        left, right = self.distances
        align = "" if self.from_end else "align='top_left'"
        if (left, right) == (None, 0):
            return f"causal({align})"
        return f"window({left}, {right}{', ' if align else ''}{align})"

    def bounds(self, grid: Grid) -> Bounds:
        left, right = self.distances
        at = grid.positions(self.from_end)
        begin = 0 * at if left is None else at - grid.addable(left)
        return begin, 0 * at + INT32_MAX if right is None else at + grid.addable(right + 1)

    def limits(self, side: int) -> list[Range]:
        return [] if self.distances[side] is None else [self]

    def holds_diagonal(self) -> bool:
        return self.from_end and all(x is None or x >= 0 for x in self.distances)

    def has_limit_of(self, other: Range, side: int) -> bool:
        return (
            isinstance(other, Window)
            and self.from_end == other.from_end
            and self.distances[side] == other.distances[side]
        )

    def reach(self) -> int:
        return max(abs(x or 0) for x in self.distances)


class Chunk(Range):
    def __init__(self, size: int, from_end: bool) -> None:
        self.size = size
        self.from_end = from_end

    def __repr__(self) -> str:
        return f"chunk({self.size}" + (")" if self.from_end else ", align='top_left')")

    def bounds(self, grid: Grid) -> Bounds:
        begin = grid.positions(self.from_end) // self.size * self.size
        return begin, begin + self.size

    def holds_diagonal(self) -> bool:
        return self.from_end

    def reach(self) -> int:
        return self.size


class GlobalTokens(Range):
    def __init__(self, count: int) -> None:
        self.count = count

    def __repr__(self) -> str:
        return f"global_tokens({self.count})"

    def bounds(self, grid: Grid) -> Bounds:
        at = grid.positions(from_end=True)
        return 0 * at, grid.xp.where((at >= 0) & (at < self.count), INT32_MAX, self.count)

    def limits(self, side: int) -> list[Range]:
        return [self] if side else []

    def reach(self) -> int:
        return self.count


class Lengths(Range):
    def __init__(self, lengths: Integers) -> None:
        self.lengths = lengths

    def _beside(self, grid: Grid) -> Array:
        # Sums of lengths need 64 bits.
        return self.lengths.beside(grid.framework, grid.like).clip(0, None) + grid.arange(1)

    def arrays(self) -> list[Array]:
        return [self.lengths.values]

    def _longest(self) -> int:
        return int(self.lengths.read().max(initial=0))


class Documents(Lengths):
    def __repr__(self) -> str:
        return f"documents(<{list(self.lengths.shape)}>)"

    def bounds(self, grid: Grid) -> Bounds:
        return self.fronts(grid, None)

    def fronts(self, grid: Grid, most: Array | None) -> Bounds:
        """Each query's document, or its first `most` keys."""
        grid.refuse_packed("documents")
        host = self.lengths.on_host()
        if host is not None and (total := host.sum(-1).max(initial=0)) > grid.keys:
            raise ValueError(
                f"attention: the mask's documents add up to {total} tokens, but k has {grid.keys}."
            )
        lengths = self._beside(grid)
        if lengths.ndim == 1:
            lengths = lengths[None]
        grid.check_rows("documents", lengths.shape[0])
        at, count = grid.positions(from_end=True)[0], lengths.shape[1]
        if count == 0:
            return 0 * at[None], 0 * at[None]

        framework, ends = grid.framework, lengths.cumsum(1)
        document = framework.count_at_most(ends, at[0]).clip(0, count - 1)
        begin, end = framework.take(ends - lengths, document), framework.take(ends, document)
        inside = (begin <= at) & (at < end)
        if most is not None:
            end = begin + framework.take(grid.xp.minimum(lengths, most), document)
        return (begin * inside)[:, None], (end * inside)[:, None]

    def holds_diagonal(self) -> bool:
        return True

    def has_limit_of(self, other: Range, side: int) -> bool:
        if self is other or not isinstance(other, Documents):
            return self is other
        mine, theirs = self.lengths.on_host(), other.lengths.on_host()
        return mine is not None and theirs is not None and np.array_equal(mine, theirs)

    def sizes(self) -> Sizes:
        total = int(self.lengths.read().clip(0, None).sum(-1).max(initial=0))
        return self.lengths.shape[0] if len(self.lengths.shape) == 2 else 0, 0, 0, total


class Prefix(Lengths):
    def __init__(self, lengths: Integers, documents: Documents | None) -> None:
        super().__init__(lengths)
        self.documents = documents

    def __repr__(self) -> str:
        shape = self.lengths.shape
        lengths = f"<{list(shape)}>" if shape else self.lengths.on_host()
        within = "" if self.documents is None else f", documents={self.documents!r}"
        return f"prefix({'<[]>' if lengths is None else lengths}{within})"

    def bounds(self, grid: Grid) -> Bounds:
        lengths = self._beside(grid)
        if self.documents is not None:
            return self.documents.fronts(grid, lengths)
        if lengths.shape[0] != 1:
            grid.refuse_packed("prefix, with a length for each row,")
        grid.check_rows("prefix lengths", lengths.shape[0])
        return 0 * lengths[:, None, None], lengths[:, None, None]

    def limits(self, side: int) -> list[Range]:
        return [self] if side else [] if self.documents is None else [self.documents]

    def sizes(self) -> Sizes:
        if self.documents is not None:
            return self.documents.sizes()
        return (self.lengths.shape[0], 0, 0, 0) if self.lengths.shape else NO_SIZES

    def reach(self) -> int:
        return self._longest()


class Padding(Lengths):
    def __init__(self, lengths: Integers, side: str) -> None:
        super().__init__(lengths)
        self.side = side

    def __repr__(self) -> str:
        return f"padding(<{list(self.lengths.shape)}>, side={self.side!r})"

    def bounds(self, grid: Grid) -> Bounds:
        grid.refuse_packed("padding")
        host, keys = self.lengths.on_host(), grid.keys
        if host is not None and (longest := host.max(initial=0)) > keys:
            raise ValueError(
                f"attention: the mask's padding has a length of {longest}, but k has {keys} tokens."
            )
        lengths = self._beside(grid)[:, None, None]
        grid.check_rows("padding lengths", lengths.shape[0])
        begin = keys - lengths if self.side == "left" else 0 * lengths
        return begin, begin + lengths

    def limits(self, side: int) -> list[Range]:
        return [self] if (side == 0) == (self.side == "left") else []

    def sizes(self) -> Sizes:
        return self.lengths.shape[0], 0, 0, self._longest()


class KeyRanges(Range):
    def __init__(self, ranges: Integers, pair: int) -> None:
        self.ranges = ranges
        self.pair = pair

    def __repr__(self) -> str:
        columns = f"[..., {2 * self.pair}:{2 * self.pair + 2}]" * (self.ranges.shape[-1] > 2)
        return f"key_ranges(<{list(self.ranges.shape)}>{columns})"

    def bounds(self, grid: Grid) -> Bounds:
        ranges = self.beside(grid)
        return ranges[..., 0], ranges[..., 1]

    def beside(self, grid: Grid) -> Array:
        ranges = with_four_axes(self.ranges.beside(grid.framework, grid.like))
        if ranges.shape[1] != 1 and ranges.shape[1] != grid.heads:
            raise ValueError(
                f"attention: the mask's key_ranges are for {ranges.shape[1]} heads, but q has "
                f"{grid.heads}."
            )
        ranges = grid.of_tokens("key_ranges", ranges, of_keys=False)
        return ranges[..., 2 * self.pair : 2 * self.pair + 2]

    def arrays(self) -> list[Array]:
        return [self.ranges.values]

    def sizes(self) -> Sizes:
        return sizes_of((*with_four_axes(self.ranges.values).shape[:3], 1))

    def reach(self) -> int:
        ends = self.ranges.read()[..., 1::2]
        return int(ends[ends < INT32_MAX].max(initial=0)) // 4


class Overlap(Range):
    def __init__(self, first: Range, second: Range) -> None:
        self.first = first
        self.second = second

    def bounds(self, grid: Grid) -> Bounds:
        first, second = self.first.bounds(grid), self.second.bounds(grid)
        return grid.xp.maximum(first[0], second[0]), grid.xp.minimum(first[1], second[1])

    def limits(self, side: int) -> list[Range]:
        return self.first.limits(side) + self.second.limits(side)

    def holds_diagonal(self) -> bool:
        return self.first.holds_diagonal() and self.second.holds_diagonal()


class Hull(Range):
    """The union of two ranges that leave no gap. `shared` says which of their limits agree."""

    def __init__(self, first: Range, second: Range, shared: list[bool]) -> None:
        self.first = first
        self.second = second
        self.shared = shared

    def bounds(self, grid: Grid) -> Bounds:
        xp, begins, ends = grid.xp, [], []
        for part in self.first, self.second:
            begin, end = part.bounds(grid)
            begins.append(xp.where(begin < end, begin, INT32_MAX))
            ends.append(xp.where(begin < end, end, 0))
        return xp.minimum(*begins), xp.maximum(*ends)

    def limits(self, side: int) -> list[Range]:
        return self.first.limits(side) if self.shared[side] else [self]

    def holds_diagonal(self) -> bool:
        return self.first.holds_diagonal() and self.second.holds_diagonal()


def _share_limit(first: Range, second: Range, around: list[Range], side: int) -> bool:
    given = [limit for outer in around for limit in outer.limits(side)]
    for one, other in (first, second), (second, first):
        known = other.limits(side) + given
        for limit in one.limits(side):
            if not any(limit.has_limit_of(candidate, side) for candidate in known):
                return False
    return True


def _merge(ranges: list[Range], around: list[Range]) -> list[Range]:
    for n, second in enumerate(ranges):
        for m, first in enumerate(ranges[:n]):
            shared = [_share_limit(first, second, around, side) for side in range(2)]
            if any(shared) or (first.holds_diagonal() and second.holds_diagonal()):
                others = ranges[:m] + ranges[m + 1 : n] + ranges[n + 1 :]
                return _merge([Hull(first, second, shared), *others], around)
    return ranges


def as_union(term: Term, around: list[Range]) -> list[Range] | None:
    """A few ranges whose union is the term, at the keys that all of `around` show, or None."""
    if isinstance(term, Range):
        return [term]
    if isinstance(term, All):
        union, rest = split(list(term.terms), around)
        return None if rest else union
    if not isinstance(term, AnyOf):
        return None
    ranges: list[Range] = []
    for part in term.terms:
        more = as_union(part, around)
        if more is None:
            return None
        ranges += more
    return _merge(ranges, around)


def split(factors: list[Term], around: list[Range]) -> tuple[list[Range], list[Term]]:
    """Write an intersection as a union of at most MOST_RANGES, and the factors that do not fit.

    No ranges stand for no limit.
    """
    within = around + [factor for factor in factors if isinstance(factor, Range)]
    union: list[Range] = []
    rest: list[Term] = []
    for factor in factors:
        ranges = as_union(factor, within)
        if ranges is not None and union:
            ranges = _merge([Overlap(x, y) for x in union for y in ranges], around)
        if ranges is None or len(ranges) > MOST_RANGES:
            rest.append(factor)
        else:
            union = ranges
    return union, rest


def to_key_ranges(grid: Grid, union: list[Range]) -> Array:
    """The C ABI's form."""
    if len(union) == 1 and isinstance(union[0], KeyRanges):
        return union[0].beside(grid)
    bounds = [bound for part in union for bound in part.bounds(grid)]
    zeros = 0 * grid.arange(1)
    for bound in bounds:
        zeros = zeros * bound
    return grid.framework.to_int32(grid.xp.stack([bound + zeros for bound in bounds], -1))
