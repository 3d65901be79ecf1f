"""What a plan leaves for the runs of every layer."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from fulmen._merge import merge
from fulmen._operands import Quantized, SlotQuantized
from fulmen._plan import Plan
from fulmen._types import Fields
from fulmen.compat.flashinfer import _positions
from fulmen.compat.flashinfer._arguments import EIGHT_BIT, Scoring, Shapes, expect
from fulmen.compat.flashinfer._batch import Batch, zero
from fulmen.compat.flashinfer._custom_mask import Blocks
from fulmen.masks import window

LOG2_E = math.log2(math.e)
_LEAST_SCALE = torch.finfo(torch.float32).tiny  # To the core, a scale of 0 stands for 1.
_MOST_PLANS = 256  # Every layer may have a scale of its own.


class Scales(NamedTuple):
    scores: float = 1.0
    out: float = 1.0
    q: Tensor | None = None
    """Like the next two, for an 8-bit tensor: one, or one for each of its heads."""
    k: Tensor | None = None
    v: Tensor | None = None
    slots: Tensor | None = None
    """For a cache whose v is the front of its k: (pages, page_size, 1, groups)."""
    tail: float = 1.0


@dataclass(frozen=True)
class Step:
    shapes: Shapes
    scoring: Scoring
    batch: Batch
    rows: int
    """Of q."""
    batch_invariant: bool = False
    custom_mask: Blocks | None = None
    _plans: dict[tuple[float, ...], Plan] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        device = self.batch.k_offsets.device
        if self.scoring.positions == "ALIBI":
            _positions.slopes(self.shapes.heads, device)
        if self.scoring.positions == "ROPE_LLAMA":
            self._rates()
        if self.batch.pages is None:
            zero(device)

    def results(
        self,
        q: Tensor,
        out: Tensor | None,
        lse: Tensor | None,
        return_lse: bool,
        out_rows: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Check the caller's buffers, and make those that are missing."""
        rows = q.shape[0], self.shapes.heads
        shape = rows[0] if out_rows is None else out_rows, rows[1], self.shapes.v_dim
        if out is None:
            out = q.new_empty(shape, dtype=self.shapes.out_dtype)
        else:
            expect("out", out, shape, self.shapes.out_dtype)
        if lse is not None:
            expect("lse", lse, rows, torch.float32)
        elif return_lse:
            lse = q.new_empty(rows, dtype=torch.float32)
        return out, lse

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scales: Scales,
        sinks: Tensor | None,
        out: Tensor,
        lse: Tensor | None,
    ) -> None:
        """q is (rows, heads, dim). k and v have tokens before heads. The LSE is to base 2."""
        batch, shapes = self.batch, self.shapes
        expect("q", q, (self.rows, shapes.heads, shapes.qk_dim), shapes.q_dtype)
        front = (None,) if batch.pages is None else (None, batch.page_size)
        for name, x, dim in ("k", k, shapes.qk_dim), ("v", v, shapes.v_dim):
            expect(
                f"{name}, with tokens first,", x, (*front, shapes.kv_heads, dim), shapes.kv_dtype
            )
        if sinks is not None:
            expect("sinks", sinks, (shapes.heads,))

        self.attend(q, k, v, scales, sinks, out, lse)
        if lse is not None:
            lse.mul_(LOG2_E)

    def attend(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        k: Tensor | tuple[Tensor, Tensor],
        v: Tensor,
        scales: Scales,
        sinks: Tensor | None,
        out: Tensor,
        lse: Tensor | None,
    ) -> None:
        """The LSE is natural."""
        batch, device = self.batch, out.device.type
        if torch.is_autocast_enabled(device):
            with torch.autocast(device, enabled=False):
                return self.attend(q, k, v, scales, sinks, out, lse)

        q_dtype = q.dtype if isinstance(q, Tensor) else q[0].dtype
        is_direct = out.dtype not in EIGHT_BIT and (q_dtype in EIGHT_BIT or out.dtype == q_dtype)
        is_direct = is_direct or out.dtype == torch.float32
        wide = out if is_direct else out.new_empty(out.shape, dtype=torch.float32)
        rotates = self.scoring.positions == "ROPE_LLAMA"
        as_cache = batch.pages is None and v.dtype != q_dtype and not rotates
        if as_cache and isinstance(k, Tensor):
            k, v = k[None], v[None]

        # ALiBi moves each request's scores by a constant of its own, which a sink cannot follow.
        has_alibi = self.scoring.positions == "ALIBI" and batch.requests > 0
        late_sinks, sinks = (sinks, None) if has_alibi else (None, sinks)
        if late_sinks is not None and lse is None:
            lse = out.new_empty(out.shape[:2], dtype=torch.float32)
        self._plan(scales, as_cache).run(
            _quantized(_by_request(batch, q), scales.q),
            _quantized(k, scales.k, scales.slots),
            _quantized(v, scales.v, scales.slots),
            sinks=sinks,
            out=_by_request(batch, wide),
            lse=None if lse is None else _by_request(batch, lse).mT,
        )
        if has_alibi and lse is not None:
            lse += _positions.alibi_constants(batch, self.shapes.heads, self._is_causal(), len(lse))
            if late_sinks is not None:
                _add_sinks(wide, lse, late_sinks)
        if abs(scales.out) < _LEAST_SCALE:
            wide *= scales.out
        if out.dtype in EIGHT_BIT:
            wide.clamp_(-torch.finfo(out.dtype).max, torch.finfo(out.dtype).max)
        if not is_direct:
            out.copy_(wide)
        return None

    def _is_causal(self) -> bool:
        return self.scoring.right == 0 and self.custom_mask is None

    def _rates(self) -> Tensor:
        rope = self.scoring.rope_theta, self.scoring.rope_scale
        return _positions.rates(self.shapes.qk_dim, *rope, self.batch.k_offsets.device)

    def _plan(self, scales: Scales, as_cache: bool) -> Plan:
        batch, key = self.batch, (scales.scores, scales.out, scales.tail)
        if (kept := self._plans.get(key)) is not None:
            return kept
        scoring, options = self.scoring, batch.options(as_cache)
        if self.custom_mask is None:
            options["mask"] = window(scoring.left, scoring.right)
        else:
            options["mask"] = self.custom_mask.mask(scoring.left)
        # A tensor that follows from the lengths serves only this run.
        is_derived = as_cache and batch.k_lengths is not None
        if scoring.positions == "ALIBI":
            options["alibi"] = _positions.alibi(batch, self.shapes.heads, self._is_causal())
            is_derived = is_derived or not self._is_causal()
        scale = self.shapes.qk_dim**-0.5 if scoring.scale is None else scoring.scale
        options["scale"], options["softcap"] = scales.scores * scale, scoring.softcap
        options["batch_invariant"] = self.batch_invariant
        moved = {"v_offsets": batch.v_offsets, "out_offsets": batch.out_offsets}
        private: Fields = {name: x for name, x in moved.items() if x is not None}
        if scales.out != 1 and abs(scales.out) >= _LEAST_SCALE:
            private["out_scale"] = scales.out
        if scales.tail != 1:
            private["tail_scale"] = scales.tail
        if scoring.positions == "ROPE_LLAMA":
            private["rotary_rates"] = self._rates()
        made = Plan(_options=cast(Any, options), _private=private)
        if not is_derived and len(self._plans) < _MOST_PLANS:
            self._plans[key] = made
        return made


def _by_request(batch: Batch, rows: Any) -> Any:
    if batch.q_offsets is not None:
        return rows
    if isinstance(rows, tuple):
        return tuple(_by_request(batch, part) for part in rows)
    return rows.view(batch.requests, batch.queries, *rows.shape[1:])


def _quantized(codes: Any, scales: Tensor | None, of_slots: Tensor | None = None) -> Any:
    if of_slots is not None:
        return SlotQuantized(codes, of_slots)
    return codes if scales is None else Quantized(codes, scales)


def _add_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> None:
    alone = out.new_zeros(()).expand_as(out), sinks.float().expand_as(lse).T
    merged = merge([(out, lse.T), alone])
    out.copy_(merged[0])
    lse.copy_(merged[1].T)
