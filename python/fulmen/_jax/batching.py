"""vmap: one call with a larger batch where that is the same problem, and otherwise a loop."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from fulmen._jax.call import Call
from fulmen._jax.primitive import attention
from fulmen._types import MASKS, TERMS, Array

# Their first axis is not that of the sequences, or their pattern depends on a sequence's number.
_NEED_A_LOOP = frozenset(("q_offsets", "cache_lengths", "dropout_seed", "seed"))
_WITHOUT_BATCH = frozenset(("sinks", "block_bits"))
_SCALES = ("q_scales", "k_scales", "v_scales", "dout_scales")
_BROADCAST = frozenset((*MASKS, *TERMS, *_SCALES, "alibi_slopes", "dropout_mask"))
_WORTH_A_COPY = frozenset(
    (*_SCALES, "key_ranges", "hidden_queries", "alibi_slopes", "position_offsets", "dout", "dlse")
)


def over_axis(
    operands: Sequence[Array], axes: Sequence[int | None], *, call: Call
) -> tuple[Sequence[Array], Sequence[int]]:
    mapped = {
        name: jnp.moveaxis(x, axis, 0)
        for name, x, axis in zip(call.operands, operands, axes, strict=True)
        if axis is not None
    }
    fields = dict(zip(call.operands, operands, strict=True))

    def one(own: dict[str, Array]) -> Sequence[Array]:
        results: Sequence[Array] = attention.bind(*(fields | own).values(), call=call)
        return results

    # A mistake is named in the shapes of one call, and cannot pass for a broadcast.
    jax.eval_shape(one, {n: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for n, x in mapped.items()})
    results = _as_one_batch(call, fields | mapped, frozenset(mapped))
    return jax.lax.map(one, mapped) if results is None else results, [0] * len(call.results)


def _as_one_batch(
    call: Call, fields: dict[str, Array], mapped: frozenset[str]
) -> list[Array] | None:
    if "q" not in mapped or not _NEED_A_LOOP.isdisjoint([*fields, *dict(call.numbers)]):
        return None
    count, batch = fields["q"].shape[:2]
    gradients = {result.name for result in call.results}
    joined = []
    for name, x in fields.items():
        is_shared = name in _WITHOUT_BATCH or (name in _BROADCAST and x.shape[0] == 1)
        if name not in mapped and is_shared and f"d{name}" not in gradients:
            joined.append(x)
            continue
        if name in _WORTH_A_COPY:
            x = x if name in mapped else x[None]
            x = jnp.broadcast_to(x, (count, batch, *x.shape[2:]))
        elif name not in mapped or name in _WITHOUT_BATCH or x.shape[1] != batch:
            return None
        joined.append(x.reshape(count * batch, *x.shape[2:]))
    larger = [x._replace(shape=(count * batch, *x.shape[1:])) for x in call.results]
    results = attention.bind(*joined, call=call._replace(results=tuple(larger)))
    return [x.reshape(count, *one.shape) for x, one in zip(results, call.results, strict=True)]
