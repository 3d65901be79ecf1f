"""Lays a mask over JAX arrays."""

import contextlib

import jax

import fulmen._jax
from fulmen import _numpy
from fulmen._sequences import Sequences
from fulmen._types import SEQUENCES, Fields, Visibility
from fulmen.masks import Mask

# The last is what jax.lax.axis_index raises outside the trace.
_NEEDS_TRACE = jax.errors.TracerArrayConversionError, jax.errors.UnexpectedTracerError, NameError


def resolve(mask: Mask, fields: Fields, sequences: Sequences | None) -> Visibility:
    """A mask without JAX arrays is worked out once, on the host, where it may become blocks."""
    q, k = fields["q"], fields["k"]
    arrays = [array for leaf in mask._term().leaves() for array in leaf.arrays()]
    is_on_host = sequences is None or sequences._is_on_host()
    if is_on_host and not any(isinstance(array, jax.Array) for array in arrays):
        packing = (None,) if sequences is None else sequences._resolve(_numpy, q, k)
        # Only calling a predicate shows whether it reads traced values.
        with contextlib.suppress(*_NEEDS_TRACE), jax.ensure_compile_time_eval():
            return mask._resolve(_numpy, q, k, *packing, fixed=sequences)._replace(maps=None)
    return mask._resolve(fulmen._jax, q, k, *[fields.get(name) for name in SEQUENCES])
