"""The inputs of one workload, which every contender shares."""

import functools
import itertools

import torch

from fulmen._bench.workloads import DTYPES, Workload


class Case:
    """Seeded normal inputs, indexed by (batch, tokens, heads, dim).

    Every workload leaves a query one range of keys: [begin, end), each (batch, queries).
    """

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload = w = workload
        self.device = device
        self.dtype: torch.dtype = getattr(torch, DTYPES[w.dtype])
        self._generator = torch.Generator(device).manual_seed(0)
        self.begin, self.end = self._key_ranges()

        self.q = self._tokens(w.batch, w.query_length, w.heads[0], w.dim[0])
        rows = w.batch, w.seq, w.heads[1]
        self.k = self._tokens(*rows, w.dim[0])
        self.v = self.k[..., : w.dim[1]] if w.mla else self._tokens(*rows, w.dim[1])
        self.bias = self._normal(1, w.heads[0], w.query_length, w.seq) if w.bias else None
        self.inputs = [x for x in (self.q, self.k, self.v, self.bias) if x is not None]
        for tensor in self.inputs:
            tensor.requires_grad_(w.is_training)

    @functools.cached_property
    def sees_a_key(self) -> torch.Tensor:
        """(batch, queries, 1, 1). Peers differ on the other rows, so those take no part."""
        return (self.begin < self.end)[:, :, None, None]

    @functools.cached_property
    def dout(self) -> torch.Tensor:
        w = self.workload
        return self._tokens(w.batch, w.query_length, w.heads[0], w.dim[1]).mul_(self.sees_a_key)

    @functools.cached_property
    def doc_offsets(self) -> torch.Tensor:
        offsets = [0, *itertools.accumulate(self.workload.docs)]
        return torch.tensor(offsets, dtype=torch.int32, device=self.device)

    @functools.cached_property
    def forward_flops(self) -> int:
        visible = int((self.end - self.begin).clamp(min=0).sum())
        return 2 * sum(self.workload.dim) * self.workload.heads[0] * visible

    @functools.cached_property
    def lengths(self) -> torch.Tensor:
        """The keys of each sequence that decodes."""
        return self.end[:, 0].int()

    @functools.cached_property
    def cache_bytes(self) -> int:
        """Those in use, with V counted only where it is not part of K."""
        w = self.workload
        columns = w.dim[0] if w.mla else sum(w.dim)
        return int(self.lengths.sum()) * w.heads[1] * columns * self.dtype.itemsize

    @functools.cached_property
    def paged(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The used pages of k and v in a random order, and their table."""
        w = self.workload
        is_used = torch.arange(0, w.seq, w.page, device=self.device) < self.lengths[:, None]
        used = is_used.flatten().nonzero()[:, 0]
        used = used[torch.randperm(len(used), generator=self._generator, device=self.device)]
        table = torch.zeros_like(is_used, dtype=torch.int32)
        table.view(-1)[used] = torch.arange(len(used), dtype=torch.int32, device=self.device)

        def pages(x: torch.Tensor) -> torch.Tensor:
            return x.view(-1, w.page, *x.shape[2:])[used]

        k = pages(self.k)
        return k, k[..., : w.dim[1]] if w.mla else pages(self.v), table

    @functools.cached_property
    def dense_mask(self) -> torch.Tensor:
        """Boolean (batch or 1, 1, queries, keys), true where the key is seen."""
        rows = self.workload.batch if self.workload.padded or self.workload.spread else 1
        keys = torch.arange(self.workload.seq, device=self.device)
        return (keys >= self.begin[:rows, None, :, None]) & (keys < self.end[:rows, None, :, None])

    def _tokens(self, batch: int, tokens: int, heads: int, dim: int) -> torch.Tensor:
        if self.workload.heads_first:
            return self._normal(batch, heads, tokens, dim).transpose(1, 2)
        return self._normal(batch, tokens, heads, dim)

    def _normal(self, *shape: int) -> torch.Tensor:
        drawn_as = torch.bfloat16 if self.dtype.itemsize == 1 else self.dtype
        values = torch.randn(shape, generator=self._generator, device=self.device, dtype=drawn_as)
        return values.to(self.dtype)

    def _key_ranges(self) -> tuple[torch.Tensor, torch.Tensor]:
        w = self.workload
        position = torch.arange(w.seq - w.query_length, w.seq).expand(w.batch, -1)
        row = torch.arange(w.batch)[:, None]

        begin = torch.zeros_like(position) + row * w.padded
        end = position + 1 if w.causal or w.padded else torch.full_like(position, w.seq)
        if w.docs:
            lengths = torch.tensor(w.docs)
            doc_end = lengths.cumsum(0).repeat_interleave(lengths)
            begin = begin + doc_end - lengths.repeat_interleave(lengths)
            end = end.maximum(begin + w.prefix).minimum(doc_end)
        if w.window is not None:
            begin = begin.maximum(position - w.window)
        if w.spread:
            end = (end * float(w.spread) ** (-row / max(w.batch - 1, 1))).round().long()
        return begin.to(self.device), end.to(self.device)
