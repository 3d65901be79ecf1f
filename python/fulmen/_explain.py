"""fulmen.explain."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fulmen import _cache_values, _results
from fulmen._attention import AlibiLike, BiasLike, MaskLike
from fulmen._cache import Cache, Rotary
from fulmen._dropout import Dropout
from fulmen._framework import Framework
from fulmen._request import translate
from fulmen._sequences import Sequences
from fulmen._serving import Serving
from fulmen._tile_counts import count_tiles
from fulmen._types import CACHE, MASKS, SEQUENCES, Array, Fields


@dataclass(frozen=True, kw_only=True)
class PassExplanation:
    """What one pass will do.

    Tiles are counted over the whole batch and all heads. Each tile of queries visits as many tiles
    of keys as cover the span from the first to the last key that it sees. If the mask needs a tile
    map, tiles lie on a fixed grid instead, and those that one of its forms hides are skipped.
    """

    kernel: str
    query_tile: int
    key_tile: int
    tiles_visited: int
    tiles_skipped: int
    workspace_bytes: int
    repacked: tuple[str, ...]
    """The tensors that are copied through the workspace, because the kernel cannot take them."""

    def __str__(self) -> str:
        total = self.tiles_visited + self.tiles_skipped
        return (
            f"{self.kernel}\n"
            f"  tiles      {self.query_tile} queries x {self.key_tile} keys: "
            f"{self.tiles_visited:,} visited, {self.tiles_skipped:,} skipped "
            f"({self.tiles_skipped / max(total, 1):.0%})\n"
            f"  workspace  {_readable_bytes(self.workspace_bytes)}\n"
            f"  repacked   {', '.join(self.repacked) or 'nothing'}"
        )


@dataclass(frozen=True, kw_only=True, repr=False)
class Explanation:
    """What a call will do. `backward` is None where there is none, as with NumPy or a cache."""

    backend: str
    forward: PassExplanation
    backward: PassExplanation | None

    def __repr__(self) -> str:
        text = f"back end     {self.backend}\nforward      {self.forward}"
        return text if self.backward is None else f"{text}\nbackward     {self.backward}"


def explain(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: "MaskLike | None" = None,
    sequences: Sequences | None = None,
    scale: float | None = None,
    bias: "BiasLike | None" = None,
    softcap: float | None = None,
    alibi: "AlibiLike | None" = None,
    sinks: Array | None = None,
    dropout: float | Dropout | None = 0.0,
    deterministic: bool = False,
    cache: Cache | None = None,
    new_k: Any = None,
    new_v: Any = None,
    rotary: Rotary | None = None,
    batch_invariant: bool = False,
    free_multiprocessors: int = 0,
    out_dtype: Any = None,
    return_lse: bool = False,
    extras: str | Sequence[str] = (),
) -> Explanation:
    """Say what `attention` would do with the same arguments, or raise what it would raise.

    It compiles and runs no attention kernel and draws no seed, but reads offsets and masks back
    from the device.
    """
    serving = Serving(cache, new_k, new_v, rotary, batch_invariant, free_multiprocessors)
    framework, fields, _ = translate(
        "explain", q, k, v, mask, sequences, scale, bias, softcap, alibi, sinks, dropout,
        deterministic, serving,
    )  # fmt: skip
    names = _results.names_of("attention", extras, _results.EXTRAS)
    names = ("lse", *names) if return_lse else names
    wanted = _results.wanted_for(framework, fields, sequences, out_dtype, names)
    forward, backward = framework.describe(fields, wanted)

    integers = (*SEQUENCES, *MASKS, *CACHE, "rotary_positions")
    host = {name: framework.to_host(fields[name]) for name in integers if name in fields}
    if forward["backend"] == "cpu":
        _check_values(framework, fields, host)
    return Explanation(
        backend=forward["backend"],
        forward=_explain_pass(forward, fields | host),
        backward=None if backward is None else _explain_pass(backward, fields | host),
    )


def _check_values(framework: Framework, fields: Fields, host: Fields) -> None:
    """A run on the CPU refuses bad values in tensors too. As arrays, they are checked here."""
    if "q_offsets" in host:
        copy = Sequences(**{name: host[name] for name in SEQUENCES if name in host})
        if "k_offsets" in host:
            copy._resolve(framework, fields["q"], fields["k"])
        else:
            copy._queries_of(fields["q"])
    if "cache_lengths" in host:
        _cache_values.check_on_host(fields, host)


def _explain_pass(facts: dict[str, Any], fields: Fields) -> PassExplanation:
    visited, total = count_tiles(fields, facts["query_tile"], facts["key_tile"])
    return PassExplanation(
        kernel=facts["kernel"],
        query_tile=facts["query_tile"],
        key_tile=facts["key_tile"],
        tiles_visited=visited,
        tiles_skipped=total - visited,
        workspace_bytes=facts["workspace_bytes"],
        repacked=tuple(name for name in facts["repacked"].split(", ") if name),
    )


def _readable_bytes(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} bytes"
