"""The two operators."""

from typing import Any, NamedTuple

import fulmen
from fulmen._framework import is_tensor
from fulmen._numbers import to_float
from fulmen._types import Array, Placement
from fulmen.compat._ascend import dropout, eight_bit, pse, sparse, statistics
from fulmen.compat._ascend.arguments import Arguments, Shape, choice


class Gradients(NamedTuple):
    dq: Array
    dk: Array
    dv: Array
    dpse: Array | None
    dq_rope: Array | None
    dk_rope: Array | None
    dsink: Array | None


def forward(a: Arguments, shape: Shape) -> list[Array]:
    """Return out, softmax_max and softmax_sum."""
    operands, options = _translate(a, shape)
    out, *rows = fulmen.attention(
        *operands, **options, extras=("row_max", "row_sum"), _placement=Placement(shape.new_result)
    )
    return [shape.arranged(out), *statistics.exported(a, shape, *rows)]


def backward(
    a: Arguments,
    shape: Shape,
    dy: Array,
    attention_in: Array,
    softmax_max: Array,
    softmax_sum: Array,
    d_scale_dy: Array | None = None,
    d_scale_o: Array | None = None,
) -> Gradients:
    (q, k, v), options = _translate(a, shape)
    dout = [shape.view("dy", dy, shape.heads)]
    out = shape.view("attention_in", attention_in, shape.heads)
    row_max, row_sum = statistics.imported(a, shape, softmax_max, softmax_sum)
    extras = ["bias"] * isinstance(options["bias"], fulmen.Bias) + ["sinks"] * (a.sink is not None)
    if is_tensor(shape.q) and not shape.framework.is_traced(shape.q):
        for name, x in ("dq", shape.q), ("dk", shape.k), ("dv", shape.v):
            dtype = options["out_dtype"] or shape.framework.autocast(x[:0]).dtype
            options[name] = shape.new_result(x.shape, dtype)
    dq, dk, dv, *rest = fulmen.attention_backward(
        eight_bit.operand(shape, dout, "d_scale_dy", d_scale_dy, shape.queries),
        q,
        k,
        v,
        eight_bit.decoded(shape, out, d_scale_o),
        row_max=row_max,
        row_sum=row_sum,
        extras=extras,
        **options,
    )
    more = dict(zip(extras, rest, strict=True))
    dq_rope = dk_rope = None
    if a.query_rope is not None:
        dq, dq_rope = dq[0], shape.arranged(dq[1])
        dk, dk_rope = dk[0], shape.arranged(dk[1])
    dpse = None if a.pse is None else pse.gradient_of(a.pse, shape, more.get("bias"))
    dq, dk, dv = (shape.arranged(x) for x in (dq, dk, dv))
    return Gradients(dq, dk, dv, dpse, dq_rope, dk_rope, more.get("sinks"))


def _translate(a: Arguments, shape: Shape) -> tuple[list[Any], dict[str, Any]]:
    choice("inner_precise", a.inner_precise, 2)
    scale = to_float("scale", a.scale)
    q, k = [shape.q], [shape.k]
    if (a.query_rope is None) != (a.key_rope is None):
        raise ValueError("query_rope and key_rope must both be given, or neither.")
    if a.query_rope is not None:
        q.append(shape.view("query_rope", a.query_rope, shape.heads))
        k.append(shape.view("key_rope", a.key_rope, shape.kv_heads))
    operands = [
        eight_bit.operand(shape, q, "d_scale_q", a.d_scale_q, shape.queries),
        eight_bit.operand(shape, k, "d_scale_k", a.d_scale_k, shape.keys),
        eight_bit.operand(shape, [shape.v], "d_scale_v", a.d_scale_v, shape.keys),
    ]
    return operands, {
        "mask": sparse.mask_of(a, shape),
        "sequences": shape.sequences(),
        "scale": scale,
        **pse.term_of(a, shape)._asdict(),
        "sinks": a.sink,
        "dropout": dropout.dropout_of(a, shape),
        "out_dtype": eight_bit.result_dtype(shape, a.out_dtype),
    }
