"""The forms that masks are lowered to, read as fulmen.h defines them, against plain definitions."""

import itertools
import operator
import random
import tracemalloc

import numpy as np
import pytest
import torch

from fulmen import Sequences, masks
from fulmen._framework import framework_of
from fulmen._types import BOTTOM_RIGHT
from fulmen.masks import _lower, _tiles


def lowered(mask, queries, keys=None, batch=1, heads=1, kind=np, sequences=None):
    q, k = (kind.empty((batch, tokens, heads, 0)) for tokens in (queries, keys or queries))
    framework = framework_of(q)
    packing = [None] if sequences is None else sequences._resolve(framework, q, k)
    return masks._as_mask(mask)._resolve(framework, q, k, *packing)


def names(forms):
    present = [name for name in forms._fields[1:6] if getattr(forms, name) is not None]
    if forms.key_ranges is not None:
        present[0] = ["one range", "two ranges"][forms.key_ranges.shape[3] // 4]
    return ", ".join(["band"] * any(forms.band[::2]) + present)


def decode(forms, shape, sequence=None, starts=(0, 0)):
    """(batch, heads, queries, keys) booleans."""
    b, h, i, j = np.ix_(*map(range, shape))
    n = b if sequence is None else b + sequence
    by_query, by_key, mask, blocks, bits = (x if x is None else np.asarray(x) for x in forms[1:6])

    def at(array, *indices):
        return array[tuple(0 * x if array.shape[a] == 1 else x for a, x in enumerate(indices))]

    def inside(pairs, x):
        return ((pairs[..., ::2] <= x[..., None]) & (x[..., None] < pairs[..., 1::2])).any(-1)

    seen = np.ones(shape, bool)
    for sign, (anchor, distance) in (-1, forms.band[:2]), (1, forms.band[2:]):
        if anchor:
            seen &= sign * (j - i - (anchor == BOTTOM_RIGHT) * (shape[3] - shape[2])) <= distance
    if by_query is not None:
        seen &= inside(at(by_query, b, h, i + starts[0]), j)
    if by_key is not None:
        seen &= ~inside(at(by_key, b, h * by_key.shape[1] // shape[1], j + starts[1]), i)
    if mask is not None:
        seen &= at(mask, n, h, i, j)
    if blocks is not None:
        entry = at(
            blocks[:, :, i[0, 0] // forms.block_queries, j[0, 0] // forms.block_keys], n, h, i, j
        )
        seen &= entry != 0
        if bits is not None:
            word = bits[(entry - 2).clip(0), i % forms.block_queries, j % forms.block_keys // 32]
            seen &= (entry < 2) | (word >> j % 32 & 1 == 1)
    assert all(x is None or x.dtype == np.int32 for x in (by_query, by_key, blocks, bits))
    return seen


class Draw:
    """Random masks, each with its definition as a function of (b, h, i, j, p)."""

    def __init__(self, seed, batch, heads, queries, keys, kind, packed=None):
        self.rng, self.np = random.Random(seed), np.random.default_rng(seed)
        self.batch, self.heads, self.queries, self.keys = batch, heads, queries, keys
        self.array = np.asarray if kind is np else torch.as_tensor
        self.kinds = [self.window] * 3 + [self.chunk, self.first, self.globals, self.function]
        self.kinds += [self.by_query, self.by_key]
        self.packed = packed
        if packed is None:
            self.kinds += [self.documents, self.documents_prefix, self.padding, self.tree]
            self.kinds += [self.blocks, self.dense]
            self.lengths = self.np.integers(0, keys // 3 + 1, (batch, 3))
            self.docs = masks.documents(self.array(self.lengths))

    def mask(self, depth):
        if depth == 0 or self.rng.random() < 0.2:
            return self.rng.choice(self.kinds)()
        join = self.rng.choice([operator.and_, operator.or_])
        (first, f), (second, g) = self.mask(depth - 1), self.mask(depth - 1)
        return join(first, second), lambda *x: join(f(*x), g(*x))

    def tokens(self, side, b, index):
        """The row and the token of an array that has an entry for each token."""
        return (b, index) if self.packed is None else (0, np.array(self.packed[side])[b] + index)

    def window(self):
        left, right = (self.rng.choice([None, 0, 0, self.rng.randint(-9, 150)]) for _ in range(2))
        if None not in (left, right) and left + right < 0:
            left = None
        align = self.rng.choice(["bottom_right"] * 3 + ["top_left"])

        def rule(b, h, i, j, p):
            offset = j - (i if align == "top_left" else p)
            return (left is None or -left <= offset) & (right is None or offset <= right)

        return masks.window(left, right, align=align), rule

    def chunk(self):
        size = self.rng.randint(1, 200)
        return masks.chunk(size), lambda b, h, i, j, p: p // size == j // size

    def first(self):
        count = self.rng.randint(0, self.keys)
        return masks.prefix(count), lambda b, h, i, j, p: j < count

    def globals(self):
        count = self.rng.randint(0, 5)
        places = self.rng.choice([range(count), self.np.integers(0, self.keys, count)])
        mask = masks.global_tokens(count if isinstance(places, range) else self.array(places))
        return mask, lambda b, h, i, j, p: np.isin(j, places) | np.isin(p, places)

    def function(self):
        rule = self.rng.choice(
            [
                lambda b, h, i, j: (i + j) % 3 != 0,
                lambda b, h, i, j: j // 128 != h,
                lambda b, h, i, j: i * (b + 1) > j,
                lambda b, h, i, j: b == h,
                lambda b, h, i, j: True,
            ]
        )
        return masks.predicate(rule), lambda b, h, i, j, p: rule(b, h, i, j)

    def _pairs(self, heads, tokens, others):
        shape = (self.batch, heads, 1, self.rng.choice([2, 4]))
        ranges = self.np.integers(-9, others + 9, shape) + np.arange(tokens)[:, None] % 7

        def inside(row, head, token, x):
            pairs = ranges[row, head * heads // self.heads, token]
            return ((pairs[..., ::2] <= x[..., None]) & (x[..., None] < pairs[..., 1::2])).any(-1)

        return self.array(ranges), inside

    def by_query(self):
        ranges, inside = self._pairs(self.rng.choice([1, self.heads]), self.queries, self.keys)

        def rule(b, h, i, j, p):
            row, token = self.tokens(0, b, i)
            return inside(row, h, token, j)

        return masks.key_ranges(ranges), rule

    def by_key(self):
        ranges, inside = self._pairs(self.rng.choice([1, 2, self.heads]), self.keys, self.queries)

        def rule(b, h, i, j, p):
            row, token = self.tokens(1, b, j)
            return ~inside(row, h, token, i)

        return masks.hidden_queries(ranges), rule

    def _document(self, b, x):
        ends = self.lengths.cumsum(1)[b]
        return (x[..., None] >= ends).sum(-1), (x >= 0) & (x < ends[..., -1])

    def _same_document(self, b, h, i, j, p):
        (of_query, real), (of_key, _) = self._document(b, p), self._document(b, j)
        return real & (of_query == of_key)

    def documents(self):
        return self.docs, self._same_document

    def documents_prefix(self):
        most = self.np.integers(0, 40, self.lengths.shape)
        ends = self.lengths.cumsum(1) - self.lengths + most

        def rule(b, h, i, j, p):
            own = self._document(b, j)[0].clip(0, 2)
            return self._same_document(b, h, i, j, p) & (j < ends[b, own])

        return masks.prefix(self.array(most), documents=self.docs), rule

    def padding(self):
        real, left = self.np.integers(0, self.keys + 1, self.batch), self.rng.random() < 0.5
        mask = masks.padding(self.array(real), side="left" if left else "right")
        return mask, lambda b, h, i, j, p: (self.keys - 1 - j if left else j) < real[b]

    def tree(self):
        nodes, depth_first = self.rng.randint(1, self.keys), self.rng.random() < 0.5
        first, parents, path = self.keys - nodes, [], [-1]
        seen = np.tril(np.ones((self.keys, self.keys), bool))
        for node in range(nodes):
            path = path[: max(1, len(path) - self.rng.choice([0, 0, 1, 3]))]
            parents.append(path[-1] if depth_first else self.rng.randint(-1, node - 1))
            path.append(node)
            seen[first + node, first:] = parents[-1] >= 0 and seen[first + parents[-1], first:]
            seen[first + node, first + node] = True
        return masks.tree(parents), lambda b, h, i, j, p: (p >= 0) & seen[p.clip(0), j]

    def blocks(self):
        down, across = (self.rng.choice([3, 50, 128, 200]) for _ in range(2))
        seen = self.np.random((self.heads, -(-self.queries // down), -(-self.keys // across))) < 0.7
        mask = masks.blocks(self.array(seen), (down, across))
        return mask, lambda b, h, i, j, p: seen[h, i // down, j // across]

    def dense(self):
        shape = (self.batch, self.heads, self.queries, self.keys)
        seen = self.np.random([self.rng.choice([1, size]) for size in shape]) < 0.7
        whole = np.broadcast_to(seen, shape)
        return masks.dense(self.array(seen)), lambda b, h, i, j, p: whole[b, h, i, j]


@pytest.fixture
def in_pieces(monkeypatch):
    monkeypatch.setattr(_lower, "MOST_DENSE_SCORES", 2**16)
    monkeypatch.setitem(_tiles.SCORES_AT_ONCE, "cpu", 5 * 128 * 128)


@pytest.mark.usefixtures("in_pieces")
@pytest.mark.parametrize("kind", [np, torch], ids=["numpy", "torch"])
def test_any_combination_shows_what_its_definition_says(kind):
    met = set()
    for seed in range(kind is np, 300, 2):
        shape = (2, 4, *random.Random(seed).choice([(9, 30), (30, 9), (20, 20)] * 2 + [(140, 260)]))
        mask, rule = Draw(seed, *shape, kind).mask(depth=1 + seed % 3)
        b, h, i, j = np.ix_(*map(range, shape))

        forms = lowered(mask, *shape[2:], *shape[:2], kind)

        expected = rule(b, h, i, j, i + shape[3] - shape[2])
        assert (decode(forms, shape) == expected).all(), f"seed {seed}: {mask!r}"
        met |= set(names(forms).split(", "))
    assert met >= {"band", "one range", "two ranges", *forms._fields[2:6]}


def test_unions_of_named_ranges_are_joined_only_where_they_leave_no_gap():
    for seed in range(600):
        shape = (2, 1, *random.Random(seed).choice([(12, 30), (30, 20), (30, 30)]))
        draw = Draw(seed, *shape, np)
        draw.kinds = [draw.window, draw.documents] * 2 + [draw.documents_prefix, draw.chunk]
        draw.kinds += [draw.padding, draw.first]
        mask, rule = draw.mask(depth=2 + seed % 2)
        b, h, i, j = np.ix_(*map(range, shape))

        seen = decode(lowered(mask, *shape[2:], *shape[:2]), shape)

        assert (seen == rule(b, h, i, j, i + shape[3] - shape[2])).all(), f"seed {seed}: {mask!r}"


@pytest.mark.parametrize("kind", [np, torch], ids=["numpy", "torch"])
def test_any_combination_applies_to_each_packed_sequence(kind):
    offsets, lengths = ([0, 140, 140, 150], [2, 30, 40, 180]), ([135, 0, 10], [20, 10, 140])
    sequences = Sequences(*offsets, q_lengths=lengths[0], k_lengths=lengths[1])
    for seed in range(kind is np, 80, 2):
        mask, rule = Draw(seed, 1, 2, 150, 180, kind, offsets).mask(depth=1 + seed % 3)

        forms = lowered(mask, 150, 180, 1, 2, kind, sequences)

        for n, (queries, keys) in enumerate(zip(*lengths, strict=True)):
            b, h, i, j = np.ix_([n], range(2), range(queries), np.arange(keys))
            if queries:
                seen = decode(forms, (1, 2, queries, keys), n, (offsets[0][n], offsets[1][n]))
                assert (seen == rule(b, h, i, j, i + keys - queries)).all(), f"{seed}: {mask!r}"


def usual_masks(tokens, lengths=torch.tensor):
    docs = masks.documents(lengths([tokens // 2, tokens // 8, 3 * tokens // 8]))
    causal, near = masks.causal(), masks.window(511, 0)
    prefixes, padded = masks.prefix(700, documents=docs), masks.padding(lengths([tokens - 9]))
    return [
        (causal | masks.window(3, 3), "band"),
        (causal & masks.chunk(512) & padded, "band, one range"),
        (causal | masks.prefix(700), "one range"),
        (causal & docs | prefixes, "one range"),
        (docs & (causal | prefixes) & padded, "one range"),
        (padded & (near | docs), "one range"),
        (causal & docs & (near | prefixes), "band, two ranges"),
        (causal & (near | masks.global_tokens(4)), "band, two ranges"),
        (causal & masks.flashmask(np.full((tokens, 1), 9), causal=True), "band, hidden_queries"),
        (masks.tree([-1, 0, 1, 0]), "band, hidden_queries"),
    ]


def test_usual_masks_take_their_cheapest_form_without_a_look_at_their_values():
    """Tensors on the meta device have no values to look at."""
    q = torch.empty(1, 4096, 2, 64, device="meta")

    for mask, expected in usual_masks(4096, lambda values: torch.tensor(values, device="meta")):
        assert names(mask._resolve(framework_of(q), q, q, None)) == expected, repr(mask)


def test_equal_documents_on_the_host_need_not_be_one_object():
    prefixes = masks.prefix(2, documents=masks.documents([4, 5]))

    assert names(lowered(masks.causal() & masks.documents([4, 5]) | prefixes, 9)) == "one range"
    assert names(lowered(masks.causal() & masks.documents([5, 4]) | prefixes, 9)) == "two ranges"


def test_memory_is_linear_at_160k_tokens(record_property):
    tokens = 163_840
    three = masks.window(511, 0) | masks.global_tokens(4) | masks.window(9000, -8000)
    strided = masks.window(255, 0) & masks.predicate(lambda b, h, i, j: j % 2 == 0)
    # In bytes for each token: two ranges take 16, the map of blocks 40, and a diagonal of partial
    # tiles 16. A row of booleans would take 163,840, and one of bits 20,480.
    cases = [(mask, 16) for mask, _ in usual_masks(tokens, list)]

    for mask, most_kept in [*cases, (three, 40 + 8 * 16), (strided, 40 + 3 * 16)]:
        tracemalloc.start()
        forms = lowered(mask, tokens)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()

        kept = sum(x.nbytes for x in forms[1:6] if x is not None)
        record_property(repr(mask), {"kept": kept, "peak": peak})
        print(f"{kept / 2**20:5.1f} MiB kept, {peak / 2**20:5.1f} at the peak: {mask!r}")
        assert kept <= most_kept * tokens
        assert peak <= (128 + 3 * most_kept) * tokens


def test_a_padding_bias_beside_a_band_takes_no_boolean_for_each_score():
    tokens = 8192
    bias = np.where(np.arange(tokens) < 1000, np.finfo(np.float32).min, 0).astype(np.float32)

    tracemalloc.start()
    forms = lowered(masks.from_bias(bias) & masks.causal(), tokens)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < tokens**2 / 4
    # The first 1000 queries see nothing but lowest values, so they keep them.
    assert forms.blocks[0, 0, 6, :8].clip(0, 2).tolist() == [1, 1, 1, 1, 1, 1, 2, 0]
    assert forms.blocks[0, 0, 9, :11].clip(0, 2).tolist() == [0, 0, 0, 0, 0, 0, 0, 2, 1, 2, 0]


@pytest.mark.usefixtures("in_pieces")
def test_a_predicate_is_asked_in_pieces_and_keeps_only_partial_tiles():
    asked = []

    def lower_triangle(b, h, i, j):
        asked.append(np.broadcast(b, h, i, j).size)
        return j <= i

    forms = lowered(masks.predicate(lower_triangle), 1000, batch=2, heads=3)

    assert max(asked) == 5 * 128 * 128
    assert forms.block_bits.shape == (8, 128, 4)
    assert (forms.blocks == np.tril(np.ones((8, 8)), -1) + np.diag(range(2, 10))).all()
    assert forms.blocks.shape == (1, 1, 8, 8)


@pytest.mark.parametrize(
    ("causal", "width", "keep"),
    [
        (True, 1, lambda i, x: i < x[0]),
        (True, 2, lambda i, x: not x[0] <= i < x[1]),
        (False, 2, lambda i, x: x[1] <= i < x[0]),
        (False, 4, lambda i, x: not (x[0] <= i < x[1] or x[2] <= i < x[3])),
    ],
)
def test_the_four_forms_of_flashmask(causal, width, keep):
    indices = np.random.default_rng(0).integers(0, 8, (2, 2, 9, width))

    seen = decode(lowered(masks.flashmask(indices, causal=causal), 7, 9, 2, 4), (2, 4, 7, 9))

    for b, h, i, j in itertools.product(*map(range, seen.shape)):
        assert seen[b, h, i, j] == (keep(i, indices[b, h // 2, j]) and (j <= i + 2 or not causal))


def test_tile_maps_are_kept_only_beside_tensors_that_cannot_change():
    seen = torch.ones(5, 5, dtype=torch.bool).tril()
    own = masks.dense(seen)

    assert lowered(own, 5, kind=torch).maps is lowered(own, 5, kind=torch).maps is not None
    assert lowered(own, 5, heads=2, kind=torch).maps is not lowered(own, 5, kind=torch).maps
    borrowed = lowered(seen.expand(3, 2, 5, 5), 5, batch=3, heads=2, kind=torch)
    assert borrowed.maps is None
    assert (borrowed.mask.data_ptr(), borrowed.mask.shape) == (seen.data_ptr(), (1, 1, 5, 5))
