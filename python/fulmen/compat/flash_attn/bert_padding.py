"""Between padded batches and packed tokens."""

import torch
from torch import Tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the chosen rows, and all of them."""
    return input.index_select(0, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Return `first_axis_dim` rows, which are 0 except at `indices`."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The inverse of `unpad_input`, with zeros for the padding."""
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.view(batch, seqlen, *rows.shape[1:])


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Pack the tokens that either (batch, tokens) mask marks. It waits for the device.

    Returns them, their indices in the flattened batch, cu_seqlens, the greatest length, and each
    row's count in `attention_mask` alone.
    """
    is_used = attention_mask != 0
    is_kept = is_used if unused_mask is None else is_used | (unused_mask != 0)
    return (*_pack(hidden_states, is_kept, is_kept.sum(1)), is_used.sum(1, dtype=torch.int32))


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """As `unpad_input`, for a mask whose rows list the lengths of their sequences, then zeros."""
    lengths = attention_mask_in_length
    is_kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _pack(hidden_states, is_kept, lengths[lengths != 0])


def _pack(x: Tensor, is_kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if is_kept.shape != x.shape[:2]:
        raise ValueError(
            f"The mask is {list(is_kept.shape)}, but must be the [batch, tokens] of hidden_states, "
            f"which is {list(x.shape)}."
        )
    indices = is_kept.flatten().nonzero()[:, 0]
    lengths = torch.cat([lengths.new_zeros(1), lengths])
    offsets = lengths.cumsum(0, dtype=torch.int32)
    return x.flatten(0, 1).index_select(0, indices), indices, offsets, int(lengths.max())
