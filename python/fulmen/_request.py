"""Checks the arguments that describe a problem, and puts them into the C ABI's terms."""

from typing import Any, Literal

from fulmen import _operands, _terms, _tile_map
from fulmen._arrays import as_float32
from fulmen._dropout import add_dropout
from fulmen._framework import Framework, framework_of
from fulmen._numbers import to_float, to_nonzero_float32
from fulmen._sequences import Sequences
from fulmen._types import MASKS, PARTS, SEQUENCES, Fields
from fulmen.masks import Mask, _as_mask


def translate(
    purpose: Literal["forward", "backward", "explain"],
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    sequences: Sequences | None,
    scale: Any,
    bias: Any,
    softcap: Any,
    alibi: Any,
    sinks: Any,
    dropout: Any,
    deterministic: bool,
) -> tuple[Framework, Fields, bool]:
    """Also return whether q came with a batch axis. An option that is off gets no field."""
    framework = framework_of(_operands.first_array(q) if isinstance(q, _operands.WRAPPERS) else q)
    fields = framework.plain_operands(q, k, v)
    if fields is not None and q.ndim == k.ndim == v.ndim == 4:
        batched = True
    else:
        fields = _operands.unwrap(framework, q, k, v) if fields is None else fields
        batched = _ensure_batch_axis(fields, sequences)

    if scale is not None:
        fields["scale"] = scale if type(scale) is float else to_float("attention: scale", scale)
    if deterministic:
        fields["deterministic"] = 1
    if sequences is not None:
        _add_sequences(framework, fields, sequences, purpose)
    if softcap is not None and to_float("attention: softcap", softcap) != 0:
        fields["softcap"] = to_nonzero_float32("attention: softcap", softcap)
    if alibi is not None:
        _terms.add_alibi(framework, fields, alibi)
    if bias is not None:
        _terms.add_biases(framework, fields, bias, alibi)
    if sinks is not None:
        fields["sinks"] = as_float32(framework, "sinks", sinks, fields["q"])
    if type(mask) is Mask and mask._band is not None:
        fields["band"] = mask._band.band
    elif mask is not None:
        _add_mask(framework, fields, mask, sequences, purpose)
    if type(dropout) is not float or dropout != 0:
        _add_dropout(framework, fields, dropout, purpose)
    return framework, fields, batched


def _ensure_batch_axis(fields: Fields, sequences: Sequences | None) -> bool:
    parts = [name for name in PARTS if name in fields]
    if all(fields[name].ndim == 4 for name in parts):
        return True
    if sequences is None or any(fields[name].ndim != 3 for name in parts):
        listed = ", ".join([f"{name} is {list(fields[name].shape)}" for name in parts])
        raise ValueError(
            "attention: q, k and v must be [batch, tokens, heads, dim], or [tokens, heads, dim] "
            f"with `sequences`, but {listed}."
        )
    for name in parts:
        fields[name] = fields[name][None]
    return False


def _add_sequences(framework: Framework, fields: Fields, sequences: Any, purpose: str) -> None:
    if not isinstance(sequences, Sequences):
        raise TypeError(
            f"attention: sequences must be a fulmen.Sequences, not {type(sequences).__name__}."
        )
    resolved = sequences._resolve(framework, fields["q"], fields["k"])
    for name, array in zip(SEQUENCES, resolved, strict=True):
        if array is not None:
            fields[name] = array
    if sequences._status is not None and purpose != "explain":
        fields["status"] = sequences._status


def _add_mask(
    framework: Framework, fields: Fields, mask: Any, sequences: Sequences | None, purpose: str
) -> None:
    packing = (None,) if sequences is None else [fields.get(name) for name in SEQUENCES]
    fixed = sequences if sequences is not None and sequences._is_fixed else None
    seen = _as_mask(mask)._resolve(framework, fields["q"], fields["k"], *packing, fixed=fixed)
    fields["band"] = seen.band
    if not _tile_map.is_mapped(seen):
        if seen.key_ranges is not None:
            fields["key_ranges"] = seen.key_ranges
        return
    for name in MASKS:
        if (array := getattr(seen, name)) is not None:
            fields[name] = array
    if seen.blocks is not None:
        fields["block_queries"], fields["block_keys"] = seen.block_queries, seen.block_keys
    _tile_map.add_tile_map(framework, fields, seen.maps, sequences, purpose != "explain")


def _add_dropout(framework: Framework, fields: Fields, dropout: Any, purpose: str) -> None:
    if dropout is None or not add_dropout(framework, fields, dropout):
        return
    if purpose == "backward":
        raise ValueError(
            "attention_backward: dropout needs the forward pass's pattern. Ask attention for "
            'extras="dropout_seed", and pass Dropout(p, seed=that).'
        )
    if purpose == "explain":
        fields["dropout_seed"] = framework.full((2,), 0, fields["q"], framework.xp.int64)
    else:
        fields["dropout_seed"] = framework.draw_seed(fields["q"])
