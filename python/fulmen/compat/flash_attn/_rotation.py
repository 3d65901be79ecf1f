"""The rotary embedding outside attention, in PyTorch's own operators."""

import torch
from torch import Tensor

from fulmen.compat._flash.layout import locate


def angles(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    offsets: int | Tensor,
    cu_seqlens: Tensor | None = None,
    longest: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Return each token's cos and sin, as float32 (..., tokens, pairs) without gradients.

    Tokens in no sequence, and positions that only a device knows to be past the tables, get the
    angle 0.
    """
    if x.ndim != (4 if cu_seqlens is None else 3):
        raise ValueError(
            f"x is {list(x.shape)}, but must be [batch, tokens, heads, dim], or [tokens, heads, "
            "dim] with cu_seqlens."
        )
    if cos.ndim != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos is {list(cos.shape)} and sin {list(sin.shape)}, but both must be [positions, "
            f"pairs], with at most half of the head dim, {x.shape[-1]}, as pairs."
        )
    cos, sin, tokens = cos.detach(), sin.detach(), x.shape[-3]
    sequences = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
    if isinstance(offsets, Tensor) and offsets.shape != (sequences,):
        raise ValueError(f"seqlen_offsets is {list(offsets.shape)}, but must be [{sequences}].")

    if cu_seqlens is not None:
        if isinstance(longest, int) and isinstance(offsets, int):
            _check_reach(cos, offsets, longest)
        sequence, place, is_turned = locate(cu_seqlens, tokens)
        position = place + (offsets[sequence] if isinstance(offsets, Tensor) else offsets)
        position = position.where(is_turned, -1)
    elif isinstance(offsets, Tensor):
        position = torch.arange(tokens, device=x.device) + offsets[:, None]
    else:
        _check_reach(cos, offsets, tokens)
        return cos[offsets : offsets + tokens].float(), sin[offsets : offsets + tokens].float()
    row = position.clamp(0, len(cos) - 1)
    is_turned = (row == position)[..., None]
    return cos[row].float().where(is_turned, 1), sin[row].float().where(is_turned, 0)


def _check_reach(cos: Tensor, offset: int, tokens: int) -> None:
    if offset < 0 or offset + tokens > len(cos):
        raise ValueError(
            f"{tokens} tokens from position {offset} on do not fit the {len(cos)} positions of cos."
        )


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`cos` and `sin` are (..., tokens, pairs)."""
    pairs = cos.shape[-1]
    axis = -1 if interleaved else -2
    a, b = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    turned = [(a * cos - b * sin).to(x.dtype), (a * sin + b * cos).to(x.dtype)]
    front = torch.stack(turned, axis).flatten(-2)
    return front if 2 * pairs == x.shape[-1] else torch.cat([front, x[..., 2 * pairs :]], -1)


def rotate_in_place(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> None:
    """Unseen by autograd, as in the original, so x may be a leaf or one of several views."""
    front = (x.detach() if torch.compiler.is_compiling() else x.data)[..., : 2 * cos.shape[-1]]
    front.copy_(rotated(front, cos, sin, interleaved))
