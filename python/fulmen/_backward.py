"""fulmen.attention_backward."""

from collections.abc import Sequence
from typing import Any

from fulmen import _operands, _results, _terms
from fulmen._arrays import buffer, checked
from fulmen._attention import AlibiLike, BiasLike, MaskLike
from fulmen._dropout import Dropout
from fulmen._request import translate
from fulmen._sequences import Sequences
from fulmen._serving import Serving
from fulmen._types import FLOATS, Array, Fields


def attention_backward(
    dout: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Array,
    *,
    lse: Array | None = None,
    row_max: Array | None = None,
    row_sum: Array | None = None,
    dlse: Array | None = None,
    mask: "MaskLike | None" = None,
    sequences: Sequences | None = None,
    scale: float | None = None,
    bias: "BiasLike | None" = None,
    softcap: float | None = None,
    alibi: "AlibiLike | None" = None,
    sinks: Array | None = None,
    dropout: float | Dropout | None = 0.0,
    deterministic: bool = False,
    free_multiprocessors: int = 0,
    out_dtype: Any = None,
    extras: str | Sequence[str] = (),
    dq: Array | None = None,
    dk: Array | None = None,
    dv: Array | None = None,
    _private: Fields | None = None,
) -> tuple[Any, ...]:
    """Compute the gradients of `attention`, without autograd.

    `out` and the statistics may cover more keys than k has, as the results of `merge` do. The
    gradients are then these keys' share. The options that are not listed are those of `attention`.

    Args:
        dout: The gradient of `out`. With 8-bit inputs it may have 8 bits too.
        lse: The forward pass's LSE. Give either it, or `row_max` and `row_sum`, which stay exact
            when scores are large.
        dlse: The gradient of the LSE.
        dropout: A `Dropout` with the forward pass's seed or pattern.
        out_dtype: The type of the gradients. That of the sinks is always float32.
        extras: "bias" or "sinks", or both, for their gradients.
        dq, dk, dv: Buffers to overwrite, of the gradients' type and with any strides. Of a pair of
            column parts, the buffer is the first's.

    Returns:
        dq, dk, dv, and then the extras in their order. Where an argument is a tuple, so is its
        gradient. The gradient of an 8-bit tensor is that of its decoded values.
    """
    names = _results.names_of("attention_backward", extras, ("bias", "sinks"))
    for name, given in ("bias", bias), ("sinks", sinks):
        if name in names and given is None:
            raise ValueError(f"attention_backward: extras names {name}, but {name} is None.")
    if (row_max is None) != (row_sum is None) or (lse is None) == (row_max is None):
        raise ValueError("attention_backward: give either lse, or both row_max and row_sum.")
    framework, fields, batched = translate(
        "backward", q, k, v, mask, sequences, scale, bias, softcap, alibi, sinks, dropout,
        deterministic, Serving(free_multiprocessors=free_multiprocessors, private=_private),
    )  # fmt: skip
    _operands.add_dout(framework, fields, dout)
    fields["out"] = checked(framework, "out", out, fields["q"], FLOATS)
    rows = {"lse": lse, "row_max": row_max, "row_sum": row_sum, "dlse": dlse}
    for name, array in rows.items():
        if array is not None:
            fields[name] = checked(framework, name, array, fields["q"], ("float32",))
    dtype = _results.result_dtype(framework, fields, out_dtype)
    buffers = {"dq": dq, "dk": dk, "dv": dv}
    for name, array in buffers.items():
        if array is not None:
            types = (framework.type_name(fields["q"].dtype if dtype is None else dtype),)
            shape = tuple(fields[name[1]].shape)
            fields[name] = buffer(framework, name, array, fields["q"], types, shape, batched)
    if not batched:
        for name in "dout", "out", *rows:
            if name in fields:
                fields[name] = fields[name][None]

    biases = _terms.biases_by_field(bias) if "bias" in names else {}
    terms = [*biases, "sinks"] if "sinks" in names else [*biases]
    gradients = framework.attention_backward(fields, dtype, terms)

    of_biases = [gradients[f"d{n}"].reshape(_terms.values_of(x).shape) for n, x in biases.items()]
    more = {"sinks": gradients.get("dsinks"), "bias": tuple(of_biases)}
    if of_biases and not isinstance(bias, (tuple, list)):
        more["bias"] = of_biases[0]
    return (*[_of_operand(gradients, name, batched) for name in "qkv"], *[more[n] for n in names])


def _of_operand(gradients: Fields, name: str, batched: bool) -> Any:
    parts = [gradients[field] for field in (f"d{name}", f"d{name}_tail") if field in gradients]
    parts = parts if batched else [part.squeeze(0) for part in parts]
    return parts[0] if len(parts) == 1 else tuple(parts)
