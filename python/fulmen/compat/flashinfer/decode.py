"""Decoding: the same number of queries for every request, over a paged cache."""

from dataclasses import replace
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor

from fulmen.compat.flashinfer._arguments import (
    DataType,
    PagedCache,
    Scale,
    Scoring,
    Shapes,
    is_batch_invariant,
    positive,
    refuse,
    scoring_of,
    shapes_of,
)
from fulmen.compat.flashinfer._batch import Batch
from fulmen.compat.flashinfer._lengths import check_integers, paged
from fulmen.compat.flashinfer._step import Step
from fulmen.compat.flashinfer._wrapper import Wrapper, scales_of

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "fast_decode_plan",
]


class BatchDecodeWithPagedKVCacheWrapper(Wrapper):
    """Causal attention of each request's last queries, whose keys are in the cache already."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
    ) -> None:
        refuse("user kernel code", jit_args=jit_args)
        buffers = {
            "k_offsets": ("paged_kv_indptr_buffer", paged_kv_indptr_buffer),
            "pages": ("paged_kv_indices_buffer", paged_kv_indices_buffer),
            "k_lengths": ("paged_kv_last_page_len_buffer", paged_kv_last_page_len_buffer),
        }
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph, backend, buffers)
        self.use_tensor_cores = use_tensor_cores

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: DataType | None = "float16",
        kv_data_type: DataType | None = None,
        o_data_type: DataType | None = None,
        data_type: DataType | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        q_len_per_req: int = 1,
        *,
        window_right: int = 0,
    ) -> None:
        """Describe a batch, for the runs of every layer. It reads the offsets on the host."""
        shapes = shapes_of(
            num_qo_heads, num_kv_heads, head_dim, None, q_data_type or data_type or "float16",
            kv_data_type or data_type, o_data_type,
        )  # fmt: skip
        scoring = scoring_of(
            window_right, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale,
            rope_theta,
        )  # fmt: skip
        page_size, queries = positive("page_size", page_size), self._queries(q_len_per_req)
        keys = paged(indptr, indices, last_page_len, page_size, None, seq_lens, block_tables)
        self._buffers.keep(None, keys, non_blocking)
        invariant = is_batch_invariant(fixed_split_size, disable_split_kv)
        self._follow_buffers(shapes, scoring, page_size, queries, invariant)

    def run(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        *args: Any,
        q_scale: Scale = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        kv_cache_sf: Any = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        q_len_per_req: int | None = None,
    ) -> Any:
        """Return q's shape, (tokens, heads, head_dim), and with `return_lse` the LSE, to base 2."""
        refuse("NVFP4 caches", kv_cache_sf=kv_cache_sf)
        refuse(
            "inexact softmax",
            skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
        )
        step = self._planned()
        if q_len_per_req is not None and q_len_per_req != step.batch.queries:
            batch = replace(step.batch, queries=positive("q_len_per_req", q_len_per_req))
            step = replace(step, batch=batch, rows=batch.requests * batch.queries)
        scales = scales_of(step, args, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)
        return self._run_paged(
            step, q, paged_kv_cache, scales, out, lse, return_lse, window_left, sinks
        )

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        pos_encoding_mode: str = "NONE",
        q_scale: Scale = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        *,
        _return_lse: bool = False,
    ) -> Any:
        """The older form of `run`, whose options replace the plan's."""
        scoring = scoring_of(
            0, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        )
        self._rescore(replace(scoring, right=self._planned().scoring.right))
        scales = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
        return self.run(q, paged_kv_cache, return_lse=_return_lse, **scales)  # type: ignore[arg-type]

    begin_forward = plan
    run_return_lse = partialmethod(run, return_lse=True)
    forward_return_lse = partialmethod(forward, _return_lse=True)

    def _queries(self, q_len_per_req: int) -> int:
        queries = positive("q_len_per_req", q_len_per_req)
        frozen = self._step.batch.queries if self._step and self.is_cuda_graph_enabled else queries
        if queries != frozen:
            raise ValueError(
                f"flashinfer: q_len_per_req is {queries}, but with use_cuda_graph the first plan "
                f"fixes it at {frozen}."
            )
        return queries

    def _follow_buffers(
        self, shapes: Shapes, scoring: Scoring, page_size: int, queries: int, invariant: bool
    ) -> None:
        held = self._buffers.held
        batch = Batch(
            held["k_offsets"], held["k_lengths"], held["pages"], page_size, queries=queries
        )
        self._step = Step(shapes, scoring, batch, batch.requests * queries, invariant)


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """The decode wrapper with `use_cuda_graph`."""

    def __init__(
        self,
        workspace_buffer: Tensor,
        indptr_buffer: Tensor,
        indices_buffer: Tensor,
        last_page_len_buffer: Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        buffers = indptr_buffer, indices_buffer, last_page_len_buffer
        super().__init__(workspace_buffer, kv_layout, True, use_tensor_cores, *buffers)


def fast_decode_plan(
    self: BatchDecodeWithPagedKVCacheWrapper,
    indptr: Tensor,
    indices: Tensor,
    last_page_len: Tensor,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    pos_encoding_mode: str = "NONE",
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    q_data_type: DataType | None = None,
    kv_data_type: DataType | None = None,
    data_type: DataType | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    non_blocking: bool = True,
    fixed_split_size: int | None = None,
    disable_split_kv: bool = False,
    q_len_per_req: int = 1,
    global_override_indptr_cpu: Tensor | None = None,
) -> None:
    """`plan` without reading a value. With `use_cuda_graph`, the caller has filled the buffers.

    Types that are left out stay those of the last plan.
    """
    kv_dtype, out_dtype = kv_data_type or data_type, None
    if self._step is not None:
        last = self._step.shapes
        q_data_type, kv_dtype = q_data_type or last.q_dtype, kv_dtype or last.kv_dtype
        out_dtype = None if last.out_dtype == last.q_dtype else last.out_dtype
    q_dtype = q_data_type or data_type or "float16"
    shapes = shapes_of(num_qo_heads, num_kv_heads, head_dim, None, q_dtype, kv_dtype, out_dtype)
    scoring = scoring_of(
        0, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
    )
    page_size, queries = positive("page_size", page_size), self._queries(q_len_per_req)
    check_integers("last_page_len", last_page_len, None)
    check_integers("indptr", indptr, len(last_page_len) + 1)
    check_integers("indices", indices, None)
    self._buffers.check(len(last_page_len), indices)
    if not self.is_cuda_graph_enabled:
        given = {"k_offsets": indptr, "pages": indices, "k_lengths": last_page_len}
        self._buffers.held = {name: x.to(self.device, torch.int32) for name, x in given.items()}
    invariant = is_batch_invariant(fixed_split_size, disable_split_kv)
    self._follow_buffers(shapes, scoring, page_size, queries, invariant)
