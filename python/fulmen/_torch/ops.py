"""The passes as PyTorch operators, for everything that traces or intercepts.

Results that were not asked for are empty. An operator with a gradient may not change its arguments,
so each pass returns a fresh status word.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fulmen import _core
from fulmen._torch import launch, schema
from fulmen._types import MASKS, PARTS, TERMS, Fields, Wanted

_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
GRADIENTS = tuple(f"d{name}" for name in (*PARTS, *TERMS))
GIVEN = ("q", "k", "v", "out", "dout", "dlse", "lse", "row_max", "row_sum")
"""The tensors with which the backward pass's arguments start."""

library = torch.library.Library("fulmen", "DEF")
_AFTER_V = (
    "bool with_lse, bool with_statistics, ScalarType? out_dtype, SymInt[] weights_shape, "
    f"ScalarType? weights_dtype, bool for_backward, bool with_status, {schema.PROBLEM}) "
    "-> (Tensor out, Tensor lse, Tensor row_max, Tensor row_sum, Tensor weights, Tensor status)"
)
library.define(f"attention(Tensor q, Tensor k, Tensor v, {_AFTER_V}", tags=_TAGS)
library.define(
    "append_and_attend(Tensor q, Tensor(a!) k, Tensor(b!) v, "
    + _AFTER_V.replace("Tensor? k_tail", "Tensor(c!)? k_tail"),
    tags=_TAGS,
)
FORWARD_PROBLEM = 10
"""Where schema.PROBLEM starts among its arguments."""
library.define(
    "attention_backward(Tensor q, Tensor k, Tensor v, Tensor out, Tensor dout, Tensor? dlse, "
    "Tensor? lse, Tensor? row_max, Tensor? row_sum, ScalarType? dtype, bool[] with_terms, "
    f"bool with_status, {schema.PROBLEM}) "
    f"-> ({', '.join(f'Tensor {name}' for name in GRADIENTS)}, Tensor status)",
    tags=_TAGS,
)
library.define(
    f"tile_map(SymInt[] q_shape, SymInt[] k_shape, SymInt[] v_shape, {schema.PROBLEM}) -> Tensor",
    tags=_TAGS,
)
library.define(
    "refuse_gradient(Tensor gradient, str name) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe),
)
attention = torch.ops.fulmen.attention.default
append_and_attend = torch.ops.fulmen.append_and_attend.default
"""`attention` with new tokens, which it writes into the cache."""
attention_backward = torch.ops.fulmen.attention_backward.default
tile_map = torch.ops.fulmen.tile_map.default
refuse_gradient = torch.ops.fulmen.refuse_gradient.default
"""Raises unless the gradient is 0, as it is where PyTorch fills in an unused one. Returns 0."""


def _returned(q: Tensor, results: Sequence[Tensor | None], fields: Fields) -> tuple[Tensor, ...]:
    status = fields["status"] if "status" in fields else q.new_empty(0, dtype=torch.int32)
    return (*[q.new_empty(0, dtype=torch.float32) if x is None else x for x in results], status)


def _forward_by(run: Callable[..., Any]) -> Callable[..., tuple[Tensor, ...]]:
    def forward(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, ...]:
        fields = schema.unpack({"q": q, "k": k, "v": v}, options[7:])
        if options[6]:
            fields["status"] = q.new_zeros(1, dtype=torch.int32)
        return _returned(q, run(fields, Wanted(*options[:5]), options[5]), fields)

    return forward


def _backward_by(run: Callable[..., Fields]) -> Callable[..., tuple[Tensor, ...]]:
    def backward(*arguments: Any) -> tuple[Tensor, ...]:
        dtype, with_terms, with_status, *problem = arguments[len(GIVEN) :]
        fields = schema.unpack(dict(zip(GIVEN, arguments, strict=False)), problem)
        q = fields["q"]
        if with_status:
            fields["status"] = q.new_zeros(1, dtype=torch.int32)
        terms = [name for name, wanted in zip(TERMS, with_terms, strict=True) if wanted]
        gradients = run(fields, dtype, terms)
        return _returned(q, [gradients.get(name) for name in GRADIENTS], fields)

    return backward


def call_backward(fields: Fields, dtype: torch.dtype | None, terms: Sequence[str]) -> Fields:
    """As launch.backward, through the operator."""
    status = fields.get("status")
    *results, faults = attention_backward(
        *[fields.get(name) for name in GIVEN],
        dtype,
        [name in terms for name in TERMS],
        status is not None,
        *schema.pack(fields),
    )
    if status is not None:
        status.bitwise_or_(faults.view(status.shape))
    present = [f"d{name}" for name in (*PARTS, *terms) if name in fields]
    return {name: x for name, x in zip(GRADIENTS, results, strict=True) if name in present}


def _most_map_words(q_shape: Sequence[int], k_shape: Sequence[int], masks: Fields) -> int:
    """At least the size of any back end's map, as arithmetic that symbolic sizes can follow."""
    forms = [masks[name].shape for name in MASKS if name in masks and name != "block_bits"]
    packed = masks["q_offsets"].shape[0] if "q_offsets" in masks else 0
    batch = q_shape[0] if any(shape[0] != 1 for shape in forms) else 1
    heads = q_shape[2] if any(shape[1] != 1 for shape in forms) else 1

    def plane(across: int, along: int) -> int:
        """One bit for each cell of 64 x 64 scores. A packed sequence starts a line."""
        return batch * heads * (across // 64 + 1 + packed) * (along // 2048 + 1)

    words = 2 * plane(q_shape[1], k_shape[1]) + plane(k_shape[1], q_shape[1])
    if "mask" in masks:
        # A GPU keeps the mask as bits, with a byte for each cell.
        n, h, queries, keys = masks["mask"].shape
        words += n * h * (queries * (keys // 32 + 1) + (queries // 64 + 1) * (keys // 256 + 1))
    return words + 1024  # For the alignment of the parts.


def _new_tile_map(q_shape: Any, k_shape: Any, v_shape: Any, *problem: Any) -> Tensor:
    masks = schema.unpack({}, problem)
    like = next(x for x in masks.values() if isinstance(x, Tensor))
    return launch.new_words(like, _most_map_words(q_shape, k_shape, masks))


def _tile_map(q_shape: Any, k_shape: Any, v_shape: Any, *problem: Any) -> Tensor:
    room = _new_tile_map(q_shape, k_shape, v_shape, *problem)
    masks, threads = schema.unpack({}, problem), torch.get_num_threads()
    _core.build_tile_map(masks, q_shape, k_shape, v_shape, threads, lambda like, words: room)
    return room


def _zero(gradient: Tensor, name: str) -> Tensor:
    return gradient.new_zeros(())


def _refuse_gradient(gradient: Tensor, name: str) -> Tensor:
    if gradient.any():
        raise NotImplementedError(
            f"attention: a gradient through {name} is not supported. Detach it; of the extras, "
            "only the LSE is differentiable."
        )
    return _zero(gradient, name)


for _name, _real, _fake in (
    ("attention", _forward_by(launch.forward), _forward_by(launch.new_results)),
    ("append_and_attend", _forward_by(launch.forward), _forward_by(launch.new_results)),
    ("attention_backward", _backward_by(launch.backward), _backward_by(launch.new_gradients)),
    ("tile_map", _tile_map, _new_tile_map),
    ("refuse_gradient", _refuse_gradient, _zero),
):
    library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fulmen::{_name}", _fake, lib=library)
