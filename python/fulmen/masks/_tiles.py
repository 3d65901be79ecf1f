"""Sorts the tiles of a rule into empty, full and partial ones, a bounded piece at a time."""

from collections.abc import Callable

from fulmen._types import Array
from fulmen.masks._rules import Rule

TILE = 128
EMPTY, FULL, PARTIAL = range(3)  # As in the C ABI's blocks.

SCORES_AT_ONCE = {"cpu": 1 << 20, "gpu": 1 << 24}


def classify(
    rule: Rule,
    size: int = TILE,
    with_bits: bool = True,
    watch: Callable[[Array], None] = lambda _: None,
) -> tuple[Array, Array | None]:
    """Return the C ABI's blocks and block_bits. Without bits, every partial tile is PARTIAL.

    Only the tiles that the rule cannot decide as a whole are evaluated, and `watch` gets them in
    order, a row for each. This waits for the device.
    """
    grid, xp = rule.grid, rule.grid.xp
    shape = (rule.batch, rule.heads, -(-grid.queries // size), -(-grid.keys // size))
    some, every = (xp.broadcast_to(x, shape) for x in rule.cover(size))
    blocks = xp.asarray(every | every, dtype=xp.int32)
    undecided = xp.where(some & ~every)

    step, inside = max(1, _scores_at_once(rule) // size**2), grid.arange(size)
    bits, kept = [], 0
    for first in range(0, undecided[0].shape[0], step):
        piece = tuple(index[first : first + step] for index in undecided)
        b, h, row, column = (index[:, None, None] for index in piece)
        # A tile at the edge repeats its last query and key.
        i = (row * size + inside[:, None]).clip(None, grid.queries - 1)
        j = (column * size + inside).clip(None, grid.keys - 1)
        seen = xp.broadcast_to(rule.shows(b, h, i, j), (b.shape[0], size, size))
        scores = seen.reshape(b.shape[0], -1)
        watch(scores)
        full = scores.all(-1)
        partial = scores.any(-1) & ~full
        number = PARTIAL + (kept - 1 + partial.cumsum(0) if with_bits else 0)
        blocks[piece] = xp.asarray(partial * number + full, dtype=xp.int32)
        if with_bits:
            bits.append(_pack(rule, seen[partial]))
            kept += bits[-1].shape[0]
    return blocks, xp.concatenate(bits) if kept else None


def blind_rows(rule: Rule) -> Array:
    """Which queries see no key, as (batch, heads, queries, 1). This never waits for the device."""
    grid = rule.grid
    if not grid.framework.may_wait(grid.like):  # A trace's sizes may be symbols.
        return ~rule.whole().any(-1)[..., None]
    b, h = (
        grid.arange(rule.batch)[:, None, None, None],
        grid.arange(rule.heads)[None, :, None, None],
    )
    i, j = grid.arange(grid.queries)[None, None, :, None], grid.arange(grid.keys)[None, None, None]
    blind = grid.xp.broadcast_to(i, (rule.batch, rule.heads, grid.queries, 1)) < 0
    step = max(1, _scores_at_once(rule) // max(1, rule.batch * rule.heads * grid.keys))
    for first in range(0, grid.queries, step):
        rows = slice(first, first + step)
        blind[:, :, rows, 0] = ~rule.shows(b, h, i[:, :, rows], j).any(-1)
    return blind


def _scores_at_once(rule: Rule) -> int:
    return SCORES_AT_ONCE["cpu" if getattr(rule.grid.like, "is_cpu", True) else "gpu"]


def _pack(rule: Rule, seen: Array) -> Array:
    """Words of 32 keys. Every machine that Fulmen runs on is little-endian."""
    xp = rule.grid.xp
    values = xp.asarray(2 ** rule.grid.arange(8), dtype=xp.uint8)
    octets = seen.reshape(*seen.shape[:2], seen.shape[2] // 8, 8) * values
    packed = octets.sum(-1, dtype=xp.uint8).reshape(-1).view(xp.int32)
    return packed.reshape(*seen.shape[:2], seen.shape[2] // 32)
