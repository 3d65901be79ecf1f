"""Latent attention over a paged cache, whose compressed part is both key and value."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fulmen._numbers import to_integer
from fulmen.compat.flashinfer._arguments import (
    EIGHT_BIT,
    DataType,
    Scoring,
    expect,
    positive,
    positive_float,
    refuse,
    scoring_of,
    shapes_of,
)
from fulmen.compat.flashinfer._batch import Batch
from fulmen.compat.flashinfer._lengths import Side, check_integers, packed, read_lengths, read_table
from fulmen.compat.flashinfer._step import LOG2_E, Scales, Step
from fulmen.compat.flashinfer._wrapper import Wrapper

__all__ = ["BatchMLAPagedAttentionWrapper"]

_SCALE_COLUMNS = 128  # That share an entry of ckv_scale_arr.
_UNABSORBED_DIM = 128  # Without a plan, the scale is that of heads this wide, and the rotary part.


class BatchMLAPagedAttentionWrapper(Wrapper):
    """A score is sm_scale * (q_nope . ckv + q_pe . kpe), and the values are ckv."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        backend: str = "auto",
    ) -> None:
        buffers = {
            "q_offsets": ("qo_indptr", qo_indptr),
            "k_offsets": ("kv_indptr", kv_indptr),
            "pages": ("kv_indices", kv_indices),
            "k_lengths": ("kv_len_arr", kv_len_arr),
        }
        is_fixed = use_cuda_graph and not (backend == "cutlass" and kv_indptr is None)
        super().__init__(float_workspace_buffer, "NHD", is_fixed, backend, buffers)

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        num_heads: int,
        head_dim_ckv: int,
        head_dim_kpe: int,
        page_size: int,
        causal: bool,
        sm_scale: float,
        q_data_type: DataType,
        kv_data_type: DataType,
        use_profiler: bool = False,
    ) -> None:
        """Describe a batch, for the runs of every layer. `kv_len_arr` counts all of the keys."""
        refuse("profiler", use_profiler=use_profiler)
        if to_integer("flashinfer: head_dim_kpe", head_dim_kpe) < 0:
            raise ValueError(f"flashinfer: head_dim_kpe is {head_dim_kpe}, which is negative.")
        dim = positive("head_dim_ckv", head_dim_ckv) + head_dim_kpe
        shapes = shapes_of(num_heads, 1, dim, head_dim_ckv, q_data_type, kv_data_type, None)
        scoring = scoring_of(0 if causal else -1, "NONE", -1, None, sm_scale, None, None)
        page_size, queries = positive("page_size", page_size), packed("qo_indptr", qo_indptr)
        offsets = read_table(kv_indptr, kv_indices, len(queries.counts))
        counts = read_lengths("kv_len_arr", kv_len_arr, np.diff(offsets) * page_size)
        keys = Side(kv_indptr, kv_len_arr.flatten(), counts, int(offsets[-1]), kv_indices)
        held = self._buffers.keep(queries, keys, non_blocking=True)
        table = held["k_offsets"], held["k_lengths"], held["pages"]
        batch = Batch(*table, page_size, "all", held["q_offsets"])
        self._step = Step(shapes, scoring, batch, queries.end)

    def run(
        self,
        q_nope: Tensor,
        q_pe: Tensor,
        ckv_cache: Tensor,
        kpe_cache: Tensor,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: Tensor | None = None,
        kv_len: Tensor | None = None,
        page_table: Tensor | None = None,
        return_lse_base_on_e: bool = False,
        o_scale: float | None = None,
        *,
        ckv_scale: float | None = None,
        ckv_scale_arr: Tensor | None = None,
        kpe_scale: float | None = None,
    ) -> Any:
        """Return q_nope's shape, (tokens, heads, head_dim_ckv), and with `return_lse` the LSE.

        `kv_len` and `page_table` describe one query for each request, and need no plan.
        With `o_scale`, `out` has 8 bits and gets the results divided by it.
        """
        refuse("profiler", profiler_buffer=profiler_buffer)
        given = {"q_nope": q_nope, "q_pe": q_pe, "ckv_cache": ckv_cache, "kpe_cache": kpe_cache}
        for name, x in given.items():
            expect(name, x, (None, None, None))
        if kv_len is None and page_table is None:
            step = self._planned()
        else:
            step = self._unplanned(q_nope, q_pe, ckv_cache, kv_len, page_table)
        _check_tensors(step, q_nope, q_pe, ckv_cache, kpe_cache)
        factor = 1.0
        if o_scale is not None:
            if not isinstance(out, Tensor) or out.dtype not in EIGHT_BIT:
                raise ValueError("flashinfer: o_scale needs an `out` of an 8-bit type.")
            factor = 1 / positive_float("o_scale", o_scale)
            step = replace(step, shapes=replace(step.shapes, out_dtype=out.dtype))
        out, lse = step.results(q_nope, out, lse, return_lse)

        ckv_scale, kpe_scale = _cache_scales(ckv_cache, ckv_scale, ckv_scale_arr, kpe_scale)
        scales = Scales(
            ckv_scale,
            ckv_scale * factor,
            slots=None if ckv_scale_arr is None else ckv_scale_arr[:, :, None],
            tail=kpe_scale / ckv_scale if q_pe.shape[2] else 1.0,
        )
        v = ckv_cache[:, :, None]
        parts: Any = ((q_nope, q_pe), (v, kpe_cache[:, :, None])) if q_pe.shape[2] else (q_nope, v)
        step.attend(parts[0], parts[1], v, scales, None, out, lse)
        if lse is not None and not return_lse_base_on_e:
            lse.mul_(LOG2_E)
        return (out, lse) if return_lse else out

    def _unplanned(
        self, q: Tensor, q_pe: Tensor, ckv: Tensor, lengths: Tensor | None, table: Tensor | None
    ) -> Step:
        if lengths is None or table is None:
            raise ValueError("flashinfer: kv_len and page_table must be given together.")
        requests, heads, dim = q.shape
        check_integers("kv_len", lengths, requests)
        check_integers("page_table", table, requests, None)
        offsets = torch.arange(requests + 1, dtype=torch.int32, device=q.device) * table.shape[1]
        batch = Batch(offsets, lengths.int(), table.int().flatten(), ckv.shape[1], "all")
        shapes = shapes_of(heads, 1, dim + q_pe.shape[2], dim, q.dtype, ckv.dtype, None)
        default = Scoring(scale=(_UNABSORBED_DIM + q_pe.shape[2]) ** -0.5)
        return Step(shapes, default if self._step is None else self._step.scoring, batch, requests)


def _check_tensors(step: Step, q_nope: Tensor, q_pe: Tensor, ckv: Tensor, kpe: Tensor) -> None:
    shapes, page_size = step.shapes, step.batch.page_size
    rows, rest = max(len(q_nope), step.rows), shapes.qk_dim - shapes.v_dim
    expect("q_nope", q_nope, (rows, shapes.heads, shapes.v_dim), shapes.q_dtype)
    expect("q_pe", q_pe, (rows, shapes.heads, rest), shapes.q_dtype)
    expect("ckv_cache", ckv, (None, page_size, shapes.v_dim), shapes.kv_dtype)
    expect("kpe_cache", kpe, (len(ckv), page_size, rest), shapes.kv_dtype)


def _cache_scales(
    ckv: Tensor, ckv_scale: float | None, by_token: Tensor | None, kpe_scale: float | None
) -> tuple[float, float]:
    if ckv.dtype not in EIGHT_BIT:
        if not (ckv_scale is None and by_token is None and kpe_scale is None):
            raise ValueError(
                "flashinfer: ckv_scale, ckv_scale_arr and kpe_scale are for an 8-bit cache, but "
                f"this one is {ckv.dtype}."
            )
        return 1.0, 1.0
    if (ckv_scale is None) == (by_token is None) or kpe_scale is None:
        raise ValueError(
            "flashinfer: an 8-bit cache needs kpe_scale, and one of ckv_scale and ckv_scale_arr."
        )
    if by_token is not None:
        groups, rest = divmod(ckv.shape[2], _SCALE_COLUMNS)
        if rest != 0:
            raise ValueError(
                f"flashinfer: ckv_scale_arr needs a multiple of {_SCALE_COLUMNS} as head_dim_ckv, "
                f"not {ckv.shape[2]}."
            )
        expect("ckv_scale_arr", by_token, (*ckv.shape[:2], groups), torch.float32)
    first = 1.0 if ckv_scale is None else positive_float("ckv_scale", ckv_scale)
    return first, positive_float("kpe_scale", kpe_scale)
