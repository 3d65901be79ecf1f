"""Checks the arguments that describe a problem, and puts them into the C ABI's terms."""

from typing import Any, Literal

from fulmen import _operands, _serving, _terms, _tile_map
from fulmen._arrays import as_float32
from fulmen._cache import Cache
from fulmen._dropout import add_dropout
from fulmen._framework import Framework, framework_of, is_jax_array
from fulmen._numbers import to_float, to_nonzero_float32
from fulmen._sequences import Sequences
from fulmen._serving import Serving
from fulmen._types import MASKS, PARTS, SEQUENCES, Fields, Visibility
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
    serving: Serving | None = None,
) -> tuple[Framework, Fields, bool]:
    """Also return whether q came with a batch axis. An option that is off gets no field."""
    framework = framework_of(_operands.first_array(q) if isinstance(q, _operands.WRAPPERS) else q)
    if sequences is not None and not isinstance(sequences, Sequences):
        raise TypeError(
            f"attention: sequences must be a fulmen.Sequences, not {type(sequences).__name__}."
        )
    if serving is not None:
        _serving.check_kinds(serving)
    cache = None if serving is None else serving.cache
    private = None if serving is None else serving.private
    if serving is not None and cache is not None:
        fields = _operands.unwrap_cached(framework, q, k, v, serving.new_k, serving.new_v)
        fields.update(private or ())
        batched = _ensure_batch_axis_of_q(fields, sequences)
        _serving.add_cache(framework, fields, cache, sequences, serving.rotary)
    else:
        if (plain := framework.plain_operands(q, k, v)) is not None:
            fields = plain
        elif private and "rotary_rates" in private:
            fields = _operands.unwrap_cached(framework, q, k, v, None, None)
        else:
            fields = _operands.unwrap(framework, q, k, v)
        fields.update(private or ())
        is_plain = plain is not None and q.ndim == k.ndim == v.ndim == 4
        batched = is_plain or _ensure_batch_axis(fields, sequences)
        if sequences is not None:
            _add_sequences(framework, fields, sequences)
    if purpose != "explain" and (cache is not None or sequences is not None):
        _add_status(fields, cache, sequences)
    if serving is not None:
        _serving.add_options(fields, serving)

    if scale is not None:
        fields["scale"] = scale if type(scale) is float else to_float("attention: scale", scale)
    if deterministic:
        fields["deterministic"] = 1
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
    elif mask is not None and cache is not None:
        _add_forms(fields, _as_mask(mask)._over_cache(framework, fields))
    elif mask is not None:
        _add_mask(framework, fields, mask, sequences, purpose)
    if type(dropout) is not float or dropout != 0:
        _add_dropout(framework, fields, dropout, purpose)
    if cache is not None:
        _serving.refuse_gradients(framework, fields, "through a cache")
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


def _ensure_batch_axis_of_q(fields: Fields, sequences: Sequences | None) -> bool:
    """For a call with a cache."""
    batched = sequences is None or fields["q"].ndim != 3
    for name in PARTS:
        if name not in fields:
            continue
        is_lacking = name[0] == "q" and not batched
        if fields[name].ndim != (3 if is_lacking else 4):
            raise ValueError(
                f"attention: {name} is {list(fields[name].shape)}, but a cache must be [pages, "
                "page_size, kv_heads, dim], and q [batch, tokens, heads, dim], or [tokens, heads, "
                "dim] with `sequences`."
            )
        if is_lacking:
            fields[name] = fields[name][None]
    return batched


def _add_sequences(framework: Framework, fields: Fields, sequences: Sequences) -> None:
    resolved = sequences._resolve(framework, fields["q"], fields["k"])
    for name, array in zip(SEQUENCES, resolved, strict=True):
        if array is not None:
            fields[name] = array


def _add_status(fields: Fields, cache: Cache | None, sequences: Sequences | None) -> None:
    for owner in cache, sequences:
        if owner is None or owner._status is None:
            continue
        if "status" in fields and fields["status"] is not owner._status:
            raise ValueError("attention: the Cache and the Sequences have different status words.")
        fields["status"] = owner._status


def _add_forms(fields: Fields, seen: Visibility) -> None:
    fields["band"] = seen.band
    for name in (*MASKS, "recent_mask"):
        if (array := getattr(seen, name)) is not None:
            fields[name] = array
    if seen.blocks is not None:
        fields["block_queries"], fields["block_keys"] = seen.block_queries, seen.block_keys


def _add_mask(
    framework: Framework, fields: Fields, mask: Any, sequences: Sequences | None, purpose: str
) -> None:
    if is_jax_array(fields["q"]):
        from fulmen._jax.masks import resolve

        _add_forms(fields, resolve(_as_mask(mask), fields, sequences))
        return
    packing = [fields.get(name) for name in SEQUENCES]
    fixed = sequences if sequences is not None and sequences._is_fixed else None
    seen = _as_mask(mask)._resolve(framework, fields["q"], fields["k"], *packing, fixed=fixed)
    _add_forms(fields, seen)
    if _tile_map.is_mapped(seen):
        _tile_map.add_tile_map(framework, fields, seen.maps, sequences, purpose != "explain")


def _add_dropout(framework: Framework, fields: Fields, dropout: Any, purpose: str) -> None:
    if dropout is None or not add_dropout(framework, fields, dropout):
        return
    if purpose == "backward":
        raise ValueError(
            "attention_backward: dropout needs the forward pass's pattern. Ask attention for "
            'extras="dropout_seed", and pass Dropout(p, seed=that).'
        )
    if purpose == "explain" and not is_jax_array(fields["q"]):
        fields["dropout_seed"] = framework.full((2,), 0, fields["q"], framework.xp.int64)
    else:
        fields["dropout_seed"] = framework.draw_seed(fields["q"])
