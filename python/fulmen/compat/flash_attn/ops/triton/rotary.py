"""The rotary embedding, without autograd."""

from torch import Tensor

from fulmen.compat.flash_attn import _rotation

__all__ = ["apply_rotary"]


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """As `layers.rotary.apply_rotary_emb`. With `conjugate` it turns the other way."""
    cos, sin = _rotation.angles(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen)
    sin = -sin if conjugate else sin
    if not inplace:
        return _rotation.rotated(x.detach(), cos, sin, interleaved)
    _rotation.rotate_in_place(x, cos, sin, interleaved)
    return x
