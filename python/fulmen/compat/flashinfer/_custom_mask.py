"""A flat custom mask as blocks of bits, so that no request is padded to the longest."""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fulmen._types import Visibility
from fulmen.compat.flashinfer._arguments import tensor
from fulmen.compat.flashinfer._lengths import Values
from fulmen.masks import Mask, window

assert sys.byteorder == "little"  # Bytes of bits are read as words.

_QUERIES, _KEYS = 32, 512  # Of a block.


class Bits:
    """The mask that a plan was given."""

    def __init__(
        self, booleans: Tensor | None, packed: Tensor | None, queries: Values, keys: Values
    ) -> None:
        self.queries, self.keys = queries, keys
        self.bytes = int(_blocks_for(queries * keys, 8).sum())
        """What it takes in FlashInfer's packed form."""
        if packed is not None:
            name, dtype, sizes = "packed_custom_mask", torch.uint8, _blocks_for(queries * keys, 8)
        else:
            name, dtype, sizes = "custom_mask", torch.bool, queries * keys
        self._given = tensor(name, booleans if packed is None else packed).flatten()
        if self._given.dtype != dtype or len(self._given) < sizes.sum():
            raise ValueError(
                f"flashinfer: {name} has {len(self._given)} entries of {self._given.dtype}, but "
                f"the requests need {sizes.sum()} of {dtype}."
            )
        self._given = self._given[: sizes.sum()]
        self.starts = (np.cumsum(sizes) - sizes) * (1 if packed is None else 8)
        """Each request's first bit."""

    def words(self, device: torch.device) -> Tensor:
        """Return at least one, as int32."""
        given = self._given.to(device)
        if given.dtype == torch.uint8:
            return pad(given, (0, 4 - len(given) % 4)).view(torch.int32)
        bits = pad(given.to(torch.uint8), (0, 32 - len(given) % 32)).view(-1, 8)
        bits <<= torch.arange(8, dtype=torch.uint8, device=device)
        return bits.sum(1, dtype=torch.uint8).view(torch.int32)


class Blocks:
    """Tensors that stay in place, and hold any mask within their limits."""

    def __init__(
        self, requests: int, queries: int, keys: int, blocks: int, device: torch.device
    ) -> None:
        rows, columns = (
            max(_blocks_for(*side), 1) for side in ((queries, _QUERIES), (keys, _KEYS))
        )
        shape = max(min(blocks, requests * rows * columns), 1), _QUERIES, _KEYS // 32
        self._table = torch.zeros(requests, 1, rows, columns, dtype=torch.int32, device=device)
        self._bits = torch.zeros(shape, dtype=torch.int32, device=device)
        self.most_keys = columns * _KEYS

    @classmethod
    def fitting(cls, mask: Bits, device: torch.device) -> "Blocks":
        blocks = (_blocks_for(mask.queries, _QUERIES) * _blocks_for(mask.keys, _KEYS)).sum()
        longest = int(mask.queries.max(initial=0)), int(mask.keys.max(initial=0))
        return cls(len(mask.keys), *longest, int(blocks), device)

    @classmethod
    def for_any(
        cls, requests: int, tokens: int, keys: int, scores: int, device: torch.device
    ) -> "Blocks":
        """For up to `tokens` queries and `scores` in all, and `keys` in one request."""
        whole = _blocks_for(scores, _QUERIES * _KEYS)
        edges = _blocks_for(tokens, _QUERIES) + _blocks_for(min(scores, requests * keys), _KEYS)
        return cls(requests, tokens, keys, whole + edges + requests, device)

    def fill(self, mask: Bits) -> None:
        device = self._table.device
        columns = _blocks_for(mask.keys, _KEYS)
        counts = _blocks_for(mask.queries, _QUERIES) * columns
        request = np.repeat(np.arange(len(counts)), counts)
        number = np.arange(len(request))
        row, column = np.divmod(number - (np.cumsum(counts) - counts)[request], columns[request])
        pitch = mask.keys[request]
        corner = mask.starts[request] + row * _QUERIES * pitch + column * _KEYS
        facts = torch.from_numpy(np.stack([request, row, column, number, corner, pitch])).to(device)
        self._table.zero_()
        self._table[facts[0], 0, facts[1], facts[2]] = facts[3].int() + 2

        # Where a block reaches beyond its request, its bits stand for no score.
        corners, pitches = facts[4:, :, None, None]
        rows = torch.arange(_QUERIES, device=device)[:, None]
        first = corners + rows * pitches + torch.arange(0, _KEYS, 32, device=device)
        words = mask.words(device).long()
        pairs = (words & 0xFFFFFFFF) | (words.roll(-1) << 32)
        self._bits[: len(request)] = pairs[(first >> 5).clamp(max=len(words) - 1)] >> (first & 31)

    def mask(self, left: int | None) -> Mask:
        band = window(left, None)._band
        assert band is not None
        return _Lowered(
            band._replace(
                blocks=self._table, block_bits=self._bits, block_queries=_QUERIES, block_keys=_KEYS
            )
        )


class _Lowered(Mask):
    """A mask that is in the C ABI's terms already."""

    __slots__ = ("_forms",)

    def __init__(self, forms: Visibility) -> None:
        super().__init__()
        self._forms = forms

    def _resolve(self, *arguments: Any, **keywords: Any) -> Visibility:
        return self._forms

    _over_cache = _resolve


def _blocks_for(count: Any, size: int) -> Any:
    return -(-count // size)
