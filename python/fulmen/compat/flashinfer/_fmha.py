"""fmha_varlen and its plan, over the functions of flashinfer.h."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fulmen import _core, _torch
from fulmen._arrays import refuse_gradient
from fulmen._numbers import to_integer
from fulmen._torch.launch import new_words
from fulmen.compat.flashinfer._arguments import EIGHT_BIT, expect, product, tensor

_LIST = ("work_indptr", "qo_tile_indices", "head_indices", "batch_indices")
_CAPACITY = 131072
_MOST_WORKERS = 256


def get_fmha_module(
    dtype_q: torch.dtype,
    dtype_kv: torch.dtype,
    dtype_o: torch.dtype,
    dtype_idx: torch.dtype,
    head_dim_qk: int,
    head_dim_vo: int,
    pos_encoding_mode: int,
    use_sliding_window: bool,
    use_logits_soft_cap: bool,
    device: torch.device,
    use_fp16_qk_reduction: bool = False,
) -> object:
    """Return a handle for `fmha_varlen_plan`. It holds nothing: each run chooses its kernel."""
    return object()


def fmha_varlen_plan(
    module: object,
    qo_segment_offsets: Tensor,
    kv_segment_offsets: Tensor,
    num_qo_heads: int,
    causal: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Deal the tiles of 256 queries out to a GPU's multiprocessors, or to the CPU's threads.

    Returns:
        work_indptr, qo_tile_indices, head_indices and batch_indices. Nothing waits for the device.
    """
    tensors = _offsets(qo_segment_offsets, kv_segment_offsets)
    device, workers = qo_segment_offsets.device, torch.get_num_threads()
    if device.type == "cuda":
        workers = torch.cuda.get_device_properties(device).multi_processor_count
    starts = new_words(qo_segment_offsets, min(workers, _MOST_WORKERS) + 1)
    tiles, heads, requests = (new_words(qo_segment_offsets, _CAPACITY) for _ in range(3))
    work = starts, tiles, heads, requests
    tensors.update(zip(_LIST, work, strict=True))
    count = to_integer("fmha_varlen_plan: num_qo_heads", num_qo_heads)
    _core.fmha_varlen_plan(tensors, count, bool(causal))
    return work


def fmha_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qo_segment_offsets: Tensor,
    kv_segment_offsets: Tensor,
    plan_info: Sequence[Tensor] | None = None,
    max_qo_len: int | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    causal: bool = False,
    sm_scale: float | None = None,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    o_scale: float | None = None,
    return_lse: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Attend over packed (tokens, heads, dim), for the items of `plan_info`, or else for all.

    In a given `out` or `lse`, the rows of other items keep their values. `max_qo_len` is not read.

    Returns:
        The output, and the LSE to base 2, which is None unless it is given or asked for.
    """
    tensors = _offsets(qo_segment_offsets, kv_segment_offsets)
    for name, x in ("q", q), ("k", k), ("v", v):
        expect(name, x, (None, None, None))
        refuse_gradient(_torch, name, x, "fmha_varlen has no backward pass; detach it.")
        tensors[name] = x.resolve_neg()
    if plan_info is not None:
        if len(plan_info) != len(_LIST):
            raise ValueError(
                f"fmha_varlen: plan_info has {len(plan_info)} entries, but must be {list(_LIST)}."
            )
        tensors.update({name: tensor(name, x) for name, x in zip(_LIST, plan_info, strict=True)})
    is_new = out is None
    if out is None:
        dtype = torch.bfloat16 if q.dtype in EIGHT_BIT else q.dtype
        out = q.new_empty(*q.shape[:2], v.shape[2], dtype=dtype)
    tensors["out"] = tensor("out", out)
    if lse is None and return_lse:
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    if lse is not None:
        tensors["lse"] = tensor("lse", lse)
    if sm_scale is None:
        sm_scale = max(q.shape[2], 1) ** -0.5
    _core.fmha_varlen(
        tensors,
        bool(causal),
        product(sm_scale=sm_scale, q_scale=q_scale, k_scale=k_scale),
        product(v_scale=v_scale, o_scale=o_scale),
        is_new,
        torch.get_num_threads(),
        new_words,
    )
    return out, lse


def _offsets(of_queries: Tensor, of_keys: Tensor) -> dict[str, Tensor]:
    given = {"qo_segment_offsets": of_queries, "kv_segment_offsets": of_keys}
    return {name: tensor(name, x) for name, x in given.items()}
