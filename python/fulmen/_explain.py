"""fulmen.explain."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fulmen import _request
from fulmen._framework import framework_of
from fulmen._sequences import Sequences
from fulmen._types import BOTTOM_RIGHT, UNBOUNDED, Array, Band, Indices
from fulmen.masks import Mask


@dataclass(frozen=True, kw_only=True)
class PassExplanation:
    """What one pass will do.

    Tiles are counted over the whole batch and all heads. Each tile of queries visits as many tiles
    of keys as cover the span from the first to the last key that it sees.
    """

    kernel: str
    query_tile: int
    key_tile: int
    tiles_visited: int
    tiles_skipped: int
    workspace_bytes: int
    repacked: tuple[str, ...]
    """The tensors that are copied through the workspace, because the kernel cannot take them."""

    def __str__(self) -> str:
        total = self.tiles_visited + self.tiles_skipped
        return (
            f"{self.kernel}\n"
            f"  tiles      {self.query_tile} queries x {self.key_tile} keys: "
            f"{self.tiles_visited:,} visited, {self.tiles_skipped:,} skipped "
            f"({self.tiles_skipped / max(total, 1):.0%})\n"
            f"  workspace  {_readable_bytes(self.workspace_bytes)}\n"
            f"  repacked   {', '.join(self.repacked) or 'nothing'}"
        )


@dataclass(frozen=True, kw_only=True, repr=False)
class Explanation:
    """What a call will do. `backward` is None for NumPy arrays, which have no gradients."""

    backend: str
    forward: PassExplanation
    backward: PassExplanation | None

    def __repr__(self) -> str:
        text = f"back end     {self.backend}\nforward      {self.forward}"
        return text if self.backward is None else f"{text}\nbackward     {self.backward}"


def explain(
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Mask | None = None,
    sequences: Sequences | None = None,
    scale: float | None = None,
    bias: None = None,
    softcap: float | None = None,
    alibi: None = None,
    sinks: None = None,
    dropout: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Explanation:
    """Say what `attention` would do with the same arguments, or raise what it would raise.

    It compiles and runs no attention kernel, but reads offsets and ranges back from the device.
    """
    _request.refuse_unsupported(bias, softcap, alibi, sinks, dropout)
    scale = None if scale is None else _request.to_scale(scale)
    framework = framework_of(q)
    q, k, v = framework.operands(q, k, v)
    if not q.ndim == k.ndim == v.ndim == 4:
        q, k, v = _request.add_batch_axis(q, k, v, sequences)
    indices, band = _request.visibility(framework, q, k, mask, sequences)
    forward, backward = framework.describe(
        q, k, v, indices, band, scale, bool(deterministic), bool(return_lse)
    )

    on_host = tuple(None if x is None else framework.to_host(x).astype(np.int64) for x in indices)
    if sequences is not None and forward["backend"] == "cpu":
        # A run on the CPU refuses bad values in tensors too. As arrays, they are checked here.
        given: tuple[Array, ...] = on_host
        Sequences(*given[:2], q_lengths=given[2], k_lengths=given[3])._resolve(framework, q, k)
    groups = list(_visible_keys(q.shape[0], q.shape[1], k.shape[1], on_host, band))
    return Explanation(
        backend=forward["backend"],
        forward=_explain_pass(forward, groups, q.shape[2]),
        backward=None if backward is None else _explain_pass(backward, groups, q.shape[2]),
    )


@dataclass(frozen=True)
class _Group:
    """Sequences of one size. Query i of the r-th sees the keys from begin[r, i] to end[r, i]."""

    begin: Array
    end: Array
    keys: int
    repeats: int


def _visible_keys(
    batch: int, queries: int, keys: int, indices: Indices, band: Band
) -> Iterator[_Group]:
    q_offsets, k_offsets, q_lengths, k_lengths, given = indices
    ranges = np.array([[[0, keys]]]) if given is None else given[:, 0]
    ranges = np.broadcast_to(ranges, (len(ranges), queries, 2))
    if q_offsets is None:
        yield _within_band(ranges, keys, band, repeats=batch if len(ranges) == 1 else 1)
        return
    starts, q_counts = _clamped_sequences(q_offsets, q_lengths, queries)
    _, k_counts = _clamped_sequences(k_offsets, k_lengths, keys)
    for start, q_count, k_count in zip(starts, q_counts, k_counts, strict=True):
        yield _within_band(ranges[:, start : start + q_count], int(k_count), band, repeats=1)


def _clamped_sequences(offsets: Array, lengths: Array | None, tokens: int) -> tuple[Array, Array]:
    offsets = offsets.clip(0, tokens)
    room = np.diff(offsets).clip(0, None)
    return offsets[:-1], room if lengths is None else lengths.clip(0, room)


def _within_band(ranges: Array, keys: int, band: Band, repeats: int) -> _Group:
    left_anchor, left, right_anchor, right = band
    queries = ranges.shape[1]

    def diagonal(anchor: int) -> Array:
        return np.arange(queries) + (keys - queries if anchor == BOTTOM_RIGHT else 0)

    begin, end = ranges[..., 0].clip(0, keys), ranges[..., 1].clip(0, keys)
    if left_anchor != UNBOUNDED:
        begin = np.maximum(begin, diagonal(left_anchor) - left)
    if right_anchor != UNBOUNDED:
        end = np.minimum(end, diagonal(right_anchor) + right + 1)
    blind = end <= begin
    return _Group(np.where(blind, keys, begin), np.where(blind, 0, end), keys, repeats)


def _explain_pass(facts: dict[str, Any], groups: list[_Group], heads: int) -> PassExplanation:
    query_tile, key_tile = facts["query_tile"], facts["key_tile"]
    visited = total = 0
    for group in groups:
        if group.begin.size == 0:
            continue
        firsts = np.arange(0, group.begin.shape[1], query_tile)
        begin = np.minimum.reduceat(group.begin, firsts, axis=1)
        end = np.maximum.reduceat(group.end, firsts, axis=1)
        visited += group.repeats * int(_divide_up((end - begin).clip(0, None), key_tile).sum())
        total += group.repeats * begin.size * _divide_up(group.keys, key_tile)
    return PassExplanation(
        kernel=facts["kernel"],
        query_tile=query_tile,
        key_tile=key_tile,
        tiles_visited=heads * visited,
        tiles_skipped=heads * (total - visited),
        workspace_bytes=facts["workspace_bytes"],
        repacked=tuple(name for name in facts["repacked"].split(", ") if name),
    )


def _divide_up(count: Any, size: int) -> Any:
    return (count + size - 1) // size


def _readable_bytes(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} bytes"
