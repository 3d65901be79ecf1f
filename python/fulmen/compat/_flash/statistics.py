"""The results beside the output, by the originals' conventions: LSE, softmax_d and S_dmask."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

import fulmen
from fulmen.compat._flash.call import Call
from fulmen.compat._flash.layout import key_ends, locate

_TILE = 128


def to_original_lse(c: Call, lse: Tensor) -> Tensor:
    lse = lse.detach()
    if (shift := _alibi_shift(c)) is not None:
        lse = lse + shift
    if c.version == 2 or c.k.numel() == 0:
        return lse.nan_to_num(math.nan, math.inf, math.inf)
    return lse


def from_original_lse(c: Call, lse: Tensor) -> Tensor:
    expected = [*c.q.shape[:-3], c.q.shape[-2], c.q.shape[-3]]
    if list(lse.shape) != expected:
        raise ValueError(f"softmax_lse is {list(lse.shape)}, but must be {expected}.")
    if (shift := _alibi_shift(c)) is not None:
        lse = lse - shift
    return lse.nan_to_num(math.nan, -math.inf, -math.inf)


def _alibi_shift(c: Call) -> Tensor | None:
    """The causal kernel adds slope * j, not slope * (j - p), so its LSE is larger by slope * p."""
    left, right = c.window
    if c.alibi_slopes is None or right != 0 or (left is not None and left < c.most_keys):
        return None
    keys = key_ends(c) + (0 if c.k_new is None else c.k_new.shape[1])
    keys = keys if c.leftpad_k is None else keys - c.leftpad_k
    slopes: Tensor = torch.atleast_2d(c.alibi_slopes.detach()).float()
    if c.cu_seqlens_q is None:
        from_end = torch.arange(-c.q.shape[1], 0, device=c.q.device)
        return slopes[..., None] * (
            from_end + (keys if isinstance(keys, int) else keys[:, None, None])
        )
    diagonal = keys - c.cu_seqlens_q.diff()
    if len(diagonal) == 0:
        return None
    sequence, place, _ = locate(c.cu_seqlens_q, len(c.q))
    return slopes.expand(len(diagonal), -1)[sequence].T * (place + diagonal[sequence])


def softmax_d(c: Call, dout: Tensor, out: Tensor) -> Tensor:
    """The row sums of dout * out, padded to whole tiles for each sequence."""
    sums = _row_products(dout.detach(), out.detach()).transpose(-1, -2)
    if c.dropout_p:
        sums = sums * (1 - c.dropout_p)
    heads, tokens = sums.shape[-2:]
    if c.cu_seqlens_q is None:
        return pad(sums, (0, -tokens % _TILE)).contiguous()

    sequence, place, is_inside = locate(c.cu_seqlens_q, tokens)
    starts = c.cu_seqlens_q[sequence] + _TILE * sequence
    width = tokens + _TILE * (len(c.cu_seqlens_q) - 1)
    if c.version == 3:
        starts, width = starts // _TILE * _TILE, width + -width % _TILE
    # What belongs to no sequence is added, as 0, to the first column.
    columns = (starts + place).where(is_inside, 0).clamp(0, width - 1)
    return sums.new_zeros(heads, width).index_add_(1, columns, sums.where(is_inside, 0))


def _row_products(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_cuda or a.dtype != b.dtype or a.dtype == torch.float32 or a.numel() == 0:
        return (a.float() * b.float()).sum(-1)
    # Float32 copies would be ten times the traffic of all pairs of heads on the tensor cores.
    pairs = torch.bmm(a.flatten(0, -3), b.flatten(0, -3).mT, out_dtype=torch.float32)
    return pairs.diagonal(dim1=1, dim2=2).reshape(a.shape[:-1])


def signed_weights(c: Call, weights: Tensor, seed: Tensor | None) -> Tensor:
    """S_dmask. The pattern is worked out on the host."""
    weights = weights.detach()
    if seed is not None:
        kept = fulmen.dropout_pattern(fulmen.Dropout(c.dropout_p, seed=seed), weights.shape)
        weights = weights.where(kept, -weights)
    return pad(weights, (0, -weights.shape[3] % _TILE, 0, -weights.shape[2] % _TILE))
