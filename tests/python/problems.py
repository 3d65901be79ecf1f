"""Seeded problems across every feature, each with its visibility worked out apart from Fulmen."""

import functools
import itertools
import math
import operator
import random
from dataclasses import dataclass

import torch

import fulmen
from fulmen import masks
from harness import int32, packed_blocks, poison_gaps, randn, run, run_forward
from reference import Block, Reference, band, within

# The (QK dim, V dim) pairs that share each tuned kernel. The first is the one it is tuned for.
DIMS = {
    "d64": [(64, 64), (20, 20), (46, 46), (32, 32), (1, 3), (56, 8)],
    "d128": [(128, 128), (80, 80), (96, 40), (72, 72), (64, 128), (127, 65)],
    "d192": [(192, 128), (160, 72), (136, 128), (190, 46)],
    "d256": [(256, 256), (192, 192), (200, 64), (40, 200), (255, 129)],
}
WIDE_DIMS = {"wide": [(576, 512), (1024, 1024), (257, 8), (24, 1024), (1023, 300), (512, 512)]}
HEADS = [(1, 1), (2, 2), (3, 3), (2, 1), (4, 2), (6, 2), (5, 1)]
TILE_EDGES = [16, 32, 64, 80, 96, 112, 128, 160, 176, 192, 256, 384, 512, 640]


@dataclass(frozen=True)
class Variant:
    """What a GPU kernel is compiled for."""

    dims: str
    dtype: torch.dtype
    packed: bool = False
    ranges: bool = False
    nonpositive_scale: bool = False
    features: tuple[str, ...] = ()
    """From feature_problems.py."""

    def __str__(self):
        flags = [name for name in ("packed", "ranges", "nonpositive_scale") if getattr(self, name)]
        return "-".join([self.dims, str(self.dtype).removeprefix("torch."), *flags, *self.features])


@dataclass(frozen=True)
class Size:
    """Fixes what is otherwise drawn. For packed problems `tokens` is each sequence's most."""

    batch: int
    heads: tuple[int, int]
    tokens: int


def _within_nan(x, order, extra=(0, 0, 0, 0), offset=0, step=1):
    """Copy x into a buffer of NaN whose axes are stored in `order` and longer by `extra`."""
    sizes = [size + more for size, more in zip(x.shape, extra, strict=True)]
    sizes[3] *= step
    buffer = x.new_full((offset + math.prod(sizes),), math.nan)
    stored = buffer[offset:].view([sizes[axis] for axis in order])
    view = stored.permute([order.index(axis) for axis in range(4)])[..., ::step]
    return view[tuple(slice(size) for size in x.shape)].copy_(x)


LAYOUTS = {
    "compact": lambda x: x,
    "head_major": lambda x: _within_nan(x, (0, 2, 1, 3)),
    "token_major": lambda x: _within_nan(x, (1, 0, 2, 3)),
    "sliced": lambda x: _within_nan(x, (0, 1, 2, 3), extra=(0, 3, 1, 8 + -x.shape[3] % 8)),
    "odd_rows": lambda x: _within_nan(x, (0, 1, 2, 3), extra=(0, 0, 0, 1)),
    "unaligned": lambda x: _within_nan(x, (0, 1, 2, 3), offset=1),
    "every_second": lambda x: _within_nan(x, (0, 1, 2, 3), step=2),
    "dim_major": lambda x: _within_nan(x, (0, 2, 3, 1)),
}


class Problem:
    most_tokens = 700

    def __init__(self, device, variant, seed, size=None):
        self._rng = random.Random(f"{variant} {seed}")
        self._device, self._variant, self._size = device, variant, size
        self._notes = [f"seed {seed}"]
        # Every kernel meets its tuned shape in a plain layout before anything odd.
        self._plain = seed % 3 == 0
        self._masks = []
        self.options = {}

        heads = size.heads if size else self._rng.choice(HEADS)
        batch, queries, keys = self._draw_packed() if variant.packed else self._draw_dense(heads[0])
        self._draw_windows()
        if variant.ranges:
            self._draw_ranges(batch, queries, keys)
        self._draw_forms(batch, heads[0], queries, keys)
        if self._masks:
            self._rng.shuffle(self._masks)
            self.options["mask"] = functools.reduce(operator.and_, self._masks)
            self._notes.append(repr(self.options["mask"]))
        self._draw_tensors(batch, queries, keys, *heads)

    def __str__(self):
        return "; ".join(self._notes)

    def faults(self):
        results = run(*self.tensors, self.dlse, **self.options)
        scale = self.options.get("scale")
        reference = Reference(
            *self.tensors, self.dlse, self.blocks, scale, large_scores=self._large_scores
        )
        faults = reference.faults(results)
        if not faults and not torch.equal(
            run_forward(*self.tensors[:3], **self.options), results["out"]
        ):
            faults.append("out changes when no statistics are asked for")
        return faults

    def _draw_forms(self, batch, heads, queries, keys):
        """For the masks that need a tile map."""

    def _length(self, most):
        if self._size and (self._size.batch < 10 or self._rng.random() < 0.7):
            return self._rng.randint(most // 2, most)
        near_edge = self._rng.choice(TILE_EDGES) + self._rng.choice([-1, 0, 1])
        lengths = [self._rng.randint(1, 9), near_edge, *(self._rng.randint(1, most) for _ in "ab")]
        return min(self._rng.choice(lengths), most)

    def _draw_dense(self, heads):
        rng, size = self._rng, self._size
        if size:
            batch, queries, keys = size.batch, size.tokens, size.tokens + rng.choice([0, -37, 41])
        else:
            queries = self._length(self.most_tokens)
            keys = queries if rng.random() < 0.35 else self._length(self.most_tokens)
            affordable = (500_000 if self._device == "cpu" else 10**7) // (heads * queries * keys)
            batch = max(1, min(rng.randint(1, 3), affordable))
        self.blocks = [Block(band(queries, keys))]
        return batch, queries, keys

    def _draw_packed(self):
        rng, size = self._rng, self._size
        count = size.batch if size else rng.choice([1, 2, 3, 5, 8])
        most = size.tokens if size else max(140, self.most_tokens // count)
        empty = 0 if size and count < 10 else 0.15

        def side():
            lengths = [0 if rng.random() < empty else self._length(most) for _ in range(count)]
            gaps = [rng.choice([0, 1, 7, 150]) for _ in lengths] if rng.random() < 0.4 else None
            room = map(operator.add, lengths, gaps or [0] * count)
            offsets = list(itertools.accumulate(room, initial=rng.choice([0, 0, 0, 5])))
            return offsets, gaps and lengths, offsets[-1] + rng.choice([0, 0, 3, 131])

        q_side = side()
        q_offsets, q_lengths, queries = q_side
        k_offsets, k_lengths, keys = q_side if rng.random() < 0.4 else side()
        given = {"q_offsets": q_offsets, "k_offsets": k_offsets}
        given |= {"q_lengths": q_lengths, "k_lengths": k_lengths}
        self.blocks = packed_blocks(**given)
        given = {name: values for name, values in given.items() if values}
        self._notes.append(str(given) if count <= 8 else f"{count} sequences")
        given = {name: self._integers(values) for name, values in given.items()}
        if not all(isinstance(values, list) for values in given.values()):
            for name, axis in ("max_q_length", 1), ("max_k_length", 2):
                given[name] = max(block.visible.shape[axis] for block in self.blocks)
        self.options["sequences"] = fulmen.Sequences(**given)
        return 1, queries, keys

    def _integers(self, values):
        form = self._rng.choice(["list", "int32", "int64", "strided"])
        if form == "list":
            return values
        tensor = int32(values, self._device)
        if form == "strided":
            return torch.stack([tensor, -tensor], -1)[..., 0]
        return tensor.long() if form == "int64" else tensor

    def _draw_windows(self):
        rng = self._rng

        def bound():
            if self._size:
                return rng.randint(0, self._size.tokens)
            near = rng.randint(0, 40)
            return rng.choice([None, 0, near, rng.randint(0, 300), 127, 128, -rng.randint(1, 70)])

        # Over packed sequences, windows from both diagonals take the kernel that has ranges.
        may_mix = self._variant.ranges or not self._variant.packed
        for _ in range(rng.choice([0, 1, 1, 1, 1, 2 if may_mix else 1])):
            align = rng.choice(["bottom_right", "bottom_right", "top_left"])
            left, right = (None, 0) if rng.random() < 0.45 else (bound(), bound())
            if left is not None and right is not None and left + right < 0:
                left, right = (left, 90 - left) if left < right else (90 - right, right)
            self._masks.append(masks.window(left, right, align=align))
            for block in self.blocks:
                block.visible = block.visible & band(*block.visible.shape[1:], left, right, align)

    def _draw_ranges(self, batch, queries, keys):
        rng = self._rng
        draws = [self._key_ranges] + [self._documents, self._padding] * (not self._variant.packed)
        count = 1 if self._size else min(len(draws), rng.choice([1, 1, 2]))
        for draw in rng.sample(draws, count):
            draw(batch if self._size else rng.choice([1, batch, batch]), queries, keys)

    def _key_ranges(self, rows, queries, keys):
        rng = self._rng
        reach = max(1, *(block.visible.shape[2] for block in self.blocks))
        style = rng.choice(["scattered", "runs", "runs", "runs" if self._size else "shared"])

        def one():
            extreme = [(-(2**31), 2**31 - 1), (2**31 - 1, -(2**31)), (0, 0), (reach, reach + 9)]
            ends = sorted(rng.randint(-reach // 4, reach + reach // 4) for _ in range(3))
            return rng.choice(extreme) if rng.random() < 0.15 else (ends[0], ends[2])

        def row():
            pairs = []
            while len(pairs) < queries:
                pairs += [one()] * (1 if style == "scattered" else self._length(300))
            return pairs[:queries]

        values = [[one()] if style == "shared" else row() for _ in range(rows)]
        ranges = int32(values, "cpu").reshape(rows, -1 if queries else len(values[0]), 2)
        self._masks.append(masks.key_ranges(ranges.to(rng.choice(["cpu", self._device]))))
        self._notes.append(f"ranges {style}")
        for block in self.blocks:
            own = ranges.expand(rows, queries, 2)[:, block.queries]
            block.visible = block.visible & within(own, block.visible.shape[2])

    def _documents(self, rows, queries, keys):
        rng, count = self._rng, self._rng.randint(1, 6)
        lengths, visible = [], torch.zeros(rows, queries + keys, keys, dtype=torch.bool)
        for row in range(rows):
            total = rng.choice([keys, keys, rng.randint(0, keys)])
            cuts = [0, *sorted(rng.randint(0, total) for _ in range(count - 1)), total]
            lengths.append([end - begin for begin, end in itertools.pairwise(cuts)])
            for begin, end in itertools.pairwise(cuts):
                visible[row, queries + begin : queries + end, begin:end] = True
        self._masks.append(masks.documents(self._integers(lengths)))
        self._notes.append(f"documents {lengths[:3]}")
        self.blocks[0].visible = self.blocks[0].visible & visible[:, keys:]

    def _padding(self, rows, queries, keys):
        rng, side = self._rng, self._rng.choice(["left", "right"])
        lengths = [rng.choice([keys, *(rng.randint(0, keys) for _ in "ab")]) for _ in range(rows)]
        real = torch.arange(keys) < torch.tensor(lengths)[:, None, None]
        self._masks.append(masks.padding(self._integers(lengths), side=side))
        self._notes.append(f"padding {lengths[:3]}")
        self.blocks[0].visible = self.blocks[0].visible & (real.flip(2) if side == "left" else real)

    def _draw_tensors(self, batch, queries, keys, heads, kv_heads):
        rng, variant = self._rng, self._variant
        dims = (DIMS | WIDE_DIMS)[variant.dims]
        dim, v_dim = dims[0] if self._plain else rng.choice(dims)
        shapes = {
            "q": (batch, queries, heads, dim),
            "k": (batch, keys, kv_heads, dim),
            "v": (batch, keys, kv_heads, v_dim),
            "dout": (batch, queries, heads, v_dim),
        }

        def draw(shape, dtype):
            return randn(*shape, device=self._device, dtype=dtype, seed=rng.getrandbits(31))

        tensors = {name: draw(shape, variant.dtype) for name, shape in shapes.items()}
        self.dlse = None
        if rng.random() < 0.3:
            self.dlse = draw((batch, queries, heads), torch.float32).mT
            self._notes.append("with dlse")
        if variant.packed:
            poison_gaps(self.blocks, *tensors.values(), self.dlse)
        self._draw_scale(dim)

        broadcast = None if self._plain else rng.choice([*shapes, None, None, None, None])
        for name, x in tensors.items():
            layout = rng.choice(["compact", "head_major"] if self._plain else list(LAYOUTS))
            tensors[name] = LAYOUTS[layout](x)
            if name == broadcast and x.numel():
                axis = rng.choice([2, 3] if variant.packed else [0, 1, 2, 3])
                tensors[name] = tensors[name].narrow(axis, 0, 1).expand(x.shape)
                layout += f", broadcast on axis {axis}"
            self._notes.append(f"{name} {list(x.shape)} {layout}")
        self.tensors = list(tensors.values())

    def _draw_scale(self, dim):
        if self._variant.nonpositive_scale:
            factor = self._rng.choice([-1, -1, -0.3, 0, -12])
        else:
            factor = self._rng.choice([None, None, None, 0.3, 3, 12, 60])
        self._large_scores = factor is not None and abs(factor) > 1
        if factor is not None:
            # A scale that fp32 holds exactly is the same number for Fulmen and the reference.
            self.options["scale"] = torch.tensor(factor / math.sqrt(dim)).item()
            self._notes.append(f"scale {self.options['scale']:.4g}")
