"""Which keys each query sees. Masks combine with `&` and `|`.

A mask is an immutable value: it copies the arrays that it is made from. Make it once and pass it to
every layer, and what the kernels need is built once.
"""

from fulmen.masks._bias import from_bias
from fulmen.masks._mask import Mask, dense
from fulmen.masks._mask import _as_mask as _as_mask
from fulmen.masks._named import (
    blocks,
    causal,
    chunk,
    documents,
    flashmask,
    global_tokens,
    hidden_queries,
    key_ranges,
    padding,
    predicate,
    prefix,
    recent,
    tree,
    window,
)
from fulmen.masks._picture import Picture

__all__ = [
    "Mask",
    "Picture",
    "blocks",
    "causal",
    "chunk",
    "dense",
    "documents",
    "flashmask",
    "from_bias",
    "global_tokens",
    "hidden_queries",
    "key_ranges",
    "padding",
    "predicate",
    "prefix",
    "recent",
    "tree",
    "window",
]
