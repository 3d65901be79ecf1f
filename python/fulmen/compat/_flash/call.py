"""The arguments of every FlashAttention function, as one record."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from torch import Generator, Tensor


@dataclass
class Call:
    """The names are those of FlashAttention-3's operator, where it has the argument."""

    version: Literal[2, 3]
    q: Tensor
    k: Tensor
    v: Tensor
    softmax_scale: float | None
    causal: bool
    window_size: Sequence[int]
    softcap: float
    _: KW_ONLY
    attention_chunk: int = 0
    alibi_slopes: Tensor | None = None
    dropout_p: float = 0.0
    generator: Generator | None = None
    deterministic: bool = False
    batch_invariant: bool = False
    sm_margin: int = 0
    qv: Tensor | None = None
    descales: Sequence[Tensor | None] = (None, None, None)

    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqused_q: Tensor | None = None
    seqused_k: Tensor | int | None = None
    leftpad_k: Tensor | None = None
    # The kernels need neither. Reading one that is a tensor waits for its device.
    max_seqlen_q: Tensor | int | None = None
    max_seqlen_k: Tensor | int | None = None

    is_cache: bool = False
    """Whether k and v are a cache even if none of the arguments below says so."""
    page_table: Tensor | None = None
    kv_batch_idx: Tensor | None = None
    k_new: Tensor | None = None
    v_new: Tensor | None = None
    cu_seqlens_k_new: Tensor | None = None
    rotary_cos: Tensor | None = None
    rotary_sin: Tensor | None = None
    seqlens_rotary: Tensor | None = None
    rotary_interleaved: bool = True

    def __post_init__(self) -> None:
        are_keys_packed = self.cu_seqlens_k is not None and self.page_table is None
        _check_axes("q", self.q, self.cu_seqlens_q is not None)
        _check_axes("k", self.k, are_keys_packed)
        _check_axes("v", self.v, are_keys_packed)
        if len(self.window_size) != 2:
            raise ValueError(f"window_size must be (left, right), not {self.window_size!r}.")
        if (self.k_new is None) != (self.v_new is None):
            raise ValueError("New keys and new values go together, but only one of them is given.")
        if (self.rotary_cos is None) != (self.rotary_sin is None):
            raise ValueError("rotary_cos and rotary_sin go together, but only one is given.")
        if self.k_new is not None and self.seqused_k is None:
            raise ValueError("New keys need cache_seqlens (seqused_k), which says where they go.")
        if self.k_new is None and not self.rotary_cos is self.cu_seqlens_k_new is None:
            raise ValueError("rotary_cos and cu_seqlens_k_new need new keys, but there are none.")

    @property
    def window(self) -> tuple[int | None, int | None]:
        """With `causal` taken in, and None for an open side."""
        left, right = self.window_size
        return None if left < 0 else left, 0 if self.causal else None if right < 0 else right

    @property
    def most_queries(self) -> int:
        if self.cu_seqlens_q is None:
            return self.q.shape[1]
        return self.q.shape[0] if self.max_seqlen_q is None else int(self.max_seqlen_q)

    @property
    def most_keys(self) -> int:
        if self.cu_seqlens_k is not None and self.max_seqlen_k is not None:
            return int(self.max_seqlen_k)
        return self.k.shape[-3] * (1 if self.page_table is None else self.page_table.shape[-1])


def _check_axes(name: str, x: Tensor, is_packed: bool) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not a {type(x).__name__}.")
    if x.ndim != (3 if is_packed else 4):
        form = "[tokens, heads, dim] with" if is_packed else "[batch, tokens, heads, dim] without"
        raise ValueError(f"{name} is {list(x.shape)}, but must be {form} cu_seqlens.")
