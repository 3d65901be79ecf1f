"""All that is known of a pass before its arrays have values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fulmen._types import Array, Fields


class Result(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Call(NamedTuple):
    """Names are those of the fields."""

    backward: bool
    operands: tuple[str, ...]
    numbers: tuple[tuple[str, Any], ...]
    results: tuple[Result, ...]

    def stand_ins(self, operands: Sequence[Array]) -> Fields:
        """Fields to plan with: NumPy arrays with the layouts of XLA's buffers, and no memory."""
        named = (*zip(self.operands, operands, strict=True), *((x.name, x) for x in self.results))
        return {name: _stand_in(name, x) for name, x in named} | dict(self.numbers)

    def attributes(self, more_results: Sequence[str]) -> dict[str, Any]:
        """As binding/xla_call.hpp has them."""
        return {
            "backward": np.int64(self.backward),
            "operands": ",".join(self.operands),
            "results": ",".join([*(x.name for x in self.results), *more_results]),
            **{name: _attribute(value) for name, value in self.numbers},
        }


def _attribute(value: Any) -> Any:
    if isinstance(value, tuple):
        return np.array(value, np.int64)
    return np.float64(value) if isinstance(value, float) else np.int64(value)


def _stand_in(name: str, array: Array) -> np.ndarray[Any, Any]:
    shape, dtype = array.shape, np.dtype(array.dtype)
    if not all(isinstance(extent, int) for extent in shape):
        raise NotImplementedError(f"attention: {name} is {list(shape)}; sizes cannot be symbols.")
    if name == "dropout_seed":
        shape, dtype = (2,), np.dtype(np.int64)
    elif dtype.name == "bfloat16" or dtype.name.startswith("float8"):
        dtype = np.dtype(f"u{dtype.itemsize}")
    strides = [dtype.itemsize] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * max(shape[axis + 1], 1)
    memory = np.empty(32, np.uint8)
    aligned = memory[-memory.ctypes.data % 16 :][:16].view(dtype)
    return np.lib.stride_tricks.as_strided(aligned, shape, strides, writeable=False)
