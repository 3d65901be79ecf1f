"""FlashInfer's two encodings of positions."""

import functools
import math

import torch
from torch import Tensor

from fulmen._terms import Alibi
from fulmen.compat.flashinfer._arguments import Scoring
from fulmen.compat.flashinfer._batch import Batch, locate


@functools.cache
def slopes(heads: int, device: torch.device) -> Tensor:
    """A plan makes them first, since nothing that is made during a capture may be kept."""
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    values = [2.0 ** (-4 * step / whole) for step in steps]
    return torch.tensor(values, dtype=torch.float32, device=device)


def alibi(batch: Batch, heads: int, is_causal: bool) -> Alibi:
    """Where no visible key is beyond p, -slope * |p - j| is slope * (j - i) less a constant."""
    offset = 0 if is_causal else batch.query_counts() - 1
    return Alibi(slopes(heads, batch.k_offsets.device), offset=offset)


def alibi_constants(batch: Batch, heads: int, is_causal: bool, rows: int) -> Tensor:
    """Return those constants, as (rows, heads)."""
    distances = batch.key_counts() - (batch.query_counts() if is_causal else 1)
    return distances[batch.locate_queries(rows)[0], None] * slopes(heads, distances.device)


def rotate(
    batch: Batch, scoring: Scoring, q: Tensor, k: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return rotated copies. A paged k has a page for each entry of the batch's table."""
    if q.shape[-1] % 2 != 0:
        raise ValueError(f"flashinfer: ROPE_LLAMA needs an even head dim, not {q.shape[-1]}.")
    request, row = batch.locate_queries(q.shape[0])
    of_queries = row + (batch.key_counts() - batch.query_counts())[request]
    of_keys = locate(batch.k_offsets, k.shape[0])[1]
    if batch.pages is not None:
        slots = torch.arange(batch.page_size, device=k.device)
        of_keys = of_keys[:, None] * batch.page_size + slots
    return _turned(q, of_queries, scoring).to(dtype), _turned(k, of_keys, scoring).to(dtype)


def _turned(x: Tensor, positions: Tensor, scoring: Scoring) -> Tensor:
    half = x.shape[-1] // 2
    pairs = torch.arange(half, dtype=torch.float64, device=x.device)
    rates = (pairs * (-math.log(scoring.rope_theta) / half)).exp() / scoring.rope_scale
    angles = positions[..., None, None] * rates
    cos, sin = angles.cos().float(), angles.sin().float()
    a, b = x.float().chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)
