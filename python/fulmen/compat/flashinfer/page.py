"""Writing to a paged cache."""

import torch
from torch import Tensor

from fulmen._attention import attention
from fulmen._cache import Cache
from fulmen.compat.flashinfer._arguments import PagedCache, check_layout, expect, pools_of
from fulmen.compat.flashinfer._batch import locate
from fulmen.compat.flashinfer._lengths import check_integers

__all__ = ["append_paged_kv_cache", "get_batch_indices_positions", "get_seq_lens"]


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    """Return each request's number of keys."""
    return (kv_indptr.diff() - 1).clamp(min=0) * page_size + kv_last_page_len


def get_batch_indices_positions(
    append_indptr: Tensor,
    seq_lens: Tensor,
    nnz: int,
    batch_indices: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the request of each of `nnz` new tokens, or -1 beyond the last, and its position.

    `seq_lens` includes the new tokens. The last two arguments are buffers for the results.
    """
    check_integers("seq_lens", seq_lens, None)
    check_integers("append_indptr", append_indptr, len(seq_lens) + 1)
    for name, buffer in ("batch_indices", batch_indices), ("positions", positions):
        if buffer is not None:
            expect(name, buffer, (nnz,), torch.int32)
    request, row = locate(append_indptr, nnz)
    counts = append_indptr.diff()
    exists = (row >= 0) & (row < counts[request])
    found = request.masked_fill(~exists, -1).int()
    places = (row + (seq_lens - counts)[request]).masked_fill(~exists, 0).int()
    return (
        found if batch_indices is None else batch_indices.copy_(found),
        places if positions is None else positions.copy_(places),
    )


def append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: PagedCache,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str = "NHD",
) -> None:
    """Write each token of (tokens, kv_heads, dim) to its position in its request.

    Tokens at the end whose request is -1 are padding. A position outside its request's pages is an
    error on the CPU, and is not written on a GPU.
    """
    check_layout(kv_layout)
    k, v = pools_of(paged_kv_cache, kv_layout)
    expect("append_key", append_key, (None, *k.shape[2:]))
    tokens, page_size = len(append_key), k.shape[1]
    expect("append_value", append_value, (tokens, *v.shape[2:]), append_key.dtype)
    check_integers("batch_indices", batch_indices, tokens)
    check_integers("positions", positions, tokens)
    check_integers("kv_indices", kv_indices, None)
    check_integers("kv_indptr", kv_indptr, len(kv_last_page_len) + 1)
    if tokens == 0:
        return
    if len(kv_indices) == 0 or len(kv_last_page_len) == 0:
        raise ValueError(f"flashinfer: there are {tokens} tokens to append, but no pages.")

    # Each token is a sequence of one page, with no queries.
    request = batch_indices.clamp(0, len(kv_last_page_len) - 1)
    entry = kv_indptr[request] + positions // page_size
    kept = entry.clamp(0, len(kv_indices) - 1)
    exists = (request == batch_indices) & (positions >= 0) & (entry == kept)
    pages = kv_indices[kept].masked_fill(~exists | (entry >= kv_indptr[request + 1]), -1)
    numbers = torch.arange(tokens + 1, device=k.device)
    is_real = batch_indices != -1
    offsets = numbers.minimum((numbers[1:] * is_real).max())
    cache = Cache(positions % page_size * is_real, pages, new_offsets=offsets)
    q = append_key.new_empty(tokens, 0, *append_key.shape[1:])
    attention(q, k, v, cache=cache, new_k=append_key, new_v=append_value)
