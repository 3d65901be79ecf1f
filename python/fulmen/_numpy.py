"""The `Framework` for NumPy arrays, on the CPU and without autograd."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from fulmen import _core
from fulmen._types import FLOATS, INT32_MAX, PARTS, Array, Band, Built, Fields, Results, Wanted

xp = np
widened_dtype = np.float32

_FLOAT32 = np.dtype(np.float32)
_DEFAULT_THREADS = 0
_MOST_REMEMBERED = 8


def plain_operands(q: Any, k: Any, v: Any) -> Fields | None:
    for array in q, k, v:
        if type(array) is not np.ndarray or array.dtype != q.dtype or not array.flags.aligned:
            return None
    return {"q": q, "k": k, "v": v} if type_name(q.dtype) in FLOATS else None


def check(name: str, value: Any, q: Array) -> None:
    if not isinstance(value, np.ndarray) or hasattr(value, "mask"):
        raise TypeError(
            f"{name} is a {type(value).__name__}; the arrays of a call must be all plain NumPy "
            "arrays, all tensors or all JAX arrays."
        )
    if not value.flags.aligned:
        raise ValueError(f"{name} is not aligned to the size of its elements; pass a copy.")


def type_name(dtype: Any) -> str:
    if dtype is _FLOAT32:
        return "float32"
    try:
        return str(np.dtype(dtype))
    except TypeError:
        return repr(dtype)


def autocast(array: Array) -> Array:
    return array


def cast(array: Array, dtype: Any) -> Array:
    return array.astype(dtype, copy=False)


def contiguous(array: Array) -> Array:
    return np.ascontiguousarray(array)


def constant(array: Array) -> Array:
    return array


def full(shape: tuple[int, ...], value: float, like: Array, dtype: Any) -> Array:
    return np.full(shape, value, dtype)


def draw_seed(like: Array) -> Array:
    return np.random.randint(0, 2**62, 2, np.int64)  # noqa: NPY002


def needs_gradient(*arrays: Any) -> bool:
    return False


def _exportable(fields: Fields) -> Fields:
    """NumPy cannot export bfloat16, so the extension module takes its bits as uint16."""
    return {
        name: x.view(np.uint16) if isinstance(x, np.ndarray) and x.dtype.kind == "V" else x
        for name, x in fields.items()
    }


def _check_writable(fields: Fields, names: Sequence[str]) -> None:
    for name in names:
        if name in fields and not fields[name].flags.writeable:
            raise ValueError(f"attention: {name} is to be written, but is read-only.")


def _new_results(fields: Fields, wanted: Wanted) -> Fields:
    q = fields["q"]
    batch, queries, heads, _ = q.shape
    out_dtype = q.dtype if wanted.out_dtype is None else wanted.out_dtype

    def rows(is_wanted: bool) -> Array | None:
        return np.empty((batch, heads, queries), np.float32) if is_wanted else None

    shape = wanted.weights_shape
    return {
        "out": np.empty((batch, queries, heads, fields["v"].shape[3]), out_dtype),
        "lse": rows(wanted.lse),
        "row_max": rows(wanted.statistics),
        "row_sum": rows(wanted.statistics),
        "weights": np.empty(shape, wanted.weights_dtype) if shape else None,
    }


def _words(like: Array, count: int) -> Array:
    return np.empty(count, np.int32)


def attend_directly(
    q: Array, k: Any, v: Any, band: Band | None, scale: float | None, return_lse: bool
) -> None:
    return None


def attention(fields: Fields, wanted: Wanted) -> Results:
    _check_writable(fields, ("out", "lse", *(("k", "k_tail", "v") if "new_k" in fields else ())))
    call = _new_results(fields, wanted) | fields
    _core.run(_exportable(call), False, _DEFAULT_THREADS, _words)
    return call["out"], call["lse"], call["row_max"], call["row_sum"], call["weights"]


def attention_with_buffers(fields: Fields, wanted: Wanted) -> tuple[Array, Array]:
    return attention(fields, wanted)[:2]


def signature_of(layer: Fields) -> None:
    return None


def attend_into(fields: Fields, with_lse: bool, out_dtype: Any) -> tuple[Array, Array]:
    return attention_with_buffers(fields, Wanted(with_lse, False, out_dtype))


def attention_backward(fields: Fields, dtype: Any, terms: Sequence[str]) -> Fields:
    _check_writable(fields, ("dq", "dk", "dv"))
    gradients = {
        f"d{name}": np.empty(x.shape, x.dtype if dtype is None or name == "sinks" else dtype)
        for name in (*PARTS, *terms)
        if (x := fields.get(name)) is not None and f"d{name}" not in fields
    }
    gradients |= {name: fields[name] for name in ("dq", "dk", "dv") if name in fields}
    _core.run(_exportable(fields | gradients), True, _DEFAULT_THREADS, _words)
    return gradients


def build_tile_map(masks: Fields, q: Array, k: Array, v: Array) -> Array:
    return _core.build_tile_map(masks, q.shape, k.shape, v.shape, _DEFAULT_THREADS, _words)


def describe(fields: Fields, wanted: Wanted) -> tuple[dict[str, Any], None]:
    arrays = _exportable(fields | _new_results(fields, wanted))
    return _core.describe(arrays, False, _DEFAULT_THREADS), None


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
