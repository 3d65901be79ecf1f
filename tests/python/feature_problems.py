"""Seeded problems that add mask forms, score terms, dropout and the optional results."""

import functools
import math

import numpy as np
import torch

import fulmen
from fulmen import masks
from harness import encode, options_of, poisoned_allocations, randn, run, run_forward
from problems import LAYOUTS, Problem
from reference import Reference, Terms, within

# Each choice changes what a GPU kernel is compiled for. All else is drawn for each problem.
FEATURES = [
    ("mapped",),
    ("softcap",),
    ("alibi", "alibi_sqrt"),
    ("bias", "bias_fp32"),
    ("bias2",),
    ("table",),
    ("sinks",),
    ("dropout", "dropout_mask"),
    ("wide",),
    ("weights",),
]
FORMATS = ["float8_e4m3fn", "float8_e5m2", "hifloat8"]


class FeatureProblem(Problem):
    """It takes the variant's features, and at random tails, 8 bits and the public backward pass."""

    def __init__(self, device, variant, seed, size=None):
        self.most_tokens = 280 if device == "cpu" else 700
        super().__init__(device, variant, seed, size)
        rng, features = self._rng, variant.features
        self.terms = Terms()
        self._draw_terms(features)
        self._draw_dropout(features)
        self._extras = ["row_max", "row_sum"] * (rng.random() < 0.3)
        if "weights" in features:
            self._extras += rng.choice([["weights"], ["column_sums"], ["column_sums", "weights"]])
        if "wide" in features:
            self.options["out_dtype"] = torch.float32
        dim = self.tensors[0].shape[3]
        self._front = (
            rng.choice([dim - dim // 3, rng.randint(1, dim)]) if rng.random() < 0.3 else dim
        )
        self._quantized = {}
        if variant.dtype == torch.bfloat16 and rng.random() < 0.25:
            self._draw_codes()
        self._is_public = bool(self._quantized) or rng.random() < 0.25
        self._notes.append(f"front {self._front}, public {self._is_public}, {self._extras}")

    def faults(self):
        options = self.options | {"extras": self._extras}
        if self._is_public:
            results = self._run_by_hand()
        else:
            q, k, v, dout = self.tensors
            dout = dout.to(options.get("out_dtype", dout.dtype))
            results = run(
                q, k, v, dout, self.dlse, through=self._attend, terms=self.terms, **options
            )
        reference = Reference(
            *(*self.tensors, self.dlse, self.blocks, self.options.get("scale")),
            terms=self.terms,
            with_weights="weights" in self._variant.features,
            large_scores=self._large_scores,
        )
        faults = reference.faults(results)
        again = run_forward(
            *self._operands(*self.tensors)[:3], **self.options, **options_of(self.terms)
        )
        if not faults and not torch.equal(again, results["out"]):
            faults.append("out changes when nothing else is asked for")
        return faults

    def count_masks(self):
        return len(self._masks)

    def _operands(self, *tensors):
        operands = []
        for name, x in zip(("q", "k", "v", "dout"), tensors, strict=False):
            x, wrap = self._quantized.get(name, (x, lambda codes: codes))
            if name in ("q", "k") and self._front < x.shape[3]:
                x = x[..., : self._front], x[..., self._front :].clone()
            operands.append(wrap(x))
        return operands

    def _attend(self, q, k, v, **options):
        return fulmen.attention(*self._operands(q, k, v), **options)

    def _run_by_hand(self):
        q, k, v, dout = self._operands(*self.tensors)
        options = self.options | options_of(self.terms)
        names = ["lse", "row_max", "row_sum", *self._extras]
        wanted = [name for name in ("bias", "sinks") if name in options]
        with poisoned_allocations():
            out, *extras = fulmen.attention(q, k, v, extras=names, **options)
            results = dict(zip(names, extras, strict=True))
            given = {name: results[name] for name in ("row_max", "row_sum")}
            dq, dk, dv, *more = fulmen.attention_backward(
                dout, q, k, v, out, dlse=self.dlse, extras=wanted, **given, **options
            )
        dq, dk = (torch.cat(x, 3) if isinstance(x, tuple) else x for x in (dq, dk))
        more = [x for found in more for x in (found if isinstance(found, tuple) else [found])]
        results |= {f"d{name}": x for name, x in zip(self.terms.trainable(), more, strict=True)}
        return results | {"out": out, "dq": dq, "dk": dk, "dv": dv}

    def _generator(self):
        return torch.Generator().manual_seed(self._rng.getrandbits(31))

    def _scores_shape(self, batch, heads):
        count = len(self.blocks) if self._variant.packed else batch
        longest = [max(block.visible.shape[axis] for block in self.blocks) for axis in (-2, -1)]
        return [count, heads, *(max(n, 1) for n in longest)]

    def _broadcast(self, shape, chance=0.35):
        return [1 if self._rng.random() < chance else n for n in shape]

    def _patches(self, shape):
        """Booleans with wholly true, wholly false and mixed areas."""
        rng, generator = self._rng, self._generator()
        steps = [rng.choice([1, 20, 64, 100]) for _ in "qk"]
        coarse = [math.ceil(n / step) for n, step in zip(shape[2:], steps, strict=True)]
        density = torch.randint(3, (*shape[:2], *coarse), generator=generator) / 2
        density = density.repeat_interleave(steps[0], 2).repeat_interleave(steps[1], 3)
        return torch.rand(shape, generator=generator) < density[:, :, : shape[2], : shape[3]]

    def _hide(self, mask, visible_in):
        self._masks.append(mask)
        for block in self.blocks:
            block.visible = block.by_head & visible_in(block)

    def _draw_forms(self, batch, heads, queries, keys):
        if "mapped" not in self._variant.features:
            return
        forms = [self._booleans, self._block_map, self._pairs_by_query, self._pairs_by_key]
        forms += [self._predicate] * (not self._size)
        for form in self._rng.sample(forms, self._rng.choice([1, 1, 2, 3])):
            form(batch, heads, queries, keys)

    def _booleans(self, batch, heads, queries, keys):
        seen = self._patches(self._broadcast(self._scores_shape(batch, heads)))
        given = self._rng.choice([seen, seen.mT.contiguous().mT]).to(self._device)
        self._hide(given, lambda block: block.of_scores(seen))

    def _block_map(self, batch, heads, queries, keys):
        steps = tuple(self._rng.choice([7, 32, 64, 128]) for _ in "qk")
        shape = self._scores_shape(batch, heads)
        counts = [math.ceil(n / step) for n, step in zip(shape[2:], steps, strict=True)]
        shown = torch.rand(*self._broadcast(shape[:2]), *counts, generator=self._generator()) < 0.6
        seen = shown.repeat_interleave(steps[0], 2).repeat_interleave(steps[1], 3)
        self._hide(masks.blocks(shown, steps), lambda block: block.of_scores(seen))

    def _pairs(self, rows, heads, tokens, reach, pairs):
        run = self._rng.choice([1, 30, 150])
        shape = (rows, heads, tokens // run + 1, 2 * pairs)
        ends = torch.randint(-9, reach + 9, shape, generator=self._generator())
        return ends.sort().values.repeat_interleave(run, 2)[:, :, :tokens]

    @staticmethod
    def _within_either(ranges, width):
        return within(ranges.unflatten(3, (-1, 2)), width).any(3)

    def _pairs_by_query(self, batch, heads, queries, keys):
        reach = self._scores_shape(batch, heads)[3]
        ranges = self._pairs(*self._broadcast([batch, heads]), queries, reach, 2)
        self._hide(
            masks.key_ranges(ranges),
            lambda block: self._within_either(ranges[:, :, block.queries], block.visible.shape[-1]),
        )

    def _pairs_by_key(self, batch, heads, queries, keys):
        rng, reach = self._rng, self._scores_shape(batch, heads)[2]
        own_heads = rng.choice([n for n in range(1, heads + 1) if heads % n == 0])
        ranges = self._pairs(rng.choice([1, batch]), own_heads, keys, reach, rng.choice([1, 2]))
        by_head = ranges.repeat_interleave(heads // own_heads, 1)
        self._hide(
            masks.hidden_queries(ranges),
            lambda block: (
                ~self._within_either(by_head[:, :, block.keys], block.visible.shape[-2]).mT
            ),
        )

    def _predicate(self, batch, heads, queries, keys):
        def shows(b, h, i, j):
            return ((i // 50 + j // 90 + h) % 3 != 0) & ((i + 2 * j) % 7 != 0) | (j < 130) & (
                i > 99
            )

        def visible_in(block):
            h, i, j = torch.meshgrid(
                *map(torch.arange, (heads, *block.visible.shape[-2:])), indexing="ij"
            )
            return shows(0, h, i, j)[None]

        self._hide(masks.predicate(shows), visible_in)

    def _normal(self, shape, dtype, size=1):
        seed = self._rng.getrandbits(31)
        return size * randn(*shape, device=self._device, dtype=dtype, seed=seed)

    def _draw_bias(self, name, shape, dtype):
        rng = self._rng
        values = self._normal(self._broadcast(shape), dtype, rng.choice([1, 1, 8]))
        scale = rng.choice([1, 1, 0.25, -1.5])
        if scale > 0 and rng.random() < 0.25:
            values.masked_fill_(~self._patches(values.shape).to(self._device), -math.inf)
        layout = "compact" if self._plain else rng.choice(list(LAYOUTS))
        setattr(self.terms, name, LAYOUTS[layout](values))
        setattr(self.terms, f"{name}_scale", scale)
        self._notes.append(f"{name} {list(values.shape)} {layout} times {scale}")

    def _draw_terms(self, features):
        rng, terms, dtype = self._rng, self.terms, self._variant.dtype
        shape = self._scores_shape(*self.tensors[0].shape[0:3:2])
        if "softcap" in features:
            terms.softcap = rng.choice([0.5, 3.0, 30.0])
        if "alibi" in features or "alibi_sqrt" in features:
            terms.slopes = self._normal(self._broadcast(shape[:2]), torch.float32, 0.05)
            terms.sqrt = "alibi_sqrt" in features
        if "bias" in features or "bias_fp32" in features:
            self._draw_bias("bias", shape, dtype if "bias" in features else torch.float32)
        if "bias2" in features:
            self._draw_bias("bias2", shape, torch.float16)
        if "table" in features:
            distances = rng.choice([1, 9, 64, shape[2] + shape[3]])
            terms.table = self._normal([*self._broadcast(shape[:2]), distances], torch.float32, 2)
            terms.center = rng.choice([distances // 2, rng.randint(-20, distances + 20)])
        if "sinks" in features:
            terms.sinks = self._normal(shape[1:2], torch.float32, 3)
        terms.align = rng.choice(["bottom_right", "top_left"])
        if rng.random() < 0.3:
            offsets = torch.randint(-200, 200, shape[:1], generator=self._generator())
            terms.slopes_offset = terms.table_offset = offsets.to(self._device)
        elif rng.random() < 0.5:
            terms.slopes_offset, terms.table_offset = rng.randint(-99, 99), rng.randint(-99, 99)
        self._notes.append(f"softcap {terms.softcap}, {terms.align}")

    def _draw_dropout(self, features):
        rng, terms = self._rng, self.terms
        shape = self._scores_shape(*self.tensors[0].shape[0:3:2])
        if "dropout" in features:
            terms.dropout = rng.choice([0.1, 0.5, 0.9])
            seed = {"seed": rng.getrandbits(64), "offset": rng.getrandbits(64)}
            if rng.random() < 0.5:
                words = np.array(list(seed.values()), np.uint64).view(np.int64)
                seed = {"seed": torch.from_numpy(words).to(self._device)}
            dropout = fulmen.Dropout(terms.dropout, **seed)
            terms.keep = torch.as_tensor(fulmen.dropout_pattern(dropout, shape))
        elif "dropout_mask" in features:
            terms.dropout = rng.choice([0.25, 0.5])
            terms.keep = self._patches([*self._broadcast(shape[:3], 0.2), shape[3]])
            bits = torch.from_numpy(np.packbits(terms.keep.numpy(), 3, bitorder="little"))
            name, given = rng.choice([("keep", terms.keep), ("keep_bits", bits)])
            dropout = fulmen.Dropout(terms.dropout, **{name: given.to(self._device)})
        else:
            return
        self.options["dropout"] = dropout
        self._notes.append(f"dropout {terms.dropout}")

    def _draw_codes(self):
        """The scales are powers of two, so that bfloat16 holds the decoded values exactly."""
        rng, name = self._rng, self._rng.choice(FORMATS)
        count, _, *longest = self._scores_shape(len(self.tensors[0]), 1)
        for n, operand in enumerate(["q", "k", "v", "dout"][: rng.choice([3, 4])]):
            x, by_query = self.tensors[n], operand in ("q", "dout")
            block = rng.choice([None, 1, 50, 128])
            blocks = math.ceil(longest[0 if by_query else 1] / block) if block else 1
            shape = (*self._broadcast([count, x.shape[2]]), blocks)
            scales = 2.0 ** torch.randint(-3, 2, shape, generator=self._generator()).to(
                self._device
            )
            by_token = torch.ones_like(x[..., :1], dtype=torch.float32).contiguous()
            for one in self.blocks:
                own = by_token[:, one.queries if by_query else one.keys]
                index = torch.arange(own.shape[1]) // (block or 2**30)
                own.copy_(one.of_sequences(scales)[:, :, index].mT[..., None])
            codes, values = encode(x / by_token, name)
            self.tensors[n] = (values * by_token).to(x.dtype)
            options = {"scales": scales if block else scales[..., 0], "block": block}
            if name == "hifloat8":
                options["format"] = name
            else:
                codes = codes.view(getattr(torch, name))
            self._quantized[operand] = codes, functools.partial(fulmen.Quantized, **options)
        self._notes.append(f"{name}: {list(self._quantized)}")
