"""Merges of attention states: v is (tokens, heads, dim), and s its LSE, to base 2."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from fulmen._merge import merge
from fulmen.compat.flashinfer._arguments import expect
from fulmen.compat.flashinfer._step import LOG2_E

__all__ = ["merge_state", "merge_state_in_place", "merge_states"]


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """Return the state over the keys of both."""
    expect("the first v", v_a, (None, None, None))
    expect("the second v", v_b, tuple(v_a.shape), v_a.dtype)
    expect("the first s", s_a, tuple(v_a.shape[:2]))
    expect("the second s", s_b, tuple(v_a.shape[:2]))
    return _merged([(v_a, s_a), (v_b, s_b)])


def merge_state_in_place(
    v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None
) -> None:
    """Merge the other state into v and s, for the tokens where `mask` is true, or for all."""
    new_v, new_s = merge_state(v, s, v_other, s_other)
    if mask is not None:
        expect("mask", mask, (len(v),), torch.bool)
        new_v, new_s = new_v.where(mask[:, None, None], v), new_s.where(mask[:, None], s)
    v.copy_(new_v)
    s.copy_(new_s)


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """Merge along the second axis of v, (tokens, states, heads, dim), and of s."""
    expect("v", v, (None,) * 4)
    expect("s", s, tuple(v.shape[:3]))
    tokens, states, heads, dim = v.shape
    if states == 0:
        return v.new_zeros(tokens, heads, dim), s.float().new_full((tokens, heads), -math.inf)
    return _merged(zip(v.unbind(1), s.unbind(1), strict=True))


def _merged(states: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    v, lse = merge([(v, s.float().T / LOG2_E) for v, s in states])
    return v.contiguous(), (lse.T * LOG2_E).contiguous()
