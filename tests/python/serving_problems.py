"""Seeded steps of an inference engine, over caches whose unused slots hold NaN."""

import itertools
import math
import random

import torch

import fulmen
from fulmen import masks
from harness import int32, options_of, randn
from reference import Block, Reference, Terms, band

LAYOUTS = ("contiguous", "indexed", "paged", "listed")
MASKS = ("none", "causal", "window", "chunk", "streaming", "two diagonals", "recent", "dense")
POSITIONS = 512


def offsets_of(counts):
    return [0, *itertools.accumulate(counts)]


def same_bytes(first, second):
    return torch.equal(*(x.contiguous().view(torch.uint8) for x in (first, second)))


def rotated(x, first, cos, sin, interleaved, column, step=1):
    """x is (tokens, heads, dim), and token t is at position first + step * t."""
    at = first + step * torch.arange(len(x))
    c, s, pairs = cos[at, None].double(), sin[at, None].double(), torch.arange(cos.shape[1])
    left = column + (2 * pairs if interleaved else pairs)
    right = left + (1 if interleaved else len(pairs))
    result = x.double().clone()
    a, b = result[..., left], result[..., right]
    result[..., left], result[..., right] = a * c - b * s, a * s + b * c
    return result.to(x.dtype)


class Step:
    """`arguments()` are those of one call, and `check()` takes its results.

    The seed decides whatever `fixed` leaves open. Inputs, rotary tables and scales have so few bits
    that what goes into the cache is known exactly.
    """

    def __init__(self, seed, device="cpu", **fixed):
        self.device, self._seeds = device, itertools.count(1000 * seed)
        self._dice = dice = random.Random(seed)
        drawn = {
            "dtype": dice.choice([torch.bfloat16, torch.float16, torch.float32]),
            "codes": dice.choice([None, None, torch.float8_e4m3fn, torch.float8_e5m2]),
            "heads": dice.choice([(1, 1), (4, 2), (6, 1)]),
            "dims": dice.choice([(64, 64), (46, 24), (128, 128)]),
            "latent": dice.choice([None, None, None, "whole", "parts"]),
            "layout": dice.choice(LAYOUTS),
            "page_size": dice.choice([1, 3, 16, 64]),
            "heads_first": dice.random() < 0.5,
            "padded": dice.random() < 0.4,
            "packed": dice.random() < 0.5,
            "appends": dice.random() < 0.7,
            "rotates": dice.random() < 0.4,
            "mask": dice.choice(MASKS),
            "with_terms": dice.random() < 0.3,
            "on_host": dice.random() < 0.3,
            "count": dice.randint(1, 4),
            "most_queries": dice.choice([1, 1, 4, 70]),
        }
        assert fixed.keys() <= drawn.keys()
        self.choices = drawn | fixed
        vars(self).update(self.choices)
        self._draw_lengths()
        self._draw_tokens()
        self._place_keys()
        self._draw_scores()

    def _random(self, *shape):
        return randn(*shape, seed=next(self._seeds)).to(self.dtype)

    def _integers(self, values):
        return values if self.on_host else int32(values, self.device)

    def _draw_lengths(self):
        dice, most = self._dice, self.most_queries
        self.queries = [dice.randint(0, most) if self.packed else most for _ in range(self.count)]
        self.queries[-1] = most
        self.fresh = self.queries if self.appends else [0] * self.count
        self.old = [dice.choice([0, 1, 16, dice.randint(0, 300)]) for _ in range(self.count)]
        self.starts = [dice.randint(0, 20) * self.padded for _ in range(self.count)]
        self.keys = [old + fresh for old, fresh in zip(self.old, self.fresh, strict=True)]
        self.ends = [start + keys for start, keys in zip(self.starts, self.keys, strict=True)]

    def _draw_tokens(self):
        dice, (heads, kv_heads), (dim, v_dim) = self._dice, self.heads, self.dims
        self.v_dim = v_dim = min(v_dim, dim - 16) if self.latent else v_dim
        self.q = [self._random(n, heads, dim) for n in self.queries]
        self.k = [self._random(n, kv_heads, dim) for n in self.keys]
        self.v = [self._random(n, kv_heads, v_dim) for n in self.keys]
        self.seen_q, self.seen_k, self.rotary = list(self.q), [x.clone() for x in self.k], None
        if not self.rotates:
            return
        column = v_dim if self.latent else 0
        pairs = dice.choice([4, (dim - column) // 2])
        angles = randn(POSITIONS, pairs, seed=next(self._seeds)) * 3
        cos, sin = ((16 * f(angles)).round().to(self.dtype) / 16 for f in (torch.cos, torch.sin))
        interleaved, same, given = (dice.random() < 0.5 for _ in range(3))
        firsts = [dice.randint(0, 99) if given else self.ends[n] - self.fresh[n] for n in self.all]
        for n, first in enumerate(firsts):
            how = first, cos, sin, interleaved, column
            self.seen_q[n] = rotated(self.q[n], *how, step=0 if same else 1)
            self.seen_k[n][self.old[n] :] = rotated(self.k[n][self.old[n] :], *how)
        self.rotary = fulmen.Rotary(
            cos.to(self.device),
            sin.to(self.device),
            interleaved=interleaved,
            column=column,
            positions=self._integers(firsts) if given else None,
            same_position=same,
        )

    @property
    def all(self):
        return range(self.count)

    def _place_keys(self):
        is_paged = self.layout in ("paged", "listed")
        size = self.page_size if is_paged else max(self.ends) + self._dice.randint(1, 9)
        used = [-(-end // size) if is_paged else 1 for end in self.ends]
        pool = list(range(sum(used) + 2))
        if self.layout != "contiguous":
            self._dice.shuffle(pool)
        self.pages = [pool[a:b] for a, b in itertools.pairwise(offsets_of(used))]
        self.size, self.pool_size = size, len(pool)

        self.scales = [2.0 ** torch.arange(self.heads[1]).remainder(2) / 4, torch.tensor([0.5])]
        self.scales[1] = self.scales[0 if self.latent else 1]
        self.seen_v = self.v
        if self.latent:
            self.seen_v = [x[..., : self.v_dim] for x in self.seen_k]
        self.before, self.after = [], []
        for seen, scales in zip((self.seen_k, self.seen_v), self.scales, strict=True):
            if self.codes:
                seen[:] = [(x.float() / scales[:, None]).to(self.codes) for x in seen]
            self.before.append(self._pool_of(seen, self.old))
            self.after.append(self._pool_of(seen, self.keys))
            if self.codes:
                seen[:] = [(x.float() * scales[:, None]).to(self.dtype) for x in seen]

    def _pool_of(self, tokens, counts):
        heads, dim = tokens[0].shape[1:]
        pool = torch.full((self.pool_size, self.size, heads, dim), math.nan)
        if self.heads_first:
            pool = pool.transpose(1, 2).contiguous().transpose(1, 2)
        for pages, start, own, count in zip(self.pages, self.starts, tokens, counts, strict=True):
            slots = start + torch.arange(count)
            pool[torch.tensor(pages).long()[slots // self.size], slots % self.size] = own[
                :count
            ].float()
        return pool.to(self.codes or self.dtype).to(self.device)

    def _draw_scores(self):
        generator = torch.Generator().manual_seed(next(self._seeds))
        shape = self.count, 1, max(self.most_queries, 2), max(*self.keys, 7)
        flags = (torch.rand(shape, generator=generator) < 0.7)[:, :, : self.most_queries]
        self.given_mask = {
            "none": lambda: None,
            "causal": masks.causal,
            "window": lambda: masks.window(20, 1),
            "chunk": lambda: masks.causal() & masks.chunk(24),
            "streaming": lambda: masks.causal() & (masks.window(9, 0) | masks.prefix(3)),
            "two diagonals": lambda: masks.causal() & masks.window(None, 30, align="top_left"),
            "recent": lambda: masks.recent(flags[..., :7].to(self.device)),
            "dense": lambda: flags.to(self.device),
        }[self.mask]()
        self.blocks = []
        first_query, first_key = offsets_of(self.queries), offsets_of(self.keys)
        for n, (queries, keys) in enumerate(zip(self.queries, self.keys, strict=True)):
            seen = self._visible(queries, keys, flags[n, :, :queries])
            spans = (slice(*first[n : n + 2]) for first in (first_query, first_key))
            self.blocks.append(Block(seen, slice(None), *spans, n))
        self.terms = Terms()
        if self.with_terms:
            sinks, slopes = torch.rand(2, self.heads[0], generator=generator).to(self.device)
            self.terms = Terms(softcap=2.0, slopes=slopes[None] / 8, sinks=sinks)

    def _visible(self, queries, keys, flags):
        j, p = torch.arange(keys), torch.arange(queries)[:, None] + keys - queries
        recent = torch.cat([band(queries, keys), flags[..., :7]], -1)[..., 7:]
        return (
            band(queries, keys)
            & {
                "none": True,
                "causal": j <= p,
                "window": (p - 20 <= j) & (j <= p + 1),
                "chunk": (j <= p) & (j // 24 == p // 24),
                "streaming": (j <= p) & ((p - 9 <= j) | (j < 3)),
                "two diagonals": (j <= p) & (j <= torch.arange(queries)[:, None] + 30),
                "recent": recent,
                "dense": flags[..., :keys],
            }[self.mask]
        )

    def _cache(self):
        kinds = ["old", "all", *["last_page"] * (self.layout == "listed")]
        counts = self._dice.choice(kinds)
        lengths = {
            "old": [end - fresh for end, fresh in zip(self.ends, self.fresh, strict=True)],
            "all": self.ends,
            "last_page": [(end - 1) % self.size + 1 for end in self.ends],
        }[counts]
        columns = max(map(len, self.pages)) + 1
        flat = [page for pages in self.pages for page in pages]
        table = [pages + [-1] * (columns - len(pages)) for pages in self.pages]
        given = {"pages": table if self.layout == "paged" else flat}
        given = {} if self.layout == "contiguous" else given
        if self.layout == "listed":
            given["page_offsets"] = offsets_of(map(len, self.pages))
        if self.padded:
            given["starts"] = self.starts
        given = {name: self._integers(values) for name, values in given.items()}
        return fulmen.Cache(self._integers(lengths), counts=counts, **given)

    def _joined(self, tokens):
        return (torch.cat if self.packed else torch.stack)(tokens).to(self.device)

    def _parts(self, x):
        return (x[..., : self.v_dim], x[..., self.v_dim :]) if self.latent == "parts" else x

    def arguments(self):
        """Return q, k and v, the options of a layer, and those that all layers share."""
        self.pools = [pool.clone() for pool in self.before]
        if self.latent == "parts":
            self.pools[0] = k = tuple(x.clone() for x in self._parts(self.pools[0]))
            v = self.pools[1] = k[0]
        elif self.latent:
            self.pools[1] = self.pools[0][..., : self.v_dim]
        k, v = self.pools
        if self.codes:
            k, v = (
                fulmen.Quantized(x, s.to(self.device))
                for x, s in zip((k, v), self.scales, strict=True)
            )
        shared = {"cache": self._cache(), "mask": self.given_mask, "rotary": self.rotary}
        shared |= options_of(self.terms)
        layer = {"sinks": shared.pop("sinks", None)}
        if self.packed:
            shared["sequences"] = fulmen.Sequences(self._integers(offsets_of(self.queries)))
        if self.appends:
            new_k, new_v = (
                self._joined([x[old:] for x, old in zip(tokens, self.old, strict=True)])
                for tokens in (self.k, self.v)
            )
            layer |= {"new_k": self._parts(new_k), "new_v": None if self.latent else new_v}
        return (self._parts(self._joined(self.q)), k, v), layer, shared

    def check(self, out, lse):
        for pool, expected in zip(self.pools, self.after, strict=True):
            whole = torch.cat([x.float() for x in pool], -1) if type(pool) is tuple else pool
            torch.testing.assert_close(
                whole.float(), expected.float(), rtol=0, atol=0, equal_nan=True
            )
        q, k, v = (
            torch.cat(x)[None].to(self.device) for x in (self.seen_q, self.seen_k, self.seen_v)
        )
        if not self.packed:
            out, lse = out.flatten(0, 1), lse.transpose(0, 1).flatten(1)
        dout = q.new_zeros(*q.shape[:3], self.v_dim)
        reference = Reference(q, k, v, dout, None, self.blocks, terms=self.terms)
        faults = reference.faults({"out": out[None], "lse": lse[None]})
        assert not faults, "\n".join([*faults, str(self.choices)])
