"""The C ABI for Python.

`operands` is (q, k, v, out, lse, row_max, row_sum) for the forward pass, followed by
(dout, dlse, dq, dk, dv) for the backward pass. `indices` is (q_offsets, k_offsets, q_lengths,
k_lengths, key_ranges). Each is a DLPack tensor, or None where it is absent. `band` is the left
bound's anchor and distance, then the right bound's. fulmen.h gives the rules.
"""

from collections.abc import Callable, Sequence
from typing import Any

def run(
    operands: tuple[object, ...],
    indices: tuple[object, ...],
    band: Sequence[int],
    scale: float | None,
    deterministic: bool,
    threads: int,
    status: object,
    allocate: Callable[[Any, int], object],
    /,
) -> None:
    """Run one pass. `allocate(q, n)` returns a workspace of n float32 on q's device."""

def describe(
    operands: tuple[object, ...],
    indices: tuple[object, ...],
    band: Sequence[int],
    scale: float | None,
    deterministic: bool,
    threads: int,
    /,
) -> dict[str, Any]:
    """Return the fields of the pass's fulmen_plan_info, and its workspace_bytes."""

def version() -> str: ...
def system_report() -> str: ...
def add_nvrtc_folder(folder: bytes, /) -> None: ...
