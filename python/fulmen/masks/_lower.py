"""Puts a mask into the cheapest forms of the C ABI that can hold it."""

from collections.abc import Hashable
from typing import Any

from fulmen._types import BOTTOM_RIGHT, TOP_LEFT, UNBOUNDED, Array, Band, Visibility
from fulmen.masks import _ranges, _tiles
from fulmen.masks._grid import Grid, Slot
from fulmen.masks._ranges import Window
from fulmen.masks._rules import Rule
from fulmen.masks._terms import All, ByKey, Outweighed, Table, Term

# Up to this many scores are evaluated at once into booleans, which needs no wait for the device.
MOST_DENSE_SCORES = 1 << 22


def band_of(windows: list[Window]) -> tuple[Band, list[Term]]:
    """The band of one window for each diagonal, and what is left where both bound one side."""
    band = [UNBOUNDED, 0, UNBOUNDED, 0]
    rest: list[Term] = []
    for window in windows:
        clashes = False
        for side, distance in enumerate(window.distances):
            if distance is not None and band[2 * side] != UNBOUNDED:
                clashes = True
            elif distance is not None:
                band[2 * side] = BOTTOM_RIGHT if window.from_end else TOP_LEFT
                band[2 * side + 1] = distance
        rest += [window] if clashes else []
    return tuple(band), rest


def lower(
    grid: Grid, windows: list[Window], factors: list[Term], built: dict[Hashable, Any]
) -> Visibility:
    band, clashing = band_of(windows)
    if any(isinstance(factor, Outweighed) for factor in factors):
        return _with_bias(grid, windows, factors)
    union, rest = _ranges.split(clashing + factors, list(windows))
    key_ranges = _ranges.to_key_ranges(grid, union) if union else None

    hidden = mask = table = None
    others = []
    for term in rest:
        if isinstance(term, ByKey) and hidden is None:
            hidden = term.ranges(grid)
        elif isinstance(term, Table) and term.steps is not None and table is None:
            table = term
        elif isinstance(term, Table) and term.steps is None and mask is None:
            mask = term.beside(grid)
        else:
            others.append(term)

    blocks = bits = None
    steps = (0, 0)
    if others and _is_better_dense(grid, All(tuple(others))):
        seen = _booleans(grid, All(tuple(others)))
        mask = seen if mask is None else mask if seen is None else mask & seen
    elif others:
        # Taking in the cheap forms spares the evaluation of the tiles that they hide.
        cheap = [x for x in factors if not (isinstance(x, Table) and x.steps is None)]
        tables = [x for x in others if isinstance(x, Table) and x.steps is None]
        blocks, bits = _blocks(grid, All((*windows, *cheap, *tables)), built)
        key_ranges = hidden = table = None
        steps = (_tiles.TILE, _tiles.TILE)
    if table is not None and table.steps is not None:
        blocks, steps = grid.framework.to_int32(table.beside(grid)), table.steps
    return Visibility(band, key_ranges, hidden, mask, blocks, bits, steps[0], steps[1])


def _with_bias(grid: Grid, windows: list[Window], factors: list[Term]) -> Visibility:
    band, term = band_of(windows)[0], All((*windows, *factors))
    if len(term.terms) == 1 or _must_be_dense(grid, term):
        return Visibility(band, mask=_booleans(grid, term))
    rule = term.over(grid)
    if _is_small(rule):
        return Visibility(band, mask=rule.whole())
    return Visibility(band, None, None, None, *_tiles.classify(rule), _tiles.TILE, _tiles.TILE)


def _is_better_dense(grid: Grid, term: Term) -> bool:
    if grid.packing is not None:
        return 0 in grid.shape
    return _must_be_dense(grid, term) or _is_small(term.over(grid))


def _must_be_dense(grid: Grid, term: Term) -> bool:
    """The count of partial tiles cannot be read, or there is a boolean for each score already."""
    if not grid.framework.may_wait(grid.like) or 0 in grid.shape:
        return True
    for leaf in term.leaves():
        table = leaf.strong if isinstance(leaf, Outweighed) else leaf
        if isinstance(table, Table) and table.steps is None and min(table.values.shape[2:]) > 1:
            return True
    return False


def _is_small(rule: Rule) -> bool:
    return rule.batch * rule.heads * rule.grid.queries * rule.grid.keys <= MOST_DENSE_SCORES


def _booleans(grid: Grid, term: Term) -> Array | None:
    return None if 0 in grid.shape else term.over(grid).whole()


def _blocks(grid: Grid, term: Term, built: dict[Hashable, Any]) -> tuple[Array, Array | None]:
    if grid.packing is None:
        return _tiles.classify(term.over(grid))
    if not grid.framework.may_wait(grid.like):
        raise NotImplementedError(
            f"attention: over packed sequences, the mask {term!r} needs their lengths on the host, "
            "so it cannot be compiled or captured in a CUDA graph."
        )
    slots = grid.slots()
    key = grid.shape, slots
    return grid.framework.remember(built, key, grid.like, lambda: _packed_blocks(grid, term, slots))


def _packed_blocks(grid: Grid, term: Term, slots: tuple[Slot, ...]) -> tuple[Array, Array | None]:
    xp = grid.xp
    maps, all_bits, kept = {}, [], 0
    for slot in slots:
        if slot.queries and slot.keys:
            own = Grid(grid.framework, grid.like, grid.shape, grid.packing, slot)
            blocks, bits = _tiles.classify(term.over(own))
            maps[slot.number] = xp.where(blocks >= _tiles.PARTIAL, blocks + kept, blocks)[0]
            if bits is not None:
                all_bits.append(bits)
                kept += bits.shape[0]
    # Every sequence must fit the map, even one without scores.
    shape = (
        len(slots),
        max([1, *(x.shape[0] for x in maps.values())]),
        -(-max([1, *(slot.queries for slot in slots)]) // _tiles.TILE),
        -(-max([1, *(slot.keys for slot in slots)]) // _tiles.TILE),
    )
    blocks = grid.framework.to_int32(xp.broadcast_to(grid.arange(1), shape) * 0)
    for number, own_map in maps.items():
        blocks[number, :, : own_map.shape[1], : own_map.shape[2]] = own_map
    return blocks, xp.concatenate(all_bits) if kept else None
