"""fulmen.compat.flash_attn against its formula."""

import inspect
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import flash_formula as formula
from client_checks import assert_close, exact_gradients, memory_of, record_calls
from flash_formula import (
    DIM,
    HEADS,
    assert_both_passes,
    assert_gradients,
    assert_lse,
    exact,
    inputs,
    noise,
    offsets_of,
    on_cpu_and_gpu,
    split,
)
from fulmen.compat import flash_attn
from fulmen.compat.flash_attn import _extension
from fulmen.compat.flash_attn import flash_attn_interface as private
from harness import int32

SLOPES = torch.tensor([0.5, 0.25, 0.125, 0.0625])
Q_LENGTHS, K_LENGTHS = [5, 0, 9, 4], [7, 3, 9, 2]
MASKS = {
    "none": {},
    "causal": {"causal": True, "softmax_scale": 0.2},
    "window": {"window_size": (3, 2)},
    "left side": {"window_size": (3, -1)},
    "causal closes the right side": {"window_size": (3, 3), "causal": True},
}
TERMS = {
    "softcap": {"softcap": 1.5, "deterministic": True},
    "ALiBi": {"alibi_slopes": SLOPES, "window_size": (4, 0)},
    "causal ALiBi": {"alibi_slopes": SLOPES, "causal": True},
    "slopes by sequence": {"alibi_slopes": SLOPES * torch.arange(4)[:, None], "causal": True},
}
CASES = [pytest.param("cpu", case, id=name) for name, case in (MASKS | TERMS).items()]
CASES += [pytest.param("cuda", x, id=f"cuda-{n}", marks=pytest.mark.cuda) for n, x in MASKS.items()]


def in_formula(options):
    return {name: x for name, x in options.items() if name != "deterministic"}


def in_private(options):
    left, right = options.get("window_size", (-1, -1))
    defaults = {"softmax_scale": DIM**-0.5, "causal": False, "softcap": 0.0, "alibi_slopes": None}
    given = {name: options.get(name, default) for name, default in defaults.items()}
    return given | {"dropout_p": 0.0, "window_size_left": left, "window_size_right": right}


def strided_buffers(*tensors):
    return [torch.full((*x.shape[:-1], 2, DIM), math.nan).to(x)[..., 1, :] for x in tensors]


def packing(device):
    return offsets_of(Q_LENGTHS, device), offsets_of(K_LENGTHS, device), 9, 9


def exact_packed(leaves, **options):
    q, k, v = leaves
    cu_q, cu_k, _, _ = packing("cpu")
    return formula.packed(split(q, cu_q), split(k, cu_k), split(v, cu_k), **options)


@pytest.mark.parametrize(("queries", "keys"), [(7, 12), (12, 7)])
@pytest.mark.parametrize(("device", "options"), CASES)
def test_dense_by_autograd_and_by_the_private_pair(device, options, queries, keys):
    leaves = inputs(device, (4, queries), (4, keys))
    exact_leaves = exact(*leaves)
    exact_out, exact_lse = formula.dense(*exact_leaves, **in_formula(options))

    out, lse, weights = flash_attn.flash_attn_func(*leaves, return_attn_probs=True, **options)

    assert weights.numel() == 0
    assert_lse(lse, exact_lse)
    dout, expected = assert_both_passes(out, leaves, exact_out, exact_leaves)

    given = in_private(options)
    out, lse, _, rng_state = private._flash_attn_forward(*leaves, return_softmax=False, **given)
    buffers = strided_buffers(*leaves)
    sums = private._flash_attn_backward(
        dout, *leaves, out, lse, *buffers, deterministic=False, **given
    )

    assert (rng_state.dtype, rng_state.shape) == (torch.int64, (2,))
    assert_lse(lse, exact_lse)
    assert_gradients(buffers, expected)
    assert sums.shape == (4, HEADS, 128)
    assert_lse(sums[..., :queries], (dout.double() * out).sum(3).mT.cpu())


@pytest.mark.parametrize(("device", "options"), CASES)
def test_varlen_by_autograd_and_by_the_private_pair(device, options):
    leaves, where = inputs(device, (18,), (21,)), packing(device)
    exact_leaves = exact(*leaves)
    exact_out, exact_lse = exact_packed(exact_leaves, **in_formula(options))

    # transformers passes the lengths as tensors.
    out, lse, _ = flash_attn.flash_attn_varlen_func(
        *leaves, *where[:2], *torch.tensor(where[2:]), return_attn_probs=True, **options
    )

    assert_lse(lse, exact_lse)
    dout, expected = assert_both_passes(out, leaves, exact_out, exact_leaves)

    given = in_private(options)
    out, lse, _, _ = private._flash_attn_varlen_forward(*leaves, *where, **given)
    buffers = strided_buffers(*leaves)
    sums = private._flash_attn_varlen_backward(
        dout, *leaves, out, lse, *buffers, *where, deterministic=False, **given
    )

    assert_lse(lse, exact_lse)
    assert_gradients(buffers, expected)
    assert sums.shape == (HEADS, 18 + 4 * 128)
    columns = [*range(5), *range(5 + 256, 14 + 256), *range(14 + 384, 18 + 384)]
    assert_lse(sums[:, columns], (dout.double() * out).sum(2).T.cpu())


@pytest.mark.parametrize("name", ["kv", "qkv", "varlen_kv", "varlen_qkv"])
def test_packed_forms_are_read_and_written_in_place(name, monkeypatch):
    q, k, v = (x.detach() for x in inputs("cpu", (2, 6), (2, 6), HEADS))
    options = {"softmax_scale": 0.3, "window_size": (2, 1), "softcap": 2.0, "alibi_slopes": SLOPES}
    parts = [torch.stack([q, k, v], 2)] if "qkv" in name else [q, torch.stack([k, v], 2)]
    leaves = [(x.flatten(0, 1) if "varlen" in name else x).requires_grad_() for x in parts]
    where = [int32([0, 6, 12], "cpu")] * len(parts) + [6] * len(parts) if "varlen" in name else []
    calls = record_calls(monkeypatch)

    out = getattr(flash_attn, f"flash_attn_{name}packed_func")(*leaves, *where, **options)
    gradients = torch.autograd.grad(out, leaves, torch.ones_like(out), retain_graph=True)

    assert memory_of(calls[0][x] for x in "qkv") == memory_of(leaves)
    assert memory_of(calls[1]["d" + x] for x in "qkv") == memory_of(gradients)
    exact_leaves = exact(*leaves)
    views = [part for x in exact_leaves for part in x.view(2, 6, -1, HEADS, DIM).unbind(2)]
    exact_out = formula.dense(*views, **options)[0].view(out.shape)
    assert_both_passes(out, leaves, exact_out, exact_leaves)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("route", ["graph of gradients", "batched", "checkpoint", "compiled"])
def test_a_packed_gradient_by_autograds_other_routes(route):
    qkv = noise("cpu", 2, 6, 3, HEADS, DIM, seed=0).requires_grad_()
    dout, attend = noise("cpu", 2, 6, HEADS, DIM, seed=1), flash_attn.flash_attn_qkvpacked_func
    if route == "compiled":
        attend = torch.compile(attend, backend="aot_eager", fullgraph=True)

    out = checkpoint(attend, qkv, use_reentrant=False) if route == "checkpoint" else attend(qkv)
    if route == "batched":
        gradient = torch.autograd.grad(out, qkv, dout[None], is_grads_batched=True)[0][0]
    else:
        (gradient,) = torch.autograd.grad(out, qkv, dout, create_graph="graph" in route)

    (x,) = exact(qkv)
    assert_gradients([gradient], exact_gradients(formula.dense(*x.unbind(2))[0], [x], dout))


@pytest.mark.parametrize("is_varlen", [False, True])
def test_dropout_shows_its_pattern_and_the_backward_passes_use_it(is_varlen):
    leaves = inputs("cpu", (18,), (21,)) if is_varlen else inputs("cpu", (4, 9), (4, 9))
    where = packing("cpu") if is_varlen else ()
    name = "flash_attn_varlen" if is_varlen else "flash_attn"
    given = in_private({}) | {"dropout_p": 0.25}

    torch.manual_seed(0)
    out, _, weights = getattr(flash_attn, f"{name}_func")(
        *leaves, *where, 0.25, return_attn_probs=True
    )
    torch.manual_seed(0)
    again, lse, _, rng_state = getattr(private, f"_{name}_forward")(
        *leaves, *where, return_softmax=False, **given
    )

    assert torch.equal(out, again)
    assert weights.shape == (4, HEADS, 128, 128)
    assert 0.15 < (weights < 0).sum() / (weights != 0).sum() < 0.35
    exact_leaves, multipliers = exact(*leaves), (weights > 0).double() / 0.75
    if is_varlen:
        exact_out, _ = exact_packed(exact_leaves, multipliers=multipliers)
    else:
        exact_out, _ = formula.dense(*exact_leaves, multipliers=multipliers)
        first = formula.sequence(*[x[0] for x in exact_leaves])[2]
        assert_close("weights", weights[0, :, :9, :9].abs(), first, out.dtype)
    dout, expected = assert_both_passes(out, leaves, exact_out, exact_leaves)
    buffers = strided_buffers(*leaves)
    arguments = dout, *leaves, again, lse, *buffers, *where
    backward = getattr(private, f"_{name}_backward")
    backward(*arguments, deterministic=False, rng_state=rng_state, **given)
    assert_gradients(buffers, expected)
    with pytest.raises(ValueError, match="needs the forward pass's rng_state"):
        backward(*arguments, deterministic=False, **given)


@on_cpu_and_gpu
@pytest.mark.parametrize("empty", [math.inf, -math.inf])
def test_backward_gives_a_shards_share_and_takes_either_infinity(device, empty):
    q, k, v = leaves = inputs(device, (2, 12), (2, 8))
    exact_leaves, dout = exact(*leaves), noise(device, *q.shape, seed=9)
    out, lse = formula.dense(*exact_leaves, causal=True, empty=empty)
    _, dk, dv = exact_gradients(out, exact_leaves, dout.cpu())
    shard = k[:, 5:], v[:, 5:]

    gradients = _extension.bwd(
        dout, q, *shard, out.to(q), lse.float().to(device), None, None, None, None, 0.0, DIM**-0.5,
        True, -1, -1, 0.0, False, None, None,
    )  # fmt: skip

    assert gradients[0].isfinite().all()
    assert_gradients(gradients[1:3], (dk[:, 5:], dv[:, 5:]))


@on_cpu_and_gpu
@pytest.mark.parametrize(("entries", "most_keys"), [(9, 9), (200, 9), (9, 200)])
def test_dropout_shows_its_pattern_over_pages(device, entries, most_keys):
    q, k, v = leaves = inputs(device, (18,), (21,))
    cu_q, cu_k, most_queries, _ = packing(device)
    table = (20 - cu_k[:-1, None] - torch.arange(entries, device=device)).int()
    pools = k.flip(0)[:, None], v.flip(0)[:, None]

    out, _, weights = flash_attn.flash_attn_varlen_func(
        q, *pools, cu_q, cu_k, most_queries, most_keys, 0.25, return_attn_probs=True,
        block_table=table,
    )  # fmt: skip

    assert weights.shape == (4, HEADS, 128, 128 if most_keys == 9 else 256)
    assert 0.15 < (weights < 0).sum() / (weights != 0).sum() < 0.35
    q, k, v = exact(*leaves)
    exact_out, _ = exact_packed((q, k, v), multipliers=(weights.cpu() > 0).double() / 0.75)
    assert_close("out", out, exact_out, out.dtype)
    queries, keys = int(cu_q[1]), int(cu_k[1])
    first = formula.sequence(q[:queries], k[:keys], v[:keys])[2]
    assert_close("weights", weights[0, :, :queries, :keys].abs(), first, out.dtype)
    with pytest.raises(NotImplementedError, match="no backward pass with a KV cache"):
        out.sum().backward()


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("has_used", [False, True])
def test_varlen_keys_with_pages_padding_and_used_lengths(paged, has_used):
    q, k, v = (x.detach() for x in inputs("cpu", (20,), (21,)))
    cu_q, cu_k, _, _ = where = packing("cpu")
    starts, ends = [2, 0, 1, 0], [6, 1, 8, 0] if has_used else K_LENGTHS
    given = {
        "leftpad_k": int32(starts, "cpu"),
        "seqused_k": int32(ends, "cpu") if has_used else None,
    }
    pools = k, v
    if paged:  # Pages of one token.
        given["block_table"] = (20 - cu_k[:-1, None] - torch.arange(9)).int()
        pools = k.flip(0)[:, None], v.flip(0)[:, None]
    options = {"causal": True, "alibi_slopes": SLOPES}

    out, lse, _, _ = private._flash_attn_varlen_forward(
        q, *pools, *where, zero_tensors=True, **given, **in_private(options)
    )

    keys, values = (
        [x[a:b] for x, a, b in zip(split(y.double(), cu_k), starts, ends, strict=True)]
        for y in (k, v)
    )
    exact_out, exact_lse = formula.packed(split(q.double(), cu_q), keys, values, **options)
    assert_close("out", out[:18], exact_out, out.dtype)
    assert_lse(lse[:, :18], exact_lse)
    assert not out[18:].any()
    assert (lse[:, 18:] == -math.inf).all()


PLAIN = {"rows": False, "paged": False, "leftpad": False, "rotary": None, "empty": math.inf}
CACHES = {
    "contiguous": {},
    "paged, causal": {"paged": True, "causal": True, "rotary": "neighbours"},
    "rows and padding": {"rows": True, "leftpad": True, "rotary": "halves"},
    "window": {"window_size": (4, -1), "rotary": "halves"},
}


@on_cpu_and_gpu
@pytest.mark.parametrize("case", CACHES.values(), ids=CACHES.keys())
def test_kvcache(device, case):
    formula.check_cache(device, flash_attn.flash_attn_with_kvcache, "block_table", **PLAIN | case)


@pytest.mark.parametrize("causal", [False, True])
def test_kvcache_with_score_terms(causal):
    case = PLAIN | {"leftpad": True, "causal": causal, "alibi_slopes": SLOPES, "softcap": 2.0}
    formula.check_cache("cpu", flash_attn.flash_attn_with_kvcache, "block_table", **case)


@pytest.mark.parametrize("length", [None, 5])
def test_a_cache_takes_inputs_that_require_gradients_and_refuses_the_backward_pass(length):
    leaves = q, k, v = inputs("cpu", (2, 1), (2, 8))

    out = flash_attn.flash_attn_with_kvcache(*leaves, cache_seqlens=length, num_splits=1)

    assert_close("out", out, formula.dense(*exact(q, k[:, :length], v[:, :length]))[0], out.dtype)
    with pytest.raises(NotImplementedError, match="no backward pass with a KV cache"):
        out.sum().backward()


def test_autocast_leaves_the_type_alone():
    q, k, v = (x.half() for x in inputs("cpu", (1, 5), (1, 5)))
    with torch.autocast("cpu", torch.bfloat16):
        assert flash_attn.flash_attn_func(q, k, v).dtype == torch.float16


def test_the_extension_writes_into_a_given_output():
    leaves = inputs("cpu", (2, 3), (2, 8))
    first, second = strided_buffers(leaves[0].detach(), leaves[0].detach())

    made = _extension.fwd(*leaves, first, None, 0.0, 0.2, True, -1, -1, 0.0, False, None)
    cached = _extension.fwd_kvcache(*leaves, *[None] * 9, second, 0.2, True, -1, -1, 0.0, True, 0)

    assert made[0] is first
    assert cached[0] is second
    for out in first, second:
        expected, _ = formula.dense(*exact(*leaves), softmax_scale=0.2, causal=True)
        assert_close("out", out, expected, out.dtype)


def test_the_extension_draws_from_a_given_generator():
    leaves, dout = inputs("cpu", (2, 3), (2, 8)), noise("cpu", 2, 3, HEADS, DIM, seed=9)
    options, before = (None, 0.25, 0.2, False, -1, -1, 0.0), torch.get_rng_state()
    generator = torch.Generator().manual_seed(5)

    out, lse, weights, _ = _extension.fwd(*leaves, None, *options, True, generator)
    other = _extension.fwd(*leaves, None, *options, False, generator)[0]
    gradients = _extension.bwd(
        dout, *leaves, out, lse, None, None, None, *options, False, generator.manual_seed(5), None
    )

    assert torch.equal(torch.get_rng_state(), before)
    assert not torch.equal(out, other)
    exact_leaves, multipliers = exact(*leaves), (weights > 0).double() / 0.75
    exact_out, _ = formula.dense(*exact_leaves, softmax_scale=0.2, multipliers=multipliers)
    assert_close("out", out, exact_out, out.dtype)
    assert_gradients(gradients[:3], exact_gradients(exact_out, exact_leaves, dout))


@pytest.mark.usefixtures("fresh_compiler")
def test_it_compiles_whole():
    leaves, where = inputs("cpu", (18,), (21,)), packing("cpu")
    compiled = torch.compile(flash_attn.flash_attn_varlen_func, backend="aot_eager", fullgraph=True)

    out, lse, _ = compiled(*leaves, *where, window_size=(3, 0), return_attn_probs=True)

    exact_leaves = exact(*leaves)
    exact_out, exact_lse = exact_packed(exact_leaves, window_size=(3, 0))
    assert_lse(lse, exact_lse)
    assert_both_passes(out, leaves, exact_out, exact_leaves)


def test_signatures_have_the_originals_order():
    tail = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic "
    tail += "return_attn_probs"
    lengths = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    expected = {
        "func": f"q k v {tail}",
        "kvpacked_func": f"q kv {tail}",
        "qkvpacked_func": f"qkv {tail}",
        "varlen_func": f"q k v {lengths} {tail} block_table",
        "varlen_kvpacked_func": f"q kv {lengths} {tail}",
        "varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {tail}",
        "with_kvcache": "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx "
        "cache_leftpad block_table softmax_scale causal window_size softcap rotary_interleaved "
        "alibi_slopes num_splits return_softmax_lse",
    }
    for name, arguments in expected.items():
        function = getattr(flash_attn, f"flash_attn_{name}")
        assert inspect.getfullargspec(function).args == arguments.split()


def test_a_packed_argument_must_be_a_tensor():
    with pytest.raises(TypeError, match="qkv must be a tensor, not a list"):
        flash_attn.flash_attn_qkvpacked_func(inputs("cpu", (2, 3), (2, 3)))


def test_mistakes_are_named_and_leave_the_cache_alone():
    q, k, v = (x.detach() for x in inputs("cpu", (2, 3), (2, 8)))
    before, cos = k.clone(), torch.ones(8, 16)
    new = {"k": k[:, :2] + 1, "v": v[:, :2] + 1}
    for message, options in {
        "need cache_seqlens": new,
        "only one of them is given": {"k": new["k"], "cache_seqlens": 1},
        "room for 8": new | {"cache_seqlens": 7},
        "rotary_cos and rotary_sin go together": new | {"cache_seqlens": 1, "rotary_cos": cos},
        "need new keys": {"rotary_cos": cos, "rotary_sin": cos},
        r"window_size must be \(left, right\)": {"window_size": (3,)},
    }.items():
        with pytest.raises(ValueError, match=message):
            flash_attn.flash_attn_with_kvcache(q, k, v, **options)
    assert torch.equal(k, before)
    with pytest.raises(ValueError, match=r"q is \[2, 3, 4, 64\], but must be \[tokens"):
        flash_attn.flash_attn_varlen_func(q, k, v, *packing("cpu"))
    with pytest.raises(ValueError, match=r"must be \[batch, tokens, 3, heads, dim\]"):
        flash_attn.flash_attn_qkvpacked_func(q)
