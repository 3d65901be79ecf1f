"""The `Framework` for JAX arrays."""

import jax

if jax.__version_info__ < (0, 10):
    raise ImportError(f"Fulmen needs JAX 0.10 or later, but this is {jax.__version__}.")

from fulmen._jax.arrays import (
    arange,
    autocast,
    cast,
    check,
    constant,
    contiguous,
    count_at_most,
    draw_seed,
    full,
    is_traced,
    may_wait,
    needs_gradient,
    place,
    plain_operands,
    remember,
    take,
    to_host,
    to_int32,
    type_name,
)
from fulmen._jax.passes import (
    attend_directly,
    attend_into,
    attention,
    attention_backward,
    attention_with_buffers,
    build_tile_map,
    describe,
    signature_of,
)

__all__ = [
    "arange",
    "attend_directly",
    "attend_into",
    "attention",
    "attention_backward",
    "attention_with_buffers",
    "autocast",
    "build_tile_map",
    "cast",
    "check",
    "constant",
    "contiguous",
    "count_at_most",
    "describe",
    "draw_seed",
    "full",
    "is_traced",
    "may_wait",
    "needs_gradient",
    "place",
    "plain_operands",
    "remember",
    "signature_of",
    "take",
    "to_host",
    "to_int32",
    "type_name",
    "widened_dtype",
    "xp",
]

xp = jax.numpy
widened_dtype = xp.bfloat16
