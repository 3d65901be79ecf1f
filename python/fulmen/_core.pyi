"""The C ABI for Python. fulmen.h gives the rules.

`fields` holds DLPack tensors and numbers under the names that they have in fulmen_problem or
fulmen_arguments. None is the same as absent. The first tensor decides the device. These differ:

- `band` is the left bound's anchor and distance, then the right bound's.
- `origin_anchor` and `origin_distance` are the two halves of `origin`.
- 8-bit tensors are uint8. `format` is the fulmen_dtype of q, k and v, and `dout_format` of dout.
- A `dropout_mask` of uint8 holds eight keys in each byte.
- `seed` and `seed_offset` are signed.
- `scale` sets has_scale, and `tile_map`, a row of int32, sets has_tile_map.

`allocate(like, n)` returns at least n int32 on the device of `like`, which is the first tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any

def run(
    fields: dict[str, Any], backward: bool, threads: int, allocate: Callable[[Any, int], Any], /
) -> None: ...
def describe(fields: dict[str, Any], backward: bool, threads: int, /) -> dict[str, Any]:
    """Return the fields of the pass's fulmen_plan_info, and its workspace_bytes."""

def build_tile_map(
    masks: dict[str, Any],
    q_shape: Sequence[int],
    k_shape: Sequence[int],
    v_shape: Sequence[int],
    threads: int,
    allocate: Callable[[Any, int], Any],
    /,
) -> Any:
    """Return the tile map of the fields that describe masks and sequences."""

def dropout_pattern(
    kept: Any,
    dropout: float,
    seed: int,
    seed_offset: int,
    head: int,
    first_query: int,
    first_key: int,
    /,
) -> None:
    """Fill `kept`, a compact uint8 array of (queries, keys)."""

def version() -> str: ...
def system_report() -> str: ...
def add_nvrtc_folder(folder: bytes, /) -> None: ...
