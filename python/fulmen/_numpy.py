"""The `Framework` for NumPy arrays: the forward pass, on the CPU."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from fulmen import _core
from fulmen._types import INT32_MAX, Array, Band, Built, Indices

xp = np

_DEFAULT_THREADS = 0
_MOST_REMEMBERED = 8


def operands(q: Array, k: Array, v: Array) -> tuple[Array, ...]:
    for name, array in (("q", q), ("k", k), ("v", v)):
        if not isinstance(array, np.ndarray) or hasattr(array, "mask"):
            raise TypeError(
                f"attention: {name} is a {type(array).__name__}; q, k and v must be all plain "
                "NumPy arrays or all tensors."
            )
        if array.dtype not in (np.float32, np.float16) and array.dtype.name != "bfloat16":
            raise TypeError(
                f"attention: {name} is {array.dtype}; it must be float16, bfloat16 or float32."
            )
        if not array.flags.aligned:
            raise ValueError(
                f"attention: the elements of {name} are not aligned to their size; pass a copy."
            )
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            f"attention: q, k and v must have one type, but are {q.dtype}, {k.dtype} and {v.dtype}."
        )
    return q, k, v


def _exportable(*arrays: Array | None) -> tuple[Array | None, ...]:
    """NumPy cannot export bfloat16, so the extension module takes its bits as uint16."""
    return tuple(
        array if array is None or array.dtype in (np.float32, np.float16) else array.view(np.uint16)
        for array in arrays
    )


def _outputs(q: Array, v: Array, return_lse: bool) -> tuple[Array, Array | None]:
    batch, queries, heads, _ = q.shape
    out = np.empty((batch, queries, heads, v.shape[3]), q.dtype)
    return out, np.empty((batch, heads, queries), np.float32) if return_lse else None


def _workspace(q: Array, words: int) -> Array:
    return np.empty(words, np.float32)


def attention(
    q: Array,
    k: Array,
    v: Array,
    indices: Indices,
    band: Band,
    scale: float | None,
    deterministic: bool,
    status: Array | None,
    return_lse: bool,
) -> tuple[Array, Array | None]:
    out, lse = _outputs(q, v, return_lse)
    arrays = _exportable(q, k, v, out, lse, None, None)
    _core.run(arrays, indices, band, scale, deterministic, _DEFAULT_THREADS, status, _workspace)
    return out, lse


def describe(
    q: Array,
    k: Array,
    v: Array,
    indices: Indices,
    band: Band,
    scale: float | None,
    deterministic: bool,
    return_lse: bool,
) -> tuple[dict[str, Any], None]:
    arrays = _exportable(q, k, v, *_outputs(q, v, return_lse), None, None)
    return _core.describe(arrays, indices, band, scale, deterministic, _DEFAULT_THREADS), None


def is_traced(like: Array) -> bool:
    return False


def may_wait(like: Array) -> bool:
    return True


def place(values: Array, like: Array, copies: dict[Hashable, Array]) -> Array:
    return np.asarray(values)


def remember(
    built: dict[Hashable, Any], key: Hashable, like: Array, build: Callable[[], Built]
) -> Built:
    result: Built | None = built.get(key)
    if result is None:
        if len(built) >= _MOST_REMEMBERED:
            built.clear()
        result = built[key] = build()
    return result


def to_host(values: Array) -> np.ndarray[Any, Any]:
    return np.asarray(values)


def to_int32(values: Array) -> Array:
    if not np.can_cast(values.dtype, np.int32):
        values = values.clip(0 if values.dtype.kind == "u" else -INT32_MAX, INT32_MAX)
    return np.array(values, np.int32)


def arange(count: int, like: Array) -> Array:
    return np.arange(count)


def count_at_most(edges: Array, positions: Array) -> Array:
    counts = [np.searchsorted(row, positions, side="right") for row in edges]
    return np.array(counts, np.int64).reshape(len(edges), len(positions))


def take(rows: Array, columns: Array) -> Array:
    return np.take_along_axis(rows, columns, axis=1)
