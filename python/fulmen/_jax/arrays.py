"""JAX arrays, checked and made. Every one is treated as traced: none is read or kept."""

from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from fulmen import _numpy
from fulmen._types import FLOATS, INT32_MAX, Array, Built, Fields


def plain_operands(q: Any, k: Any, v: Any) -> Fields | None:
    if all(isinstance(x, jax.Array) and x.dtype == q.dtype for x in (k, v)):
        return {"q": q, "k": k, "v": v} if type_name(q.dtype) in FLOATS else None
    return None


def check(name: str, value: Any, q: Array) -> None:
    if not isinstance(value, jax.Array) and type(value) is not np.ndarray:
        raise TypeError(
            f"{name} is a {type(value).__name__}; beside a JAX q, it must be a JAX or NumPy array."
        )


def type_name(dtype: Any) -> str:
    return _numpy.type_name(dtype)


def autocast(array: Array) -> Array:
    return array


def cast(array: Array, dtype: Any) -> Array:
    return jnp.asarray(array, dtype)


def contiguous(array: Array) -> Array:
    return array


def constant(array: Array) -> Array:
    return jax.lax.stop_gradient(array)


def full(shape: tuple[int, ...], value: float, like: Array, dtype: Any) -> Array:
    return jnp.full(shape, value, dtype)


def draw_seed(like: Array) -> NoReturn:
    raise ValueError(
        "attention: JAX has no global generator, so dropout needs a key. Pass "
        "dropout=fulmen.Dropout(p, seed=key)."
    )


def seed_words(name: str, seed: Array) -> Array:
    """Return the C ABI's two int64 as four uint32, which JAX has whatever its settings are."""
    kind = type_name(seed.dtype), seed.shape
    if kind == ("uint32", (4,)):
        return seed
    if kind == ("int64", (2,)):
        return seed.copy().view(np.uint32)
    is_key = jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key) and seed.shape == ()
    if not is_key and kind != ("uint32", (2,)):
        raise TypeError(
            f"{name} is {seed.dtype} {list(seed.shape)}, but must be one key of jax.random, a "
            "Python integer, or the dropout_seed of an earlier call."
        )
    return jax.random.bits(seed, (4,), jnp.uint32)


def needs_gradient(*arrays: Any) -> bool:
    """That shows only when the call is differentiated, which is where gradients are refused."""
    return False


def is_traced(like: Array) -> bool:
    return True


def may_wait(like: Array) -> bool:
    return False


def place(values: Array, like: Array, copies: dict[Hashable, Array]) -> Array:
    return jnp.asarray(values)


def remember(
    built: dict[Hashable, Any], key: Hashable, like: Array, build: Callable[[], Built]
) -> Built:
    return build()


def to_host(values: Array) -> np.ndarray[Any, Any]:
    return np.asarray(values)


def to_int32(values: Array) -> Array:
    check("attention: an array of offsets or lengths", values, values)
    if isinstance(values, np.ndarray):
        return _numpy.to_int32(values)
    if not np.can_cast(values.dtype, np.int32):
        values = values.clip(0 if values.dtype.kind == "u" else -INT32_MAX, INT32_MAX)
    return values.astype(jnp.int32)


def arange(count: int, like: Array) -> Array:
    return jnp.arange(count)


def count_at_most(edges: Array, positions: Array) -> Array:
    return jax.vmap(lambda row: jnp.searchsorted(row, positions, side="right"))(edges)


def take(rows: Array, columns: Array) -> Array:
    return jnp.take_along_axis(rows, columns, axis=1)
