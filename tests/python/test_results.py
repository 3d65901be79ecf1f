"""The optional results, the public backward pass, and merging partial results."""

import math

import pytest
import torch

import fulmen
from fulmen import Sequences, masks
from harness import assert_accurate, int32, packed_blocks, randn, random_inputs, run
from reference import Block, Reference, Terms, band

INF = math.inf


def test_extras_come_in_the_order_asked_for_and_in_their_types(device):
    q, k, v, dout = random_inputs(device, batch=2, queries=9, keys=14, heads=4, kv_heads=2)
    names = ("column_sums", "row_sum", "weights", "row_max", "max_logit")

    out, lse, *extras = fulmen.attention(
        q, k, v, mask=masks.causal(), return_lse=True, extras=names
    )

    results = dict(zip(names, extras, strict=True)) | {"out": out, "lse": lse}
    assert {name for name, x in results.items() if x.dtype != torch.float32} == {"out", "weights"}
    assert all(x.is_contiguous() for x in results.values())
    assert torch.equal(
        results.pop("max_logit"), results["row_max"].transpose(0, 1).flatten(1).amax(1)
    )
    assert_accurate(results, q, k, v, dout, visible=band(9, 14, right=0))


def test_weights_are_those_before_dropout_and_leave_the_sink_its_share(device):
    inputs = random_inputs(device, queries=9, heads=2)
    terms = Terms(sinks=torch.tensor([0.0, 3.0], device=device))

    weights = run(*inputs, terms=terms, dropout=0.5, extras=("weights",))["weights"]

    assert_accurate({"weights": weights}, *inputs, terms=terms)


@pytest.mark.parametrize("name", ["weights", "column_sums"])
@pytest.mark.parametrize("offsets", [([0, 3, 3, 8], [0, 1, 5, 7]), ([0, 1, 2], [0, 1, 2])], ids=str)
def test_packed_weights_count_from_the_start_of_each_sequence(device, offsets, name):
    inputs = random_inputs(device, queries=8, heads=2)
    blocks = packed_blocks(*offsets)
    longest = [max(block.visible.shape[axis] for block in blocks) for axis in (1, 2)]
    given = {"max_q_length": longest[0], "max_k_length": longest[1]}

    for sequences in Sequences(*offsets), Sequences(*(int32(x, device) for x in offsets), **given):
        _, result = fulmen.attention(*(x[0] for x in inputs[:3]), sequences=sequences, extras=name)

        assert_accurate({name: result}, *inputs, visible=blocks)


def test_a_sequence_that_is_longer_than_was_stated_is_reported(device):
    q, k, v, _ = random_inputs(device, queries=8)
    status = int32([0], device)
    sequences = Sequences(int32([0, 2, 8], device), max_q_length=1, status=status)

    if device == "cpu":
        with pytest.raises(ValueError, match="sequence 1 has 6 tokens"):
            fulmen.attention(q, k, v, sequences=sequences, extras="weights")
    else:
        fulmen.attention(q, k, v, sequences=sequences, extras="weights")
        assert status.item() == Sequences.BAD_QUERIES | Sequences.BAD_KEYS


@pytest.mark.parametrize("name", ["row_max", "row_sum", "max_logit", "weights", "column_sums"])
def test_a_gradient_through_an_extra_is_refused_and_not_dropped(device, name):
    q, k, v, dout = random_inputs(device, queries=5)
    out, extra = fulmen.attention(q.requires_grad_(), k, v, extras=name)

    with pytest.raises(NotImplementedError, match=f"gradient through .*{name}"):
        (out.sum() + extra.sum()).backward(retain_graph=True)
    torch.autograd.backward((out, extra), (dout, torch.zeros_like(extra)))

    assert_accurate({"dq": q.grad}, q, k, v, dout)


def test_a_float32_output_keeps_the_digits_that_rounding_would_lose(device):
    q, k, v, dout = random_inputs(device, queries=40)

    results = run(q, k, v, dout.float(), out_dtype=torch.float32)

    assert [results[name].dtype for name in ("out", "dq")] == [torch.float32, torch.bfloat16]
    assert (results["out"] != results["out"].bfloat16()).float().mean() > 0.9
    assert_accurate(results, q, k, v, dout)


def test_the_backward_pass_may_start_from_the_lse_of_packed_sequences(device):
    q, k, v, dout = random_inputs(device, queries=30, heads=2)
    bias = randn(2, 1, 19, device=device, seed=9)
    options = {"sequences": Sequences([0, 11, 30]), "bias": bias}
    out, lse = fulmen.attention(q[0], k[0], v[0], return_lse=True, **options)

    *gradients, dbias = fulmen.attention_backward(
        dout[0], q[0], k[0], v[0], out, lse=lse, extras="bias", **options
    )

    results = {
        f"d{n}": x[None] for n, x in zip(("q", "k", "v", "bias"), (*gradients, dbias), strict=True)
    }
    blocks = packed_blocks([0, 11, 30])
    assert_accurate(results, q, k, v, dout, visible=blocks, terms=Terms(bias=bias[None]))


def test_the_backward_pass_has_no_derivative_of_its_own():
    q, k, v, dout = random_inputs("cpu", queries=5)
    out, lse = fulmen.attention(q, k, v, return_lse=True)

    dq, _, _ = fulmen.attention_backward(dout, q, k.requires_grad_(), v, out, lse=lse)

    assert_accurate({"dq": dq}, q, k, v, dout)
    with pytest.raises(NotImplementedError, match="double backward"):
        dq.sum().backward()


def test_parts_without_keys_merge_to_nothing_and_change_nothing(device, dtype):
    out = randn(2, 3, 4, 8, device=device, dtype=dtype).requires_grad_()
    lse = randn(2, 4, 3, device=device, dtype=torch.float32).requires_grad_()
    empty = torch.zeros_like(out, requires_grad=True), torch.full_like(lse, -INF).requires_grad_()

    nothing, same = fulmen.merge([empty, empty]), fulmen.merge([empty, (out, lse)])

    for result, expected in zip((*nothing, *same), (*empty, out, lse), strict=True):
        assert result.dtype == expected.dtype
        assert torch.equal(result, expected)
    torch.autograd.backward((*nothing, *same), [torch.ones_like(x) for x in (*nothing, *same)])
    assert not any(x.grad.any() for x in empty)
    torch.testing.assert_close(out.grad, torch.ones_like(out))
    torch.testing.assert_close(lse.grad, torch.ones_like(lse))


def test_autograd_follows_a_merge_back_to_the_inputs(device):
    inputs = random_inputs(device, torch.float32, queries=64, keys=100, heads=2)
    dlse = randn(1, 2, 64, device=device, dtype=torch.float32, seed=8)
    terms = Terms(sinks=torch.tensor([0.0, 3.0], device=device))

    def in_two_parts(q, k, v, sinks, return_lse):
        # The first 16 queries see no key of the second part.
        first = masks.window(None, 36, align="top_left")
        return fulmen.merge([
            fulmen.attention(q, k[:, :52], v[:, :52], mask=first, sinks=sinks, return_lse=True),
            fulmen.attention(q, k[:, 52:], v[:, 52:], mask=masks.causal(), return_lse=True),
        ])  # fmt: skip

    results = run(*inputs, dlse, through=in_two_parts, terms=terms)

    assert_accurate(results, *inputs, dlse, visible=band(64, 100, right=0), terms=terms)


@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_the_error_does_not_grow_with_the_number_of_parts(device, low):
    q, k, v, dout = random_inputs(device, low, queries=64, keys=1024)
    reference = Reference(q, k, v, dout, None, [Block(band(64, 1024))])
    wide = {"out_dtype": torch.float32}

    errors = {}
    for count in 2, 8, 32:
        chunks = list(zip(k.chunk(count, 1), v.chunk(count, 1), strict=True))
        out, lse = fulmen.merge(fulmen.attention(q, *x, return_lse=True, **wide) for x in chunks)
        shares = [fulmen.attention_backward(dout, q, *x, out, lse=lse, **wide) for x in chunks]
        dq, dk, dv = zip(*shares, strict=True)
        results = {"out": out, "dq": sum(dq), "dk": torch.cat(dk, 1), "dv": torch.cat(dv, 1)}
        results = {name: x.to(low) for name, x in results.items()}
        assert reference.faults(results | {"lse": lse}) == []
        errors[count] = torch.stack([(x - reference.exact[n]).norm() for n, x in results.items()])

    assert (errors[8] < 1.1 * errors[2]).all()
    assert (errors[32] < 1.1 * errors[2]).all()


@pytest.mark.parametrize("kind", ["tensor", "operator", "numpy"])
def test_gradients_go_into_the_callers_buffers(kind):
    q, k, v, dout = random_inputs("cpu", torch.float32, queries=9, heads=2)
    out, lse = fulmen.attention(q, k, v, return_lse=True)
    room = torch.full((1, 9, 4, 2, 64), math.nan)
    *arrays, lse, given = [
        x.numpy() if kind == "numpy" else x for x in (dout, q, k, v, out, lse, room)
    ]
    buffers = {"dq": given[:, :, 0], "dv": given[:, :, 2]}
    if kind == "operator":
        arrays[0] = dout.clone().requires_grad_()

    with pytest.raises(ValueError, match=r"dq is \[1, 8, 2, 64\], but must be \[1, 9, 2, 64\]"):
        fulmen.attention_backward(*arrays, lse=lse, dq=given[:, 1:, 0])
    _, dk, _ = fulmen.attention_backward(*arrays, lse=lse, **buffers)

    results = {"dq": room[:, :, 0], "dk": torch.as_tensor(dk), "dv": room[:, :, 2]}
    assert_accurate({name: x.detach() for name, x in results.items()}, q, k, v, dout)
    assert room[:, :, 1::2].isnan().all()
