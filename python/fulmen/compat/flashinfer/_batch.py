"""Where a planned batch lies. What follows from it is worked out on the device, for CUDA graphs."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from fulmen._cache import Cache
from fulmen._sequences import Sequences


@dataclass(frozen=True)
class Batch:
    """Its tensors are int32, and are read at every run."""

    k_offsets: Tensor
    """Of each request's tokens, or of its entries of `pages`."""
    k_lengths: Tensor | None = None
    pages: Tensor | None = None
    page_size: int = 1
    counts: Literal["all", "last_page"] = "last_page"
    """What `k_lengths` counts, with `pages`."""
    q_offsets: Tensor | None = None
    q_lengths: Tensor | None = None
    queries: int = 1
    """Of every request, without `q_offsets`."""
    v_offsets: Tensor | None = None
    """With `k_lengths`, if values do not lie as keys do. The next is for the output."""
    out_offsets: Tensor | None = None

    @property
    def requests(self) -> int:
        return self.k_offsets.shape[0] - 1

    def query_counts(self) -> Tensor:
        if self.q_offsets is None:
            return self.k_offsets.new_full((self.requests,), self.queries)
        return self.q_offsets.diff() if self.q_lengths is None else self.q_lengths

    def key_counts(self) -> Tensor:
        steps = self.k_offsets.diff()
        if self.k_lengths is None:
            return steps
        if self.pages is None or self.counts == "all":
            return self.k_lengths
        return ((steps - 1) * self.page_size + self.k_lengths) * (steps > 0)

    def locate_queries(self, rows: int) -> tuple[Tensor, Tensor]:
        if self.q_offsets is not None:
            return locate(self.q_offsets, rows)
        row = torch.arange(rows, device=self.k_offsets.device)
        return row // self.queries, row % self.queries

    def options(self, as_cache: bool) -> dict[str, Any]:
        """For `fulmen.plan`. Packed keys can be a cache of one page, which may have 8 bits."""
        offsets, lengths = self.k_offsets, self.k_lengths
        if self.pages is None and not as_cache:
            assert self.q_offsets is not None
            packing = Sequences(
                self.q_offsets, offsets, q_lengths=self.q_lengths, k_lengths=lengths
            )
            return {"sequences": packing}
        if self.pages is None:
            ends = offsets[1:] if lengths is None else offsets[:-1] + lengths
            cache = Cache(ends, zero(offsets.device).expand(self.requests), starts=offsets[:-1])
        else:
            assert lengths is not None
            cache = Cache(lengths, self.pages, page_offsets=offsets, counts=self.counts)
        if self.q_offsets is None:
            return {"cache": cache}
        return {"cache": cache, "sequences": Sequences(self.q_offsets, q_lengths=self.q_lengths)}


@functools.cache
def zero(device: torch.device) -> Tensor:
    """A plan makes it first, since nothing that is made during a capture may be kept."""
    return torch.tensor(0, dtype=torch.int32, device=device)


def locate(offsets: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each position's request, or the nearest, and its distance from that one's start."""
    positions = torch.arange(count, dtype=offsets.dtype, device=offsets.device)
    request = torch.searchsorted(offsets[1:-1].contiguous(), positions, right=True)
    return request, positions - offsets[request]
