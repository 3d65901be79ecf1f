"""What the rest of the package needs from an array library, and which one an array belongs to."""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from fulmen import _numpy
from fulmen._types import Array, Band, Built, Fields, Results, Wanted


class Framework(Protocol):
    """Implemented by the modules `_numpy`, `_torch` and `_jax`."""

    @property
    def xp(self) -> Any:
        """The library itself, for the functions that all three spell alike."""

    @property
    def widened_dtype(self) -> Any:
        """The default type of the results of 8-bit inputs."""

    def plain_operands(self, q: Any, k: Any, v: Any) -> Fields | None:
        """Return the fields q, k and v if these are plain arrays of one floating-point type."""

    def check(self, name: str, value: Any, q: Array) -> None:
        """Raise unless the kernels can read `value` beside q."""

    def type_name(self, dtype: Any) -> str:
        """Such as "bfloat16" and "float8_e4m3fn"."""

    def autocast(self, array: Array) -> Array: ...

    def cast(self, array: Array, dtype: Any) -> Array: ...

    def contiguous(self, array: Array) -> Array: ...

    def constant(self, array: Array) -> Array:
        """Return its values without their gradient."""

    def full(self, shape: tuple[int, ...], value: float, like: Array, dtype: Any) -> Array: ...

    def draw_seed(self, like: Array) -> Array:
        """Return two int64 from the library's global generator for the device of `like`."""

    def needs_gradient(self, *arrays: Any) -> bool:
        """Whether one of them is an array whose gradient is being recorded."""

    def attend_directly(
        self, q: Array, k: Any, v: Any, band: Band | None, scale: float | None, return_lse: bool
    ) -> Any:
        """Return what `fulmen.attention` does, or None to leave the call to the general way."""

    def attention(self, fields: Fields, wanted: Wanted) -> Results: ...

    def attention_with_buffers(self, fields: Fields, wanted: Wanted) -> tuple[Array, Array]:
        """Return out and lse, without gradients. Those that `fields` has are written in place."""

    def signature_of(self, layer: Fields) -> Hashable:
        """Return all that the translation of options takes from a layer's fields.

        It is None unless `attend_into` may have them as they are.
        """

    def attend_into(self, fields: Fields, with_lse: bool, out_dtype: Any) -> tuple[Array, Array]:
        """As `attention_with_buffers`, leaving every check to the C ABI."""

    def attention_backward(self, fields: Fields, dtype: Any, terms: Sequence[str]) -> Fields:
        """Return the gradients of the parts and of `terms`, by their fields' names.

        If `dtype` is None, each has the type of the tensor whose gradient it is. Those that
        `fields` has are written in place.
        """

    def build_tile_map(self, masks: Fields, q: Array, k: Array, v: Array) -> Array: ...

    def describe(
        self, fields: Fields, wanted: Wanted
    ) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """Return the facts of the forward pass, and of the backward pass if autograd has one."""

    def is_traced(self, like: Array) -> bool:
        """Whether operations are being recorded, so that values can be neither read nor kept."""

    def may_wait(self, like: Array) -> bool:
        """Whether results can be read back: nothing is traced, or captured in a CUDA graph."""

    def place(self, values: Array, like: Array, copies: dict[Hashable, Array]) -> Array:
        """Return `values` on the device of `like`, by way of `copies`."""

    def remember(
        self, built: dict[Hashable, Any], key: Hashable, like: Array, build: Callable[[], Built]
    ) -> Built:
        """Return `build()`, or its earlier result in `built` where that is safe to use."""

    def to_host(self, values: Array) -> np.ndarray[Any, Any]: ...

    def to_int32(self, values: Array) -> Array:
        """Convert integers, saturating."""

    def arange(self, count: int, like: Array) -> Array: ...

    def count_at_most(self, edges: Array, positions: Array) -> Array:
        """For each sorted row of `edges` and each position, count the edges not above it."""

    def take(self, rows: Array, columns: Array) -> Array:
        """Return result[r, i] = rows[r, columns[r, i]]."""


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_compiling() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def is_jax_array(value: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and not is_compiling() and isinstance(value, jax.Array)


def framework_of(array: object, name: str = "attention: q") -> Framework:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        # Of the ways to import late, this is the quickest that torch.compile can follow.
        import fulmen._torch

        return fulmen._torch
    if isinstance(array, np.ndarray):
        return _numpy
    if is_jax_array(array):
        import fulmen._jax

        return fulmen._jax
    kind = type(array).__name__
    raise TypeError(f"{name} must be a torch.Tensor, a jax.Array or a numpy.ndarray, not {kind}.")
