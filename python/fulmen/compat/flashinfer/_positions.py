"""FlashInfer's two encodings of positions."""

import functools
import math

import torch
from torch import Tensor

from fulmen._terms import Alibi
from fulmen.compat.flashinfer._batch import Batch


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


@functools.cache
def rates(dim: int, theta: float, scale: float, device: torch.device) -> Tensor:
    """How far each pair of columns turns with each position, where 2^64 is a circle.

    A plan makes them first, as it does the slopes.
    """
    if dim % 2 != 0:
        raise ValueError(f"flashinfer: ROPE_LLAMA needs an even head dim, not {dim}.")
    turns = [theta ** (-column / dim) / scale / math.tau % 1 for column in range(0, dim, 2)]
    values = [(int(x * 2**64) + 2**63) % 2**64 - 2**63 for x in turns]
    return torch.tensor(values, dtype=torch.int64, device=device)
