"""Reads a plan's offsets and lengths on the host, as FlashInfer's plans do, and checks them."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fulmen._torch.arrays import to_host
from fulmen.compat.flashinfer._arguments import expect, tensor

Values: TypeAlias = np.ndarray[Any, Any]

_INTEGERS = (torch.int32, torch.int64, torch.uint32)


class Side(NamedTuple):
    """The queries or the keys of a batch. The tensors may be on any device."""

    offsets: Tensor
    """Of each request's tokens, or of its entries of `pages`."""
    lengths: Tensor | None
    """With `pages`, of the last page."""
    counts: Values
    """Each request's tokens."""
    end: int
    """The last offset."""
    pages: Tensor | None = None


def check_integers(name: str, values: Tensor, *shape: int | None) -> None:
    expect(name, values, shape)
    if values.dtype not in _INTEGERS:
        raise TypeError(f"flashinfer: {name} is {values.dtype}, but must be int32.")


def read_lengths(name: str, lengths: Tensor, room: Values) -> Values:
    lengths = tensor(name, lengths).flatten()
    check_integers(name, lengths, len(room))
    values = to_host(lengths).astype(np.int64)
    if (is_bad := (values < 0) | (values > room)).any():
        n = int(np.argmax(is_bad))
        raise ValueError(
            f"flashinfer: {name}[{n}] is {values[n]}, but must be from 0 to {room[n]}."
        )
    return values


def read_offsets(name: str, offsets: Tensor, requests: int | None, unit: int = 1) -> Values:
    """The tensor counts `unit` for each token."""
    check_integers(name, offsets, None if requests is None else requests + 1)
    values = to_host(offsets).astype(np.int64)
    if len(values) == 0:
        raise ValueError(f"flashinfer: {name} is empty, but needs one entry more than requests.")
    if (is_bad := (np.diff(values, prepend=0) < 0) | (values >= 2**31)).any():
        n = int(np.argmax(is_bad))
        raise ValueError(
            f"flashinfer: {name} must start at 0 or above, never decrease and fit int32, but "
            f"{name}[{n}] is {values[n]}" + (f", after {values[n - 1]}." if n else ".")
        )
    if (values % unit).any():
        raise ValueError(
            f"flashinfer: with backend 'cudnn', {name} counts elements, so it must hold multiples "
            f"of {unit}."
        )
    return np.asarray(values // unit)


def packed(
    name: str,
    offsets: Tensor,
    requests: int | None = None,
    unit: int = 1,
    lengths_name: str = "",
    lengths: Tensor | None = None,
) -> Side:
    values = read_offsets(name, offsets, requests, unit)
    counts = np.diff(values)
    if lengths is not None:
        counts = read_lengths(lengths_name, lengths, counts)
        lengths = torch.from_numpy(counts)
    return Side(offsets if unit == 1 else offsets // unit, lengths, counts, int(values[-1]))


def read_table(indptr: Tensor, indices: Tensor, requests: int | None) -> Values:
    """Return the offsets."""
    offsets = read_offsets("kv_indptr", indptr, requests)
    check_integers("kv_indices", indices, None)
    if offsets[-1] > len(indices):
        raise ValueError(
            f"flashinfer: kv_indptr ends at {offsets[-1]}, but kv_indices has only {len(indices)} "
            "entries."
        )
    return offsets


def paged(
    indptr: Tensor,
    indices: Tensor,
    last_page_len: Tensor,
    page_size: int,
    requests: int | None,
    seq_lens: Tensor | None,
    block_tables: Tensor | None,
) -> Side:
    """`seq_lens` and `block_tables` win over the other three, and are put into their form."""
    if block_tables is None:
        offsets = read_table(indptr, indices, requests)
        starts, room = offsets[:-1], np.diff(offsets)
    else:
        offsets = read_offsets("kv_indptr", indptr, requests)
        check_integers("block_tables", block_tables, len(offsets) - 1, None)
        room = np.full(len(offsets) - 1, block_tables.shape[1])
        starts, indices = np.arange(len(room)) * room, block_tables.flatten()

    pages = np.diff(offsets)
    if seq_lens is not None:
        counts = read_lengths("seq_lens", seq_lens, room * page_size)
    else:
        last = read_lengths("last_page_len", last_page_len, np.full(len(pages), page_size))
        counts = ((pages - 1) * page_size + last) * (pages > 0)
        if block_tables is None:
            return Side(indptr, last_page_len, counts, int(offsets[-1]), indices)
        read_lengths("the keys' count", torch.from_numpy(counts), room * page_size)

    pages = -(-counts // page_size)
    offsets = np.concatenate([[0], np.cumsum(pages)])
    entries = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], pages)
    return Side(
        torch.from_numpy(offsets),
        torch.from_numpy(counts - (pages - 1).clip(0) * page_size),
        counts,
        int(offsets[-1]),
        indices.int()[torch.from_numpy(entries)],
    )


def check_longest(name: str, bound: int | None, side: Side) -> None:
    if bound is not None and (longest := side.counts.max(initial=0)) > bound:
        raise ValueError(f"flashinfer: {name} is {bound}, but a request has {longest} tokens.")
