"""A mask as text and as SVG."""

import itertools
import operator
import sys
from typing import Any

import numpy as np

from fulmen._framework import framework_of, is_tensor
from fulmen._types import Array
from fulmen.masks import _tiles
from fulmen.masks._grid import Grid
from fulmen.masks._rules import Cover, Rule
from fulmen.masks._terms import Predicate, Term
from fulmen.masks._tiles import EMPTY, FULL, PARTIAL, TILE

_MOST_CELLS = 32  # Along a side of the text. The SVG has four times as many.
_PIXELS = 384
_LEAST_TOKENS = 1024  # Of a mask that has no size of its own.
_MOST_TOKENS = 1 << 17
_MARKS = {EMPTY: ".", FULL: "#", PARTIAL: "+"}
_COLOURS = {FULL: "#1f5fa8", PARTIAL: "#8fb8e6"}


class Picture:
    """One head of a mask, from `Mask.picture`. It shows as text, and as an image in a notebook.

    Attributes:
        queries, keys: The size that was drawn.
        skipped: The share of the tiles of 128 x 128 scores in which every score is hidden.
    """

    def __init__(self, *, _rule: Rule) -> None:
        self.queries, self.keys = _rule.grid.queries, _rule.grid.keys
        self._rule = _rule
        self._tiles = self._classify(TILE)
        self.skipped = float((self._tiles == EMPTY).mean())

    def __repr__(self) -> str:
        size, cells = self._cells(_MOST_CELLS)
        rows = [" ".join(_MARKS[cell] for cell in row) for row in cells.tolist()]
        legend = f"a mark is {size} x {size} scores: # seen, + partly seen, . hidden"
        return "\n".join([*rows, *[legend] * (size > 1), self._caption()])

    def _repr_svg_(self) -> str:
        cells = self._cells(4 * _MOST_CELLS)[1]
        height, width = cells.shape
        zoom = _PIXELS // max(height, width)
        paths = dict.fromkeys(_COLOURS, "")
        for y, row in enumerate(cells.tolist()):
            x = 0
            for state, run in itertools.groupby(row):
                length = len(list(run))
                if state != EMPTY:
                    paths[state] += f"M{x} {y}h{length}v1h-{length}z"
                x += length
        shapes = "".join(f'<path fill="{_COLOURS[x]}" d="{path}"/>' for x, path in paths.items())
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_PIXELS + 96}" '
            f'height="{height * zoom + 24}"><g transform="scale({zoom})" '
            f'shape-rendering="crispEdges"><rect width="{width}" height="{height}" fill="#eee"/>'
            f'{shapes}</g><text y="{height * zoom + 17}" font-family="sans-serif" font-size="12" '
            f'fill="#777">{self._caption()}</text></svg>'
        )

    def _caption(self) -> str:
        return (
            f"{self.queries:,} queries x {self.keys:,} keys: {self.skipped:.0%} of the "
            f"{TILE} x {TILE} tiles are skipped"
        )

    def _classify(self, size: int) -> np.ndarray[Any, Any]:
        blocks = _tiles.classify(self._rule, size, with_bits=False)[0]
        return self._rule.grid.framework.to_host(blocks[0, 0])

    def _cells(self, most: int) -> tuple[int, np.ndarray[Any, Any]]:
        """The side of a cell, and the state of each."""
        size = -(-max(self.queries, self.keys) // most)
        if size < TILE:
            return size, self._classify(size)
        count = -(-size // TILE)
        some, every = self._tiles != EMPTY, self._tiles == FULL
        for axis in range(2):
            firsts = np.arange(0, some.shape[axis], count)
            some = np.logical_or.reduceat(some, firsts, axis)
            every = np.logical_and.reduceat(every, firsts, axis)
        return count * TILE, np.where(every, FULL, some * PARTIAL)


class _OneHead(Rule):
    def __init__(self, rule: Rule, batch: int, head: int) -> None:
        super().__init__(rule.grid)
        self._rule = rule
        self._at = batch, head

    def shows(self, b: Array, h: Array, i: Array, j: Array) -> Array:
        return self._rule.shows(b + self._at[0], h + self._at[1], i, j)

    def cover(self, size: int) -> Cover:
        some, every = (
            x[self._at[0] % x.shape[0], self._at[1] % x.shape[1]][None, None]
            for x in self._rule.cover(size)
        )
        return some, every


def draw(
    term: Term, queries: int | None, keys: int | None, batch: int, head: int, device: Any
) -> Picture:
    leaves = term.leaves()
    own = [max(sizes) for sizes in zip(*(leaf.sizes() for leaf in leaves), strict=True)]
    if keys is None:
        reach = min(max(_LEAST_TOKENS, 4 * max(leaf.reach() for leaf in leaves)), _MOST_TOKENS)
        keys = max(own[3], queries or 0) if own[3] and not own[2] else own[3]
        keys = keys or queries or own[2] or reach
    queries = (own[2] or keys) if queries is None else queries
    if min(operator.index(queries), operator.index(keys)) < 1:
        raise ValueError(f"picture: queries and keys must be positive, not {queries} and {keys}.")
    for name, index, count in ("batch", batch, own[0]), ("head", head, own[1]):
        if operator.index(index) < 0 or (count > 1 and index >= count):
            limit = f"from 0 to {count - 1}" if count > 1 else "at least 0"
            raise ValueError(f"picture: {name} is {index}, but must be {limit}.")

    like: Array = np.empty(0)
    tensors = [array for leaf in leaves for array in leaf.arrays() if is_tensor(array)]
    has_predicate = any(isinstance(leaf, Predicate) for leaf in leaves)
    if device is not None or tensors or (has_predicate and "torch" in sys.modules):
        import torch

        elsewhere = [tensor.device for tensor in tensors if not tensor.is_cpu]
        like = torch.empty(0, device=(elsewhere or ["cpu"])[0] if device is None else device)
    shape = max(own[0], batch + 1), max(own[1], head + 1), queries, keys
    return Picture(_rule=_OneHead(term.over(Grid(framework_of(like), like, shape)), batch, head))
