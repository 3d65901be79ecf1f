"""The expression that a mask is, and those of its parts that are not a range for each query."""

from collections.abc import Callable, Hashable
from typing import Any

from fulmen._framework import is_jax_array
from fulmen._integers import Integers
from fulmen._types import INT32_MAX, Array
from fulmen.masks import _rules, _tiles
from fulmen.masks._grid import Grid
from fulmen.masks._rules import Rule

Sizes = tuple[int, int, int, int]
"""Batch, heads, queries and keys, each 0 where a term fits any."""

NO_SIZES: Sizes = (0, 0, 0, 0)


class Term:
    def over(self, grid: Grid) -> Rule:
        raise NotImplementedError

    def leaves(self) -> list["Term"]:
        return [self]

    def arrays(self) -> list[Array]:
        return []

    def is_borrowed(self) -> bool:
        """Whether it reads the caller's own tensor, which may change between calls."""
        return False

    def sizes(self) -> Sizes:
        return NO_SIZES

    def reach(self) -> int:
        """A count of tokens that a picture must hold to show the pattern."""
        return 0


class Junction(Term):
    def __init__(self, terms: tuple[Term, ...]) -> None:
        self.terms = terms

    def leaves(self) -> list[Term]:
        return [leaf for term in self.terms for leaf in term.leaves()]


class All(Junction):
    def __repr__(self) -> str:
        return " & ".join(f"({x!r})" if isinstance(x, AnyOf) else repr(x) for x in self.terms)

    def over(self, grid: Grid) -> Rule:
        """The terms that depend on what the others show come last."""
        rules = [term.over(grid) for term in self.terms if not isinstance(term, Outweighed)]
        for term in self.terms:
            if isinstance(term, Outweighed):
                rules.append(term.among(grid, _rules.Joined(grid, list(rules), union=False)))
        return _rules.Joined(grid, rules, union=False)


class AnyOf(Junction):
    def __repr__(self) -> str:
        return " | ".join(repr(term) for term in self.terms)

    def over(self, grid: Grid) -> Rule:
        return _rules.Joined(grid, [term.over(grid) for term in self.terms], union=True)


def unbroadcast(array: Array) -> Array:
    """A view with four axes, in which those of stride 0 have extent 1."""
    if array.ndim < 4:
        array = array[(None,) * (4 - array.ndim)]
    if is_jax_array(array):
        return array
    strides = array.stride() if hasattr(array, "stride") else array.strides
    return array[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)]


def sizes_of(shape: tuple[int, ...]) -> Sizes:
    batch, heads, queries, keys = (0 if size == 1 else size for size in shape)
    return batch, heads, queries, keys


class Table(Term):
    """Booleans with four axes: one for each score, or for each block of `steps` scores."""

    def __init__(
        self,
        values: Array,
        shape: tuple[int, ...],
        steps: tuple[int, int] | None = None,
        borrowed: bool = False,
    ) -> None:
        self.values = values
        self.shape = shape  # Before its broadcast axes were dropped.
        self.steps = steps
        self.borrowed = borrowed
        self._copies: dict[Hashable, Array] = {}

    def __repr__(self) -> str:
        shape = f"<{list(self.shape)}>"
        return f"dense({shape})" if self.steps is None else f"blocks({shape}, {self.steps})"

    def is_borrowed(self) -> bool:
        return self.borrowed

    def placed(self, grid: Grid) -> Array:
        """The values beside the grid, in their whole shape."""
        values = self.values
        if self.borrowed and hasattr(values, "is_cpu") and hasattr(grid.like, "is_cpu"):
            if values.device != grid.like.device:
                raise ValueError(
                    f"attention: mask is on {values.device}, but q is on {grid.like.device}."
                )
        else:
            values = grid.framework.place(values, grid.like, self._copies)
        return grid.xp.broadcast_to(values, self.shape)

    def beside(self, grid: Grid) -> Array:
        name = "tensor" if self.steps is None else "block map"
        part = grid.of_scores(name, self.placed(grid), self.steps)
        return unbroadcast(part) if self.steps is None else part

    def over(self, grid: Grid) -> Rule:
        if self.steps is None:
            return _rules.Lookup(grid, self.beside(grid))
        return _rules.Lookup(grid, unbroadcast(self.beside(grid)), self.steps)

    def arrays(self) -> list[Array]:
        return [self.values]

    def sizes(self) -> Sizes:
        batch, heads, queries, keys = sizes_of(self.shape)
        if self.steps is None:
            return batch, heads, queries, keys
        return batch, heads, self.shape[2] * self.steps[0], self.shape[3] * self.steps[1]


class Recent(Term):
    """Booleans over the last keys of each sequence. The earlier ones are seen."""

    def __init__(self, table: Table) -> None:
        self.table = table

    def __repr__(self) -> str:
        return f"recent(<{list(self.table.shape)}>)"

    def is_borrowed(self) -> bool:
        return self.table.borrowed

    def recent(self, grid: Grid) -> Array:
        """The C ABI's recent_mask."""
        return self.table.placed(grid)

    def over(self, grid: Grid) -> Rule:
        values, width = self.table.placed(grid), self.table.shape[3]
        column = grid.arange(grid.keys) - (grid.keys - width)
        seen = values[..., column.clip(0, None)] | (column < 0)
        return _rules.Lookup(grid, grid.of_scores("recent", seen, None))

    def arrays(self) -> list[Array]:
        return self.table.arrays()

    def sizes(self) -> Sizes:
        return sizes_of((*self.table.shape[:3], 1))

    def reach(self) -> int:
        return self.table.shape[3]


class Outweighed(Term):
    """Hides the keys whose bias is so far below their row's largest that they get no weight.

    That holds only while the other masks show a key with that largest bias.
    """

    def __init__(self, strong: Table, largest: Table) -> None:
        self.strong = strong
        self.largest = largest

    def __repr__(self) -> str:
        return f"from_bias(<{list(self.strong.shape)}>)"

    def over(self, grid: Grid) -> Rule:
        grid.refuse_packed("from_bias")
        return self.strong.over(grid)

    def among(self, grid: Grid, others: _rules.Joined) -> Rule:
        strong = self.over(grid)
        if not others.rules:
            return strong
        shown = _rules.Joined(grid, [self.largest.over(grid), others], union=False)
        return _rules.Joined(grid, [strong, _rules.Lookup(grid, _tiles.blind_rows(shown))], True)

    def arrays(self) -> list[Array]:
        return self.strong.arrays()

    def sizes(self) -> Sizes:
        return self.strong.sizes()


class Predicate(Term):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __repr__(self) -> str:
        return f"predicate({getattr(self.function, '__name__', type(self.function).__name__)})"

    def over(self, grid: Grid) -> Rule:
        return _rules.Function(grid, self.function)


class GlobalPositions(Term):
    def __init__(self, positions: Integers) -> None:
        self.positions = positions

    def __repr__(self) -> str:
        return f"global_tokens(<{list(self.positions.shape)}>)"

    def over(self, grid: Grid) -> Rule:
        given = self.positions.beside(grid.framework, grid.like)
        given, count = given[given.argsort()][None], grid.framework.count_at_most

        def is_global(at: Array) -> Array:
            return (count(given, at) > count(given, at - 1)) & (at >= 0)

        queries = is_global(grid.positions(from_end=True)[0, 0])[None, :, :, None]
        keys = is_global(grid.arange(grid.keys))[None, None]
        return _rules.Joined(grid, [_rules.Lookup(grid, x) for x in (queries, keys)], union=True)

    def arrays(self) -> list[Array]:
        return [self.positions.values]

    def reach(self) -> int:
        host = self.positions.on_host()
        return 0 if host is None else int(host.max(initial=0)) // 2


class ByKey(Term):
    """A term that hides one or two ranges of queries from each key."""

    def ranges(self, grid: Grid) -> Array:
        """The C ABI's hidden_queries."""
        raise NotImplementedError

    def over(self, grid: Grid) -> Rule:
        ranges = self.ranges(grid)
        pairs = [ranges[..., first : first + 2] for first in range(0, ranges.shape[3], 2)]
        return _rules.Joined(grid, [_rules.HiddenFrom(grid, x) for x in pairs], union=False)


class HiddenQueries(ByKey):
    """`columns` says where each bound is in the given array; None is open."""

    def __init__(self, name: str, given: Integers, columns: tuple[int | None, ...] = ()) -> None:
        self.name = name
        self.given = given
        self.columns = columns

    def __repr__(self) -> str:
        return f"{self.name}(<{list(self.given.shape)}>)"

    def ranges(self, grid: Grid) -> Array:
        given = with_four_axes(self.given.beside(grid.framework, grid.like))
        if given.shape[1] == 0 or grid.heads % given.shape[1] != 0:
            raise ValueError(
                f"attention: the mask's {self.name} ranges have {given.shape[1]} heads, which does "
                f"not divide q's {grid.heads}."
            )
        given = grid.of_tokens(f"{self.name} ranges", given, of_keys=True)
        if not self.columns:
            return given
        bounds = [
            grid.xp.full_like(given[..., 0], n % 2 * INT32_MAX) if at is None else given[..., at]
            for n, at in enumerate(self.columns)
        ]
        return grid.xp.stack(bounds, -1)

    def arrays(self) -> list[Array]:
        return [self.given.values]

    def sizes(self) -> Sizes:
        batch, heads, keys, _ = sizes_of(with_four_axes(self.given.values).shape)
        return batch, heads, 0, keys


def with_four_axes(ranges: Array) -> Array:
    """From (tokens, n) or (batch, tokens, n) to (batch, heads, tokens, n)."""
    if ranges.ndim == 4:
        return ranges
    return ranges[None, None] if ranges.ndim == 2 else ranges[:, None]


class Tree(Term):
    """Goes with a causal mask. `walk` is (batch, nodes, 2): when a depth-first walk enters and
    leaves each node. The keys before the nodes are a chain that leads to every root."""

    def __init__(self, walk: Integers) -> None:
        self.walk = walk

    def __repr__(self) -> str:
        return f"tree(<{list(self.walk.shape[:2])}>)"

    def _of_keys(self, grid: Grid) -> tuple[Array, Array]:
        """The walk over all keys, as (batch, 1, keys)."""
        grid.refuse_packed("tree")
        rows, nodes, _ = self.walk.shape
        grid.check_rows("tree's parents", rows)
        if nodes > grid.keys:
            raise ValueError(
                f"attention: the mask's tree has {nodes} nodes, but k has {grid.keys} tokens."
            )
        key, first = grid.arange(grid.keys), grid.keys - nodes
        walk = self.walk.beside(grid.framework, grid.like)[:, None, (key - first).clip(0, None)]
        enter = grid.xp.where(key < first, key, walk[..., 0] + first)
        return enter, grid.xp.where(key < first, grid.keys, walk[..., 1] + first)

    def recent(self, grid: Grid) -> Array:
        """The C ABI's recent_mask. The causal mask hides it from the queries before the nodes."""
        if grid.packing is not None:
            raise NotImplementedError(
                "attention: masks.tree is not supported with packed queries; use masks.recent."
            )
        rows, nodes, _ = self.walk.shape
        grid.check_rows("tree's parents", rows)
        walk = self.walk.beside(grid.framework, grid.like)[:, None]
        place = walk[:, :, (grid.arange(grid.queries) + nodes - grid.queries).clip(0, None), :1]
        return (walk[:, :, None, :, 0] <= place) & (place < walk[:, :, None, :, 1])

    def over(self, grid: Grid) -> Rule:
        enter, leave = self._of_keys(grid)
        place = enter[..., grid.positions(from_end=True)[0, 0].clip(0, None)]
        return _rules.Descendants(grid, place, enter, leave)

    def sizes(self) -> Sizes:
        return sizes_of((self.walk.shape[0], 1, 1, self.walk.shape[1]))


class DepthFirstTree(Tree, ByKey):
    """Its nodes are in the order of the walk, so a key's descendants follow it."""

    def ranges(self, grid: Grid) -> Array:
        begin = self._of_keys(grid)[1] + (grid.queries - grid.keys)
        return grid.framework.to_int32(
            grid.xp.stack([begin, grid.xp.full_like(begin, INT32_MAX)], -1)
        )
