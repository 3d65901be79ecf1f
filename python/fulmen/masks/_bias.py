"""The keys that an additive mask hides."""

import math

import numpy as np

from fulmen._framework import framework_of, is_jax_array, is_tensor
from fulmen._types import Array
from fulmen.masks._mask import Mask
from fulmen.masks._terms import Outweighed, Table, unbroadcast

# With fewer, finding the hidden tiles would cost more than visiting them.
_LEAST_QUERIES = 64
_LEAST_KEYS = 256


def from_bias(bias: Array, *, max_score: float = 1e38) -> Mask:
    """Hides the keys to which `bias` leaves no weight. Pass it beside that bias to skip tiles.

    Those are the entries of -inf, and those so far below the largest of their row that no scores
    of at most `max_score` in size make up for it. The default is enough for the lowest value of
    bfloat16 and float32. float16's, -65504, needs a `max_score` of at most 32000.
    """
    is_array = is_tensor(bias) or isinstance(bias, np.ndarray) or is_jax_array(bias)
    if not is_array or "float" not in str(bias.dtype):
        kind = getattr(bias, "dtype", type(bias).__name__)
        raise TypeError(f"from_bias: bias must be a floating-point tensor or array, not {kind}.")
    if bias.ndim > 4:
        raise ValueError(f"from_bias: bias must have at most four axes, not {list(bias.shape)}.")
    if not max_score >= 0:
        raise ValueError(f"from_bias: max_score must not be negative, but is {max_score}.")
    shape = (1,) * (4 - bias.ndim) + tuple(bias.shape)
    if shape[3] == 0:
        return Mask()
    bias = unbroadcast(framework_of(bias).constant(bias))
    strong, largest = _strong(bias, max_score)
    return Mask(_terms=(Outweighed(Table(strong, shape), Table(bias == largest, shape)),))


def shown_by(bias: Array, q: Array, k: Array, scale: float | None) -> Array | None:
    """Booleans for one call whose only mask and bias is this tensor, or None if they would not pay.

    The scores are bounded on the device, by the longest rows of q and k.
    """
    if bias.requires_grad or q.shape[1] < _LEAST_QUERIES or bias.shape[-1] < _LEAST_KEYS:
        return None
    if q.numel() == 0 or k.numel() == 0:
        return None
    xp = framework_of(q).xp
    of_q, of_k = (
        xp.linalg.vector_norm(x.detach(), dim=-1, dtype=xp.float32).amax() for x in (q, k)
    )
    factor = q.shape[3] ** -0.5 if scale is None else abs(scale)
    return _strong(unbroadcast(bias), of_q.double() * of_k * factor)[0]


def _strong(bias: Array, max_score: float | Array) -> tuple[Array, Array]:
    """Which entries may get weight, and the largest of each row."""
    xp = framework_of(bias).xp
    largest = xp.amax(bias, -1)[..., None]
    # JAX may lack float64. The margins below are wider than the roundings of float32.
    top = xp.asarray(largest, dtype=xp.float32 if is_jax_array(bias) else xp.float64)
    # exp(-128) is 0 in fp32. The factors allow for the rounding of the scores and of their sums.
    limit = xp.minimum(top * (1 - 2**-20), top * (1 + 2**-20)) - (2.02 * max_score + 128)
    limit = xp.where(limit > -3.4e38, limit.clip(None, 3.4e38), -math.inf)
    return ~(bias <= xp.asarray(limit, dtype=xp.float32)), largest
