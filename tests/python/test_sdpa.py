"""fulmen.compat.sdpa against PyTorch's own function, run in fp64."""

import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import fulmen
from fulmen.compat.sdpa import scaled_dot_product_attention as sdpa
from harness import randn
from reference import band

pytestmark = pytest.mark.filterwarnings("ignore:Lower right causal bias")


PYTORCH = torch.nn.functional.scaled_dot_product_attention


def results_of(function, inputs, attn_mask, **options):
    """The output, then the gradients of the inputs, and of the mask if it wants one."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves, attn_mask, **options)
    leaves += [attn_mask] if type(attn_mask) is torch.Tensor and attn_mask.requires_grad else []
    dout = randn(*out.shape, seed=9).to(out)
    gradients = torch.autograd.grad(out, leaves, dout, materialize_grads=True)
    return [x.detach().cpu().double() for x in (out, *gradients)]


def assert_same(results, expected, dtype):
    # The kernels' accuracy is tested elsewhere; a wrong translation is off by the results' size.
    for n, (result, exact) in enumerate(zip(results, expected, strict=True)):
        allowed = 32 * torch.finfo(dtype).eps * max(1, exact.abs().max() if exact.numel() else 0)
        torch.testing.assert_close(result, exact, rtol=0, atol=allowed, msg=f"{n}: {{}}".format)


def check(device, shapes, attn_mask=None, dense=None, function=sdpa, dtype=None, **options):
    """`dense` is the mask as a tensor, where `attn_mask` is not one."""
    dtype = dtype or (torch.float32 if device == "cpu" else torch.float16)
    inputs = [randn(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    if dense is None and attn_mask is not None:
        dense = attn_mask.double() if attn_mask.is_floating_point() else attn_mask
        attn_mask = attn_mask.to(device)

    results = results_of(function, [x.to(device) for x in inputs], attn_mask, **options)

    with sdpa_kernel(SDPBackend.MATH):
        expected = results_of(PYTORCH, [x.double() for x in inputs], dense, **options)
    assert_same(results, expected, dtype)


def shapes_with(q_leading, k_leading=None, v_leading=None, queries=5, keys=7):
    k_leading = q_leading if k_leading is None else k_leading
    v_leading = k_leading if v_leading is None else v_leading
    return (*q_leading, queries, 16), (*k_leading, keys, 16), (*v_leading, keys, 8)


@pytest.mark.parametrize(
    "leading",
    [
        [()],
        [(3,)],
        [(2, 3)],
        [(2, 3, 2)],
        [(0, 3)],
        [(2, 3), (1, 3)],
        [(2, 3), (2, 1)],
        [(2, 1), (1, 3)],
        [(2, 3), ()],
        [(), (3,)],
        [(3,), (2, 1), (4, 1, 3)],
        [(1, 1), (1, 1), (2, 3)],
    ],
    ids=str,
)
def test_any_rank_and_broadcast(device, leading):
    check(device, shapes_with(*leading), is_causal=True)


@pytest.mark.parametrize(
    "leading", [[(2, 6), (2, 2)], [(6,), (3,)], [(2, 6), (1, 2), (2, 3)], [(4,), (2, 1)]], ids=str
)
def test_grouped_heads(device, leading):
    check(device, shapes_with(*leading), enable_gqa=True, scale=0.4)


@pytest.mark.parametrize(("queries", "keys"), [(5, 7), (7, 5), (6, 6)])
def test_causal_biases(device, queries, keys):
    shapes = shapes_with((2, 3), queries=queries, keys=keys)

    check(device, shapes, causal_lower_right(queries, keys), band(queries, keys, right=0))
    top_left = band(queries, keys, right=0, align="top_left")
    check(device, shapes, causal_upper_left(queries, keys), top_left)


PADDED = torch.arange(7) >= torch.tensor([0, 4])[:, None, None, None]


@pytest.mark.parametrize(
    ("leading", "shape"),
    [
        ([(2, 3)], ()),
        ([(2, 3)], (7,)),
        ([(2, 3)], (5, 1)),
        ([(2, 3)], (3, 5, 7)),
        ([(2, 3)], (2, 1, 1, 7)),
        ([(2, 3)], (2, 3, 5, 7)),
        ([(2,)], (2, 5, 7)),
        ([()], (5, 7)),
        ([(4, 2, 3)], (2, 1, 5, 7)),
        ([(4, 2, 3)], (4, 1, 3, 1, 7)),
        ([(2, 1), (1, 3)], (2, 3, 5, 7)),
        ([(), (3,), (2, 3)], (3, 5, 7)),
        ([(3,), (1,), (4, 2, 1)], (3, 1, 7)),
    ],
    ids=str,
)
def test_masks_of_any_broadcast_shape(device, leading, shape):
    values = randn(*shape, dtype=torch.float32, seed=5)
    hidden = torch.where(values > -0.5, 0, -math.inf)

    for mask in values > -0.5, hidden, (values + hidden).requires_grad_():
        check(device, shapes_with(*leading), mask)


def test_a_mask_for_each_of_the_grouped_heads(device):
    bias = randn(6, 5, 7, dtype=torch.float32).requires_grad_()

    check(device, shapes_with((2, 6), (2, 2)), bias, enable_gqa=True)


@pytest.fixture
def masks_passed(monkeypatch):
    passed, attention = [], fulmen.attention

    def record(*inputs, **options):
        passed.append(options["mask"])
        return attention(*inputs, **options)

    monkeypatch.setattr(fulmen, "attention", record)
    return passed


@pytest.mark.parametrize("hidden", ["-inf", "lowest", "-1e4"])
def test_a_float_mask_skips_what_it_hides(device, dtype, hidden, masks_passed):
    """The first two rows are all of the hiding value, so unless that is -inf they get weights."""
    value = torch.finfo(dtype).min if hidden == "lowest" else float(hidden)
    visible = band(70, 260, 30, 0)[0] & (torch.arange(70) > 1)[:, None]
    mask = torch.where(visible, 0, value).to(device, dtype)
    q, k, v = (
        randn(n, 16, dtype=dtype, seed=n + s).to(device) for s, n in enumerate((70, 260, 260))
    )
    q[:2] = 0

    out = sdpa(q, k, v, mask)

    with sdpa_kernel(SDPBackend.MATH):
        assert_same([out.double()], [PYTORCH(*(x.double() for x in (q, k, v, mask)))], dtype)
    shown = masks_passed[0][0, 0].cpu()
    assert torch.equal(shown[2:], visible[2:])
    assert (shown[:2] == (hidden != "-inf")).all()


def test_a_large_score_beats_the_lowest_value_of_fp16(device):
    q, k, v = (torch.zeros(n, 16, dtype=torch.float16, device=device) for n in (64, 256, 256))
    q[0], k[200], v[200] = 200, 200, 1  # A score of 160,000.
    mask = torch.full((64, 256), -65504).to(q).index_fill(1, torch.tensor(0, device=device), 0)

    assert sdpa(q, k, v, mask)[:, 0].tolist() == [1] + [0] * 63


def test_dropout_follows_the_seed_and_both_passes_use_one_pattern(device):
    q, k, _ = (randn(*x, dtype=torch.float16).to(device) for x in shapes_with((2, 3), keys=64))
    identity = torch.eye(64).to(q).repeat(2, 3, 1, 1)

    def run():
        torch.manual_seed(0)
        return results_of(sdpa, (q, k, identity), None, dropout_p=0.25)

    def plain(q, k, v, _):
        return (q @ k.mT / 4).softmax(-1) * kept / 0.75 @ v

    results = run()

    kept = results[0] != 0
    assert kept.double().mean() == pytest.approx(0.75, abs=0.05)
    assert torch.equal(run()[0], results[0])
    exact = results_of(plain, [x.cpu().double() for x in (q, k, identity)], None)
    assert_same(results, exact, torch.float16)
    assert not sdpa(q, k, identity, dropout_p=1).any()


@pytest.mark.parametrize(
    ("lengths", "kv_heads", "is_causal"), [((4, 3, 9), 4, False), (None, 2, True)]
)
def test_jagged_tensors_are_packed_sequences(device, lengths, kv_heads, is_causal, masks_passed):
    counts = [(2, 5, 1), *[lengths or (2, 5, 1)] * 2]
    shapes = zip(counts, (4, kv_heads, kv_heads), strict=True)
    inputs = [randn(sum(n), h, 16, dtype=torch.float16, seed=s) for s, (n, h) in enumerate(shapes)]
    offsets = {n: torch.tensor([0, *n], device=device).cumsum(0) for n in counts}

    def nested(*arguments, **options):
        q, k, v = (
            torch.nested.nested_tensor_from_jagged(x, offsets[n]).transpose(1, 2)
            for x, n in zip(arguments, counts, strict=False)
        )
        return (sdpa(q, k, v, **options) + 0 * q).transpose(1, 2).values()

    def apart(*arguments, **options):
        parts = [x.transpose(0, 1).split(n, 1) for x, n in zip(arguments, counts, strict=False)]
        outs = [PYTORCH(*one, **options) for one in zip(*parts, strict=True)]
        return torch.cat(outs, 1).transpose(0, 1)

    options = {"is_causal": is_causal, "enable_gqa": True}
    results = results_of(nested, [x.to(device) for x in inputs], None, **options)

    exact = results_of(apart, [x.double() for x in inputs], None, **options)
    assert_same(results, exact, torch.float16)
    assert len(masks_passed) == 1


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_what_has_no_kernel_goes_to_pytorch(masks_passed, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", sdpa)
    strided = torch.nested.nested_tensor([randn(2, 8).float(), randn(5, 8).float()])
    lower_right = causal_lower_right(5, 7), band(5, 7, right=0)[0]

    check("cpu", shapes_with((2, 3)), *lower_right, dtype=torch.float64)
    for dim, v_dim in (1025, 8), (8, 1025), (0, 8), (8, 0):
        check("cpu", [(5, dim), (7, dim), (7, v_dim)])
    check("cpu", shapes_with((2, 0)))
    assert sdpa(*[randn(5, 8)] * 3, scale=math.inf).isnan().all()
    assert_same([sdpa(*[strided] * 3)[1]], [PYTORCH(*[strided[1]] * 3)], torch.float32)
    assert masks_passed == []


@pytest.mark.parametrize(("queries", "keys"), [(0, 7), (5, 0)])
def test_no_queries_or_no_keys(device, queries, keys):
    for mask in torch.ones(queries, keys) > 0, torch.zeros(queries, keys):
        check(device, shapes_with((2, 3), queries=queries, keys=keys), mask)


def test_autocast_lowers_the_mask_too(device):
    q, k, v = (randn(*x, dtype=torch.float32).to(device) for x in shapes_with((2, 3)))
    mask = randn(5, 7).to(device)

    with torch.autocast(device, torch.float16):
        out, expected = (function(q, k.half(), v, mask) for function in (sdpa, PYTORCH))

    assert_same([out], [expected], torch.float16)


def test_no_value_is_read_on_the_host():
    """Tensors on the meta device have none."""
    q = torch.empty(2, 3, 300, 16, device="meta")

    for dtype in torch.bool, torch.float32:
        assert sdpa(q, q, q, q.new_empty(2, 1, 300, 300, dtype=dtype), 0.1).shape == q.shape


def test_it_compiles_in_one_graph(device):
    compiled = torch.compile(sdpa, fullgraph=True, dynamic=True, backend="aot_eager")

    check(device, shapes_with((2, 6), (2, 2)), function=compiled, is_causal=True, enable_gqa=True)
    check(device, shapes_with((2, 3), (1, 1)), PADDED, function=compiled)
    hidden = torch.where(band(64, 256, 9, 0), 0, -math.inf)
    check(device, shapes_with((2, 3), queries=64, keys=256), hidden, function=compiled)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout_p": 1.1}, ValueError, "dropout_p is 1.1"),
        ({"is_causal": 1}, TypeError, "is_causal must be True or False"),
        ({"attn_mask": torch.ones(5, 7) > 0, "is_causal": True}, ValueError, "is_causal"),
        ({"attn_mask": torch.zeros(5, 7).half()}, TypeError, "not torch.float16"),
        ({"attn_mask": torch.zeros(1, 2, 3, 5, 7)}, ValueError, "does not broadcast"),
        (
            {"attn_mask": torch.zeros(4, 2, 3, 5, 7), "value": torch.zeros(4, 2, 3, 7, 8)},
            ValueError,
            r"scores, \[2, 3, 5, 7\]",
        ),
        ({"key": torch.zeros(2, 3, 7, 16).half()}, TypeError, "one type"),
        ({"attn_mask": torch.ones(5, 7, dtype=torch.int64)}, TypeError, "torch.int64"),
        ({"attn_mask": torch.zeros(5, 6)}, ValueError, r"\[5, 6\].*\[2, 3, 5, 7\]"),
        ({"attn_mask": causal_lower_right(4, 7)}, ValueError, "4 queries"),
        ({"attn_mask": causal_lower_right(5, 7), "is_causal": True}, ValueError, "is_causal"),
        ({"key": torch.zeros(2, 2, 7, 16)}, ValueError, "enable_gqa=True"),
        ({"key": torch.zeros(2, 2, 7, 16), "enable_gqa": True}, ValueError, "must divide"),
        ({"key": torch.zeros(4, 3, 7, 16)}, ValueError, "batch axes"),
        ({"key": torch.zeros(16)}, ValueError, "key has too few axes"),
        ({"key": torch.zeros(2, 3, 7, 12)}, ValueError, r"key is \[2, 3, 7, 12\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_pytorch_refuses_is_refused_by_name(options, error, message):
    inputs = dict(
        zip(("query", "key", "value"), map(torch.zeros, shapes_with((2, 3))), strict=True)
    )

    with pytest.raises(error, match=message):
        sdpa(**inputs | options)
    with pytest.raises((RuntimeError, TypeError, ValueError)):
        PYTORCH(**inputs | options)


@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("heads_first", [True, False])
def test_the_output_keeps_the_axis_order_of_the_query(device, kv_heads, masked, heads_first):
    q, k, v = (randn(2, 5, heads, 8).to(device).half() for heads in (4, kv_heads, kv_heads))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    q, k, v = (x.contiguous() if heads_first else x for x in (q, k, v))
    mask = torch.ones(5, 5, dtype=torch.bool, device=device).tril() if masked else None

    assert sdpa(q, k, v, mask, enable_gqa=True).stride() == q.stride()
