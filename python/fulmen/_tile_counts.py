"""How many tiles a pass visits, worked out on the host in memory linear in the masks and tiles."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fulmen._cache_values import capacity, key_counts
from fulmen._tile_map import is_mapped
from fulmen._types import BOTTOM_RIGHT, MASKS, UNBOUNDED, Array, Fields, Visibility


@dataclass(frozen=True)
class _Sequence:
    index: int
    row: int  # Of the batch.
    key_row: int  # Of hidden_queries.
    queries: slice
    keys: slice

    @property
    def shape(self) -> tuple[int, int]:
        return self.queries.stop - self.queries.start, self.keys.stop - self.keys.start


def count_tiles(fields: Fields, query_tile: int, key_tile: int) -> tuple[int, int]:
    """Return those visited and all. The masks and sequences in `fields` are NumPy arrays."""
    seen = Visibility(**{name: fields[name] for name in Visibility._fields if name in fields})
    forms = [fields[name] for name in MASKS if name in fields and name != "block_bits"]
    batch, _, heads, _ = fields["q"].shape
    # What is the same for every row or head is counted once.
    rows_differ = "cache_lengths" in fields or any(form.shape[0] != 1 for form in forms)
    rows = batch if rows_differ else min(batch, 1)
    own_heads = heads if any(form.shape[1] != 1 for form in forms) else min(heads, 1)
    tile = query_tile, key_tile

    visited = total = 0
    for sequence in _sequences(fields, rows):
        queries, keys = sequence.shape
        if queries == 0 or keys == 0:
            continue
        for head in range(own_heads):
            total += _divide_up(queries, query_tile) * _divide_up(keys, key_tile)
            if is_mapped(seen):
                visited += int(_shown_tiles(seen, sequence, (head, heads), tile).sum())
            else:
                visited += _spanned_tiles(seen, sequence, tile)
    repeats = batch // max(rows, 1) * (heads // max(own_heads, 1))
    return repeats * visited, repeats * total


def _sequences(fields: Fields, rows: int) -> Iterator[_Sequence]:
    is_packed, is_cached = "q_offsets" in fields, "cache_lengths" in fields
    if is_cached:
        keys = [slice(0, n) for n in key_counts(fields).clip(0, capacity(fields)).tolist()]
    else:
        keys = _tokens(fields, "k", rows)
    for index, own in enumerate(zip(_tokens(fields, "q", rows), keys, strict=True)):
        row = 0 if is_packed else index
        yield _Sequence(index, row, index if is_cached else row, *own)


def _tokens(fields: Fields, side: str, rows: int) -> list[slice]:
    if "q_offsets" not in fields:
        return [slice(0, fields[side].shape[1])] * rows
    offsets = fields[f"{side}_offsets"].clip(0, fields[side].shape[1])
    room = np.diff(offsets).clip(0, None)
    ends = offsets[:-1] + fields.get(f"{side}_lengths", room).clip(0, room)
    return list(map(slice, offsets[:-1].tolist(), ends.tolist()))


def _of_head(form: Array, row: int, head: tuple[int, int]) -> Array:
    index, heads = head
    return form[min(row, len(form) - 1), index * form.shape[1] // heads]


def _pairs(form: Array, row: int, head: tuple[int, int], tokens: slice) -> tuple[Array, Array]:
    """Return begin and end as (tokens, pairs)."""
    ranges = _of_head(form, row, head).astype(np.int64)
    ranges = ranges[np.arange(tokens.start, tokens.stop).clip(0, len(ranges) - 1)]
    return ranges[:, 0::2], ranges[:, 1::2]


def _key_spans(seen: Visibility, sequence: _Sequence, head: tuple[int, int]) -> tuple[Array, Array]:
    """What the band and key_ranges leave each query, as (queries, pairs)."""
    left_anchor, left, right_anchor, right = seen.band
    queries, keys = sequence.shape
    begin, end = np.zeros((queries, 1), np.int64), np.full((queries, 1), keys)
    if seen.key_ranges is not None:
        given = _pairs(seen.key_ranges, sequence.row, head, sequence.queries)
        begin, end = given[0].clip(0, keys), given[1].clip(0, keys)

    def diagonal(anchor: int) -> Array:
        return np.arange(queries)[:, None] + (keys - queries if anchor == BOTTOM_RIGHT else 0)

    if left_anchor != UNBOUNDED:
        begin = np.maximum(begin, diagonal(left_anchor) - left)
    if right_anchor != UNBOUNDED:
        end = np.minimum(end, diagonal(right_anchor) + right + 1)
    return begin, end


def _spanned_tiles(seen: Visibility, sequence: _Sequence, tile: tuple[int, int]) -> int:
    begin, end = _key_spans(seen, sequence, (0, 1))
    is_blind, firsts = end <= begin, np.arange(0, len(begin), tile[0])
    begin = np.minimum.reduceat(np.where(is_blind, sequence.shape[1], begin), firsts)
    end = np.maximum.reduceat(np.where(is_blind, 0, end), firsts)
    return int(_divide_up((end - begin).clip(0, None), tile[1]).sum())


def _shown_tiles(
    seen: Visibility, sequence: _Sequence, head: tuple[int, int], tile: tuple[int, int]
) -> Array:
    """The tiles of which no form hides all."""
    queries, keys = sequence.shape
    shown = _touched(*_key_spans(seen, sequence, head), keys, tile)
    if seen.hidden_queries is not None:
        begin, end = _pairs(seen.hidden_queries, sequence.key_row, head, sequence.keys)
        shown &= _touched(*_complement(begin, end, queries), queries, (tile[1], tile[0])).T
    if seen.mask is not None:
        mask = _of_head(seen.mask, sequence.index, head)
        shown &= _any_by_tile(_any_by_tile(mask, 1, queries, tile[0]).T, 1, keys, tile[1]).T
    if seen.blocks is not None:
        shown &= _shown_by_blocks(seen, _of_head(seen.blocks, sequence.index, head), sequence, tile)
    return shown


def _touched(begin: Array, end: Array, width: int, tile: tuple[int, int]) -> Array:
    """The tiles that the spans of each row reach into."""
    edges = np.zeros((_divide_up(len(begin), tile[0]), _divide_up(width, tile[1]) + 1), np.int32)
    rows, pairs = np.nonzero(begin < end)
    np.add.at(edges, (rows // tile[0], begin[rows, pairs] // tile[1]), 1)
    np.add.at(edges, (rows // tile[0], _divide_up(end[rows, pairs], tile[1])), -1)
    return edges.cumsum(1, np.int32)[:, :-1] > 0


def _complement(begin: Array, end: Array, width: int) -> tuple[Array, Array]:
    """The spans of [0, width) that lie outside each row's."""
    is_empty = end <= begin
    begin, end = (np.where(is_empty, 0, x).clip(0, width) for x in (begin, end))
    order = begin.argsort(1)
    begin, end = np.take_along_axis(begin, order, 1), np.take_along_axis(end, order, 1)
    starts = np.pad(np.maximum.accumulate(end, 1), ((0, 0), (1, 0)))
    return starts, np.pad(begin, ((0, 0), (0, 1)), constant_values=width)


def _any_by_tile(flags: Array, step: int, tokens: int, tile: int) -> Array:
    """Reduce the first axis, whose entries stand for `step` tokens. The last one is repeated."""
    last = len(flags) - 1
    spans = [(first, min(first + tile, tokens) - 1) for first in range(0, tokens, tile)]
    return np.stack([flags[min(a // step, last) : b // step + 1].any(0) for a, b in spans])


def _shown_by_blocks(
    seen: Visibility, blocks: Array, sequence: _Sequence, tile: tuple[int, int]
) -> Array:
    (queries, keys), height, width = sequence.shape, seen.block_queries, seen.block_keys
    bits = () if seen.block_bits is None else seen.block_bits
    is_partial = (blocks >= 2) & (blocks - 2 < len(bits))
    by_row = _any_by_tile((blocks != 0) & ~is_partial, height, queries, tile[0])
    shown = _any_by_tile(by_row.T, width, keys, tile[1]).T
    for row, column in np.argwhere(is_partial):
        words = np.ascontiguousarray(bits[blocks[row, column] - 2], "<i4")
        i, j = np.unpackbits(words.view(np.uint8), 1, bitorder="little").nonzero()
        i, j = i + row * height, j + column * width
        exists = (i < queries) & (j < keys)
        shown[i[exists] // tile[0], j[exists] // tile[1]] = True
    return shown


def _divide_up(count: Array, size: int) -> Array:
    return (count + size - 1) // size
