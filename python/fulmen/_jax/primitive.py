"""One pass as a primitive of JAX, which becomes a call through XLA's FFI.

jax.ffi.ffi_call will not do: the workspace's size is known only once the platform is.
"""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from fulmen import _core
from fulmen._jax.call import Call
from fulmen._types import Array

TARGET = "fulmen_attention"

attention = Primitive(TARGET)
attention.multiple_results = True


def _like(model: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """An abstract array on the mesh of `model`, which varies over the same axes of a shard_map."""
    sharding = model.sharding.update(spec=jax.P(*[None] * len(shape)))
    return model.update(shape=shape, dtype=np.dtype(dtype), weak_type=False, sharding=sharding)


def _result_types(*operands: Any, call: Call) -> list[Any]:
    """It also raises for a problem that no platform takes."""
    fields = call.stand_ins(operands)
    if fields.get("free_multiprocessors", 0) > 0:
        del fields["free_multiprocessors"]
    _core.describe(fields, call.backward, 1)
    for name, operand in zip(call.operands, operands, strict=True):
        if any(axis is not None for axis in operand.sharding.spec):
            raise NotImplementedError(
                f"attention: {name} is sharded as {operand.sharding.spec}, but a kernel runs on "
                "one device. Call attention inside jax.shard_map, over the batch or the heads."
            )
    return [_like(operands[0], result.shape, result.dtype) for result in call.results]


@functools.lru_cache(maxsize=1024)
def _compiled(call: Call) -> Any:
    def attend(*operands: Array) -> Any:
        return attention.bind(*operands, call=call)

    return jax.jit(attend)


def _run_eagerly(*operands: Array, call: Call) -> Any:
    with jax.disable_jit(False):
        return _compiled(call)(*operands)


def _lower_for_cpu(context: Any, *operands: Any, call: Call) -> Any:
    return jax.ffi.ffi_lowering(TARGET)(context, *operands, **call.attributes(()))


def _gpu_ordinals() -> Sequence[int]:
    """One of each kind: a program does not know which of them it will run on."""
    devices = jax.local_devices(backend="cuda")
    return list({device.device_kind: device.local_hardware_id for device in devices}.values())


def _lower_for_gpu(context: Any, *operands: Any, call: Call) -> Any:
    fields = call.stand_ins(context.avals_in)
    facts = [_core.describe_on_gpu(fields, call.backward, n) for n in _gpu_ordinals()]
    size = max(x["workspace_bytes"] for x in facts)
    workspace = [_like(context.avals_out[0], (size,), np.uint8)] if size else []
    results = jax.ffi.ffi_lowering(TARGET)(
        context.replace(avals_out=[*context.avals_out, *workspace]),
        *operands,
        **call.attributes(["workspace"] * len(workspace)),
    )
    return list(results)[: len(call.results)]


def _refuse_derivative(*arguments: Any, call: Call) -> NoReturn:
    raise NotImplementedError(
        "attention: second derivatives, and those of attention_backward, are not supported."
    )


attention.def_abstract_eval(_result_types)
attention.def_impl(_run_eagerly)
ad.primitive_jvps[attention] = _refuse_derivative
mlir.register_lowering(attention, _lower_for_cpu, platform="cpu")
mlir.register_lowering(attention, _lower_for_gpu, platform="cuda")

jax.ffi.register_ffi_target(TARGET, _core.xla_handler(False), platform="cpu")
jax.ffi.register_ffi_target(
    TARGET, dict.fromkeys(("initialize", "execute"), _core.xla_handler(True)), platform="CUDA"
)
