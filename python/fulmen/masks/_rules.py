"""Masks laid over a grid. Each can say which scores it shows, and bound that for whole tiles."""

from collections.abc import Callable
from typing import Any

from fulmen._types import Array
from fulmen.masks._grid import Grid

Cover = tuple[Array, Array]
"""For each tile, broadcast to (batch, heads, rows, columns): whether it may show a score, and
whether it surely shows all."""


class Rule:
    """`batch` and `heads` are 1 where the rule is the same for all."""

    def __init__(self, grid: Grid, batch: int = 1, heads: int = 1) -> None:
        self.grid = grid
        self.batch = batch
        self.heads = heads if heads == 1 else grid.heads

    def shows(self, b: Array, h: Array, i: Array, j: Array) -> Array:
        """For indices of one rank that broadcast together."""
        raise NotImplementedError

    def cover(self, size: int) -> Cover:
        undecided = (self.grid.arange(1) == 0)[None, None, None]
        return undecided, ~undecided

    def whole(self) -> Array:
        """Every score, with four axes."""
        arange, grid = self.grid.arange, self.grid
        seen = self.shows(
            arange(self.batch)[:, None, None, None],
            arange(self.heads)[None, :, None, None],
            arange(grid.queries)[None, None, :, None],
            arange(grid.keys)[None, None, None, :],
        )
        return grid.xp.broadcast_to(seen, (1, 1, 1, 1)) if seen.ndim == 0 else seen


def _pick(array: Array, *indices: Array) -> Array:
    return array[tuple(0 if array.shape[n] == 1 else index for n, index in enumerate(indices))]


def _tiles(grid: Grid, tokens: int, size: int) -> tuple[Array, Array]:
    """The first and last token of each."""
    first = grid.arange(-(-tokens // size)) * size
    return first, (first + (size - 1)).clip(None, tokens - 1)


def _by_tile(grid: Grid, array: Array, tokens: int, size: int, step: int = 1) -> Array:
    """Split the last axis, an entry for every `step` tokens, into tiles and what each touches."""
    if array.shape[-1] == 1:
        return array[..., None]
    first, last = _tiles(grid, tokens, size)
    entries = first[:, None] // step + grid.arange((size + step - 2) // step + 1)
    return array[..., grid.xp.minimum(entries, last[:, None] // step)]


def _extremes(grid: Grid, array: Array, tokens: int, size: int) -> tuple[Array, Array]:
    parts = _by_tile(grid, array, tokens, size)
    return grid.xp.amin(parts, -1), grid.xp.amax(parts, -1)


def _cover_of_ranges(
    grid: Grid, begin: Array, end: Array, tokens: int, others: int, size: int
) -> Cover:
    """For a range of `others` for each of the `tokens`, which make the rows."""
    first, last = _tiles(grid, others, size)
    empty = begin >= end
    least_begin, most_begin = _extremes(grid, grid.xp.where(empty, others, begin), tokens, size)
    least_end, most_end = _extremes(grid, grid.xp.where(empty, 0, end), tokens, size)
    some = (least_begin[..., None] <= last) & (first < most_end[..., None])
    return some, (most_begin[..., None] <= first) & (last < least_end[..., None])


class Between(Rule):
    """Query i sees the keys from begin[b, h, i] to end[b, h, i]."""

    def __init__(self, grid: Grid, begin: Array, end: Array) -> None:
        super().__init__(grid, *(begin < end).shape[:2])
        self.begin = begin
        self.end = end

    def shows(self, b: Array, h: Array, i: Array, j: Array) -> Array:
        return (_pick(self.begin, b, h, i) <= j) & (j < _pick(self.end, b, h, i))

    def cover(self, size: int) -> Cover:
        grid = self.grid
        return _cover_of_ranges(grid, self.begin, self.end, grid.queries, grid.keys, size)


class HiddenFrom(Rule):
    """Key j is hidden from the queries in ranges[b, h, j], whose heads are grouped."""

    def __init__(self, grid: Grid, ranges: Array) -> None:
        super().__init__(grid, *ranges.shape[:2])
        if ranges.shape[1] != self.heads:
            ranges = ranges[:, grid.arange(self.heads) // (self.heads // ranges.shape[1])]
        self.begin, self.end = ranges[..., 0], ranges[..., 1]

    def shows(self, b: Array, h: Array, i: Array, j: Array) -> Array:
        return (i < _pick(self.begin, b, h, j)) | (_pick(self.end, b, h, j) <= i)

    def cover(self, size: int) -> Cover:
        grid = self.grid
        some, every = _cover_of_ranges(grid, self.begin, self.end, grid.keys, grid.queries, size)
        return ~every.swapaxes(2, 3), ~some.swapaxes(2, 3)


class Lookup(Rule):
    """A boolean for each block of `steps` scores."""

    def __init__(self, grid: Grid, table: Array, steps: tuple[int, int] = (1, 1)) -> None:
        super().__init__(grid, *table.shape[:2])
        self.table = table
        self.steps = steps

    def shows(self, b: Array, h: Array, i: Array, j: Array) -> Array:
        return _pick(self.table, b, h, i // self.steps[0], j // self.steps[1])

    def whole(self) -> Array:
        return self.table if self.steps == (1, 1) else super().whole()

    def cover(self, size: int) -> Cover:
        grid = self.grid
        some = every = self.table
        for tokens, step in (grid.keys, self.steps[1]), (grid.queries, self.steps[0]):
            some = _by_tile(grid, some, tokens, size, step).any(-1).swapaxes(2, 3)
            every = _by_tile(grid, every, tokens, size, step).all(-1).swapaxes(2, 3)
        return some, every


class Descendants(Rule):
    """Query i sees key j if enter[j] <= place[i] < leave[j], in the order of a depth-first walk."""

    def __init__(self, grid: Grid, place: Array, enter: Array, leave: Array) -> None:
        super().__init__(grid, place.shape[0])
        self.place, self.enter, self.leave = place, enter, leave

    def shows(self, b: Array, h: Array, i: Array, j: Array) -> Array:
        place = _pick(self.place, b, h, i)
        return (_pick(self.enter, b, h, j) <= place) & (place < _pick(self.leave, b, h, j))

    def cover(self, size: int) -> Cover:
        grid = self.grid
        least, most = (x[..., None] for x in _extremes(grid, self.place, grid.queries, size))
        enter, leave = (
            [x[:, :, None] for x in _extremes(grid, of_keys, grid.keys, size)]
            for of_keys in (self.enter, self.leave)
        )
        return (enter[0] <= most) & (least < leave[1]), (enter[1] <= least) & (most < leave[0])


class Function(Rule):
    def __init__(self, grid: Grid, function: Callable[..., Any]) -> None:
        super().__init__(grid)
        self.function = function
        if min(grid.batch, grid.heads, grid.queries, grid.keys) > 0:
            # The shape of one score's result shows which of b and h the function uses.
            b, h = grid.arange(grid.batch)[:, None, None], grid.arange(grid.heads)[None, :, None]
            zero = grid.arange(1)[None, None]
            shape = (1, 1, 1, *self.shows(b, h, zero, zero).shape)
            self.batch = 1 if shape[-3] == 1 else grid.batch
            self.heads = 1 if shape[-2] == 1 else grid.heads

    def shows(self, b: Array, h: Array, i: Array, j: Array) -> Array:
        grid = self.grid
        seen = self.function(b if grid.slot is None else b + grid.slot.number, h, i, j)
        if isinstance(seen, bool):
            return (grid.arange(1) == (0 if seen else 1))[0]
        kind = str(seen.dtype) if hasattr(seen, "dtype") else type(seen).__name__
        if kind not in ("bool", "torch.bool"):
            raise TypeError(f"predicate: the function must return booleans, not {kind}.")
        if seen.ndim != 0 and seen.ndim != i.ndim:
            raise ValueError(
                f"predicate: the function must work element by element, but made {seen.ndim} axes "
                f"of indices that have {i.ndim}."
            )
        return grid.framework.place(seen, grid.like, {})


class Joined(Rule):
    def __init__(self, grid: Grid, rules: list[Rule], union: bool) -> None:
        super().__init__(grid)
        self.rules = rules
        self.union = union
        for rule in rules:
            self.batch = rule.batch if self.batch == 1 else self.batch
            self.heads = rule.heads if self.heads == 1 else self.heads

    def _join(self, parts: list[Array]) -> Array:
        seen = parts[0]
        for part in parts[1:]:
            seen = seen | part if self.union else seen & part
        return seen

    def shows(self, b: Array, h: Array, i: Array, j: Array) -> Array:
        return self._join([rule.shows(b, h, i, j) for rule in self.rules])

    def whole(self) -> Array:
        return self._join([rule.whole() for rule in self.rules])

    def cover(self, size: int) -> Cover:
        covers = [rule.cover(size) for rule in self.rules]
        return self._join([cover[0] for cover in covers]), self._join([x[1] for x in covers])
