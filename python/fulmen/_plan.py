"""fulmen.plan."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, TypedDict

from fulmen import _operands, _results, _serving
from fulmen._arrays import as_float32, buffer
from fulmen._attention import AlibiLike, BiasLike, MaskLike
from fulmen._cache import Cache, Rotary
from fulmen._framework import Framework, framework_of, is_tensor
from fulmen._operands import WRAPPERS
from fulmen._request import translate
from fulmen._sequences import Sequences
from fulmen._serving import Serving
from fulmen._types import FLOATS, Array, Fields, Wanted

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Options(TypedDict, total=False):
    cache: Cache | None
    sequences: Sequences | None
    mask: "MaskLike | None"
    scale: float | None
    bias: "BiasLike | None"
    softcap: float | None
    alibi: "AlibiLike | None"
    rotary: Rotary | None
    batch_invariant: bool
    free_multiprocessors: int
    out_dtype: Any


class _Shared:
    """The fields that the options give to layers of one shape.

    They are settled once two calls have made the same ones. A tensor that is made anew for each
    call follows from values that may change, so it cannot be kept.
    """

    __slots__ = ("fields", "is_settled", "terms")

    def __init__(self) -> None:
        self.fields: Fields | None = None
        self.is_settled = False
        self.terms: list[Array] = []  # The tensors that could come to need a gradient.

    def compare(self, fields: Fields) -> None:
        earlier = self.fields
        self.fields = {name: x for name, x in fields.items() if name not in _operands.OF_A_LAYER}
        self.terms = [x for x in self.fields.values() if is_tensor(x) and x.is_floating_point()]
        self.is_settled = earlier is not None and all(
            name in earlier and x.data_ptr() == earlier[name].data_ptr()
            for name, x in self.fields.items()
            if is_tensor(x)
        )


class Plan:
    """Made by `fulmen.plan`."""

    __slots__ = ("_options", "_private", "_shared")

    def __init__(self, *, _options: _Options, _private: Fields | None = None) -> None:
        self._options = _options
        self._private = _private or {}  # Fields that only the front ends set.
        self._shared: dict[Hashable, Any] = {}

    def __repr__(self) -> str:
        return f"<Plan: {', '.join(self._options) or 'no options'}>"

    def run(
        self,
        q: Any,
        k: Any,
        v: Any,
        *,
        new_k: Any = None,
        new_v: Any = None,
        sinks: Array | None = None,
        out: Array | None = None,
        lse: Array | None = None,
        return_lse: bool = False,
    ) -> Any:
        """Return what `fulmen.attention` does with these arguments and the plan's options.

        Args:
            out, lse: Buffers for the results, with any strides. With `lse`, the result is a pair.
        """
        is_wrapped = type(q) in WRAPPERS or type(k) in WRAPPERS or type(v) in WRAPPERS
        first = _operands.first_array(q) if is_wrapped else q
        framework = framework_of(first)
        with_lse = return_lse or lse is not None
        if not is_wrapped:
            layer = {"q": q, "k": k, "v": v, "new_k": new_k, "new_v": new_v}
        elif "cache" in self._options or "rotary_rates" in self._private:
            layer = _operands.unwrap_cached(framework, q, k, v, new_k, new_v)
        else:
            layer = _operands.unwrap(framework, q, k, v) | {"new_k": new_k, "new_v": new_v}
        if sinks is not None:
            sinks = as_float32(framework, "sinks", sinks, first)
        layer["sinks"], layer["out"], layer["lse"] = sinks, out, lse

        shared = None
        if (key := framework.signature_of(layer)) is not None:
            key = (key, *layer) if is_wrapped else key
            shared = framework.remember(self._shared, key, first, _Shared)
            if shared.is_settled and not (shared.terms and framework.needs_gradient(*shared.terms)):
                layer.update(shared.fields or ())
                out_dtype = self._options.get("out_dtype")
                if out_dtype is not None or "format" in layer:
                    out_dtype = _results.result_dtype(framework, layer, out_dtype)
                out, lse = framework.attend_into(layer, with_lse, out_dtype)
                return (out, lse) if with_lse else out

        fields, batched = self._translate(q, k, v, new_k, new_v, sinks)
        out, lse = self._attend(framework, fields, batched, out, lse, with_lse)
        if shared is not None and framework.may_wait(first):
            shared.compare(fields)
        return (out, lse) if with_lse else out

    def _translate(
        self, q: Any, k: Any, v: Any, new_k: Any, new_v: Any, sinks: Any
    ) -> tuple[Fields, bool]:
        given: Any = self._options.get
        serving = Serving(
            given("cache"), new_k, new_v, given("rotary"), given("batch_invariant", False),
            given("free_multiprocessors", 0), self._private,
        )  # fmt: skip
        _, fields, batched = translate(
            "forward", q, k, v, given("mask"), given("sequences"), given("scale"), given("bias"),
            given("softcap"), given("alibi"), sinks, 0.0, False, serving,
        )  # fmt: skip
        return fields, batched

    def _attend(
        self,
        framework: Framework,
        fields: Fields,
        batched: bool,
        out: Array | None,
        lse: Array | None,
        with_lse: bool,
    ) -> tuple[Array, Array]:
        q, asked = fields["q"], self._options.get("out_dtype")
        batch, queries, heads, _ = q.shape
        tokens = out.shape[-3] if "out_offsets" in fields and out is not None else queries
        shapes = (batch, tokens, heads, fields["v"].shape[3]), (batch, heads, queries)
        if out is not None:
            types = FLOATS if asked is None else (framework.type_name(asked),)
            fields["out"] = buffer(framework, "out", out, q, types, shapes[0], batched)
            asked = out.dtype
        if lse is not None:
            fields["lse"] = buffer(framework, "lse", lse, q, ("float32",), shapes[1], batched)
        _serving.refuse_gradients(framework, fields, "through a plan")
        dtype = _results.result_dtype(framework, fields, asked)
        made = framework.attention_with_buffers(fields, Wanted(with_lse, False, dtype))
        if out is None:
            out = made[0] if batched else made[0].squeeze(0)
        if lse is None and with_lse:
            lse = made[1] if batched else made[1].squeeze(0)
        return out, lse


def plan(**options: "Unpack[_Options]") -> Plan:
    """Fix the options of `attention` that every layer shares, for inference.

    The options are cache, sequences, mask, scale, bias, softcap, alibi, rotary, batch_invariant,
    free_multiprocessors and out_dtype. The first runs check and translate them, and later runs on
    tensors of the same shapes go straight to the kernels.

    The kernels balance the batch from the lengths on the device, so a plan holds no schedule. It
    stays right when its tensors change in place, in a captured CUDA graph too.
    """
    for name in options:
        if name not in _Options.__optional_keys__:
            hint = " It is an argument of run()." if name in _operands.OF_A_LAYER else ""
            raise TypeError(f"plan: there is no option {name!r}.{hint}")
    _serving.check_kinds(Serving(options.get("cache"), rotary=options.get("rotary")))
    given: Any = {name: value for name, value in options.items() if value is not None}
    return Plan(_options=given)
