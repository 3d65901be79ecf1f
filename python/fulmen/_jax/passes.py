"""The two passes, and the derivative that joins them."""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import batching

from fulmen import _core
from fulmen._jax import primitive
from fulmen._jax.batching import over_axis
from fulmen._jax.call import Call, Result
from fulmen._types import PARTS, TERMS, Array, Band, Fields, Results, Wanted

batching.primitive_batchers[primitive.attention] = over_axis

_FLOAT32 = np.dtype(np.float32)
_STATISTICS = ("row_max", "row_sum")
_CALLED = {"row_max": "row_max or max_logit", "weights": "weights or column_sums"}
_IN_PLACE = {
    "new_k": "Write the new tokens with .at[...].set, and count them in the cache's lengths",
    "status": "Leave it out",
    **dict.fromkeys(("out", "lse", "dq", "dk", "dv"), "Leave it out, and use the result"),
}


def _call_of(fields: Fields, backward: bool, results: Sequence[Result]) -> Call:
    operands = [name for name, x in fields.items() if hasattr(x, "shape")]
    numbers = [
        (name, tuple(x) if name == "band" else x)
        for name, x in fields.items()
        if x is not None and name not in operands
    ]
    return Call(backward, tuple(operands), tuple(numbers), tuple(results))


def _forward_call(fields: Fields, wanted: Wanted) -> Call:
    q = fields["q"]
    batch, queries, heads, _ = q.shape
    dtype = np.dtype(q.dtype if wanted.out_dtype is None else wanted.out_dtype)
    results = [Result("out", (batch, queries, heads, fields["v"].shape[3]), dtype)]
    for name in ("lse",) * wanted.lse + _STATISTICS * wanted.statistics:
        results.append(Result(name, (batch, heads, queries), _FLOAT32))
    if wanted.weights_shape:
        shape = tuple(wanted.weights_shape)
        results.append(Result("weights", shape, np.dtype(wanted.weights_dtype)))
    return _call_of(fields, False, results)


def _backward_call(fields: Fields, dtype: Any, terms: Sequence[str]) -> Call:
    results = [
        Result(
            f"d{name}", x.shape, np.dtype(x.dtype if dtype is None or name == "sinks" else dtype)
        )
        for name in (*PARTS, *terms)
        if (x := fields.get(name)) is not None
    ]
    return _call_of(fields | {"batch_invariant": None}, True, results)


def _operands(call: Call, fields: Fields) -> list[Array]:
    """Under shard_map, all come to vary over the same axes, so a shared bias sums its gradient."""
    arrays = [jnp.asarray(fields[name]) for name in call.operands]
    axes = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    every = frozenset().union(*axes)
    return [
        x if own == every else jax.lax.pcast(x, tuple(sorted(every - own, key=str)), to="varying")
        for x, own in zip(arrays, axes, strict=True)
    ]


def _run(call: Call, operands: Sequence[Array]) -> Fields:
    results = primitive.attention.bind(*operands, call=call)
    return {result.name: x for result, x in zip(call.results, results, strict=True)}


def _refuse_buffers(fields: Fields, names: Sequence[str]) -> None:
    for name in names:
        if name in fields:
            raise NotImplementedError(
                f"attention: {name} asks for a write in place, which JAX arrays do not allow. "
                f"{_IN_PLACE[name]}."
            )


def _refuse_gradient(fields: Fields, name: str) -> None:
    if "cache_lengths" in fields:
        where = " through a cache"
    elif "format" in fields and name not in TERMS:
        where = " of 8-bit inputs"
    elif name not in (*PARTS, *TERMS):
        where = ""
    else:
        return
    raise NotImplementedError(
        f"attention: the gradient of {name}{where} is not supported; use jax.lax.stop_gradient."
    )


def _run_and_save(call: Call, marked: Sequence[Any]) -> tuple[Fields, tuple[Fields, Fields]]:
    operands = [x.value for x in marked]
    saved = dict(zip(call.operands, operands, strict=True))
    needed = [name for name, x in zip(call.operands, marked, strict=True) if x.perturbed]
    for name in needed:
        _refuse_gradient(saved | dict(call.numbers), name)
    batch, queries, heads, _ = saved["q"].shape
    names = [result.name for result in call.results]
    more = [Result(n, (batch, heads, queries), _FLOAT32) for n in _STATISTICS if n not in names]
    results = _run(call._replace(results=(*call.results, *more)), operands)
    saved |= {name: results[name] for name in ("out", *_STATISTICS)}
    # What is saved may hold only arrays, so the names travel as keys.
    return {name: results[name] for name in names}, (saved, dict.fromkeys(needed))


def _gradients(call: Call, kept: tuple[Fields, Fields], seeds: Fields) -> tuple[list[Array]]:
    saved, needed = kept
    given = {name: x for name, x in seeds.items() if not isinstance(x, SymbolicZero)}
    for name in given.keys() - {"out", "lse"}:
        raise NotImplementedError(
            f"attention: there is no gradient through {_CALLED.get(name, name)}; use "
            "jax.lax.stop_gradient."
        )
    fields = {"q": saved["q"]} | saved | dict(call.numbers)
    dtype = saved["out" if "format" in fields else "q"].dtype
    dout = given["out"] if "out" in given else jnp.zeros_like(saved["out"])
    fields["dout"], fields["dlse"] = dout.astype(dtype), given.get("lse")
    results = _backward(fields, [name for name in TERMS if name in needed])
    return ([results[f"d{name}"] if name in needed else None for name in call.operands],)


def _backward(fields: Fields, terms: Sequence[str]) -> Fields:
    """Each gradient has the type of its tensor."""
    call = _backward_call(fields, None, terms)
    if "format" in fields:
        of_parts = {f"d{name}" for name in PARTS}
        wider = [
            x._replace(dtype=fields["out"].dtype) if x.name in of_parts else x for x in call.results
        ]
        call = call._replace(results=tuple(wider))
    return _run(call, _operands(call, fields))


_with_derivative = jax.custom_vjp(_run, nondiff_argnums=(0,))
_with_derivative.defvjp(_run_and_save, _gradients, symbolic_zeros=True)
# Outside jit, shard_map refuses a derivative that takes symbolic zeros.
_differentiable = jax.jit(_with_derivative, static_argnums=0)


def attention(fields: Fields, wanted: Wanted) -> Results:
    _refuse_buffers(fields, ("new_k", "status", "out", "lse"))
    call = _forward_call(fields, wanted)
    made = _differentiable(call, _operands(call, fields))
    return (
        made["out"],
        made.get("lse"),
        made.get("row_max"),
        made.get("row_sum"),
        made.get("weights"),
    )


def attention_backward(fields: Fields, dtype: Any, terms: Sequence[str]) -> Fields:
    _refuse_buffers(fields, ("status", "dq", "dk", "dv"))
    call = _backward_call(fields, dtype, terms)
    return _run(call, _operands(call, fields))


def attention_with_buffers(fields: Fields, wanted: Wanted) -> tuple[Array, Array]:
    return attention(fields, wanted)[:2]


def attend_into(fields: Fields, with_lse: bool, out_dtype: Any) -> tuple[Array, Array]:
    return attention_with_buffers(fields, Wanted(with_lse, False, out_dtype))


def attend_directly(
    q: Array, k: Any, v: Any, band: Band | None, scale: float | None, return_lse: bool
) -> None:
    return None


def signature_of(layer: Fields) -> None:
    return None


def build_tile_map(masks: Fields, q: Array, k: Array, v: Array) -> NoReturn:
    raise NotImplementedError("attention: with JAX arrays, each pass builds its own tile map.")


def describe(fields: Fields, wanted: Wanted) -> tuple[dict[str, Any], dict[str, Any] | None]:
    _refuse_buffers(fields, ("new_k",))
    q = fields["q"]
    if isinstance(q, jax.core.Tracer):
        raise ValueError("explain: q is traced, but the answer depends on a real device.")
    device = min(q.devices(), key=lambda x: x.id)

    def facts(call: Call, fields: Fields) -> dict[str, Any]:
        problem = call.stand_ins([fields[name] for name in call.operands])
        if device.platform == "cpu":
            return _core.describe(problem, call.backward, 0)
        return _core.describe_on_gpu(problem, call.backward, device.local_hardware_id)

    forward = _forward_call(fields, wanted)
    if "cache_lengths" in fields or "format" in fields:
        return facts(forward, fields), None
    out, rows = forward.results[0], Result("", (q.shape[0], q.shape[2], q.shape[1]), _FLOAT32)
    saved = fields | dict.fromkeys(_STATISTICS, rows)
    saved |= {"out": out, "dout": out._replace(dtype=q.dtype), "dlse": rows if wanted.lse else None}
    return facts(forward, fields), facts(_backward_call(saved, None, ()), saved)
