"""Which keys travel between the ranks of a ring, in which round, and what is computed on them."""

import math
from typing import NamedTuple

import numpy as np

from fulmen.distributed._coverage import WHOLE_TILE, Coverage
from fulmen.distributed._tiling import Indices, runs_of
from fulmen.masks import Mask


class Piece(NamedTuple):
    """One call of the kernels, on some of the rank's queries and some of the round's keys."""

    queries: slice
    keys: slice
    first_query: int  # In the whole sequence, as is the next.
    first_key: int
    mask: Mask | None


class Round(NamedTuple):
    keys: int
    sends: list[tuple[int, slice]]  # A peer, and tokens of this rank's shard.
    receives: list[tuple[int, slice]]  # A peer, and where its tokens go among the round's keys.
    pieces: list[Piece]


class Schedule:
    """That of all the ranks. In round 0 each takes its own keys."""

    def __init__(self, coverage: Coverage, owners: Indices, ranks: int) -> None:
        self._coverage = coverage
        self._shards = [np.flatnonzero(owners == rank) for rank in range(ranks)]
        work = np.stack([coverage.work[shard].sum(0, dtype=np.int64) for shard in self._shards])
        work[owners, np.arange(len(owners))] = 0

        self._last = _count_rounds(work, owners, len(self._shards[0]))
        self._rounds = np.stack(
            [self._deal(work[r], self._turns(r, (r - owners) % ranks)) for r in range(ranks)]
        )

        # A transfer is a stretch of one owner's tiles that one rank takes in one round.
        label = self._rounds * ranks + owners
        is_first, is_last = np.diff(label, prepend=-1) != 0, np.diff(label, append=-1) != 0
        to, first = np.nonzero(is_first & (self._rounds > 0))
        last = np.nonzero(is_last & (self._rounds > 0))[1]
        self._transfers = np.stack([owners[first], to, self._rounds[to, first], first, last], 1)

    def _turns(self, rank: int, distance: Indices) -> Indices:
        """When a rank wants each tile of keys.

        It goes around the ring once for each stretch of its queries, the last one first. So a
        round tends to serve one document, and has less to merge.
        """
        own, laps = self._shards[rank], np.zeros(len(distance), np.int64)
        for lap, run in enumerate(runs_of(own)):
            laps[self._coverage.work[own[run]].any(0)] = -lap
        turns: Indices = laps * len(self._shards) + distance
        return turns

    def _deal(self, work: Indices, turns: Indices) -> Indices:
        """The round in which one rank takes each tile of keys, or 0.

        Rounds have equal work, so that no rank waits for another. A tile counts as at least half
        the mean, which keeps a round's memory within three times the mean.
        """
        rounds = np.zeros(len(work), np.int64)
        tiles = np.flatnonzero(work)
        tiles = tiles[np.argsort(turns[tiles], kind="stable")]
        if len(tiles):
            weights = np.maximum(work[tiles], work.sum() // (2 * len(tiles)))
            middles = 2 * np.cumsum(weights) - weights
            rounds[tiles] = 1 + middles * self._last // (2 * weights.sum())
        return rounds

    def of_rank(self, rank: int, heads: slice, by_position: bool) -> list[Round]:
        """With `by_position`, each piece's queries, and its keys, are consecutive tokens."""
        tiling, own = self._coverage.tiling, self._shards[rank]
        rounds = []
        for number in range(self._last + 1):
            keys = np.flatnonzero(self._rounds[rank] == number) if number else own
            pieces = self._pieces(own, keys, heads, by_position) if len(keys) else []
            rounds.append(Round(tiling.length(keys), [], [], pieces))

        involved = (self._transfers[:, :2] == rank).any(1)
        for owner, to, number, first, last in self._transfers[involved].tolist():
            tokens = tiling.length(np.arange(first, last + 1))
            if owner == rank:
                start = int(np.searchsorted(own, first)) * tiling.size
                rounds[number].sends.append((to, slice(start, start + tokens)))
            else:
                receives = rounds[number].receives
                start = receives[-1][1].stop if receives else 0
                receives.append((owner, slice(start, start + tokens)))
        return rounds

    def _pieces(
        self, queries: Indices, keys: Indices, heads: slice, by_position: bool
    ) -> list[Piece]:
        tiling, seen = self._coverage.tiling, self._coverage.work[np.ix_(queries, keys)]
        downs, acrosses = (
            runs_of(x) if by_position else [slice(0, len(x))] for x in (queries, keys)
        )

        def tokens(tiles: Indices, part: slice) -> slice:
            return slice(part.start * tiling.size, tiling.length(tiles[: part.stop]))

        pieces = []
        for down in downs:
            for across in acrosses:
                if not seen[down, across].any():
                    continue
                rows = _trimmed(down, seen[down, across].any(1))
                columns = _trimmed(across, seen[down, across].any(0))
                pieces.append(
                    Piece(
                        tokens(queries, rows),
                        tokens(keys, columns),
                        int(queries[rows.start]) * tiling.size,
                        int(keys[columns.start]) * tiling.size,
                        self._coverage.part(queries[rows], keys[columns], heads),
                    )
                )
        return pieces


def _count_rounds(work: Indices, owners: Indices, shard: int) -> int:
    """Enough to leave each rank about one shard to receive and one to send in each.

    Every round costs a merge, so a sparse mask gets up to three shards in a round, until that has
    the work of a causal mask's. `work` is by rank and tile of keys, and `shard` counts tiles.
    """
    received, sent = (work > 0).sum(1), np.bincount(owners, (work > 0).sum(0))
    shards = int(max(received.max(), sent.max())) / shard
    by_work = int(work.sum(1).max()) / (WHOLE_TILE * shard**2 / 2)
    return math.ceil(min(shards, max(shards / 3, by_work)))


def _trimmed(part: slice, is_used: Indices) -> slice:
    used = np.flatnonzero(is_used)
    return slice(part.start + int(used[0]), part.start + int(used[-1]) + 1)
