"""The rotary embedding, with autograd. No gradient reaches cos or sin."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fulmen.compat._flash import unpack
from fulmen.compat.flash_attn import _rotation
from fulmen.compat.flash_attn.ops.triton.rotary import apply_rotary

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Turn each pair of columns (a, b) of x into (a cos - b sin, a sin + b cos).

    Args:
        x: (batch, tokens, heads, dim), or (tokens, heads, dim) with `cu_seqlens`.
        cos, sin: (positions, pairs). Columns from 2 * pairs on stay as they are.
        interleaved: Pair neighbours, not the two halves.
        seqlen_offsets: The position of the first token, for all sequences or for each.
    """
    turn = _rotation.angles(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen)
    if inplace:
        return _in_place(x, "x", None, interleaved, [turn])
    return _rotation.rotated(x, *turn, interleaved)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotate q and k in place. k may have tables of its own.

    qkv is (batch, tokens, 3, heads, dim), or (batch, tokens, all heads, dim) with `num_heads_q`.
    """
    q = unpack("qkv", qkv, num_heads_q)[0]
    of_q = of_k = _rotation.angles(q, cos, sin, seqlen_offsets)
    if cos_k is not None or sin_k is not None:
        cos, sin = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
        of_k = _rotation.angles(q, cos, sin, seqlen_offsets)
    return _in_place(qkv, "qkv", num_heads_q, interleaved, [of_q, of_k])


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotate k in place, in (batch, tokens, 2, heads, dim)."""
    turn = _rotation.angles(unpack("kv", kv)[0], cos, sin, seqlen_offsets)
    return _in_place(kv, "kv", None, interleaved, [turn])


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """With a row of cos and sin for each token: (tokens, pairs) or (batch, tokens, pairs)."""
    return _rotation.rotated(x.to(torch.result_type(x, cos)), cos, sin, interleaved)


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turn each pair (a, b) into (-b, a)."""
    axis = -1 if interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-b, a], axis).flatten(-2)


def _in_place(
    x: Tensor,
    form: str,
    heads_of_q: int | None,
    interleaved: bool,
    turns: Sequence[Sequence[Tensor]],
) -> Tensor:
    """`turns` are the cos and sin of the first tensors that x holds."""
    if torch.is_grad_enabled() and x.requires_grad:
        return _InPlace.apply(x, (form, heads_of_q, interleaved), turns)  # type: ignore[no-any-return,no-untyped-call]
    parts = (x,) if form == "x" else unpack(form, x, heads_of_q)
    for part, (cos, sin) in zip(parts, turns, strict=False):
        _rotation.rotate_in_place(part, cos, sin, interleaved)
    return x


class _InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, how: tuple[str, int | None, bool], turns: Any) -> Tensor:
        ctx.how, ctx.turns = how, turns
        return _in_place(x, *how, turns).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        form, heads_of_q, interleaved = ctx.how
        back = [(cos, -sin) for cos, sin in ctx.turns]
        copy = gradient.clone(memory_format=torch.contiguous_format)
        return _in_place(copy, form, heads_of_q, interleaved, back), None, None


class RotaryEmbedding(torch.nn.Module):
    """Makes and keeps the tables. With `scale_base` they are those of XPos."""

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        scale = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", scale, persistent=False)
        # Subclasses and models use these, and the two private methods, by their original names.
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotate qkv in place, or q and kv. With a tensor of offsets, give `max_seqlen`."""
        if max_seqlen is None and isinstance(seqlen_offset, int):
            max_seqlen = seqlen_offset + qkv.shape[1]
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        if self._cos_cached is None:
            raise ValueError("RotaryEmbedding: a tensor as seqlen_offset needs max_seqlen.")
        cos, sin, cos_k, sin_k = (
            self._cos_cached,
            self._sin_cached,
            self._cos_k_cached,
            self._sin_k_cached,
        )
        options: dict[str, Any] = {"interleaved": self.interleaved, "seqlen_offsets": seqlen_offset}
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, cos, sin, cos_k, sin_k, num_heads_q=num_heads_q, **options
            )
        q = apply_rotary_emb(qkv, cos, sin, inplace=True, **options)
        cos, sin = (cos, sin) if cos_k is None else (cos_k, sin_k)
        return q, apply_rotary_emb_kv_(kv, cos, sin, **options)

    def _fractions(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return torch.pow(self.base, self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        old = self._cos_cached
        fits = old is not None and (old.device, old.dtype) == (device, dtype)
        if fits and seqlen <= self._seq_len_cached:
            return
        # Casting the module rounds its buffers, and 16 bits are too few for these angles.
        is_exact = self.inv_freq.dtype == torch.float32
        frequencies = self.inv_freq.to(device) if is_exact else self._compute_inv_freq(device)
        with torch.inference_mode(False):  # Autograd cannot save what inference mode has made.
            position = torch.arange(seqlen, dtype=torch.float32, device=frequencies.device)[:, None]
            cos, sin = (position * frequencies).cos(), (position * frequencies).sin()
            if self.scale is not None and self.scale_base is not None:
                factor = self.scale.to(position) ** ((position - seqlen // 2) / self.scale_base)
                self._cos_k_cached = (cos / factor).to(dtype)
                self._sin_k_cached = (sin / factor).to(dtype)
                cos, sin = cos * factor, sin * factor
            self._cos_cached, self._sin_cached = cos.to(dtype), sin.to(dtype)
        self._seq_len_cached = seqlen
