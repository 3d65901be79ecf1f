"""Lays a mask over a cache, whose sequences have lengths that only the device may know."""

from collections.abc import Hashable
from typing import Any

from fulmen._framework import Framework
from fulmen._types import Array, Fields, Visibility
from fulmen.masks import _lower, _ranges
from fulmen.masks._grid import CacheGrid, Grid
from fulmen.masks._ranges import Documents, KeyRanges, Padding, Prefix, Window
from fulmen.masks._terms import AnyOf, HiddenQueries, Recent, Table, Term, Tree


def resolve(
    framework: Framework,
    fields: Fields,
    windows: list[Window],
    factors: list[Term],
    built: dict[Hashable, Any],
) -> Visibility:
    grid = CacheGrid(framework, fields)
    if len(windows) > 1 or not all(_is_constant(term) for term in factors):
        return lower_over(grid, windows, factors)
    key = "cache", grid.shape, grid.sequences, grid.packing is None
    return framework.remember(built, key, grid.like, lambda: lower_over(grid, windows, factors))


def _is_constant(term: Term) -> bool:
    """Whether its form depends on no value that may change."""
    if isinstance(term, AnyOf):
        return all(isinstance(part, KeyRanges) for part in term.terms)
    kinds = KeyRanges, HiddenQueries, Recent, Table, Tree
    return isinstance(term, kinds) and not term.is_borrowed()


def lower_over(grid: Grid, windows: list[Window], factors: list[Term]) -> Visibility:
    for term in factors:
        for leaf in term.leaves():
            _check_range(leaf)
    band, clashing = _lower.band_of(windows)
    union, rest = _ranges.split(clashing + factors, list(windows))
    forms: dict[str, Array] = {"key_ranges": _ranges.to_key_ranges(grid, union) if union else None}
    for term in rest:
        name = _form_of(term)
        if name is None or name in forms:
            raise NotImplementedError(
                f"attention: the mask {term!r} is not supported with a cache"
                + ("." if name is None else ", beside another of its kind.")
                + " Give it as booleans or key_ranges, counted from each sequence's first key."
            )
        if isinstance(term, (Recent, Tree)):
            forms[name] = term.recent(grid)
        elif isinstance(term, HiddenQueries):
            forms[name] = term.ranges(grid)
        elif isinstance(term, Table) and term.steps is not None:
            forms[name] = grid.framework.to_int32(term.beside(grid))
            forms["block_queries"], forms["block_keys"] = term.steps
        elif isinstance(term, Table):
            forms[name] = term.beside(grid)
    return Visibility(band, **forms)


def _form_of(term: Term) -> str | None:
    if isinstance(term, (Recent, Tree)):
        return "recent_mask"
    if isinstance(term, Table):
        return "mask" if term.steps is None else "blocks"
    return "hidden_queries" if isinstance(term, HiddenQueries) else None


def _check_range(term: Term) -> None:
    if isinstance(term, Padding):
        remedy = "Use the lengths and starts of the Cache."
    elif isinstance(term, Documents) or (isinstance(term, Prefix) and term.documents is not None):
        remedy = "Make each document a sequence."
    else:
        return
    raise NotImplementedError(
        f"attention: the mask {term!r} is not supported with a cache. {remedy}"
    )
