"""The forms in which a call's options reach the extension module."""

from collections.abc import Sequence
from typing import Any, TypeAlias

Array: TypeAlias = Any
"""A torch.Tensor or a numpy.ndarray."""

Indices: TypeAlias = tuple[Array | None, ...]
"""q_offsets, k_offsets, q_lengths, k_lengths and key_ranges."""

Band: TypeAlias = Sequence[int]
"""The left bound's anchor and distance, then the right bound's."""

UNBOUNDED, BOTTOM_RIGHT, TOP_LEFT = range(3)  # The values of fulmen_anchor.
INT32_MAX = 2**31 - 1
