"""The functions that make masks."""

import operator
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from fulmen._integers import Integers, IntegersLike
from fulmen._types import INT32_MAX, Array
from fulmen.masks import _ranges, _terms
from fulmen.masks._mask import Mask, table_of

_Align = Literal["bottom_right", "top_left"]

_FAR = 2**40  # Further than any sequence is long, and safe to add to an int64.

_CAUSAL = Mask(_terms=(_ranges.Window(None, 0, from_end=True),))
_CAUSAL_TOP_LEFT = Mask(_terms=(_ranges.Window(None, 0, from_end=False),))


def _integer(name: str, value: Any, kinds: str = "an integer") -> int:
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be {kinds}, not {value!r}.")
    return max(-_FAR, min(value if isinstance(value, int) else operator.index(value), _FAR))


def _count(name: str, value: Any, least: int) -> int:
    count = _integer(name, value)
    if count < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return min(count, INT32_MAX)


def _from_end(function: str, align: object) -> bool:
    if align not in ("bottom_right", "top_left"):
        raise ValueError(f"{function}: align must be 'bottom_right' or 'top_left', not {align!r}.")
    return align == "bottom_right"


def _not_negative(name: str, values: Any) -> Integers:
    """Ragged lists are padded with zeros."""
    if isinstance(values, (list, tuple)) and values:
        rows = [row for row in values if isinstance(row, (list, tuple))]
        if len(rows) == len(values):
            most = max(len(row) for row in rows)
            values = [[*row, *[0] * (most - len(row))] for row in rows]
    held = Integers(name, values)
    host = held.on_host()
    if host is not None and (least := host.min(initial=0)) < 0:
        raise ValueError(f"{name} must not be negative, but one is {least}.")
    return held


def _pairs(name: str, ranges: IntegersLike, tokens: str, widths: tuple[int, ...]) -> Integers:
    held = Integers(name, ranges)
    if len(held.shape) not in (2, 3, 4) or held.shape[-1] not in widths:
        raise ValueError(
            f"{name} must be [{tokens}, n], [batch, {tokens}, n] or [batch, heads, {tokens}, n], "
            f"where n is {widths[0]} or {widths[1]}, not {list(held.shape)}."
        )
    return held


def causal(*, align: _Align = "bottom_right") -> Mask:
    """Each query sees the keys up to its own position.

    With "bottom_right" the last query sits at the last key, as decoding with a cache needs. With
    "top_left" the first query sits at the first key, as in PyTorch's `is_causal`.
    """
    return _CAUSAL if _from_end("causal", align) else _CAUSAL_TOP_LEFT


def window(left: int | None, right: int | None, *, align: _Align = "bottom_right") -> Mask:
    """The query at position p sees the keys from p - left to p + right, inclusive.

    A model's "sliding window of W tokens" is `window(W - 1, 0)`. None leaves a side open. Negative
    bounds are bounds like any other: `window(None, -1)` is causal without the diagonal.
    """
    before = None if left is None else _integer("window: left", left, "an integer or None")
    after = None if right is None else _integer("window: right", right, "an integer or None")
    if before is not None and after is not None and before + after < 0:
        raise ValueError(
            f"window: left is {left} and right is {right}, which hides every key. To leave a side "
            "open, pass None, not -1."
        )
    return Mask(_terms=(_ranges.Window(before, after, _from_end("window", align)),))


def chunk(size: int, *, align: _Align = "bottom_right") -> Mask:
    """The keys are cut into chunks of `size`, and each query sees the one at its position."""
    return Mask(_terms=(_ranges.Chunk(_count("chunk: size", size, 1), _from_end("chunk", align)),))


def documents(lengths: IntegersLike) -> Mask:
    """Tokens see only their own document. Documents follow each other from the first key.

    `lengths` is (documents,) for every row alike, or (batch, documents). Lists may be ragged; pad
    a tensor with zeros. Tokens after the last document see nothing and are not seen. If there are
    fewer queries than keys, they are the last tokens.
    """
    held = _not_negative("documents: lengths", lengths)
    if len(held.shape) not in (1, 2):
        raise ValueError(
            f"documents: lengths must be [documents] or [batch, documents], not {list(held.shape)}."
        )
    return Mask(_terms=(_ranges.Documents(held),))


def padding(lengths: IntegersLike, *, side: Literal["right", "left"] = "right") -> Mask:
    """Row b has `lengths[b]` real keys. The rest, on the given side, are hidden."""
    if side not in ("right", "left"):
        raise ValueError(f"padding: side must be 'right' or 'left', not {side!r}.")
    held = _not_negative("padding: lengths", lengths)
    if len(held.shape) != 1:
        raise ValueError(f"padding: lengths must be [batch], not {list(held.shape)}.")
    return Mask(_terms=(_ranges.Padding(held, side),))


def prefix(lengths: int | IntegersLike, *, documents: Mask | None = None) -> Mask:
    """Every query sees the first keys. A prefix language model's mask is `causal() | prefix(n)`.

    `lengths` is one number or (batch,). Given a mask from `documents()`, a query sees the first
    keys of its own document, and `lengths` is one number or has the shape of that mask's lengths.
    """
    held = _not_negative("prefix: lengths", lengths)
    if documents is None:
        if len(held.shape) > 1:
            raise ValueError(f"prefix: lengths must be a number or [batch], not {[*held.shape]}.")
        return Mask(_terms=(_ranges.Prefix(held, None),))
    within = documents._term() if isinstance(documents, Mask) else None
    if not isinstance(within, _ranges.Documents):
        raise TypeError(f"prefix: documents must be made by masks.documents(), not {documents!r}.")
    if held.shape and held.shape != within.lengths.shape:
        raise ValueError(
            f"prefix: lengths must be a number or {list(within.lengths.shape)}, one for each "
            f"document, not {list(held.shape)}."
        )
    return Mask(_terms=(_ranges.Prefix(held, within),))


def global_tokens(tokens: int | IntegersLike) -> Mask:
    """These tokens see every key, and every query sees them. Join it to a local mask with `|`.

    `tokens` is a count, for the first ones, or their positions.
    """
    if not isinstance(tokens, (list, tuple)) and getattr(tokens, "ndim", 0) == 0:
        return Mask(_terms=(_ranges.GlobalTokens(_count("global_tokens: tokens", tokens, 0)),))
    held = _not_negative("global_tokens: tokens", tokens)
    if len(held.shape) != 1:
        raise ValueError(f"global_tokens: tokens must have one axis, not {list(held.shape)}.")
    return Mask(_terms=(_terms.GlobalPositions(held),))


def tree(parents: IntegersLike) -> Mask:
    """The last keys are the nodes of a tree, and each sees itself and its ancestors.

    `parents` is (nodes,) or (batch, nodes): the index of an earlier node, or -1 for a root. The
    keys before the nodes are causal, and every node sees them. `parents` is read on the host.
    """
    given = Integers("tree: parents", parents).read()
    if given.ndim not in (1, 2):
        raise ValueError(f"tree: parents must be [nodes] or [batch, nodes], not {[*given.shape]}.")
    rows = np.atleast_2d(given)
    if rows.size == 0:
        return _CAUSAL
    nodes = np.arange(rows.shape[1])
    if (bad := (rows < -1) | (rows >= nodes)).any():
        row, node = np.argwhere(bad)[0]
        raise ValueError(
            f"tree: node {node} has the parent {rows[row, node]}, which must be an earlier node, "
            "or -1 for a root."
        )
    walk = np.array([_walk(row) for row in rows.tolist()])
    kind = _terms.DepthFirstTree if (walk[..., 0] == nodes).all() else _terms.Tree
    return _CAUSAL & Mask(_terms=(kind(Integers("tree: parents", walk)),))


def recent(visible: Array, *, copy: bool = True) -> Mask:
    """Booleans over the last keys of each sequence, such as drafted tokens. The others are seen.

    `visible` broadcasts to (batch, heads, queries, width), and column c is key `keys - width + c`.
    With `copy=False` it is read at every call, so a captured CUDA graph follows changes to it.
    """
    table = table_of("recent: visible", visible, borrowed=not copy)
    return Mask(_terms=(_terms.Recent(table),) if table.shape[3] > 0 else ())


def _walk(parents: list[int]) -> list[tuple[int, int]]:
    """For each node, its place in a depth-first walk and the place after its last descendant."""
    sizes = [1] * (len(parents) + 1)  # Entry -1 is for the roots, here and below.
    for node in reversed(range(len(parents))):
        sizes[parents[node]] += sizes[node]
    free, walk = [0] * len(sizes), []
    for node, parent in enumerate(parents):
        place = free[parent]
        free[parent], free[node] = place + sizes[node], place + 1
        walk.append((place, place + sizes[node]))
    return walk


def blocks(visible: Array, size: int | tuple[int, int]) -> Mask:
    """A boolean for each block of `size` scores, or of (queries, keys) scores: true where seen.

    `visible` is (rows, columns), (heads, rows, columns) or (batch, heads, rows, columns), where
    batch and heads may be 1. Blocks start at the first query and key, and must cover all.
    """
    sides = size if isinstance(size, (list, tuple)) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"blocks: size must be a number or (queries, keys), not {size!r}.")
    steps = _count("blocks: size", sides[0], 1), _count("blocks: size", sides[1], 1)
    if isinstance(visible, (list, tuple)):
        visible = np.array(visible)
    return Mask(_terms=(table_of("blocks: visible", visible, steps),))


def key_ranges(ranges: IntegersLike) -> Mask:
    """Each query sees the keys j with begin <= j < end, for either of its one or two pairs.

    `ranges` is (queries, n), (batch, queries, n) or (batch, heads, queries, n), where n is 2 or 4
    and the others may be 1. A range may be empty or reach past the keys. With packed sequences
    there is a row for each token of q, and j counts from the start of that token's sequence.
    """
    held = _pairs("key_ranges: ranges", ranges, "queries", (2, 4))
    first = _ranges.KeyRanges(held, 0)
    if held.shape[-1] == 2:
        return Mask(_terms=(first,))
    return Mask(_terms=(_terms.AnyOf((first, _ranges.KeyRanges(held, 1))),))


def hidden_queries(ranges: IntegersLike) -> Mask:
    """Each key is hidden from the queries i with begin <= i < end, for its one or two pairs.

    `ranges` is (keys, n), (batch, keys, n) or (batch, heads, keys, n), where n is 2 or 4. Batch
    and keys may be 1, and its heads are grouped as those of k are.
    """
    held = _pairs("hidden_queries: ranges", ranges, "keys", (2, 4))
    return Mask(_terms=(_terms.HiddenQueries("hidden_queries", held),))


def flashmask(
    indices: IntegersLike, *, causal: bool = False, align: _Align = "bottom_right"
) -> Mask:
    """The `startend_row_indices` of FlashMask, shaped as for `hidden_queries`.

    Its columns are (LTS,) or (LTS, LTE) if causal, and otherwise (LTS, UTE) or (LTS, LTE, UTS,
    UTE). `align` is that of the causal rule.
    """
    name = f"flashmask: with causal={causal}, indices"
    held = _pairs(name, indices, "keys", (1, 2) if causal else (2, 4))
    diagonal = _CAUSAL if _from_end("flashmask", align) else _CAUSAL_TOP_LEFT
    columns: tuple[int | None, ...] = ()
    if held.shape[-1] == (1 if causal else 2):
        columns = (0, None) if causal else (0, None, None, 1)
    hidden = Mask(_terms=(_terms.HiddenQueries("flashmask", held, columns),))
    return diagonal & hidden if causal else hidden


def predicate(function: Callable[[Any, Any, Any, Any], Any]) -> Mask:
    """Query i of head h in row b of the batch sees key j where `function(b, h, i, j)` is true.

    It is called with integer arrays of q's kind that broadcast together, and must work element by
    element. Its results are kept, so whatever else it reads must not change.
    """
    if not callable(function):
        raise TypeError(f"predicate: function must be callable, not a {type(function).__name__}.")
    return Mask(_terms=(_terms.Predicate(function),))
