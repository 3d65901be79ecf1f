"""Inputs on which fused attention tends to go wrong."""

import math

import pytest
import torch

import fulmen
from fulmen import masks
from harness import (
    assert_accurate,
    assert_rows,
    int32,
    packed_blocks,
    poison_gaps,
    ramp,
    randn,
    random_inputs,
    run,
    run_forward,
)
from problems import LAYOUTS
from reference import band, within

INF = math.inf


def test_a_row_that_sees_no_key_gives_zero_and_minus_infinity(device, dtype):
    inputs = ramp(device, dtype, queries=4, keys=4)
    ranges = torch.tensor([[0, 1], [0, 2], [0, 0], [0, 4]])

    results = run(*inputs, mask=masks.key_ranges(ranges))

    assert_rows(results["out"], [1, 1.5, 0, 2.5])
    assert results["lse"][0, 0].tolist() == pytest.approx(
        [0, math.log(2), -INF, math.log(4)], abs=1e-6
    )
    assert not results["dq"][0, 2].any()
    assert_accurate(results, *inputs, visible=within(ranges[None], 4))


def test_rows_that_see_no_key_may_end_inside_a_tile(device, dtype):
    inputs = random_inputs(device, dtype, queries=200, keys=130)

    results = run(*inputs, mask=masks.causal())

    assert not results["out"][:, :70].any()
    assert_accurate(results, *inputs, visible=band(200, 130, right=0))


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("dim", "element"), [(64, torch.float16), (128, torch.bfloat16), (256, torch.bfloat16)], ids=str
)
def test_keys_of_sequences_without_queries_get_zero_gradients(device, dim, element):
    inputs = random_inputs(device, element, queries=3, keys=9, dim=dim)
    offsets = [0, 0, 3, 3], [0, 2, 6, 9]

    results = run(*inputs, sequences=fulmen.Sequences(*(int32(x, device) for x in offsets)))

    for name in "dk", "dv":
        assert not results[name][0, [0, 1, 6, 7, 8]].any()
    assert_accurate(results, *inputs, visible=packed_blocks(*offsets))


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads"),
    [(0, 5, 7, 2), (2, 0, 5, 2), (2, 3, 0, 2), (2, 0, 0, 2), (2, 3, 5, 0)],
)
def test_empty_tensors_are_legal(device, batch, queries, keys, heads):
    q, k, v, dout = random_inputs(device, batch=batch, queries=queries, keys=keys, heads=heads)

    results = run(q, k, v, dout, mask=masks.causal())

    for name, like in ("out", dout), ("dq", q), ("dk", k), ("dv", v):
        assert torch.equal(results[name], torch.zeros_like(like)), name
    assert torch.equal(results["lse"].cpu(), torch.full((batch, heads, queries), -INF))


@pytest.mark.parametrize("offsets", [[0], [4], [2, 2, 2]], ids=str)
def test_a_packed_batch_may_have_no_tokens_in_use(device, offsets):
    inputs = random_inputs(device, torch.float16, queries=6)

    results = run(*inputs, sequences=fulmen.Sequences(int32(offsets, device)))

    assert_accurate(results, *inputs, visible=[])


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("offsets", "lengths"), [([0, 3, 8], None), ([1, 6, 12], [3, 4])], ids=["after", "between"]
)
def test_tokens_in_no_sequence_are_not_read_and_get_zeros(device, dtype, offsets, lengths):
    inputs = random_inputs(device, dtype, queries=12)
    blocks = packed_blocks(offsets, offsets, lengths, lengths)
    poison_gaps(blocks, *inputs)

    results = run(*inputs, sequences=fulmen.Sequences(offsets, q_lengths=lengths))

    for name in "out", "dq", "dk", "dv":
        assert not results[name][0, 10:].any(), name
    assert_accurate(results, *inputs, visible=blocks)


@pytest.mark.parametrize("poison", [math.nan, INF])
def test_a_sequence_is_not_spoiled_by_its_neighbours(device, dtype, poison):
    inputs = random_inputs(device, dtype, queries=300, heads=2)
    own = slice(70, 205)
    spoiled = [torch.full_like(x, poison) for x in inputs]
    for x, clean in zip(spoiled, inputs, strict=True):
        x[:, own] = clean[:, own]

    results = run(*spoiled, sequences=fulmen.Sequences([0, 70, 205, 300]))

    results = {name: x[..., own] if name == "lse" else x[:, own] for name, x in results.items()}
    assert_accurate(results, *(x[:, own] for x in inputs))


def test_nan_in_a_hidden_key_does_not_reach_the_output(device, dtype):
    q, k, v, _ = ramp(device, dtype, queries=2, keys=3)
    k[0, 2] = math.nan

    assert_rows(run_forward(q, k, v, mask=masks.padding([2])), [1.5, 1.5])
    assert_rows(run_forward(q, k, v, mask=masks.causal(align="top_left")), [1, 1.5])


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_nan_in_visible_data_reaches_the_output(device, dtype, name):
    q, k, v, _ = random_inputs(device, dtype, queries=150, heads=2)
    {"q": q, "k": k, "v": v}[name][0, 140, 1] = math.nan

    out, lse = run_forward(q, k, v, return_lse=True)

    expected = torch.zeros(1, 150, 2, dtype=torch.bool)
    expected[0, 140 if name == "q" else slice(None), 1] = True
    assert torch.equal(out.isnan().cpu(), expected[..., None].expand(out.shape))
    assert torch.equal(lse.isnan().cpu(), expected.mT & (name != "v"))


def test_scratch_for_many_short_sequences_may_pass_2_to_the_31_elements(device):
    q, k, v, dout = random_inputs(device, batch=8300, queries=1, heads=16, dim=128)

    results = run(q, k, v, dout)

    assert torch.equal(results["out"], v)
    assert torch.equal(results["dv"], dout)
    assert results["dq"].isfinite().all()
    assert results["dk"].isfinite().all()
    for rows in slice(0, 50), slice(8150, 8300):
        part = {name: x[rows] for name, x in results.items()}
        assert_accurate(part, q[rows], k[rows], v[rows], dout[rows])


@pytest.mark.parametrize("name", ["dout", "q", "k", "v"])
def test_a_row_stride_of_2_to_the_30_elements(device, name):
    inputs = dict(zip(("q", "k", "v", "dout"), random_inputs(device, queries=3), strict=True))
    # Only the pages that are touched take memory on the CPU.
    wide = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=device)
    view = wide.as_strided((1, 3, 1, 64), (0, 2**30, 64, 1)).copy_(inputs[name])

    results = run(**inputs | {name: view}, sequences=fulmen.Sequences([0, 2, 3]))

    assert_accurate(results, *inputs.values(), visible=packed_blocks([0, 2, 3]))
    del wide, view
    torch.cuda.empty_cache()


@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65536)])
def test_more_batch_rows_or_heads_than_a_grid_axis_holds(device, batch, heads):
    dim = 64 if device == "cuda" else 8
    inputs = random_inputs(device, batch=batch, queries=4, heads=heads, dim=dim)

    assert_accurate(run(*inputs), *inputs)
    torch.cuda.empty_cache()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layout_of_an_input_does_not_change_the_results(device, dtype, layout):
    inputs = random_inputs(device, dtype, batch=2, queries=9, heads=3)
    compact = run(*inputs)

    for n in range(4):
        results = run(*(LAYOUTS[layout](x) if i == n else x for i, x in enumerate(inputs)))

        assert torch.equal(results["out"], compact["out"]), f"input {n}"
        assert_accurate(results, *inputs)


def test_the_layout_of_dout_may_change_between_backward_passes(device, dtype):
    q, k, v, dout = random_inputs(device, dtype, batch=2, queries=9, heads=3)

    for seed in dout, LAYOUTS["head_major"](dout), dout[0, 0, 0, 0].expand(dout.shape):
        assert_accurate(run(q, k, v, seed), q, k, v, seed)


def test_q_k_and_v_may_be_one_tensor_or_slices_of_one(device, dtype):
    fused, dout = randn(2, 70, 3, 2, 64, device=device, dtype=dtype), randn(2, 70, 2, 64, seed=1)
    q, k, v = fused.unbind(2)

    for inputs in (q, k, v, dout.to(q)), (q, k, k, dout.to(q)):
        assert_accurate(run(*inputs), *inputs)


@pytest.mark.parametrize(
    ("queries", "keys", "align", "expected"),
    [
        (2, 5, "top_left", [1, 1.5]),
        (2, 5, "bottom_right", [2.5, 3]),
        (5, 2, "top_left", [1, 1.5, 1.5, 1.5, 1.5]),
        (5, 2, "bottom_right", [0, 0, 0, 1, 1.5]),
    ],
)
def test_causal_alignment(device, dtype, queries, keys, align, expected):
    q, k, v, _ = ramp(device, dtype, queries=queries, keys=keys)

    assert_rows(run_forward(q, k, v, mask=masks.causal(align=align)), expected)


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        (2, 0, [1, 1.5, 2, 3, 4]),
        (None, -1, [0, 1, 1.5, 2, 2.5]),
        (-1, 2, [2.5, 3.5, 4.5, 5, 0]),
        (10**30, 10**30, [3, 3, 3, 3, 3]),
        (-(10**30), None, [0, 0, 0, 0, 0]),
    ],
)
def test_window_bounds_are_inclusive_and_signed(device, dtype, left, right, expected):
    q, k, v, _ = ramp(device, dtype, queries=5, keys=5)

    assert_rows(run_forward(q, k, v, mask=masks.window(left, right)), expected)


def test_bounds_that_cross_hide_every_key(device, dtype):
    q, k, v, _ = ramp(device, dtype, queries=5, keys=5)

    assert_rows(run_forward(q, k, v, mask=masks.window(-1, None) & masks.causal()), [0] * 5)


def test_a_loss_on_the_lse_alone_has_gradients(device, dtype):
    q, k, v, dout = random_inputs(device, dtype, queries=5)
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]

    _, lse = fulmen.attention(*leaves, return_lse=True)
    dq, dk, dv = torch.autograd.grad(lse.sum(), leaves)

    assert dq.any()
    assert not dv.any()
    assert_accurate({"dq": dq, "dk": dk}, q, k, v, dout.zero_(), torch.ones_like(lse))


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("left", [None, 200])
def test_deterministic_results_repeat_bit_for_bit(device, dim, left):
    q, k, v, dout = random_inputs(device, batch=2, queries=1024, heads=8, kv_heads=2, dim=dim)

    def results():
        options = {"mask": masks.window(left, 0), "deterministic": True}
        return run(q, k, v, dout, **options).values()

    first = list(results())
    for _ in range(30 if device == "cuda" else 3):
        assert all(torch.equal(a, b) for a, b in zip(first, results(), strict=True))
