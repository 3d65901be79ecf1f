"""The parts of a mask that leave each query one range of keys.

Each builds integers of shape (batch or 1, queries or 1, 2), holding (begin, end), on q's device and
without reading anything back from it.
"""

from typing import Protocol

from fulmen._framework import Framework
from fulmen._integers import Integers
from fulmen._types import INT32_MAX, Array


class RangeTerm(Protocol):
    def build(self, framework: Framework, q: Array, keys: int) -> Array: ...


class Documents:
    def __init__(self, lengths: Integers) -> None:
        self.lengths = lengths

    def __repr__(self) -> str:
        return f"documents(<{list(self.lengths.shape)}>)"

    def build(self, framework: Framework, q: Array, keys: int) -> Array:
        host = self.lengths.on_host()
        if host is not None and (total := host.sum(-1).max(initial=0)) > keys:
            raise ValueError(
                f"attention: the mask's documents add up to {total} tokens, but k has {keys}."
            )
        lengths = self.lengths.beside(framework, q).clip(0, None)
        if lengths.ndim == 1:
            lengths = lengths[None]
        _check_rows("documents", lengths.shape[0], q)
        count, queries = lengths.shape[1], q.shape[1]
        if count == 0:
            return 0 * framework.arange(2, q)[None, None]

        ends = lengths.cumsum(1)
        positions = framework.arange(queries, q) + (keys - queries)
        document = framework.count_at_most(ends, positions).clip(0, count - 1)
        begin, end = framework.take(ends - lengths, document), framework.take(ends, document)
        inside = (begin <= positions) & (positions < end)
        return framework.xp.stack([begin * inside, end * inside], -1)


class Padding:
    def __init__(self, lengths: Integers, side: str) -> None:
        self.lengths = lengths
        self.side = side

    def __repr__(self) -> str:
        return f"padding(<{list(self.lengths.shape)}>, side={self.side!r})"

    def build(self, framework: Framework, q: Array, keys: int) -> Array:
        host = self.lengths.on_host()
        if host is not None and (longest := host.max(initial=0)) > keys:
            raise ValueError(
                f"attention: the mask's padding has a length of {longest}, but k has {keys} tokens."
            )
        xp = framework.xp
        lengths = self.lengths.beside(framework, q).clip(0, None)
        _check_rows("padding", lengths.shape[0], q)
        begin = keys - lengths if self.side == "left" else xp.zeros_like(lengths)
        return xp.stack([begin, begin + lengths], -1)[:, None]


class KeyRanges:
    def __init__(self, ranges: Integers) -> None:
        self.ranges = ranges

    def __repr__(self) -> str:
        return f"key_ranges(<{list(self.ranges.shape)}>)"

    def build(self, framework: Framework, q: Array, keys: int) -> Array:
        ranges = self.ranges.beside(framework, q)
        if ranges.ndim != 3:
            ranges = ranges[None] if ranges.ndim == 2 else ranges[:, 0]
        _check_rows("key_ranges", ranges.shape[0], q)
        if ranges.shape[1] != 1 and ranges.shape[1] != q.shape[1]:
            raise ValueError(
                f"attention: the mask's key_ranges are for {ranges.shape[1]} queries, but q has "
                f"{q.shape[1]}."
            )
        return ranges


def _check_rows(name: str, rows: int, q: Array) -> None:
    if rows != 1 and rows != q.shape[0]:
        raise ValueError(
            f"attention: the mask's {name} are for a batch of {rows}, but q has {q.shape[0]}."
        )


def top_left_window(
    framework: Framework, q: Array, q_offsets: Array, left: int | None, right: int | None
) -> Array:
    """The ranges of a top-left window over packed sequences."""
    xp = framework.xp
    tokens = framework.arange(q.shape[1], q)
    sequence = (framework.count_at_most(q_offsets[None], tokens) - 1).clip(0, None)
    positions = tokens - framework.take(q_offsets[None], sequence)
    begin = xp.zeros_like(positions) if left is None else positions - left
    end = xp.full_like(positions, INT32_MAX) if right is None else positions + (right + 1)
    return xp.stack([begin, end], -1)


def intersect(framework: Framework, parts: list[Array]) -> Array:
    """The C ABI's key_ranges for the keys that all of `parts` allow."""
    xp = framework.xp
    ranges = parts[0]
    for part in parts[1:]:
        begin = xp.maximum(ranges[..., 0], part[..., 0])
        end = xp.minimum(ranges[..., 1], part[..., 1])
        ranges = xp.stack([begin, end], -1)
    return framework.to_int32(ranges)[:, None]
