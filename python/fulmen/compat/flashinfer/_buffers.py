"""Puts a plan's tensors on the device. For a CUDA graph, they stay at the same addresses."""

import torch
from torch import Tensor

from fulmen.compat.flashinfer._arguments import expect, tensor
from fulmen.compat.flashinfer._custom_mask import Bits, Blocks
from fulmen.compat.flashinfer._lengths import Side

_MASKED_KEYS = 2**18  # That the blocks of a graph's mask allow one request, at least.


class Buffers:
    """Tensors go by the fields of `Batch`."""

    def __init__(
        self,
        device: torch.device,
        is_fixed: bool,
        callers: dict[str, tuple[str, Tensor | None]],
        mask_buffer: Tensor | None = None,
    ) -> None:
        """`callers` has the names and values of the constructor's arguments."""
        self.is_fixed = is_fixed
        self.held: dict[str, Tensor] = {}
        self._device = device
        self._names = {field: name for field, (name, _) in callers.items()}
        self._mask_buffer = mask_buffer
        self._blocks: Blocks | None = None
        self._most_rows: int | None = None
        if not is_fixed:
            return
        for field, (name, buffer) in callers.items():
            if not isinstance(buffer, Tensor) or buffer.device != device:
                raise ValueError(
                    f"flashinfer: with use_cuda_graph, {name} must be a tensor on {device}."
                )
            expect(name, buffer, (None,), torch.int32)
            self.held[field] = buffer
        requests = len(self.held["k_offsets"]) - 1
        for field, entries in ("q_offsets", requests + 1), ("k_lengths", requests):
            if field in self.held:
                expect(self._names[field], self.held[field], (entries,))

    def check(self, requests: int, pages: Tensor | None) -> None:
        if not self.is_fixed:
            return
        if requests != (fixed := len(self.held["k_offsets"]) - 1):
            raise ValueError(
                f"flashinfer: the batch size is {requests}, but with use_cuda_graph the buffers "
                f"fix it at {fixed}."
            )
        if pages is not None and len(pages) > len(self.held["pages"]):
            raise ValueError(
                f"flashinfer: the plan has {len(pages)} page indices, but {self._names['pages']} "
                f"holds only {len(self.held['pages'])}."
            )

    def keep(
        self,
        queries: Side | None,
        keys: Side,
        non_blocking: bool,
        **others: Tensor | None,
    ) -> dict[str, Tensor]:
        """Return what the runs must read."""
        self.check(len(keys.counts), keys.pages)
        given = {"k_offsets": keys.offsets, "k_lengths": keys.lengths, "pages": keys.pages} | others
        if queries is not None:
            self._most_rows = self._rows_for(queries)
            given |= {"q_offsets": queries.offsets, "q_lengths": queries.lengths}
        non_blocking = non_blocking and self._device.type == "cuda"
        if not self.is_fixed:
            self.held = {
                field: values.to(self._device, torch.int32, non_blocking)
                for field, values in given.items()
                if values is not None
            }
            return dict(self.held)

        for field, values in given.items():
            if field not in self.held and values is not None:
                self.held[field] = torch.empty_like(values, dtype=torch.int32, device=self._device)
            if field in self.held:
                values = self._stand_in(field) if values is None else values
                self.held[field][: len(values)].copy_(values, non_blocking)
        return dict(self.held)

    def room_for(self, mask: Bits, queries: Side, keys: int | None, page_size: int) -> Blocks:
        """It changes no tensor. `keys` is the caller's bound on one request."""
        if not self.is_fixed:
            return Blocks.fitting(mask, self._device)
        self.check(len(mask.keys), None)
        rows, longest = self._rows_for(queries), int(mask.keys.max(initial=0))
        size = (
            0 if self._mask_buffer is None else tensor("custom_mask_buf", self._mask_buffer).numel()
        )
        if self._mask_buffer is None or mask.bytes > size:
            raise ValueError(
                f"flashinfer: with use_cuda_graph, this mask needs a custom_mask_buf of "
                f"{mask.bytes} bytes, but it has {size}."
            )
        if self._blocks is None:
            most = max(_MASKED_KEYS, keys or 0, longest)
            if "pages" in self.held:
                most = min(most, len(self.held["pages"]) * page_size)
            self._blocks = Blocks.for_any(len(mask.keys), rows, most, 8 * size, self._device)
            self._most_rows = rows
        if longest > self._blocks.most_keys:
            raise ValueError(
                f"flashinfer: a request has {longest} keys, but this graph's custom mask allows "
                f"{self._blocks.most_keys}. Give its first plan a larger max_sequence_kv."
            )
        return self._blocks

    def _rows_for(self, queries: Side) -> int:
        if not self.is_fixed or self._most_rows is None:
            return queries.end
        if queries.end > self._most_rows:
            raise ValueError(
                f"flashinfer: qo_indptr ends at {queries.end}, but with use_cuda_graph the first "
                f"plan's {self._most_rows} rows are the limit."
            )
        return self._most_rows

    def _stand_in(self, field: str) -> Tensor:
        """For an optional tensor that an earlier plan had, and that a graph may still read."""
        offsets = self.held["q_offsets" if field[0] in "qo" else "k_offsets"]
        return offsets.diff() if field.endswith("lengths") else offsets
