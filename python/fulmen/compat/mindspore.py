"""MindSpore's flash attention operators, on CPU tensors in PyNative mode.

docs/compatibility.md lists the differences.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import mindspore
import numpy as np

import fulmen
from fulmen._numbers import to_float, to_integer
from fulmen._types import Array
from fulmen.compat import _ascend
from fulmen.compat._ascend import MOST_TOKENS
from fulmen.compat._mindspore_bridge import differentiable, to_tensor, view

__all__ = [
    "FlashAttention",
    "FlashAttentionScore",
    "flash_attention_score",
    "get_flash_attention",
    "get_flash_attention_grad",
]

_BLOCKS = {"sparse": 128, "wukong": 64}
_MASKED = -10000.0


def flash_attention_score(
    query: Any,
    key: Any,
    value: Any,
    head_num: int,
    real_shift: Any = None,
    drop_mask: Any = None,
    padding_mask: Any = None,
    attn_mask: Any = None,
    prefix: Any = None,
    actual_seq_qlen: Any = None,
    actual_seq_kvlen: Any = None,
    keep_prob: float = 1.0,
    scalar_value: float = 1.0,
    pre_tokens: int = MOST_TOKENS,
    next_tokens: int = MOST_TOKENS,
    inner_precise: int = 0,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
) -> Any:
    """`mindspore.ops.flash_attention_score`. `real_shift` is added before the scale."""
    primitive = FlashAttentionScore(
        head_num, keep_prob, scalar_value, pre_tokens, next_tokens, inner_precise, input_layout,
        sparse_mode,
    )  # fmt: skip
    return primitive(
        query, key, value, real_shift, drop_mask, padding_mask, attn_mask, prefix, actual_seq_qlen,
        actual_seq_kvlen,
    )[3]  # fmt: skip


@dataclasses.dataclass(frozen=True)
class FlashAttentionScore:
    """The primitive. A call returns softmax_max, softmax_sum, a placeholder and the output."""

    head_num: int
    keep_prob: float = 1.0
    scale_value: float = 1.0
    pre_tokens: int = MOST_TOKENS
    next_tokens: int = MOST_TOKENS
    inner_precise: int = 0
    input_layout: str = "BSH"
    sparse_mode: int = 0

    def __call__(
        self,
        query: Any,
        key: Any,
        value: Any,
        real_shift: Any = None,
        drop_mask: Any = None,
        padding_mask: Any = None,
        attn_mask: Any = None,
        prefix: Any = None,
        actual_seq_qlen: Any = None,
        actual_seq_kvlen: Any = None,
    ) -> tuple[Any, Any, Any, Any]:
        a = _ascend.Arguments(
            view("query", query),
            view("key", key),
            view("value", value),
            self.head_num,
            self.input_layout,
            pse=view("real_shift", real_shift),
            atten_mask=view("attn_mask", attn_mask),
            scale=self.scale_value,
            keep_prob=self.keep_prob,
            pre_tokens=self.pre_tokens,
            next_tokens=self.next_tokens,
            inner_precise=self.inner_precise,
            prefix=prefix,
            actual_seq_qlen=actual_seq_qlen,
            actual_seq_kvlen=actual_seq_kvlen,
            sparse_mode=self.sparse_mode,
            dropout_mask=view("drop_mask", drop_mask),
            seed=_draw_seed() if self.keep_prob != 1 and drop_mask is None else 0,
        )
        shape = _ascend.Shape(a)
        results = _ascend.forward(a, shape)
        out, softmax_max, softmax_sum = differentiable(
            (query, key, value, real_shift),
            results,
            lambda dy: _ascend.backward(a, shape, dy, *results)[:4],
        )
        return softmax_max, softmax_sum, to_tensor(np.zeros(1, results[0].dtype)), out


def _draw_seed() -> int:
    """`mindspore.set_seed` seeds NumPy's global generator. MindSpore's own lacks CPU kernels."""
    return int(np.random.randint(2**62, dtype=np.int64))  # noqa: NPY002


class _BlockBand:
    """The older operator, whose band counts blocks and whose mask is additive."""

    def __init__(self, before: int, after: int, tiling: str, high_precision: bool) -> None:
        if tiling not in _BLOCKS:
            raise ValueError(f"tiling_stgy_name is {tiling!r}, but must be one of {list(_BLOCKS)}.")
        self._before = to_integer("prev_block_num", before)
        self._after = to_integer("next_block_num", after)
        self._block = _BLOCKS[tiling]
        self._sum_type = np.float32 if high_precision else np.float16

    def attend(
        self, q: Any, k: Any, v: Any, attn_mask: Any, alibi_mask: Any, dropout: Any, scale: float
    ) -> tuple[Any, Any, Any]:
        operands = [_by_token(name, x) for name, x in zip("qkv", (q, k, v), strict=True)]
        options = self._options(operands, attn_mask, alibi_mask, dropout, scale)
        out, m, total = fulmen.attention(*operands, **options, extras=("row_max", "row_sum"))

        def backward(dout: Array) -> list[Array | None]:
            first, second, third = operands
            gradients = fulmen.attention_backward(
                dout.swapaxes(1, 2), first, second, third, out, row_max=m, row_sum=total, **options
            )
            return [*[x.swapaxes(1, 2) for x in gradients], None]

        shown_max = np.where(total == 0, 0, m).astype(np.float16)
        results = out.swapaxes(1, 2), total.astype(self._sum_type), shown_max
        return differentiable((q, k, v, None), results, backward)  # type: ignore[no-any-return]

    def forward(
        self,
        q: Any,
        k: Any,
        v: Any,
        attn_mask: Any = None,
        dropout_mask: Any = None,
        alibi_mask: Any = None,
    ) -> tuple[Any, Any, Any]:
        return self.attend(q, k, v, attn_mask, alibi_mask, _dropout_of(dropout_mask), 1.0)

    def backward(
        self,
        q: Any,
        k: Any,
        v: Any,
        out: Any,
        dout: Any,
        l: Any,  # noqa: E741
        m: Any,
        attn_mask: Any = None,
        dropout_mask: Any = None,
        alibi_mask: Any = None,
    ) -> tuple[Any, ...]:
        named = {"dout": dout, "q": q, "k": k, "v": v, "out": out}
        arrays = [_by_token(name, x) for name, x in named.items()]
        total, largest = (np.asarray(view(*x), np.float32) for x in (("l", l), ("m", m)))
        gradients = fulmen.attention_backward(
            *arrays,
            row_max=np.where(total == 0, np.float32(-np.inf), largest),
            row_sum=total,
            out_dtype=np.float32,
            **self._options(arrays[1:], attn_mask, alibi_mask, _dropout_of(dropout_mask), 1.0),
        )
        return tuple([to_tensor(x.swapaxes(1, 2)) for x in gradients])

    def _options(
        self, operands: list[Array], attn_mask: Any, alibi_mask: Any, dropout: Any, scale: float
    ) -> dict[str, Any]:
        rows, columns = (np.arange(-(-x.shape[1] // self._block)) for x in operands[:2])
        steps = columns - rows[:, None]
        visible = (-self._before <= steps) & (steps <= self._after)
        biases = []
        if (hidden := view("attn_mask", attn_mask)) is not None:
            if hidden.ndim != 3:
                raise ValueError(
                    f"attn_mask is {list(hidden.shape)}, but must be [batch or 1, queries, keys]."
                )
            hidden = hidden.astype(np.float16) if hidden.dtype.kind in "bu" else hidden
            biases.append(fulmen.Bias(hidden[:, None], _MASKED))
        if alibi_mask is not None:
            biases.append(fulmen.Bias(view("alibi_mask", alibi_mask)))
        return {
            "mask": None if visible.all() else fulmen.masks.blocks(visible, self._block),
            "scale": scale,
            "bias": biases or None,
            "dropout": dropout,
        }


def _by_token(name: str, tensor: Any) -> Array:
    array = view(name, tensor)
    if array is None or array.ndim != 4:
        raise ValueError(f"{name} must be [batch, heads, tokens, dim].")
    return array.swapaxes(1, 2)


def _dropout_of(dropout_mask: Any) -> fulmen.Dropout | None:
    factors = view("dropout_mask", dropout_mask)
    if factors is None:
        return None
    kept, factor = factors != 0, float(factors.max(initial=1))
    if (factors[kept] != factor).any():
        raise ValueError("dropout_mask must hold only 0 and 1 / keep_prob.")
    # A pattern needs a probability above 0. This one leaves a factor of 1 as it is.
    return fulmen.Dropout(max(1 - 1 / factor, 1e-30), keep=kept)


def get_flash_attention(
    prev_block_num: int = 65536,
    next_block_num: int = 65536,
    tiling_stgy_name: str = "sparse",
    high_precision: bool = False,
) -> Callable[..., tuple[Any, Any, Any]]:
    """The operator of MindSpore 2.2: (q, k, v, attn_mask, dropout_mask, alibi_mask) -> (out, l, m).

    Tensors are (batch, heads, tokens, dim). It does not scale the scores.
    """
    return _BlockBand(prev_block_num, next_block_num, tiling_stgy_name, high_precision).forward


def get_flash_attention_grad(
    prev_block_num: int = 65536,
    next_block_num: int = 65536,
    tiling_stgy_name: str = "sparse",
    high_precision: bool = False,
) -> Callable[..., tuple[Any, ...]]:
    """(q, k, v, out, dout, l, m, attn_mask, dropout_mask, alibi_mask) -> float32 (dq, dk, dv)."""
    return _BlockBand(prev_block_num, next_block_num, tiling_stgy_name, high_precision).backward


class FlashAttention(mindspore.nn.Cell):  # type: ignore[misc]
    """The layer of MindSpore 2.2, on (batch, heads, tokens, dim). Dropout always acts.

    `dp`, `mp`, `have_attention_mask_batch` and `alibi` choose how the original is sharded, and
    change no result.
    """

    def __init__(
        self,
        head_dim: int,
        head_num: int | None = None,
        dropout_rate: float = 0.0,
        prev_block_num: int = 65536,
        next_block_num: int = 65536,
        tiling_stgy_name: str = "sparse",
        dp: int = 1,
        mp: int = 1,
        high_precision: bool = False,
        have_attention_mask_batch: bool = True,
        alibi: bool = False,
    ) -> None:
        super().__init__()
        self.head_dim = to_integer("head_dim", head_dim)
        self.head_num = None if head_num is None else to_integer("head_num", head_num)
        self.dropout_rate = to_float("dropout_rate", dropout_rate)
        if self.head_dim < 1:
            raise ValueError(f"head_dim is {head_dim}, but must be at least 1.")
        if not 0 <= self.dropout_rate < 1:
            raise ValueError(f"dropout_rate is {dropout_rate}, but must be from 0 to below 1.")
        self._band = _BlockBand(prev_block_num, next_block_num, tiling_stgy_name, high_precision)

    def construct(
        self, query: Any, key: Any, value: Any, attn_mask: Any = None, alibi_mask: Any = None
    ) -> Any:
        _, _, heads, dim = _by_token("query", query).shape
        if dim != self.head_dim or self.head_num not in (None, heads):
            raise ValueError(
                f"query is {list(query.shape)}, but head_num is {self.head_num} and head_dim is "
                f"{self.head_dim}."
            )
        dropout = None
        if self.dropout_rate:
            dropout = fulmen.Dropout(self.dropout_rate, seed=_draw_seed())
        # The original multiplies q and k each by a float16. Before it had head_num, only q.
        factors = 1 if self.head_num is None else 2
        scale = float(np.float16(dim ** (-0.5 / factors))) ** factors
        return self._band.attend(query, key, value, attn_mask, alibi_mask, dropout, scale)[0]
