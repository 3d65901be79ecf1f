"""What follows from a cache's lengths and pages. kernels/common/cache.h has the kernels' view."""

from typing import Any

import numpy as np

from fulmen._types import COUNTINGS, Array, Fields

_OLD, _LAST_PAGE = COUNTINGS.index("old"), COUNTINGS.index("last_page")


def capacity(fields: Fields) -> int:
    """The most slots that one sequence can have."""
    columns = fields["page_table"].shape[1] if "page_table" in fields else 1
    slots: int = columns * fields["k"].shape[1]
    return slots


def key_counts(fields: Fields) -> Array:
    """Each sequence's keys, with the new ones, beside its lengths."""
    return (_ends(fields) - fields.get("cache_starts", 0)).clip(0, None)


def _steps(offsets: Array) -> Array:
    return offsets[1:] - offsets[:-1]


def _new_tokens(fields: Fields) -> Array:
    if "new_offsets" in fields:
        return _steps(fields["new_offsets"])
    return fields["new_k"].shape[1] if "new_k" in fields else 0


def _ends(fields: Fields) -> Array:
    lengths, counting = fields["cache_lengths"], fields.get("cache_counting", _OLD)
    if counting != _LAST_PAGE:
        return lengths + _new_tokens(fields) if counting == _OLD else lengths
    pages = _steps(fields["page_offsets"])
    return ((pages - 1) * fields["k"].shape[1] + lengths) * (pages > 0)


def check_on_host(fields: Fields, host: dict[str, np.ndarray[Any, Any]]) -> None:
    """Raise for what the values in `host` show to be wrong, whatever the others are."""
    known = fields | {name: values.astype(np.int64) for name, values in host.items()}
    unknown = {name for name in fields if name not in host}
    if "page_offsets" in host:
        _check_offsets("page_offsets", known, fields["page_table"].shape[1])
    if "new_offsets" in host:
        _check_offsets("new_offsets", known, fields["new_k"].shape[1])
    if "cache_starts" in host and (n := _first(known["cache_starts"] < 0)) is not None:
        raise ValueError(f"attention: the cache's starts[{n}] is {host['cache_starts'][n]}.")

    # What only the device knows is taken to be whatever fits best.
    for name in unknown & {"cache_starts", "new_offsets", "page_offsets"}:
        del known[name]
    if "new_offsets" in unknown:
        del known["new_k"]
    is_uncounted = "page_offsets" in unknown and fields.get("cache_counting") == _LAST_PAGE
    if "cache_lengths" in host and not is_uncounted:
        _check_lengths(known)
        if "page_table" in host and not unknown & {"cache_starts", "page_offsets"}:
            _check_pages(known)
        if "rotary_positions" not in fields and "new_offsets" not in unknown:
            _check_positions(known, _ends(known) - _new_tokens(known), unknown)
    if "rotary_positions" in host:
        _check_positions(known, known["rotary_positions"], unknown)


def _first(is_bad: Array) -> int | None:
    return int(np.argmax(is_bad)) if is_bad.any() else None


def _check_offsets(name: str, known: Fields, most: int) -> None:
    offsets = known[name]
    if (n := _first((np.diff(offsets, prepend=0) < 0) | (offsets > most))) is not None:
        raise ValueError(
            f"attention: the cache's {name} must lie from 0 to {most} and never decrease, but "
            f"{name}[{n}] is {offsets[n]}" + (f", after {offsets[n - 1]}." if n else ".")
        )


def _check_lengths(known: Fields) -> None:
    lengths, ends, (pages, page_size) = known["cache_lengths"], _ends(known), known["k"].shape[:2]
    zeros = np.zeros_like(ends)
    starts, fresh = known.get("cache_starts", zeros), zeros + _new_tokens(known)
    room = _steps(known["page_offsets"]) * page_size if "page_offsets" in known else capacity(known)
    room = zeros + room * (pages > 0)
    is_bad = (lengths < 0) | (ends - fresh < starts) | (ends > room)
    if known.get("cache_counting") == _LAST_PAGE:
        is_bad |= lengths > page_size
    if (n := _first(is_bad)) is not None:
        raise ValueError(
            f"attention: the cache's lengths[{n}] is {lengths[n]}"
            + (f", from slot {starts[n]} on" if starts[n] else "")
            + (f", with {fresh[n]} tokens to append" if fresh[n] else "")
            + f", which does not fit the sequence: it has room for {room[n]}."
        )


def _check_pages(known: Fields) -> None:
    table, (pages, page_size) = known["page_table"], known["k"].shape[:2]
    rows, columns = np.nonzero((table < 0) | (table >= pages))
    entries, ends = table[rows, columns], _ends(known)
    if "page_offsets" in known:
        offsets = known["page_offsets"]
        inside = (offsets[0] <= columns) & (columns < offsets[-1])
        rows = np.searchsorted(offsets, columns[inside], side="right") - 1
        columns, entries = columns[inside] - offsets[rows], entries[inside]
    starts = known.get("cache_starts", 0 * ends)
    first = np.maximum(starts[rows], columns * page_size)
    if (n := _first(first < np.minimum(ends[rows], (columns + 1) * page_size))) is not None:
        raise ValueError(
            f"attention: page {columns[n]} of sequence {rows[n]} is {entries[n]}, but the cache "
            f"has only the pages from 0 to {pages - 1}."
        )


def _check_positions(known: Fields, first: Array, unknown: set[str]) -> None:
    if "rotary_cos" not in known:
        return
    queries = known["q"].shape[1]
    if "q_offsets" in known:
        is_known = not unknown & {"q_offsets", "q_lengths"}
        queries = known.get("q_lengths", _steps(known["q_offsets"])) if is_known else 0
    elif "q_lengths" in known:
        queries = 0
    if known.get("rotary_same_position"):
        queries = np.minimum(queries, 1)
    last = first + np.maximum(queries, _new_tokens(known)) - 1
    length = known["rotary_cos"].shape[0]
    if (n := _first((first <= last) & ((first < 0) | (last >= length)))) is not None:
        raise ValueError(
            f"attention: sequence {n} is rotated at the positions from {first[n]} to {last[n]}, "
            f"but the rotary tables have only those from 0 to {length - 1}."
        )
