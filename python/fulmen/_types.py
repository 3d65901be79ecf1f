"""The forms in which a call's options reach the extension module."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

Array: TypeAlias = Any
"""A torch.Tensor or a numpy.ndarray."""

Indices: TypeAlias = tuple[Array | None, ...]
"""q_offsets, k_offsets, q_lengths, k_lengths and key_ranges."""

Band: TypeAlias = Sequence[int]
"""The left bound's anchor and distance, then the right bound's."""

Built = TypeVar("Built")

UNBOUNDED, BOTTOM_RIGHT, TOP_LEFT = range(3)  # The values of fulmen_anchor.
INT32_MAX = 2**31 - 1


class Visibility(NamedTuple):
    """A mask in the C ABI's terms, with its tensors on q's device. fulmen.h gives the shapes."""

    band: Band = (UNBOUNDED, 0, UNBOUNDED, 0)
    key_ranges: Array | None = None
    hidden_queries: Array | None = None
    mask: Array | None = None
    """Boolean, with four axes."""
    blocks: Array | None = None
    block_bits: Array | None = None
    block_queries: int = 0
    block_keys: int = 0
    maps: dict[Hashable, Any] | None = None
    """Where `attention` keeps tile maps. It belongs to these very tensors, whose contents never
    change. None if they may change, or if they are traced or were built in a graph capture."""
