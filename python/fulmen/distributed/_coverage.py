"""A mask over the whole sequence: the work in each tile, and the mask of any part of it."""

import numpy as np
import torch
from torch import Tensor

from fulmen import masks
from fulmen._framework import framework_of
from fulmen.distributed._agreement import Fingerprint, checksum
from fulmen.distributed._tiling import Indices, Tiling
from fulmen.masks import Mask, _ranges, _rules, _tiles
from fulmen.masks._grid import Grid
from fulmen.masks._terms import Term

WHOLE_TILE = 64


class Coverage:
    """Its tables are on the host, by tile of queries and tile of keys.

    `work` is 0 where no row or head sees a score, and grows with the share of those that do.
    `full` says where all see every score.
    """

    def __init__(self, mask: Mask, tiling: Tiling, batch: int, heads: int, like: Tensor) -> None:
        self.tiling = tiling
        self._term, self._device = mask._term(), like.device
        shape = batch, heads, tiling.tokens, tiling.tokens
        grid = Grid(framework_of(like), like.new_empty(0), shape)
        union = _ranges.as_union(self._term, [])
        self._ranges: Tensor | None = None
        if union is not None and len(union) <= _ranges.MOST_RANGES:
            self._ranges = ranges = _ranges.to_key_ranges(grid, union)
            pairs = ranges.split(2, -1)
            parts: list[_rules.Rule] = [_rules.Between(grid, *x.unbind(-1)) for x in pairs]
            self._rule: _rules.Rule = _rules.Joined(grid, parts, union=True)
            some, every = self._rule.cover(tiling.size)
            self._details = ranges
        else:
            self._rule = self._term.over(grid)
            evaluated = Fingerprint(tiling.size**2, like.device)
            blocks, _ = _tiles.classify(self._rule, tiling.size, False, evaluated.add)
            self._details = evaluated.value
            some, every = blocks != _tiles.EMPTY, blocks == _tiles.FULL

        some, square = some.flatten(0, 1), (tiling.tiles, tiling.tiles)
        if len(some) == 1:
            work = some[0].to(torch.uint8) * WHOLE_TILE
        else:
            seen = some.sum(0, dtype=torch.int32)
            work = ((seen * WHOLE_TILE + len(some) - 1) // len(some)).to(torch.uint8)
        self.work: Indices = work.expand(square).numpy(force=True)
        self.full: Indices = every.flatten(0, 1).all(0).expand(square).numpy(force=True)

    def description(self) -> str:
        """What other ranks must have too."""
        arrays = [x for leaf in self._term.leaves() for x in leaf.arrays()]
        return f"{self._term!r} {checksum(self.work, self.full, self._details, *arrays)}"

    def part(self, queries: Indices, keys: Indices, heads: slice) -> Mask | None:
        """The mask between these ascending tiles, for arrays that hold just their tokens."""
        tiles = np.ix_(queries, keys)
        if self.full[tiles].all():
            return None
        band = self._band(queries, keys)
        if band is not None:
            return band

        at_queries, at_keys = (
            torch.from_numpy(self.tiling.positions(x)).to(self._device) for x in (queries, keys)
        )
        if self._ranges is None:
            tables = self.work[tiles] != 0, self.full[tiles]
            part = _Part(self._rule, at_queries, at_keys, heads.start, tables, self.tiling.size)
            return Mask(_terms=(part,))
        # The keys are in their order, so those of one range are still side by side.
        ranges = self._ranges if self._ranges.shape[1] == 1 else self._ranges[:, heads]
        ranges = ranges if ranges.shape[2] == 1 else ranges[:, :, at_queries]
        return masks.key_ranges(torch.searchsorted(at_keys, ranges.long().contiguous()))

    def _band(self, queries: Indices, keys: Indices) -> Mask | None:
        """A band, which the kernels take faster than ranges, if the part is one."""
        if not isinstance(self._term, _ranges.Window):
            return None
        left, right = self._term.distances
        if (left, right) == (None, 0) and np.array_equal(queries, keys):
            return masks.causal()
        if any(x[-1] - x[0] >= len(x) for x in (queries, keys)):
            return None
        shift = int(queries[0] - keys[0]) * self.tiling.size
        moved = None if left is None else left - shift, None if right is None else right + shift
        return masks.window(*moved, align="top_left")


class _Part(Term):
    """Some queries, keys and heads of a rule. `tables` is their Cover in tiles of `size`."""

    def __init__(
        self,
        whole: _rules.Rule,
        queries: Tensor,
        keys: Tensor,
        first_head: int,
        tables: tuple[Indices, Indices],
        size: int,
    ) -> None:
        self.whole, self.queries, self.keys, self.first_head = whole, queries, keys, first_head
        self.tables, self.size = tables, size

    def over(self, grid: Grid) -> _rules.Rule:
        return _PartRule(grid, self)


class _PartRule(_rules.Rule):
    def __init__(self, grid: Grid, part: _Part) -> None:
        super().__init__(grid, part.whole.batch, part.whole.heads)
        self._part = part

    def shows(self, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        part = self._part
        seen: Tensor = part.whole.shows(b, h + part.first_head, part.queries[i], part.keys[j])
        return seen

    def cover(self, size: int) -> _rules.Cover:
        grid, steps = self.grid, (self._part.size, self._part.size)
        some, every = (
            _rules.Lookup(grid, torch.from_numpy(x).to(grid.like.device)[None, None], steps)
            for x in self._part.tables
        )
        return some.cover(size)[0], every.cover(size)[1]
