"""One rank's two passes in a ring. A round's transfers run while the one before it computes."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fulmen._attention import attention
from fulmen._backward import attention_backward
from fulmen.distributed._group import Messages
from fulmen.distributed._options import Options
from fulmen.distributed._schedule import Round

_FP32 = torch.finfo(torch.float32)


class Link(Protocol):
    """What the passes need of a Group."""

    def inbox(self, like: Tensor, rows: int) -> Tensor: ...

    def start(self, like: Tensor, sends: Messages, receives: Messages) -> Callable[[], None]: ...


class Ring(NamedTuple):
    link: Link
    rounds: list[Round]
    options: Options


class Softmax(NamedTuple):
    """The results over some keys. Unlike an LSE, the two statistics stay exact at large scores."""

    out: Tensor
    row_max: Tensor
    row_sum: Tensor

    def of_queries(self, queries: slice) -> "Softmax":
        return Softmax(self.out[:, queries], self.row_max[..., queries], self.row_sum[..., queries])

    def absorb(self, part: "Softmax") -> None:
        """In place, spoiling `part`. This one's maximum must be finite."""
        most = torch.maximum(self.row_max, part.row_max)
        added = part.row_max.sub_(most).exp_().mul_(part.row_sum)
        self.row_sum.mul_(self.row_max.sub_(most).exp_()).add_(added)
        self.row_max.copy_(most)
        share = added.div_(self.row_sum.clamp(min=_FP32.tiny))
        self.out.lerp_(part.out, share.mT[..., None])


def _joined(k: Tensor, v: Tensor) -> Tensor:
    """Tokens come first, so that any stretch of them is one message."""
    return torch.cat([k.transpose(0, 1), v.transpose(0, 1)], -1).contiguous()


def _apart(joined: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    by_batch = joined.transpose(0, 1)
    return by_batch[..., :dim], by_batch[..., dim:]


def _keys_by_round(ring: Ring, own: Tensor) -> Iterator[tuple[Round, Tensor]]:
    keys = own
    for now, following in zip(ring.rounds, ring.rounds[1:], strict=False):
        inbox = ring.link.inbox(own, following.keys)
        wait = ring.link.start(
            own,
            [(peer, own[tokens]) for peer, tokens in following.sends],
            [(peer, inbox[tokens]) for peer, tokens in following.receives],
        )
        yield now, keys
        wait()
        keys = inbox
    yield ring.rounds[-1], keys


def forward(ring: Ring, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Softmax:
    batch, queries, heads, dim = q.shape
    out = q.new_zeros(batch, queries, heads, v.shape[3], dtype=torch.float32)
    row_max = out.new_full((batch, heads, queries), _FP32.min)
    total = Softmax(out, row_max, torch.zeros_like(row_max))
    if sinks is not None:
        row_max.copy_(sinks.clamp(min=_FP32.min)[:, None])
        total.row_sum.copy_((sinks != -math.inf)[:, None])

    for now, keys in _keys_by_round(ring, _joined(k, v)):
        for piece in now.pieces:
            part = attention(
                q[:, piece.queries],
                *_apart(keys[piece.keys], dim),
                mask=piece.mask,
                out_dtype=torch.float32,
                extras=("row_max", "row_sum"),
                **ring.options.at(piece.first_query, piece.first_key),
            )
            total.of_queries(piece.queries).absorb(Softmax(*part))
    row_max.masked_fill_(total.row_sum == 0, -math.inf)
    return total._replace(out=out.to(q.dtype))


def backward(
    ring: Ring, q: Tensor, k: Tensor, v: Tensor, total: Softmax, dout: Tensor, dlse: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    dim, own = q.shape[3], _joined(k, v)
    dq, of_own = (x.new_zeros(x.shape, dtype=torch.float32) for x in (q, own))
    finish_return = None
    for now, keys in _keys_by_round(ring, own):
        is_whole = [piece.keys for piece in now.pieces] == [slice(0, now.keys)]
        of_keys = of_own
        if keys is not own:
            of_keys = of_own.new_empty(keys.shape) if is_whole else of_own.new_zeros(keys.shape)
        for piece in now.pieces:
            rows, sums = total.of_queries(piece.queries), of_keys[piece.keys]
            added = sums if is_whole else torch.empty_like(sums)
            dk, dv = _apart(added, dim)
            of_queries, _, _ = attention_backward(
                dout[:, piece.queries],
                q[:, piece.queries],
                *_apart(keys[piece.keys], dim),
                rows.out,
                row_max=rows.row_max,
                row_sum=rows.row_sum,
                dlse=None if dlse is None else dlse[..., piece.queries],
                mask=piece.mask,
                out_dtype=torch.float32,
                dk=dk,
                dv=dv,
                **ring.options.at(piece.first_query, piece.first_key),
            )
            dq[:, piece.queries].add_(of_queries)
            if not is_whole:
                sums += added
        if finish_return is not None:
            finish_return()
        if keys is not own:
            finish_return = _start_return(ring.link, now, of_keys, of_own)
    if finish_return is not None:
        finish_return()
    dk, dv = _apart(of_own, dim)
    return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype)


def _start_return(link: Link, done: Round, of_keys: Tensor, of_own: Tensor) -> Callable[[], None]:
    """The gradients of a round's keys go back the way that the keys came."""
    receives = [(peer, link.inbox(of_own, at.stop - at.start)) for peer, at in done.sends]
    wait = link.start(of_own, [(peer, of_keys[at]) for peer, at in done.receives], receives)

    def finish() -> None:
        wait()
        for (_, tokens), (_, gradients) in zip(done.sends, receives, strict=True):
            of_own[tokens].add_(gradients)

    return finish


def _gradient_of_sinks(sinks: Tensor, total: Softmax, dout: Tensor, dlse: Tensor | None) -> Tensor:
    weights = ((sinks[:, None] - total.row_max).exp() / total.row_sum).where(total.row_sum != 0, 0)
    delta = (dout.float() * total.out).sum(-1).mT
    return (weights * (-delta if dlse is None else dlse - delta)).sum((0, 2))


class RingAttention(torch.autograd.Function):
    """Returns out and lse. The backward pass fetches the keys again, so none are kept."""

    @staticmethod
    def forward(
        ctx: Any, ring: Ring, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        total = forward(ring, q, k, v, sinks)
        ctx.ring = ring
        ctx.save_for_backward(q, k, v, sinks, *total)
        ctx.set_materialize_grads(False)
        return total.out, total.row_max + total.row_sum.log()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, *results = ctx.saved_tensors
        total = Softmax(*results)
        dout = torch.zeros_like(total.out) if dout is None else dout.contiguous()
        with torch.autocast(q.device.type, enabled=False):
            gradients = backward(ctx.ring, q, k, v, total, dout, dlse)
        dsinks = _gradient_of_sinks(sinks, total, dout, dlse) if ctx.needs_input_grad[4] else None
        return None, *gradients, dsinks
