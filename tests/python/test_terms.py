"""Biases, ALiBi, softcap and sinks: the forms that they take, and their gradients."""

import math

import pytest
import torch

import fulmen
from fulmen import Alibi, Bias, RelativeBias, masks
from harness import assert_accurate, assert_rows, ramp, randn, random_inputs, run, run_forward
from problems import LAYOUTS
from reference import Terms, band

INF = math.inf


@pytest.mark.parametrize("form", ["false", "minus_infinity"])
def test_a_row_that_a_tensor_hides_gives_zero_and_minus_infinity(device, dtype, form):
    inputs = ramp(device, dtype, queries=4, keys=4)
    seen = band(4, 4, right=0).to(device)
    seen[0, 2] = False
    bias = torch.where(seen, 0, -INF).to(dtype)[None]
    options = {"mask": seen} if form == "false" else {"terms": Terms(bias=bias)}

    results = run(*inputs, **options)

    assert_rows(results["out"], [1, 1.5, 0, 2.5])
    expected = [0, math.log(2), -INF, math.log(4)]
    assert results["lse"][0, 0].tolist() == pytest.approx(expected, abs=1e-6)
    assert not results["dq"][0, 2].any()
    assert_accurate(results, *inputs, visible=seen, terms=options.get("terms"))


def test_nan_behind_a_boolean_mask_does_not_reach_the_output(device, dtype):
    q, k, v, _ = ramp(device, dtype, queries=2, keys=3)
    seen = torch.tensor([True, True, False], device=device)
    k[0, 2] = math.nan

    assert_rows(run_forward(q, k, v, mask=seen), [1.5, 1.5])
    assert_rows(run_forward(q, k, v, mask=seen, bias=k[0, :, 0, 0] * 0), [1.5, 1.5])


@pytest.mark.parametrize("layout", ["compact", "unaligned"])
def test_a_bias_needs_no_padding(device, dtype, layout):
    inputs = random_inputs(device, dtype, queries=43)
    terms = Terms(bias=LAYOUTS[layout](randn(1, 1, 43, 43, device=device, dtype=dtype, seed=9)))

    assert_accurate(run(*inputs, terms=terms), *inputs, terms=terms)


@pytest.mark.parametrize(
    "shape", [(1, 3, 5, 5), (2, 1, 1, 5), (3, 5, 1), (5, 5), (5,), ()], ids=str
)
def test_the_gradient_of_a_bias_is_summed_to_its_own_shape(device, shape):
    q, k, v, dout = random_inputs(device, batch=2, queries=5, heads=3)
    dlse = randn(2, 3, 5, device=device, dtype=torch.float32, seed=8)
    bias = torch.nn.Parameter(randn(*shape, device=device, seed=9))

    torch.autograd.backward(fulmen.attention(q, k, v, bias=bias, return_lse=True), (dout, dlse))

    assert bias.grad.shape == shape
    padded = (1,) * (4 - len(shape)) + shape
    terms = Terms(bias=bias.view(padded))
    assert_accurate({"dbias": bias.grad.view(padded)}, q, k, v, dout, dlse, terms=terms)


def test_sinks_of_any_type_get_their_gradient_from_a_loss_on_the_lse(device):
    q, k, v, dout = random_inputs(device, queries=5, heads=3)
    sinks = torch.nn.Parameter(randn(3, device=device, seed=9))

    out, lse = fulmen.attention(q, k, v, sinks=sinks, return_lse=True)
    lse.sum().backward()

    assert sinks.grad.dtype == torch.bfloat16
    assert (sinks.grad > 0).all()
    results = {"out": out, "lse": lse, "dsinks": sinks.grad}
    assert_accurate(results, q, k, v, 0 * dout, torch.ones_like(lse), terms=Terms(sinks=sinks))


@pytest.mark.parametrize("keys", [0, 3])
def test_a_sink_is_all_that_a_row_without_keys_has(device, keys):
    inputs = random_inputs(device, queries=7, keys=keys, heads=2)
    dlse = randn(1, 2, 7, device=device, dtype=torch.float32, seed=8)
    terms = Terms(sinks=torch.tensor([1.5, -INF], device=device))

    results = run(*inputs, dlse, mask=masks.causal(), terms=terms)

    assert results["lse"][0, :, 0].tolist() == pytest.approx([1.5, -INF])
    assert_accurate(results, *inputs, dlse, visible=band(7, keys, right=0), terms=terms)


def test_slopes_that_need_a_gradient_are_refused_and_a_table_can_stand_in(device):
    q, k, v, dout = random_inputs(device, queries=5, heads=2)
    slopes = torch.tensor([0.5, 0.25], device=device, requires_grad=True)

    with pytest.raises(NotImplementedError, match="alibi requires a gradient"):
        fulmen.attention(q, k, v, alibi=slopes)
    with torch.no_grad():
        out = fulmen.attention(q, k, v, alibi=slopes)
    table = -slopes[:, None] * torch.arange(-4, 5, device=device).abs()
    by_table = fulmen.attention(q, k, v, bias=RelativeBias(table))
    by_table.backward(dout)

    assert slopes.grad.all()
    for result in out, by_table:
        assert_accurate({"out": result}, q, k, v, dout, terms=Terms(slopes=slopes.detach()[None]))


# With q = 0, a row's weights are the exponentials of what is added. Here there are two queries and
# three keys, so p is 1 and 2 unless it is aligned top-left.
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda t: {"alibi": t([1.0])}, [[-1, 0, -1], [-2, -1, 0]]),
        (lambda t: {"alibi": Alibi(t([[2.0]]), align="top_left")}, [[0, -2, -4], [-2, 0, -2]]),
        (lambda t: {"alibi": Alibi(t([1.0]), offset=-2)}, [[-1, -2, -3], [0, -1, -2]]),
        (
            lambda t: {"alibi": Alibi(t([1.0]), sqrt=True, offset=t([2]))},
            [[-(3**0.5), -(2**0.5), -1], [-2, -(3**0.5), -(2**0.5)]],
        ),
        (lambda t: {"bias": RelativeBias(t([1.0, 2, 4]))}, [[4, 2, 1], [4, 4, 2]]),
        (lambda t: {"bias": RelativeBias(t([1.0, 2, 4]), 0)}, [[2, 1, 1], [4, 2, 1]]),
        (
            lambda t: {"bias": RelativeBias(t([1.0, 2, 4]), offset=-1), "alibi": t([1.0])},
            [[1, 1, 0], [2, 1, 1]],
        ),
        (
            lambda t: {"bias": (t([1.0, 2, 4]), Bias(t([[1.0], [3]]), -0.5)), "softcap": 0.5},
            [[0.5, 1.5, 3.5], [-0.5, 0.5, 2.5]],
        ),
    ],
)
def test_worked_examples(device, make, expected):
    q, k, v, _ = ramp(device, torch.float32, queries=2, keys=3)
    options = make(lambda values: torch.tensor(values, device=device))

    _, lse, weights = fulmen.attention(q, k, v, **options, extras=("lse", "weights"))

    scores = weights[0, 0].log() + lse[0, 0, :, None]
    torch.testing.assert_close(scores.cpu(), torch.tensor(expected).float(), rtol=0, atol=1e-5)


def test_a_row_full_of_the_lowest_value_gives_the_mean_of_its_values(device, dtype):
    q, k, v, dout = ramp(device, dtype, queries=3, keys=4)
    hidden = torch.tensor([[0, 1, 1, 1], [1, 1, 1, 1], [1, 1, 0, 0]], device=device)
    bias = (hidden * torch.finfo(dtype).min).to(dtype)

    results = run(q, k, v, dout, bias=bias)

    assert_rows(results["out"], [1, 2.5, 3.5])
    shares = torch.tensor([[1, 0, 0, 0], [0.25] * 4, [0, 0, 0.5, 0.5]], device=device)
    expected = shares.T @ dout[0, :, 0].float()
    torch.testing.assert_close(results["dv"][0, :, 0], expected.to(dtype))


def test_q_and_k_in_two_parts_give_the_results_of_the_joined_tensors(device):
    q, k, v, dout = random_inputs(device, queries=70, heads=2, dim=192)
    v, dout = v[..., :128], dout[..., :128]
    # As in latent attention, all heads of k share one tail.
    k[..., 128:] = k[:, :, :1, 128:].clone()
    q_tail, k_tail = (x.clone().requires_grad_() for x in (q[..., 128:], k[:, :, :1, 128:]))
    shared = k_tail.expand(-1, -1, 2, -1)

    out = fulmen.attention((q[..., :128], q_tail), (k[..., :128], shared), v, deterministic=True)
    dq_tail, dk_tail = torch.autograd.grad(out, (q_tail, shared), dout)

    joined = run(q, k, v, dout, deterministic=True)
    results = {
        "dq": torch.cat([joined["dq"][..., :128], dq_tail], 3),
        "dk": torch.cat([joined["dk"][..., :128], dk_tail], 3),
    }
    assert_accurate(results | {"out": out}, q, k, v, dout)


def test_a_term_that_changes_in_place_before_the_backward_pass_is_noticed(device):
    q, k, v, dout = random_inputs(device, queries=5)
    bias, seen = randn(5, 5, device=device), torch.ones(5, 5, dtype=torch.bool, device=device)

    for changed in bias, seen:
        out = fulmen.attention(q.requires_grad_(), k, v, bias=bias, mask=seen)
        changed.zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.backward(dout)


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads"), [(0, 5, 7, 2), (2, 0, 5, 2), (2, 3, 0, 2), (2, 3, 5, 0)]
)
def test_empty_tensors_are_legal_with_every_feature(device, batch, queries, keys, heads):
    inputs = random_inputs(device, batch=batch, queries=queries, keys=keys, heads=heads)

    def ones(*shape):
        return torch.ones(shape, device=device)

    terms = Terms(softcap=2, slopes=ones(1, heads), bias=ones(1, 1, 1, 1), table=ones(1, 1, 3))
    extras = ("weights", "column_sums", "max_logit")

    results = run(*inputs, terms=terms, mask=ones(queries, keys) > 0, dropout=0.5, extras=extras)

    assert results["weights"].shape == (batch, heads, queries, keys)
    assert results["column_sums"].shape == (batch, heads, keys)
    assert results["max_logit"].tolist() == [-INF] * heads
    for name in "out", "dq", "dk", "dv", "dbias", "dtable", "column_sums":
        assert not results[name].any(), name


def test_deterministic_gradients_of_terms_repeat_bit_for_bit(device):
    inputs = random_inputs(device, batch=3, queries=300, heads=4, kv_heads=2)
    shapes = {"bias": (1, 4, 300, 300), "bias2": (1, 1, 1, 300), "table": (1, 4, 33), "sinks": (4,)}
    terms = Terms(
        center=16, **{n: randn(*x, device=device, dtype=torch.float32) for n, x in shapes.items()}
    )

    def results():
        return run(*inputs, terms=terms, deterministic=True, extras=("column_sums",))

    first = results()
    for _ in range(10 if device == "cuda" else 1):
        assert [name for name, x in results().items() if not torch.equal(x, first[name])] == []
