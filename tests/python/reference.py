"""Plain attention in fp64, and the accuracy rule. Nothing here uses Fulmen.

The rule: an element's error is at most twice the largest error of plain attention done in the input
type, plus a floor of a few roundings of the terms that were summed to give that element.
"""

import math

import torch

from formula import Block, Terms, attention

__all__ = ["Block", "Reference", "Terms", "band", "within"]

FP32_ROUNDING = 2.0**-24
STATISTICS = ("lse", "row_max", "row_sum")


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


def _rounding_of(x, dtype):
    return torch.finfo(dtype).eps / 2 * x.abs().clamp(min=torch.finfo(dtype).smallest_normal)


def _floors(q, k, v, dout, dlse, scale, terms, outcome, dtype, exact_scores):
    """What a few roundings of the summed terms may add to each element of each result."""
    exact, visible, p, ds = outcome.results, outcome.visible, outcome.p, outcome.ds
    rounding, tiny = torch.finfo(dtype).eps / 2, torch.finfo(dtype).smallest_normal
    kv_heads = k.shape[1]
    k, v = (x.repeat_interleave(q.shape[1] // kv_heads, 1) for x in (k, v))

    def largest(x):
        return x.where(visible, 0).amax(-1, keepdim=True)

    def summed(terms, errors, other):
        # Roundings of the terms are independent, so they add in quadrature: 3 times that is more
        # than 5 standard deviations. The sum itself is rounded in fp32 as it grows.
        spread = ((terms * errors).square() @ other.square()).sqrt()
        return 3 * spread + 2 * FP32_ROUNDING * (terms @ other.abs())

    def over_group(x):
        return x.unflatten(1, (kv_heads, -1)).sum(2)

    # An error in a score is the same relative error in its weight. A term counts where it leaves
    # its score any weight.
    score_size = abs(scale) * largest(q.abs() @ k.abs().mT)
    for term in outcome.added.values():
        score_size = score_size + largest(term.detach().abs().where(p > 2**-40, 0))
    if terms.sinks is not None:
        score_size = score_size + terms.sinks.detach().abs().nan_to_num(posinf=0)[:, None, None]
    relative = rounding + FP32_ROUNDING * (score_size.clamp(max=16) if exact_scores else score_size)
    p_size, ds_size = (x.abs().clamp(min=tiny) * visible for x in (p, ds))
    out = summed(p_size * outcome.kept, relative, v) + rounding * exact["out"].abs()

    # ds = p * (dp - dout . out), and the error of that dot product is the same for a whole row.
    delta = (dout * out).norm(dim=-1, keepdim=True)
    delta = delta + 2 * FP32_ROUNDING * largest(dout.abs() @ v.abs().mT * outcome.kept)
    capped = p * outcome.cap_slope
    dq = summed(ds_size, relative, k) + delta * (capped @ k).abs() + summed(capped, delta / 3, k)
    dk = summed(ds_size.mT, relative.mT, q) + (capped * delta).mT @ q.abs()
    dv = summed((p_size * outcome.kept).mT, relative.mT, dout)
    floors = {"dq": abs(scale) * dq, "dk": abs(scale) * over_group(dk), "dv": over_group(dv)}
    floors = {name: x + _rounding_of(exact[name], dtype) for name, x in floors.items()}
    floors["out"] = out + rounding * tiny
    of_lse = 16 * FP32_ROUNDING * (score_size + math.log(k.shape[2]) + 1)
    floors |= {"lse": of_lse, "row_max": of_lse, "row_sum": of_lse * exact["row_sum"]}
    floors["weights"] = of_lse * p + 2**-120 * visible

    # The gradient of a term sums what falls on each of its entries, and so sums errors too.
    shared = p * (delta + FP32_ROUNDING * dlse.abs()) + 2 * FP32_ROUNDING * ds_size
    for name, leaf in terms.trainable().items():
        if name == "sinks":
            size = (dout * exact["out"]).sum(-1, keepdim=True).abs() + dlse.abs()
            by_row = outcome.p_sink * delta  # These are independent from row to row.
            spread = by_row.sum((0, 2, 3)).minimum(2 * by_row.square().sum((0, 2, 3)).sqrt())
            floors["dsinks"] = spread + (outcome.p_sink * of_lse * size).sum((0, 2, 3))
            continue
        term = outcome.added[name].expand(p.shape)
        squares, rest = (
            torch.autograd.grad(term, leaf, errors, retain_graph=True)[0].abs()
            for errors in ((ds_size * relative).square(), shared)
        )
        floors[f"d{name}"] = 3 * (abs(terms.multiplier(name)) * squares).sqrt() + rest
    return floors


class Reference:
    """The exact results of one problem, and how far from them Fulmen's may be.

    Plain attention rounds its scores to the input type, which at large scores leaves it so far off
    that the rule would allow anything. `large_scores` makes it keep them in fp32, as score terms
    do, and `exact_scores` also says that fp32 holds them without error.
    """

    def __init__(
        self,
        q,
        k,
        v,
        dout,
        dlse,
        blocks,
        scale=None,
        *,
        terms=None,
        with_weights=False,
        large_scores=False,
        exact_scores=False,
    ):
        self._terms = terms = terms or Terms()
        self._scale = 1 / math.sqrt(q.shape[3]) if scale is None else scale
        in_fp32 = large_scores or exact_scores or terms.changes_scores()
        self._score_type = torch.float32 if in_fp32 else q.dtype
        self._exact_scores = exact_scores
        shapes = {"out": dout.shape, "dq": q.shape, "dk": k.shape, "dv": v.shape}
        shapes |= dict.fromkeys(STATISTICS, (*q.shape[:3], 1))
        shapes |= {f"d{name}": x.shape for name, x in terms.trainable().items()}
        if with_weights:
            count = len(blocks) if blocks and blocks[0].number is not None else len(q)
            longest = (max(block.visible.shape[axis] for block in blocks) for axis in (-2, -1))
            shapes["weights"] = (count, q.shape[2], *longest)

        def zeros():
            return {name: q.new_zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}

        # Where a floor stays 0, nothing was summed, and the result must be exact.
        self.exact, self._plain, self._floor = zeros(), zeros(), zeros()
        dlse = q.new_zeros(shapes["lse"]) if dlse is None else dlse.transpose(1, 2)[..., None]
        for name in "lse", "row_max":
            self.exact[name].fill_(-math.inf)
        for block in blocks:
            self._add(block, q, k, v, dout, dlse)
        if with_weights:
            for one in self.exact, self._plain, self._floor:
                one["column_sums"] = one["weights"].sum(2)

    def _add(self, block, q, k, v, dout, dlse):
        at_q, at_k = (block.rows, block.queries), (block.rows, block.keys)
        parts = [x.transpose(1, 2) for x in (q[at_q], k[at_k], v[at_k], dout[at_q], dlse[at_q])]
        if parts[0].numel() == 0:
            return
        if parts[1].numel() == 0:
            self._add_sinks_alone(at_q, parts[4])
            return
        wide, single = [x.double() for x in parts], [x.float() for x in parts]
        terms, rough = (self._terms.as_leaves(x) for x in (torch.float64, torch.float32))
        with torch.enable_grad():
            exact = attention(*wide, block, self._scale, terms, torch.float64, torch.float64)
            plain = attention(*single, block, self._scale, rough, self._score_type, q.dtype)
            floors = _floors(*wide, self._scale, terms, exact, q.dtype, self._exact_scores)

        sees, is_seen = exact.visible.any(3, keepdim=True), exact.visible.any(2)[..., None]
        is_seen = is_seen.unflatten(1, (k.shape[2], -1)).any(2)
        takes_part = {"out": sees, "dq": sees, "dk": is_seen, "dv": is_seen}
        floors |= {name: floors[name] * flags for name, flags in takes_part.items()}
        queries, keys = block.visible.shape[-2:]
        for name in self.exact:
            values = exact.results[name], plain.results[name], floors[name].detach()
            for whole, x in zip((self.exact, self._plain, self._floor), values, strict=True):
                if name == "weights":
                    whole[name][block.sequences, :, :queries, :keys] = x
                elif name[1:] in terms.trainable():
                    whole[name] += x
                else:
                    whole[name][at_k if name in ("dk", "dv") else at_q] = x.transpose(1, 2)

    def _add_sinks_alone(self, at_q, dlse):
        if self._terms.sinks is None:
            return
        sinks = self._terms.sinks.detach().double()[:, None]
        for name in STATISTICS:
            exact = sinks.isfinite().double() if name == "row_sum" else sinks
            self.exact[name][at_q] = exact
            self._floor[name][at_q] = 16 * FP32_ROUNDING * exact.abs().nan_to_num(posinf=0)
        dlse = dlse.double() * sinks.isfinite()[..., None]
        for whole in self.exact, self._plain:
            whole["dsinks"] += dlse.sum((0, 2, 3))
        self._floor["dsinks"] += 16 * FP32_ROUNDING * dlse.abs().sum((0, 2, 3))

    def faults(self, results):
        """Describe each of `results`, a dict of tensors by name, that breaks the rule."""
        found = (self._fault(name, result.detach()) for name, result in results.items())
        return [fault for fault in found if fault]

    def _fault(self, name, result):
        exact, floor = self.exact[name], self._floor[name]
        expected_shape = exact[..., 0].mT.shape if name in STATISTICS else exact.shape
        if result.shape != expected_shape:
            return f"{name} has shape {list(result.shape)}, not {list(expected_shape)}"
        if result.numel() == 0:
            return None
        takes_part = floor > 0
        is_by_token = name in ("out", "dq", "dk", "dv", *STATISTICS)
        if not is_by_token:
            floor = floor + _rounding_of(exact, result.dtype)
        result = (result.mT[..., None] if name in STATISTICS else result).double()

        # The statistics are fp32 whatever the inputs are, so they get only their floor.
        plain_error = (self._plain[name] - exact).abs().nan_to_num(nan=0, posinf=0).max()
        allowed = (floor + (0 if name in STATISTICS else 2 * plain_error)) * takes_part
        error = (result - exact).abs().where(result != exact, 0)
        bad = ~(error <= allowed)
        if not bad.any():
            return None

        excess = (error - allowed).nan_to_num(nan=math.inf).where(bad, -1)
        worst = tuple(int(i) for i in torch.unravel_index(excess.argmax().cpu(), excess.shape))
        axes = ("batch", "token", "head", "dim") if is_by_token else ["axis"] * bad.ndim
        extents = ", ".join(
            f"{axis} {_runs(bad.movedim(n, 0).reshape(bad.shape[n], -1).any(1))} of {bad.shape[n]}"
            for n, axis in enumerate(axes)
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
