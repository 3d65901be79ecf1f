"""fulmen.distributed.attention."""

import math
from dataclasses import replace
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

import fulmen
from fulmen._attention import AlibiLike, MaskLike
from fulmen._dropout import Dropout, DropoutPart
from fulmen._request import translate
from fulmen._terms import Alibi
from fulmen._types import ONLY_OUT, Fields
from fulmen.distributed._agreement import agreed, checksum
from fulmen.distributed._options import Options
from fulmen.distributed._ring import Ring, RingAttention
from fulmen.distributed._schedule import Round
from fulmen.distributed._sharding import Sharding

_NAME = "distributed.attention"


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sharding: Sharding,
    *,
    return_lse: Literal[False] = False,
    **options: Any,
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sharding: Sharding,
    *,
    return_lse: Literal[True],
    **options: Any,
) -> tuple[Tensor, Tensor]: ...
def attention(  # type: ignore[misc]
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sharding: Sharding,
    *,
    mask: "MaskLike | None" = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi: "AlibiLike | None" = None,
    sinks: Tensor | None = None,
    dropout: float | Dropout | None = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """Return this rank's tokens of what `fulmen.attention` gives for the whole sequence.

    Every rank of the sharding must call it with the same options, and run its backward pass.

    Args:
        q, k, v: This rank's tokens, as (batch, tokens, heads, dim): float16, bfloat16 or float32.
        mask, alibi: Over the whole sequence and all heads.
        sinks: Their gradient is this rank's share. Sum it over the ranks, as any parameter's.
        dropout: Without a seed, every rank draws one and the first rank's is used.
    """
    if torch.compiler.is_dynamo_compiling():
        return _outside_graph(
            q, k, v, sharding, mask=mask, scale=scale, softcap=softcap, alibi=alibi, sinks=sinks,
            dropout=dropout, deterministic=deterministic, return_lse=return_lse,
        )  # fmt: skip
    if not isinstance(sharding, Sharding):
        raise TypeError(f"{_NAME}: sharding must be a Sharding, not a {type(sharding).__name__}.")
    ring, heads = sharding._ring, sharding._heads
    with agreed(_NAME, ring, heads) as facts:
        _check_operands(q, k, v, sharding)
        framework, fields, _ = translate(
            "forward", q, k, v, None, None, scale, None, softcap, alibi, sinks, dropout,
            deterministic,
        )  # fmt: skip
        framework.describe(fields, ONLY_OUT)
        options = _options_of(fields)
        plan = sharding._plan(mask, q, options.go_by_position)
        is_drawn = options.dropout is not None and getattr(dropout, "seed", None) is None
        facts |= {"the sharding": sharding._description, "mask": plan.mask}
        facts |= _facts_of(fields, is_drawn) | {"return_lse": return_lse}

    if is_drawn and options.dropout is not None:
        seed = ring.stack(heads.stack(options.dropout.seed)[0])[0]
        options = replace(options, dropout=replace(options.dropout, seed=seed))
    q, k, v, sinks = fields["q"], fields["k"], fields["v"], fields.get("sinks")
    own = sharding._own_heads(q.shape[2])
    options = options.of_heads(own, q.shape[2])

    results = _attend(
        sharding,
        plan.rounds,
        options,
        *_tokens_for_heads(sharding, q, k, v),
        None if sinks is None else sinks[own],
    )
    if not return_lse:
        return _heads_for_tokens(sharding, results[0])[0]
    out, lse = _heads_for_tokens(sharding, results[0], results[1].mT)
    return out, lse.mT.contiguous()


# Unlike torch.compiler.disable, this imports the compiler only when it is called.
_outside_graph: Any = _disable_dynamo(attention)


def _check_operands(q: Any, k: Any, v: Any, sharding: Sharding) -> None:
    tokens = len(sharding.positions)
    for name, x in ("q", q), ("k", k), ("v", v):
        if not isinstance(x, Tensor) or x.dtype.itemsize == 1:
            kind = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"{_NAME}: {name} must be a tensor of 16 or 32 bits, but is {kind}.")
        if x.ndim != 4 or x.shape[1] != tokens or 0 in (x.shape[0], *x.shape[2:]):
            raise ValueError(
                f"{_NAME}: {name} is {list(x.shape)}, but must be [batch, {tokens}, heads, dim], "
                f"none of them 0: this rank holds {tokens} of the {sharding.tokens} tokens. See "
                "Sharding.shard."
            )
    if q.shape[2] % sharding._heads.size != 0:
        raise ValueError(
            f"{_NAME}: q has {q.shape[2]} heads, which {sharding._heads.size} ranks cannot divide "
            "among them. Move some of those ranks to the ring."
        )


def _options_of(fields: Fields) -> Options:
    alibi = dropout = None
    if "alibi_slopes" in fields:
        offset = fields.get("position_offsets", fields["origin_distance"])
        slopes = fields["alibi_slopes"]
        alibi = Alibi(slopes, sqrt=fields["alibi"] == 1, align="top_left", offset=offset)
    if "dropout_mask" in fields:
        raise NotImplementedError(f"{_NAME}: dropout takes a seed, but not keep or keep_bits.")
    if fields.get("dropout"):
        seed = fields.get("dropout_seed", fields.get("seed"))
        dropout = DropoutPart(fields["dropout"], seed=seed, offset=fields.get("seed_offset", 0))
    deterministic = "deterministic" in fields
    return Options(fields.get("scale"), fields.get("softcap"), alibi, dropout, deterministic)


def _facts_of(fields: Fields, is_seed_drawn: bool) -> dict[str, Any]:
    def listed(*names: str) -> str:
        given = [fields[name] for name in names if name in fields]
        return ", ".join(checksum(x) if isinstance(x, Tensor) else str(x) for x in given) or "None"

    facts: dict[str, Any] = {"the device": fields["q"].device.type}
    for name in "qkv":
        batch, _, heads, dim = fields[name].shape
        facts[name] = f"{fields[name].dtype} [{batch}, tokens, {heads}, {dim}]"
    needs = [x for x in ("q", "k", "v", "sinks") if x in fields and fields[x].requires_grad]
    return facts | {
        "what needs gradients": needs if torch.is_grad_enabled() else [],
        "scale": fields.get("scale"),
        "softcap": fields.get("softcap"),
        "alibi": listed("alibi_slopes", "alibi", "origin_distance", "position_offsets"),
        "sinks": listed("sinks"),
        "dropout": fields.get("dropout", 0.0),
        "dropout's seed": "drawn"
        if is_seed_drawn
        else listed("dropout_seed", "seed", "seed_offset"),
        "deterministic": "deterministic" in fields,
    }


def _attend(
    sharding: Sharding,
    rounds: list[Round],
    options: Options,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
) -> Any:
    """Return out and lse."""
    pieces, whole = rounds[0].pieces, slice(0, sharding.tokens)
    if sharding._ring.size == 1 and [piece[:2] for piece in pieces] == [(whole, whole)]:
        keywords = options.at(0, 0)
        return fulmen.attention(
            q, k, v, mask=pieces[0].mask, sinks=sinks, return_lse=True, **keywords
        )
    return RingAttention.apply(Ring(sharding._ring, rounds, options), q, k, v, sinks)


def _tokens_for_heads(
    sharding: Sharding, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """From this rank's tokens with all heads, to its group's tokens with this rank's heads."""
    group, tokens = sharding._heads, q.shape[1]
    copies = group.size // math.gcd(group.size, k.shape[2])
    if copies > 1:
        k, v = k.repeat_interleave(copies, 2), v.repeat_interleave(copies, 2)
    rows = [x.unflatten(2, (group.size, -1)).transpose(0, 2).flatten(0, 1) for x in (q, k, v)]
    rows = group.all_to_all([tokens] * group.size, sharding._counts, *rows)
    return rows[0].transpose(0, 1), rows[1].transpose(0, 1), rows[2].transpose(0, 1)


def _heads_for_tokens(sharding: Sharding, *tensors: Tensor) -> list[Tensor]:
    """The way back, for tensors that start with (batch, tokens, heads)."""
    group, tokens = sharding._heads, len(sharding.positions)
    rows = [x.transpose(0, 1) for x in tensors]
    rows = group.all_to_all(sharding._counts, [tokens] * group.size, *rows)
    parts = [x.unflatten(0, (group.size, tokens)).transpose(0, 2) for x in rows]
    return [x.flatten(2, 3).contiguous() for x in parts]
