"""The forms in which a call's options reach the extension module."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

Array: TypeAlias = Any
"""A torch.Tensor, a jax.Array or a numpy.ndarray."""

Fields: TypeAlias = dict[str, Any]
"""Tensors and numbers, by the names that _core.pyi gives. None is the same as absent."""

Results: TypeAlias = tuple[Array, Array | None, Array | None, Array | None, Array | None]
"""out, lse, row_max, row_sum and weights."""

Band: TypeAlias = Sequence[int]
"""The left bound's anchor and distance, then the right bound's."""

Built = TypeVar("Built")

UNBOUNDED, BOTTOM_RIGHT, TOP_LEFT = range(3)  # The values of fulmen_anchor.
INT32_MAX = 2**31 - 1

FLOATS = ("float16", "bfloat16", "float32")
SEQUENCES = ("q_offsets", "k_offsets", "q_lengths", "k_lengths")
MASKS = ("key_ranges", "hidden_queries", "mask", "blocks", "block_bits")
CACHE = ("cache_lengths", "cache_starts", "page_table", "page_offsets", "new_offsets")
COUNTINGS = ("old", "all", "last_page")  # In the order of fulmen_counting.
NEW_PARTS = ("new_k", "new_k_tail", "new_v")
PARTS = ("q", "k", "v", "q_tail", "k_tail")
TERMS = ("bias", "bias2", "relative_bias", "sinks")
"""With PARTS, the fields that have gradients. That of `name` is the field `"d" + name`."""


class Placement(NamedTuple):
    """Makes results in the memory layout that a front end must return, which spares it a copy.

    Only PyTorch's eager calls follow it, so the front end must take any other layout too.
    """

    new_out: Callable[[Sequence[int], Any], Array] | None = None
    """From the shape and the type."""
    new_gradients: Callable[[], Fields] | None = None
    """Any of dq, dk and dv, for autograd."""


class Wanted(NamedTuple):
    """What the forward pass returns."""

    lse: bool = False
    statistics: bool = False
    """row_max and row_sum."""
    out_dtype: Any = None
    """None stands for q's."""
    weights_shape: Sequence[int] = ()
    """Empty for no weights."""
    weights_dtype: Any = None
    placement: Placement = Placement()


ONLY_OUT = Wanted()
OUT_AND_LSE = Wanted(lse=True)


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
    recent_mask: Array | None = None
