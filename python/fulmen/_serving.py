"""Puts a cache, and the options that go with serving, into the C ABI's terms."""

from typing import Any, NamedTuple

import numpy as np

from fulmen import _cache_values
from fulmen._arrays import checked, refuse_gradient
from fulmen._cache import Cache, Rotary
from fulmen._framework import Framework, is_compiling, is_jax_array, is_tensor
from fulmen._integers import Integers, beside
from fulmen._numbers import to_integer
from fulmen._sequences import Sequences
from fulmen._types import FLOATS, NEW_PARTS, Array, Fields

_CALLED = {"cache_lengths": "lengths", "cache_starts": "starts", "page_table": "pages"}


class Serving(NamedTuple):
    """Of these arguments of `attention`, the backward pass has only `free_multiprocessors`."""

    cache: Cache | None = None
    new_k: Any = None
    new_v: Any = None
    rotary: Rotary | None = None
    batch_invariant: bool = False
    free_multiprocessors: int = 0
    private: Fields | None = None
    """Fields that only the front ends set."""


def check_kinds(serving: Serving) -> None:
    if serving.rotary is not None and not isinstance(serving.rotary, Rotary):
        raise TypeError(
            f"attention: rotary must be a fulmen.Rotary, not {type(serving.rotary).__name__}."
        )
    if serving.cache is None:
        if not (serving.new_k is None and serving.new_v is None and serving.rotary is None):
            raise ValueError("attention: new_k, new_v and rotary need a cache, but cache is None.")
    elif not isinstance(serving.cache, Cache):
        raise TypeError(
            f"attention: cache must be a fulmen.Cache, not {type(serving.cache).__name__}."
        )


def add_options(fields: Fields, serving: Serving) -> None:
    if serving.batch_invariant:
        fields["batch_invariant"] = 1
    free = to_integer("attention: free_multiprocessors", serving.free_multiprocessors)
    if free != 0:
        fields["free_multiprocessors"] = free


def add_cache(
    framework: Framework,
    fields: Fields,
    cache: Cache,
    sequences: Sequences | None,
    rotary: Rotary | None,
) -> None:
    """Call it once the operands are there. It takes care of `sequences` too."""
    q = fields["q"]
    held = dict(cache._held)
    if sequences is not None:
        held.update(sequences._queries_of(q))
    if "new_offsets" in held and "new_k" not in fields:
        raise ValueError("attention: the cache has new_offsets, but new_k is None.")
    if "new_k" in fields and sequences is not None and "new_offsets" not in held:
        if "q_lengths" in held:
            raise ValueError("attention: with q_lengths, new_k needs the Cache's new_offsets.")
        held["new_offsets"] = held["q_offsets"]
    if rotary is not None:
        _add_rotary(framework, fields, rotary)
        if rotary._positions is not None:
            held["rotary_positions"] = rotary._positions

    count = q.shape[0] if sequences is None else held["q_offsets"].shape[0] - 1
    for name, values in held.items():
        _check_count(name, values.shape[0], count, "page_offsets" in held)
        if is_tensor(values) and is_tensor(q):
            framework.check(f"attention: {_CALLED.get(name, name)}", values, q)
        fields[name] = _shaped(name, beside(values, framework, q), "page_offsets" in held)
    if cache._length is not None:
        fields["cache_lengths"] = framework.full((count,), cache._length, q, framework.xp.int32)
    if cache._counting != 0:
        fields["cache_counting"] = cache._counting
    _shape_new_tokens(fields, count)
    is_packed_like_q = "new_offsets" in held and "new_offsets" not in cache._held
    if is_packed_like_q and fields["new_k"].shape[1] != q.shape[1]:
        raise ValueError(
            f"attention: new_k has {fields['new_k'].shape[1]} tokens and q has {q.shape[1]}, but "
            "they share q_offsets. If they are packed differently, give the Cache new_offsets."
        )

    if not is_compiling() and (is_jax_array(q) or not framework.is_traced(q)):
        # Every layer of a step brings the same values.
        new_shape = fields["new_k"].shape[:2] if "new_k" in fields else None
        call = q.shape[:2], fields["k"].shape[:2], new_shape, sequences, rotary
        if cache._checked != call:
            _cache_values.check_on_host(fields, _on_host(held, cache._length, count))
            cache._checked = call


def refuse_gradients(framework: Framework, fields: Fields, where: str) -> None:
    if framework.needs_gradient(*fields.values()):
        remedy = f"There is no backward pass {where}; use torch.no_grad(), or detach it."
        for name, value in fields.items():
            refuse_gradient(framework, name, value, remedy)


def _check_count(name: str, found: int, sequences: int, are_pages_packed: bool) -> None:
    if name == "page_table" and are_pages_packed:
        return
    expected = sequences + 1 if name.endswith("_offsets") else sequences
    if found != expected:
        raise ValueError(
            f"attention: {_CALLED.get(name, name)} has {found} entries, but needs {expected} for "
            f"the {sequences} sequences of q."
        )


def _shaped(name: str, values: Array, are_pages_packed: bool) -> Array:
    if name != "page_table" or values.ndim == 2:
        return values
    return values[None] if are_pages_packed else values[:, None]


def _add_rotary(framework: Framework, fields: Fields, rotary: Rotary) -> None:
    for name, table in ("cos", rotary._cos), ("sin", rotary._sin):
        checked(framework, f"the rotary {name}", table, fields["q"], FLOATS)
        if table.ndim != 2:
            raise ValueError(
                f"attention: the rotary {name} must be [positions, pairs], not {list(table.shape)}."
            )
        fields[f"rotary_{name}"] = table
    pairs = rotary._cos.shape[1]
    dim = sum(fields[name].shape[3] for name in ("q", "q_tail") if name in fields)
    if 2 * pairs > dim:
        raise ValueError(
            f"attention: the rotary tables have {pairs} pairs, but q has only {dim} columns. If "
            "they hold each angle twice, as those of transformers do, pass their first halves."
        )
    fields["rotary_column"] = rotary._column
    fields["rotary_interleaved"] = 1 if rotary._interleaved else 0
    fields["rotary_same_position"] = 1 if rotary._same_position else 0


def _shape_new_tokens(fields: Fields, sequences: int) -> None:
    is_packed = "new_offsets" in fields
    for name in NEW_PARTS:
        if name not in fields:
            continue
        part = fields[name]
        if is_packed and part.ndim == 3:
            fields[name] = part[None]
        elif part.ndim != 4 or part.shape[0] != (1 if is_packed else sequences):
            form = "[tokens, ...], as it is packed" if is_packed else f"[{sequences}, tokens, ...]"
            raise ValueError(
                f"attention: {name} is {list(part.shape)}, but must be "
                f"{form.replace('...', 'kv_heads, dim')}."
            )


def _on_host(
    held: dict[str, Array], length: int | None, sequences: int
) -> dict[str, np.ndarray[Any, Any]]:
    """Those that came as numbers, lists or NumPy arrays. The CPU back end checks tensors."""
    host = {
        name: _shaped(name, values, "page_offsets" in held)
        for name, given in held.items()
        if isinstance(given, Integers) and (values := given.on_host()) is not None
    }
    if length is not None:
        host["cache_lengths"] = np.full(sequences, length)
    return host
