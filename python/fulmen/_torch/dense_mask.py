"""Key ranges from a dense mask. It is an operator so that torch.compile can keep its checks."""

import torch
from torch import Tensor

from fulmen._torch.ops import library

library.define(
    "ranges_of_mask(Tensor mask) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe),
)
ranges_of_mask = torch.ops.fulmen.ranges_of_mask.default
"""From (..., heads, queries, keys), boolean or 0 and -inf, to int32 (..., 1, queries, 2)."""

_FAULTS = (
    "values other than 0 and -inf",
    "a row whose visible keys are not one interval",
    "different rows for different heads",
)


def _new_ranges(mask: Tensor) -> Tensor:
    return mask.new_zeros(*mask.shape[:-3], 1, mask.shape[-2], 2, dtype=torch.int32)


def _ranges_of_mask(mask: Tensor) -> Tensor:
    result = _new_ranges(mask)
    if mask.numel() == 0:
        return result
    for axis in range(mask.ndim - 1):
        if mask.stride(axis) == 0:
            mask = mask.narrow(axis, 0, 1)

    if mask.dtype == torch.bool:
        visible, has_bias = mask, mask.new_zeros(())
    else:
        visible = mask == 0
        has_bias = ~(visible | mask.isneginf()).all()
    seen, begin = visible.max(-1)
    end = visible.shape[-1] - visible.flip(-1).max(-1).indices
    ranges = torch.stack([begin, end], -1) * seen[..., None]
    has_holes = (visible.sum(-1, dtype=torch.int32) != ranges[..., 1] - ranges[..., 0]).any()
    first_head = ranges[..., :1, :, :]

    found = torch.stack([has_bias, has_holes, (ranges != first_head).any()]).tolist()
    if any(found):
        raise NotImplementedError(
            f"scaled_dot_product_attention: an attn_mask with {_FAULTS[found.index(True)]} is not "
            "supported."
        )
    return result.copy_(first_head)


library.impl("ranges_of_mask", _ranges_of_mask, "CompositeExplicitAutograd")
torch.library.register_fake(ranges_of_mask, _new_ranges, lib=library)
