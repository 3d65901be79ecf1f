"""Plain attention with every score term, in any precision. Nothing here uses Fulmen."""

import math
from dataclasses import dataclass, field, replace

import torch

TRAINABLE = ("bias", "bias2", "table", "sinks")


@dataclass
class Block:
    """Queries and keys that make a problem of their own.

    `visible` is (rows or 1, Sq, Sk) or (rows or 1, heads or 1, Sq, Sk). A packed sequence has a
    `number`, which takes the place of its row in the tensors over the scores.
    """

    visible: torch.Tensor
    rows: slice = field(default_factory=lambda: slice(None))
    queries: slice = field(default_factory=lambda: slice(None))
    keys: slice = field(default_factory=lambda: slice(None))
    number: int | None = None

    @property
    def by_head(self):
        return self.visible if self.visible.ndim == 4 else self.visible[:, None]

    @property
    def sequences(self):
        return self.rows if self.number is None else slice(self.number, self.number + 1)

    def of_sequences(self, x):
        return x if len(x) == 1 else x[self.sequences]

    def of_scores(self, x):
        queries, keys = self.visible.shape[-2:]
        return self.of_sequences(x)[:, :, :queries, :keys]


@dataclass
class Terms:
    """What happens to the scores and the weights. Tensors have all their axes."""

    softcap: float = 0
    slopes: torch.Tensor | None = None
    sqrt: bool = False
    bias: torch.Tensor | None = None
    bias_scale: float = 1
    bias2: torch.Tensor | None = None
    bias2_scale: float = 1
    table: torch.Tensor | None = None
    center: int = 0
    align: str = "bottom_right"
    slopes_offset: int | torch.Tensor = 0
    table_offset: int | torch.Tensor = 0
    sinks: torch.Tensor | None = None
    dropout: float = 0
    keep: torch.Tensor | None = None

    def trainable(self):
        return {name: x for name in TRAINABLE if (x := getattr(self, name)) is not None}

    def as_leaves(self, dtype=None):
        own = {name: x.detach().to(dtype or x.dtype) for name, x in self.trainable().items()}
        return replace(self, **{name: x.requires_grad_() for name, x in own.items()})

    def changes_scores(self):
        return bool(self.softcap or self.slopes is not None or self.trainable())

    def multiplier(self, name):
        return {"bias": self.bias_scale, "bias2": self.bias2_scale}.get(name, 1)

    def _distances(self, block, offset, device):
        queries, keys = block.visible.shape[-2:]
        if torch.is_tensor(offset):
            offset = block.of_sequences(offset).long()[:, None, None, None]
        i, j = (torch.arange(n, device=device) for n in (queries, keys))
        positions = i + (keys - queries if self.align == "bottom_right" else 0)
        return (positions[:, None] - j)[None, None] + offset

    def added(self, block, like):
        """Each term that is added to the block's scores, by name."""
        added = {}
        if self.slopes is not None:
            distance = self._distances(block, self.slopes_offset, like.device).abs().to(like.dtype)
            slopes = block.of_sequences(self.slopes).to(like.dtype)[..., None, None]
            added["slopes"] = -slopes * (distance.sqrt() if self.sqrt else distance)
        for name in "bias", "bias2":
            if (bias := getattr(self, name)) is not None:
                added[name] = self.multiplier(name) * block.of_scores(bias)
        if self.table is not None:
            table = block.of_sequences(self.table)
            index = self.center + self._distances(block, self.table_offset, like.device)
            rows, heads = (torch.arange(n, device=like.device) for n in table.shape[:2])
            index = index.clamp(0, table.shape[2] - 1)
            added["table"] = table[rows[:, None, None, None], heads[:, None, None], index]
        return added

    def kept(self, block, like):
        """What dropout multiplies each weight by."""
        if not self.dropout:
            return like.new_ones(())
        keep = block.of_scores(self.keep).to(like)
        return keep / (1 - self.dropout) if self.dropout < 1 else 0 * keep


@dataclass
class Outcome:
    """One block's results, as (rows, heads, tokens, dim), and what its error bounds need."""

    results: dict
    visible: torch.Tensor
    p: torch.Tensor
    p_sink: torch.Tensor
    kept: torch.Tensor
    ds: torch.Tensor
    cap_slope: torch.Tensor | float
    added: dict


def attention(q, k, v, dout, dlse, block, scale, terms, score_type, weight_type):
    """On (batch, heads, tokens, dim). A cast rounds a value, and its gradient on the way back."""
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    group = q.shape[1] // k.shape[1]

    def rounded(x, dtype):
        return x.to(dtype).to(q.dtype)

    s = rounded(rounded(q @ k.repeat_interleave(group, 1).mT, score_type) * scale, score_type)
    cap_slope = 1
    if terms.softcap:
        s = terms.softcap * (s / terms.softcap).tanh()
        cap_slope = 1 - (s.detach() / terms.softcap).square()
    added = terms.added(block, q)
    s = sum(added.values(), s)
    visible = block.by_head.to(q.device) & (s != -math.inf)

    columns = s.where(visible, -math.inf)
    if terms.sinks is not None:
        columns = torch.cat([columns, terms.sinks[:, None, None].expand(*s.shape[:3], 1)], -1)
    has_score = (columns != -math.inf).any(-1, keepdim=True)
    columns = columns.where(has_score, 0)
    row_max = columns.detach().amax(-1, keepdim=True)
    log_sum = (columns - row_max).logsumexp(-1, keepdim=True)
    lse = row_max + log_sum
    softmax = columns.softmax(-1) * has_score
    p, kept = rounded(softmax[..., : s.shape[3]], weight_type), terms.kept(block, q)
    dropped = rounded(p * kept, weight_type) if terms.dropout else p
    out = rounded(dropped @ v.repeat_interleave(group, 1), weight_type)

    leaves = {"q": q, "k": k, "v": v, **terms.trainable()}
    *gradients, ds = torch.autograd.grad(
        (out, lse), (*leaves.values(), s), (dout, dlse), retain_graph=True
    )
    results = {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}
    results |= {name: rounded(results[name], weight_type) for name in ("dq", "dk", "dv")}
    results |= {"out": out, "weights": p, "row_sum": log_sum.exp() * has_score}
    results |= {"lse": lse.where(has_score, -math.inf)}
    results |= {"row_max": row_max.where(has_score, -math.inf)}
    results = {name: x.detach() for name, x in results.items()}
    p_sink = softmax.detach()[..., s.shape[3] :]
    return Outcome(results, visible, p.detach(), p_sink, kept, ds, cap_slope, added)
