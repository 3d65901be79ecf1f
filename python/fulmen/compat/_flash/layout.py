"""Where a call's sequences lie, in Fulmen's terms.

FlashAttention takes q and k each as a batch or packed, and either may have used lengths. Fulmen
packs both or neither, unless k is a cache, so a batch beside a packed tensor is seen as packed.
"""

from typing import Any

import torch
from torch import Tensor

import fulmen
from fulmen._framework import framework_of
from fulmen._integers import beside, hold
from fulmen._types import Fields
from fulmen.compat._flash.call import Call


def locate(offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each packed token: its sequence, its place in that, and whether it is in one at all."""
    token = torch.arange(tokens, dtype=offsets.dtype, device=offsets.device)
    sequence = torch.searchsorted(offsets[1:-1].contiguous(), token, right=True)
    return sequence, token - offsets[sequence], (offsets[0] <= token) & (token < offsets[-1])


def key_ends(c: Call) -> Tensor | int:
    """Where each sequence's old keys end, counted from before its left padding."""
    if c.seqused_k is not None:
        return c.seqused_k
    return c.most_keys if c.cu_seqlens_k is None else c.cu_seqlens_k.diff()


def needs_cache(c: Call) -> bool:
    return c.is_cache or not c.page_table is c.kv_batch_idx is c.k_new is None


def has_gaps(x: Tensor) -> bool:
    """Whether x is a batch that cannot be seen as packed without a copy."""
    return x.ndim == 4 and min(x.shape[:2]) > 1 and x.stride(0) != x.shape[1] * x.stride(1)


def suits_cache(c: Call) -> bool:
    """For a call without gradients. Beside a cache, neither side need be packed."""
    if c.k.ndim == 4 and not c.seqused_k is c.leftpad_k is None:
        return True
    return c.q.ndim != c.k.ndim and any(map(has_gaps, (c.q, c.k, c.v)))


class Layout:
    """`options` are for `fulmen.attention`, and `lengths` its private fields.

    Tensors go there through `queries` and `keys`.
    """

    def __init__(self, c: Call, with_bounds: bool = False) -> None:
        self.options: dict[str, Any] = {}
        self.is_cached = needs_cache(c)
        self.lengths: Fields = {}
        are_keys_packed = not (self.is_cached or c.cu_seqlens_k is c.leftpad_k is None)
        is_packed = c.cu_seqlens_q is not None or are_keys_packed
        self.joins_queries = is_packed and c.q.ndim == 4
        self.joins_keys = is_packed and c.k.ndim == 4 and not self.is_cached
        self.k_new, self.v_new = c.k_new, c.v_new
        self._batch = c.q.shape[:2]

        packing: dict[str, Any] = {}
        if self.is_cached:
            self._add_cache(c, is_packed)
        elif is_packed:
            packing = _packed_keys(c)
        if with_bounds:
            packing["max_q_length"] = c.most_queries
            packing["max_k_length"] = None if self.is_cached else c.most_keys
        if is_packed:
            offsets = _row_offsets(c.q) if c.cu_seqlens_q is None else c.cu_seqlens_q
            self.options["sequences"] = fulmen.Sequences(offsets, q_lengths=c.seqused_q, **packing)
            return
        if c.seqused_q is not None:
            self.lengths["q_lengths"] = _entry_lengths("seqused_q", c.seqused_q, c.q)
        if c.seqused_k is not None and not self.is_cached:
            self.lengths["k_lengths"] = _entry_lengths("seqused_k", c.seqused_k, c.q)

    def queries(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1) if self.joins_queries else x

    def keys(self, x: Tensor) -> Tensor:
        if self.is_cached and x.ndim == 3:
            return x[None]
        return x.flatten(0, 1) if self.joins_keys else x

    def rows(self, lse: Tensor) -> Tensor:
        return lse.transpose(0, 1).flatten(1) if self.joins_queries else lse

    def restore_queries(self, x: Tensor) -> Tensor:
        return x.view(*self._batch, *x.shape[1:]) if self.joins_queries else x

    def restore_rows(self, lse: Tensor) -> Tensor:
        if not self.joins_queries:
            return lse
        return lse.view(len(lse), *self._batch).transpose(0, 1).contiguous()

    def _add_cache(self, c: Call, is_packed: bool) -> None:
        lengths, starts, positions = key_ends(c), c.leftpad_k, c.seqlens_rotary
        pages = c.kv_batch_idx if c.page_table is None else c.page_table
        if c.page_table is not None and c.kv_batch_idx is not None:
            pages = c.page_table.index_select(0, c.kv_batch_idx)
        if c.cu_seqlens_k is not None and c.page_table is None:
            # Packed keys are one page, in which all that comes before a sequence is its padding.
            if c.kv_batch_idx is not None:
                raise ValueError("kv_batch_idx picks rows of a batch, but k is packed.")
            first = c.cu_seqlens_k[:-1]
            pages = torch.zeros_like(first)
            positions = pages + lengths if positions is None else positions
            lengths, starts = first + lengths, first if starts is None else first + starts

        new_offsets = c.cu_seqlens_k_new
        if is_packed and new_offsets is None and c.k_new is not None and c.v_new is not None:
            new_offsets = _row_offsets(c.k_new)
            self.k_new, self.v_new = c.k_new.flatten(0, 1), c.v_new.flatten(0, 1)
        self.options["cache"] = fulmen.Cache(lengths, pages, starts=starts, new_offsets=new_offsets)
        if c.rotary_cos is not None:
            self.options["rotary"] = fulmen.Rotary(
                c.rotary_cos,
                c.rotary_sin,
                interleaved=c.rotary_interleaved,
                column=0 if c.qv is None else c.qv.shape[-1],
                positions=positions,
                same_position=not _has_mask(c),
            )


def _entry_lengths(name: str, used: Any, q: Tensor) -> Any:
    return beside(hold(name, used), framework_of(q), q)


def _row_offsets(x: Tensor) -> Tensor:
    return torch.arange(x.shape[0] + 1, dtype=torch.int32, device=x.device) * x.shape[1]


def _packed_keys(c: Call) -> dict[str, Any]:
    offsets = _row_offsets(c.k) if c.cu_seqlens_k is None else c.cu_seqlens_k
    if c.leftpad_k is None:
        return {"k_offsets": offsets, "k_lengths": c.seqused_k}
    starts = offsets + torch.nn.functional.pad(c.leftpad_k, (0, 1))
    return {"k_offsets": starts, "k_lengths": key_ends(c) - c.leftpad_k}


def _has_mask(c: Call) -> bool:
    """By the originals' rules, which drop a side of the window that is too far to matter."""
    left, right = c.window
    if c.causal or c.attention_chunk > 0:
        return True
    if left is not None and left < c.most_keys - (0 if c.version == 2 else 1):
        return True
    return right is not None and right < (c.most_keys if c.version == 2 else c.most_queries - 1)
