"""What is added to the scores: biases, tables of relative positions, ALiBi and sinks."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from fulmen._arrays import INTEGERS, as_float32, checked, refuse_gradient, with_axes
from fulmen._framework import Framework
from fulmen._numbers import is_integer, to_integer, to_nonzero_float32
from fulmen._types import BOTTOM_RIGHT, FLOATS, TOP_LEFT, Array, Fields

OVER_SCORES = ("batch", "heads", "queries", "keys")

_Align = Literal["bottom_right", "top_left"]
_ANCHORS = {"bottom_right": BOTTOM_RIGHT, "top_left": TOP_LEFT}


@dataclass(frozen=True, eq=False)
class Bias:
    """Adds `scale * values`, which broadcast to (batch, heads, queries, keys)."""

    values: Array
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class RelativeBias:
    """Adds `table[..., center + p - j]` to the score of the query at position p and key j.

    Args:
        table: Broadcasts to (batch, heads, distances). Distances beyond it take its end entries.
        center: The entry for p = j. The default is `distances // 2`.
        align, offset: As for `Alibi`.
    """

    table: Array
    center: int | None = None
    _: KW_ONLY
    align: _Align = "bottom_right"
    offset: Any = 0


@dataclass(frozen=True, eq=False)
class Alibi:
    """Adds `-slope * |p - j|` to the score of the query at position p and key j.

    Args:
        slopes: (heads,) or (batch, heads).
        sqrt: Take the square root of the distance.
        align: Query i has p = i + keys - queries, or with "top_left" p = i.
        offset: Is added to p: an integer, or an array of one for each sequence.
    """

    slopes: Array
    _: KW_ONLY
    sqrt: bool = False
    align: _Align = "bottom_right"
    offset: Any = 0


def biases_by_field(bias: Any) -> dict[str, Any]:
    """Return the terms that `bias` holds, in their order."""
    terms: dict[str, Any] = {}
    for term in bias if isinstance(bias, (tuple, list)) else (bias,):
        if isinstance(term, RelativeBias):
            field = "relative_bias"
        else:
            field = "bias2" if "bias" in terms else "bias"
        if field in terms:
            raise NotImplementedError(
                "attention: bias may hold at most two biases and one RelativeBias; add the rest up."
            )
        terms[field] = term
    return terms


def values_of(term: Any) -> Array:
    if isinstance(term, RelativeBias):
        return term.table
    return term.values if isinstance(term, Bias) else term


def add_alibi(framework: Framework, fields: Fields, alibi: Any) -> None:
    if not isinstance(alibi, Alibi):
        alibi = Alibi(alibi)
    slopes = as_float32(framework, "alibi", alibi.slopes, fields["q"])
    remedy = "Detach the slopes, or make a RelativeBias from them."
    refuse_gradient(framework, "alibi", slopes, remedy)
    fields["alibi_slopes"] = with_axes("alibi", slopes, ("batch", "heads"))
    fields["alibi"] = 1 if alibi.sqrt else 0
    fields["origin_distance"] = _add_origin(framework, fields, "Alibi", alibi)


def add_biases(framework: Framework, fields: Fields, bias: Any, alibi: Any) -> None:
    """Call it after `add_alibi`."""
    for field, term in biases_by_field(bias).items():
        values = checked(framework, "bias", values_of(term), fields["q"], FLOATS)
        if isinstance(term, RelativeBias):
            fields[field] = with_axes("the table", values, ("batch", "heads", "distances"), least=1)
            _add_center(framework, fields, term, alibi)
            continue
        fields[field] = with_axes("bias", values, OVER_SCORES)
        if isinstance(term, Bias):
            fields[f"{field}_scale"] = to_nonzero_float32("Bias: scale", term.scale)


def _add_center(framework: Framework, fields: Fields, term: RelativeBias, alibi: Any) -> None:
    if alibi is not None:
        align, offset = (
            (alibi.align, alibi.offset) if isinstance(alibi, Alibi) else ("bottom_right", 0)
        )
        are_numbers = is_integer(offset) and is_integer(term.offset)
        if align != term.align or not (are_numbers or offset is term.offset):
            raise NotImplementedError(
                "attention: ALiBi and a RelativeBias must have one `align`, and offsets that are "
                "both integers or the same array."
            )
    center = term.table.shape[-1] // 2
    if term.center is not None:
        center = to_integer("RelativeBias: center", term.center)
    # The C ABI has one origin for both, so the table's own integer offset moves its center.
    distance = _add_origin(framework, fields, "RelativeBias", term)
    fields["relative_center"] = center + distance - fields.get("origin_distance", 0)


def _add_origin(framework: Framework, fields: Fields, name: str, term: Alibi | RelativeBias) -> int:
    """Return the offset if it is one integer, and otherwise 0."""
    if term.align not in _ANCHORS:
        raise ValueError(f"{name}: align must be 'bottom_right' or 'top_left', not {term.align!r}.")
    fields["origin_anchor"] = _ANCHORS[term.align]
    if is_integer(term.offset) or not hasattr(term.offset, "shape"):
        return to_integer(f"{name}: offset, unless it is an array,", term.offset)
    offsets = checked(framework, f"{name}'s offset", term.offset, fields["q"], INTEGERS)
    fields["position_offsets"] = framework.to_int32(offsets)
    return 0
