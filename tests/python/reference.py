"""Plain attention in fp64, and the accuracy rule. Nothing here uses Fulmen.

The rule: an element's error is at most twice the largest error of plain attention done in the input
type, plus a floor of a few roundings of the terms that were summed to give that element.
"""

import math
from dataclasses import dataclass, field

import torch

FP32_ROUNDING = 2.0**-24


@dataclass
class Block:
    """Queries and keys that make a problem of their own. `visible` is (rows or 1, Sq, Sk)."""

    visible: torch.Tensor
    rows: slice = field(default_factory=lambda: slice(None))
    queries: slice = field(default_factory=lambda: slice(None))
    keys: slice = field(default_factory=lambda: slice(None))


def band(queries, keys, left=None, right=None, align="bottom_right"):
    """The (1, queries, keys) visibility of a window."""
    diagonal = torch.arange(queries)[:, None] + (keys - queries if align == "bottom_right" else 0)
    distance = torch.arange(keys) - diagonal
    visible = torch.ones(1, queries, keys, dtype=torch.bool)
    if left is not None:
        visible &= distance >= -left
    if right is not None:
        visible &= distance <= right
    return visible


def within(ranges, keys):
    """The visibility of (..., 2) ranges."""
    return (ranges[..., :1] <= torch.arange(keys)) & (torch.arange(keys) < ranges[..., 1:])


def _attention(q, k, v, dout, dlse, visible, scale, score_type, weight_type):
    """On (batch, heads, tokens, dim). A cast rounds a value, and its gradient on the way back."""
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    group = q.shape[1] // k.shape[1]

    def rounded(x, dtype):
        return x.to(dtype).to(q.dtype)

    sees_a_key = visible.any(-1, keepdim=True)
    s = rounded(rounded(q @ k.repeat_interleave(group, 1).mT, score_type) * scale, score_type)
    masked = s.where(visible, -math.inf).where(sees_a_key, 0)
    shift = masked.detach().amax(-1, keepdim=True)
    lse = shift + (masked - shift).logsumexp(-1, keepdim=True)
    p = rounded(masked.softmax(-1) * sees_a_key, weight_type)
    out = rounded(p @ v.repeat_interleave(group, 1), weight_type)
    dq, dk, dv, ds = torch.autograd.grad((out, lse), (q, k, v, s), (dout, dlse))
    dq, dk, dv = (rounded(x, weight_type) for x in (dq, dk, dv))
    results = {"out": out, "lse": lse.where(sees_a_key, -math.inf), "dq": dq, "dk": dk, "dv": dv}
    return {name: x.detach() for name, x in results.items()}, p.detach(), ds


def _floors(q, k, v, dout, visible, scale, exact, p, ds, dtype, exact_scores):
    """What a few roundings of the summed terms may add to each element of each result."""
    rounding, tiny = torch.finfo(dtype).eps / 2, torch.finfo(dtype).smallest_normal
    kv_heads = k.shape[1]
    k, v = (x.repeat_interleave(q.shape[1] // kv_heads, 1) for x in (k, v))

    def largest_product(a, b):
        return ((a.abs() @ b.abs().mT) * visible).amax(-1, keepdim=True)

    def summed(terms, errors, other):
        # Roundings of the terms are independent, so they add in quadrature: 3 times that is more
        # than 5 standard deviations. The sum itself is rounded in fp32 as it grows.
        spread = ((terms * errors).square() @ other.square()).sqrt()
        return 3 * spread + 2 * FP32_ROUNDING * (terms @ other.abs())

    def over_group(x):
        return x.unflatten(1, (kv_heads, -1)).sum(2)

    # An error in a score is the same relative error in its weight.
    score_size = abs(scale) * largest_product(q, k)
    relative = rounding + FP32_ROUNDING * (score_size.clamp(max=16) if exact_scores else score_size)
    p_size, ds_size = (x.abs().clamp(min=tiny) * visible for x in (p, ds))
    out = summed(p_size, relative, v) + rounding * exact["out"].abs()

    # ds = p * (dp - dout . out), and the error of that dot product is the same for a whole row.
    delta = (dout * out).norm(dim=-1, keepdim=True) + 2 * FP32_ROUNDING * largest_product(dout, v)
    dq = summed(ds_size, relative, k) + delta * (p @ k).abs() + summed(p, delta / 3, k)
    dk = summed(ds_size.mT, relative.mT, q) + (p * delta).mT @ q.abs()
    dv = summed(p_size.mT, relative.mT, dout)
    floors = {"dq": abs(scale) * dq, "dk": abs(scale) * over_group(dk), "dv": over_group(dv)}
    floors = {name: x + rounding * exact[name].abs().clamp(min=tiny) for name, x in floors.items()}
    floors["out"] = out + rounding * tiny
    floors["lse"] = 16 * FP32_ROUNDING * (score_size + math.log(k.shape[2]) + 1)
    return floors


class Reference:
    """The exact results of one problem, and how far from them Fulmen's may be.

    Plain attention rounds its scores to the input type, which at large scores leaves it so far off
    that the rule would allow anything. `large_scores` makes it keep them in fp32, and
    `exact_scores` also says that fp32 holds them without error.
    """

    def __init__(
        self, q, k, v, dout, dlse, blocks, scale=None, *, large_scores=False, exact_scores=False
    ):
        self._scale = 1 / math.sqrt(q.shape[3]) if scale is None else scale
        self._score_type = torch.float32 if large_scores or exact_scores else q.dtype
        self._exact_scores = exact_scores
        shapes = {"out": dout.shape, "lse": (*q.shape[:3], 1)}
        shapes |= {"dq": q.shape, "dk": k.shape, "dv": v.shape}

        def zeros(dtype):
            return {name: q.new_zeros(shape, dtype=dtype) for name, shape in shapes.items()}

        self.exact, self._plain, self._floor = (zeros(torch.float64) for _ in range(3))
        self._takes_part = zeros(torch.bool)
        self.exact["lse"].fill_(-math.inf)
        dlse = zeros(torch.float32)["lse"] if dlse is None else dlse.transpose(1, 2)[..., None]
        for block in blocks:
            self._add(block, q, k, v, dout, dlse)

    def _add(self, block, q, k, v, dout, dlse):
        at_q, at_k = (block.rows, block.queries), (block.rows, block.keys)
        parts = [x.transpose(1, 2) for x in (q[at_q], k[at_k], v[at_k], dout[at_q], dlse[at_q])]
        if parts[0].numel() == 0 or parts[1].numel() == 0:
            return
        visible = block.visible.to(q.device)[:, None]
        wide, single = [x.double() for x in parts], [x.float() for x in parts]
        with torch.enable_grad():
            exact, p, ds = _attention(*wide, visible, self._scale, torch.float64, torch.float64)
            plain, _, _ = _attention(*single, visible, self._scale, self._score_type, q.dtype)
        floors = _floors(*wide[:4], visible, self._scale, exact, p, ds, q.dtype, self._exact_scores)
        for name in exact:
            at, axis = (at_k, 1) if name in ("dk", "dv") else (at_q, 2)
            self.exact[name][at] = exact[name].transpose(1, 2)
            self._plain[name][at] = plain[name].transpose(1, 2)
            self._floor[name][at] = floors[name].transpose(1, 2)
            self._takes_part[name][at] = visible[:, 0].any(axis)[:, :, None, None]

    def faults(self, results):
        """Describe each of `results`, a dict of tensors by name, that breaks the rule."""
        found = (self._fault(name, result.detach()) for name, result in results.items())
        return [fault for fault in found if fault]

    def _fault(self, name, result):
        exact, takes_part = self.exact[name], self._takes_part[name]
        expected_shape = exact[..., 0].mT.shape if name == "lse" else exact.shape
        if result.shape != expected_shape:
            return f"{name} has shape {list(result.shape)}, not {list(expected_shape)}"
        if result.numel() == 0:
            return None
        result = (result.mT[..., None] if name == "lse" else result).double()

        # The LSE is fp32 whatever the inputs are, so it gets only its floor.
        plain_error = (self._plain[name] - exact).abs().nan_to_num(nan=0, posinf=0).max()
        allowed = (self._floor[name] + (0 if name == "lse" else 2 * plain_error)) * takes_part
        error = (result - exact).abs().where(result != exact, 0)
        bad = ~(error <= allowed)
        if not bad.any():
            return None

        excess = (error - allowed).nan_to_num(nan=math.inf).where(bad, -1)
        worst = tuple(int(i) for i in torch.unravel_index(excess.argmax().cpu(), excess.shape))
        extents = ", ".join(
            f"{axis} {_runs(bad.movedim(n, 0).flatten(1).any(1))} of {bad.shape[n]}"
            for n, axis in enumerate(("batch", "token", "head", "dim"))
        )
        return (
            f"{name}: {int(bad.sum())} of {bad.numel()} wrong ({int(result.isnan().sum())} NaN, "
            f"{int((bad & ~takes_part).sum())} outside the mask), in {extents}. Worst at "
            f"{list(worst)}: {result[worst]:.6g} for {exact[worst]:.6g}, off by {error[worst]:.3g} "
            f"where {allowed[worst]:.3g} is allowed (plain attention: {plain_error:.3g})"
        )


def _runs(flags):
    """The first few runs of true flags, as "0-63,128"."""
    edges = torch.diff(torch.nn.functional.pad(flags.cpu().int(), (1, 1))).nonzero()[:, 0].tolist()
    runs = [
        f"{begin}-{end - 1}" if end - begin > 1 else f"{begin}"
        for begin, end in zip(edges[::2], edges[1::2], strict=True)
    ]
    return ",".join(runs if len(runs) <= 4 else [*runs[:3], "..", runs[-1]])
