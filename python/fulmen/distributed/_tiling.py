"""The tiles of tokens by which a sequence is dealt out to ranks, and who gets which."""

from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Indices: TypeAlias = np.ndarray[Any, Any]

LEAST_TILE = 16  # Dropout's pattern can start only at multiples of it.
_KERNEL_TILE = 128
_MOST_TILES = 4096  # Work is tabulated for each pair of tiles.
_TILES_BY_RANK = 16

_CHUNKS = (1, 2, 4, 8, 16)
_EVEN_ENOUGH = 1.01


class Tiling(NamedTuple):
    """Every tile has `size` tokens, but the last may have fewer."""

    tokens: int
    size: int

    @classmethod
    def of(cls, tokens: int, ranks: int) -> "Tiling":
        size = LEAST_TILE
        while tokens > size * max(_MOST_TILES, _TILES_BY_RANK * ranks):
            size *= 2
        # Larger tiles suit the kernels, if they leave the shards equal and easy to balance.
        while (
            size < _KERNEL_TILE
            and tokens % (2 * size * ranks) == 0
            and tokens >= 2 * size * ranks * _TILES_BY_RANK
        ):
            size *= 2
        return cls(tokens, size)

    @property
    def tiles(self) -> int:
        return -(-self.tokens // self.size)

    def positions(self, tiles: Indices) -> Indices:
        """The tokens of ascending tiles."""
        positions: Indices = (tiles[:, None] * self.size + np.arange(self.size)).ravel()
        return positions[: self.length(tiles)]

    def length(self, tiles: Indices) -> int:
        """How many tokens ascending tiles hold."""
        overhang = max(0, (int(tiles[-1]) + 1) * self.size - self.tokens) if len(tiles) else 0
        return len(tiles) * self.size - overhang


def even_parts(total: int, parts: int) -> list[int]:
    return [total // parts + (n < total % parts) for n in range(parts)]


def runs_of(tiles: Indices) -> list[slice]:
    """Where in ascending tiles the stretches of consecutive ones lie."""
    breaks = (np.flatnonzero(np.diff(tiles) != 1) + 1).tolist()
    return [slice(*ends) for ends in pairwise([0, *breaks, len(tiles)])]


def balanced_owners(work: Indices, ranks: int) -> Indices:
    """Give each rank as many tiles and about as much work, in as few stretches as that allows.

    A window needs one stretch, a causal mask two, and documents a few more.
    """
    shards = even_parts(len(work), ranks)
    best, least = np.repeat(np.arange(ranks), shards), np.inf
    for chunks in _CHUNKS:
        sizes = np.array([even_parts(shard, chunks) for shard in shards]).ravel()
        ends = np.concatenate([[0], np.cumsum(work)])[np.cumsum(sizes)]
        owners, largest = _swap_chunks(np.diff(ends, prepend=0), sizes, ranks)
        if largest * _EVEN_ENOUGH < least or largest <= _EVEN_ENOUGH * work.sum() / ranks:
            best, least = np.repeat(owners, sizes), largest
        if least <= _EVEN_ENOUGH * work.sum() / ranks:
            break
    return best


def _swap_chunks(work: Indices, sizes: Indices, ranks: int) -> tuple[Indices, int]:
    """From contiguous shards, trade chunks of one size while that relieves the busiest rank.

    All is in integers, so every rank finds the same. Return the owners and the largest load.
    """
    owners = np.repeat(np.arange(ranks), len(work) // ranks)
    loads = work.reshape(ranks, -1).sum(1)
    while True:
        busiest = int(loads.argmax())
        own = np.flatnonzero(owners == busiest)
        relief = (work[own, None] - work) * (sizes[own, None] == sizes)
        larger = np.maximum(loads[busiest] - relief, loads[owners] + relief)
        mine, theirs = np.unravel_index(larger.argmin(), larger.shape)
        if larger[mine, theirs] >= loads[busiest]:
            return owners, int(loads[busiest])
        other = owners[theirs]
        loads[busiest] -= relief[mine, theirs]
        loads[other] += relief[mine, theirs]
        owners[own[mine]], owners[theirs] = other, busiest
