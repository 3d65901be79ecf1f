"""Prefill: any number of queries for each request."""

from fulmen.compat.flashinfer._fmha import fmha_varlen, fmha_varlen_plan, get_fmha_module
from fulmen.compat.flashinfer._paged import BatchPrefillWithPagedKVCacheWrapper
from fulmen.compat.flashinfer._ragged import BatchPrefillWithRaggedKVCacheWrapper

__all__ = [
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "fmha_varlen",
    "fmha_varlen_plan",
    "get_fmha_module",
]
