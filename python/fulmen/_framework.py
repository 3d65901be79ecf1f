"""What the rest of the package needs from an array library, and which one an array belongs to."""

import sys
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import numpy as np

from fulmen import _numpy
from fulmen._types import Array, Band, Built, Indices


class Framework(Protocol):
    """Implemented by the modules `_numpy` and `_torch`."""

    @property
    def xp(self) -> Any:
        """The library itself, for the functions that NumPy and PyTorch spell alike."""

    def operands(self, q: Array, k: Array, v: Array) -> tuple[Array, ...]:
        """Check the types of q, k and v, and return them as the kernels will see them."""

    def attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        indices: Indices,
        band: Band,
        scale: float | None,
        deterministic: bool,
        status: Array | None,
        return_lse: bool,
    ) -> tuple[Array, Array | None]: ...

    def describe(
        self,
        q: Array,
        k: Array,
        v: Array,
        indices: Indices,
        band: Band,
        scale: float | None,
        deterministic: bool,
        return_lse: bool,
    ) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """Return the facts of the forward pass, and of the backward pass if there can be one."""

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


def framework_of(array: object) -> Framework:
    if is_tensor(array):
        # Of the ways to import late, this is the quickest that torch.compile can follow.
        import fulmen._torch

        return fulmen._torch
    if isinstance(array, np.ndarray):
        return _numpy
    kind = type(array)
    if kind.__module__.partition(".")[0] in ("jax", "jaxlib"):
        raise NotImplementedError("attention: JAX arrays are not supported; pass np.asarray(q).")
    raise TypeError(f"attention: q must be a torch.Tensor or a numpy.ndarray, not {kind.__name__}.")
