"""fulmen.compat.sdpa against PyTorch's own function, run in fp64."""

import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from fulmen.compat.sdpa import scaled_dot_product_attention as sdpa
from harness import randn
from reference import band

pytestmark = pytest.mark.filterwarnings("ignore:Lower right causal bias")


def results_of(function, inputs, *args, **options):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves, *args, **options)
    dout = randn(*out.shape, seed=9).to(out)
    return [x.detach().cpu().double() for x in (out, *torch.autograd.grad(out, leaves, dout))]


def check(device, shapes, attn_mask=None, dense=None, function=sdpa, **options):
    """`dense` is the mask as a tensor, where `attn_mask` is not one."""
    dtype = torch.float32 if device == "cpu" else torch.float16
    inputs = [randn(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    if dense is None and attn_mask is not None:
        dense = attn_mask.double() if attn_mask.is_floating_point() else attn_mask
        attn_mask = attn_mask.to(device)

    results = results_of(function, [x.to(device) for x in inputs], attn_mask, **options)

    with sdpa_kernel(SDPBackend.MATH):
        pytorch = torch.nn.functional.scaled_dot_product_attention
        expected = results_of(pytorch, [x.double() for x in inputs], dense, **options)
    # The kernels' accuracy is tested elsewhere; a wrong translation is off by the results' size.
    for name, result, exact in zip(("out", "dq", "dk", "dv"), results, expected, strict=True):
        allowed = 32 * torch.finfo(dtype).eps * max(1, exact.abs().max() if exact.numel() else 0)
        torch.testing.assert_close(result, exact, rtol=0, atol=allowed, msg=f"{name}: {{}}".format)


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
    ("leading", "visible"),
    [
        ((2, 3), band(5, 7, 1, 1)[0]),
        ((2, 3), PADDED),
        ((2, 3), PADDED & band(5, 7, right=0)),
        ((2, 3), (PADDED & band(5, 7, right=0)).repeat(1, 3, 1, 1)),
        ((2, 3), (torch.arange(5) != 2)[:, None]),
        ((2,), PADDED[:, 0]),
        ((4, 2, 3), PADDED),
        ((), band(5, 7, 1, 1)[0]),
    ],
    ids=lambda value: str(list(value.shape)) if torch.is_tensor(value) else str(value),
)
@pytest.mark.parametrize("additive", [False, True], ids=["bool", "float"])
def test_masks_of_one_interval_a_row(device, leading, visible, additive):
    check(device, shapes_with(leading), torch.where(visible, 0, -math.inf) if additive else visible)


def test_a_mask_and_is_causal_both_apply(device):
    def both(q, k, v, attn_mask):
        return sdpa(q, k, v, PADDED.flip(3).to(device), 0.0, True)

    visible = PADDED.flip(3) & band(5, 7, right=0, align="top_left")
    check(device, shapes_with((2, 3)), visible, function=both)


def test_it_compiles_in_one_graph(device):
    compiled = torch.compile(sdpa, fullgraph=True, dynamic=True, backend="aot_eager")

    check(device, shapes_with((2, 6), (2, 2)), function=compiled, is_causal=True, enable_gqa=True)
    check(device, shapes_with((2, 3), (1, 1)), PADDED, function=compiled)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout_p": 0.1}, NotImplementedError, "dropout_p"),
        ({"attn_mask": torch.arange(7)[None] != 3}, NotImplementedError, "not one interval"),
        ({"attn_mask": torch.full((5, 7), -1e9)}, NotImplementedError, "other than 0 and -inf"),
        ({"attn_mask": torch.full((5, 7), math.nan)}, NotImplementedError, "other than 0 and -inf"),
        ({"attn_mask": band(3, 7, right=0)[0, :, None]}, NotImplementedError, "different heads"),
        ({"attn_mask": torch.zeros(5, 7, requires_grad=True)}, NotImplementedError, "gradient"),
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
def test_the_rest_is_refused_by_name(options, error, message):
    inputs = dict(
        zip(("query", "key", "value"), map(torch.zeros, shapes_with((2, 3))), strict=True)
    )

    with pytest.raises(error, match=message):
        sdpa(**inputs | options)


@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("heads_first", [True, False])
def test_the_output_keeps_the_axis_order_of_the_query(device, kv_heads, masked, heads_first):
    q, k, v = (randn(2, 5, heads, 8).to(device).half() for heads in (4, kv_heads, kv_heads))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    q, k, v = (x.contiguous() if heads_first else x for x in (q, k, v))
    mask = torch.ones(5, 5, dtype=torch.bool, device=device).tril() if masked else None

    assert sdpa(q, k, v, mask, enable_gqa=True).stride() == q.stride()
