"""The C ABI for Python. fulmen.h gives the rules.

`fields` holds DLPack tensors and numbers under the names that they have in fulmen_problem or
fulmen_arguments. None is the same as absent. The first tensor decides the device. These differ:

- `band` is the left bound's anchor and distance, then the right bound's.
- `origin_anchor` and `origin_distance` are the two halves of `origin`.
- 8-bit tensors may be uint8. `format` is then the fulmen_dtype of q, k and v, `cache_format` of a
  cache under a wider q, and `dout_format` of dout.
- Packed q, k, v, out, lse and new tokens may lack their batch axis.
- `v_in_k` is never given. It is set where a cache's v is the first columns of its k, and
  so are the scales of its slots.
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
def describe(
    fields: dict[str, Any], backward: bool, threads: int, capability: int = 0, /
) -> dict[str, Any]:
    """Return the fields of the pass's fulmen_plan_info, and its workspace_bytes.

    With a compute capability, the tensors stand for ones on such a GPU.
    """

def describe_on_gpu(fields: dict[str, Any], backward: bool, ordinal: int, /) -> dict[str, Any]:
    """The same, where the tensors stand for ones on that CUDA device."""

def xla_handler(for_gpu: bool, /) -> object:
    """Return a capsule for XLA's FFI. binding/xla_call.hpp describes the calls that it takes."""

def precompile(fields: dict[str, Any], backward: bool, capability: int, /) -> None:
    """Fill the kernel cache for the same problem on a GPU. The tensors are not read."""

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

def draw_ascend_bits(bits: Any, seed: int, first_counter: int, level: int, /) -> None:
    """Fill a row of uint8, two for each counter. A bit is 1 if its draw is at most `level`."""

def move_ascend_statistics(tensors: dict[str, Any], is_export: bool, /) -> None:
    """`tensors` has the fields of compat/ascend/statistics.hpp, whose rules the caller checks."""

def fmha_varlen_plan(tensors: dict[str, Any], num_qo_heads: int, causal: bool, /) -> None:
    """`tensors` has fields of fulmen_fmha_call, and flashinfer.h gives the rules."""

def fmha_varlen(
    tensors: dict[str, Any],
    causal: bool,
    score_scale: float,
    output_scale: float,
    may_overwrite: bool,
    threads: int,
    allocate: Callable[[Any, int], Any],
    /,
) -> None: ...
def free_kept_workspace() -> None: ...
def version() -> str: ...
def system_report() -> str: ...
def kernel_cache_folder() -> bytes: ...
def add_nvrtc_folder(folder: bytes, /) -> None: ...
