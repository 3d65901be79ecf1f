"""The wrapper for prefill over a paged cache."""

from functools import partialmethod
from typing import Any

from torch import Tensor

from fulmen.compat.flashinfer._arguments import (
    DataType,
    PagedCache,
    Scale,
    is_batch_invariant,
    positive,
    refuse,
    refuse_multi_item,
    scoring_of,
    shapes_of,
)
from fulmen.compat.flashinfer._lengths import paged
from fulmen.compat.flashinfer._prefill_wrapper import PrefillWrapper
from fulmen.compat.flashinfer._wrapper import scales_of


class BatchPrefillWithPagedKVCacheWrapper(PrefillWrapper):
    """Attention of packed queries over a paged cache, which already holds their keys."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
    ) -> None:
        refuse("user kernel code", jit_args=jit_args, jit_kwargs=jit_kwargs or None)
        buffers = {
            "q_offsets": ("qo_indptr_buf", qo_indptr_buf),
            "k_offsets": ("paged_kv_indptr_buf", paged_kv_indptr_buf),
            "pages": ("paged_kv_indices_buf", paged_kv_indices_buf),
            "k_lengths": ("paged_kv_last_page_len_buf", paged_kv_last_page_len_buf),
        }
        super().__init__(
            float_workspace_buffer, kv_layout, use_cuda_graph, backend, buffers, custom_mask_buf
        )

    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DataType = "float16",
        kv_data_type: DataType | None = None,
        o_data_type: DataType | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
    ) -> None:
        """Describe a batch, for the runs of every layer. It reads the offsets on the host."""
        refuse_multi_item(
            prefix_len_ptr, token_pos_in_items_ptr, token_pos_in_items_len, max_item_len_ptr
        )
        shapes = shapes_of(
            num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo, q_data_type, kv_data_type,
            o_data_type,
        )  # fmt: skip
        scoring = scoring_of(
            0 if causal else -1, pos_encoding_mode, window_left, logits_soft_cap, sm_scale,
            rope_scale, rope_theta,
        )  # fmt: skip
        queries = self._queries(shapes, qo_indptr, seq_lens_q, max_token_per_sequence)
        page_size = positive("page_size", page_size)
        keys = paged(
            paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, page_size,
            len(queries.counts), seq_lens, block_tables,
        )  # fmt: skip
        self._plan(
            shapes,
            scoring,
            queries,
            keys,
            masks=(custom_mask, packed_custom_mask),
            longest_keys=max_sequence_kv,
            batch_invariant=is_batch_invariant(fixed_split_size, disable_split_kv),
            non_blocking=non_blocking,
            page_size=page_size,
        )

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
        use_fp16_softmax: bool | None = None,
        uses_spcompress: bool | None = None,
    ) -> Any:
        """Return (tokens, heads, head_dim_vo), and with `return_lse` the LSE, to base 2."""
        refuse("NVFP4 caches", kv_cache_sf=kv_cache_sf)
        refuse(
            "inexact softmax",
            skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
            use_fp16_softmax=use_fp16_softmax,
            uses_spcompress=uses_spcompress,
        )
        step = self._planned()
        scales = scales_of(step, args, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)
        return self._run_paged(
            step, q, paged_kv_cache, scales, out, lse, return_lse, window_left, sinks
        )

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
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
            0 if causal else -1, pos_encoding_mode, window_left, logits_soft_cap, sm_scale,
            rope_scale, rope_theta,
        )  # fmt: skip
        self._rescore(scoring)
        return self.run(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale, return_lse=_return_lse)

    begin_forward = plan
    run_return_lse = partialmethod(run, return_lse=True)
    forward_return_lse = partialmethod(forward, _return_lse=True)
