"""The word in which a GPU reports the bad values that only it can read."""

import numpy as np

from fulmen._framework import is_tensor
from fulmen._types import Array

# The FULMEN_BAD_* of fulmen.h.
_FAULTS = {
    1: "q_offsets or q_lengths decrease, overlap or leave q, or a sequence has more queries than a "
    "mask or bias",
    2: "k_offsets or k_lengths decrease, overlap or leave k, or a sequence has more keys than a "
    "mask or bias",
    4: "a cache's lengths, starts, page_offsets or new_offsets do not fit, so nothing was appended "
    "to that sequence",
    8: "a sequence uses a page that is not in the cache",
    16: "a rotary position is not in the tables, so that token was not appended",
}


def check_word(owner: str, status: Array) -> None:
    if not (is_tensor(status) or isinstance(status, np.ndarray)):
        raise TypeError(f"{owner}: status must be a tensor, not {type(status).__name__}.")
    if str(status.dtype) not in ("int32", "torch.int32") or tuple(status.shape) not in ((), (1,)):
        raise ValueError(
            f"{owner}: status must be one int32, but is {status.dtype} {list(status.shape)}."
        )


def check_status(status: Array) -> None:
    """Raise ValueError if a call has reported bad values in the `status` of a Cache or Sequences.

    It waits for the device, and leaves the word at 0.
    """
    check_word("check_status", status)
    bits = int(status.item())
    if bits == 0:
        return
    status[...] = 0
    causes = [cause for bit, cause in _FAULTS.items() if bits & bit]
    if bits & ~sum(_FAULTS):
        raise ValueError(f"check_status: the word is {bits}, which no call sets. Start it at 0.")
    raise ValueError(
        f"attention: {'; '.join(causes)}. The values were clamped, so the results of those "
        f"sequences are wrong (status {bits})."
    )
