"""8-bit inputs and their scales."""

import pytest
import torch

import fulmen
from fulmen import Quantized
from harness import assert_accurate, eight_bit_values, encode, randn, random_inputs
from reference import Terms

FORMATS = ["float8_e4m3fn", "float8_e5m2", "hifloat8"]


def test_the_table_of_hifloat8_has_the_published_values():
    codes = [0x01, 0x08, 0x10, 0x18, 0x2B, 0x40, 0x6E, 0x7E, 0x88]

    assert eight_bit_values("hifloat8")[codes].tolist() == [
        *(2**-22, 1, 2, 0.5, 11, 16, 32768, 2**-15, -1)
    ]


@pytest.mark.parametrize("name", FORMATS)
def test_every_code_stands_for_its_value(device, name):
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(1, 1, 4, 64)
    zeros = Quantized(torch.zeros_like(codes), format=name)

    out = fulmen.attention(zeros, zeros, Quantized(codes, format=name))

    assert out.dtype == torch.bfloat16
    torch.testing.assert_close(
        out.flatten().cpu().double(), eight_bit_values(name), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("out_dtype", [torch.float16, torch.float32], ids=["fp16", "fp32"])
def test_scales_may_be_absent_numbers_or_one_for_each_head(device, out_dtype):
    *inputs, dout = random_inputs(device, batch=2, queries=40, heads=4, kv_heads=2)
    (q, q_values), (k, k_values), (v, v_values) = (encode(x, FORMATS[0]) for x in inputs)
    q, k, v = (x.view(torch.float8_e4m3fn) for x in (q, k, v))
    by_head = torch.tensor([0.75, 3.0], device=device)
    operands = q, Quantized(k, 0.625), Quantized(v, by_head)

    # The row maximum keeps the call off FP8 tensor cores, which the conformance suite checks.
    out, lse, _ = fulmen.attention(*operands, out_dtype=out_dtype, extras=("lse", "row_max"))
    dq, dk, dv = fulmen.attention_backward(dout, *operands, out, lse=lse, out_dtype=out_dtype)

    assert {x.dtype for x in (out, dq, dk, dv)} == {out_dtype}
    decoded = [x.bfloat16() for x in (q_values, 0.625 * k_values, by_head[:, None] * v_values)]
    assert_accurate({"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv}, *decoded, dout)


def test_a_bias_beside_8_bit_inputs_gets_its_gradient_from_autograd(device):
    *inputs, dout = random_inputs(device, queries=20)
    q, k, v = (x.to(torch.float8_e5m2) for x in inputs)
    bias = randn(1, 1, 20, 20, device=device, seed=9).requires_grad_()

    fulmen.attention(q, k, v, bias=bias).backward(dout)

    decoded = [x.bfloat16() for x in (q, k, v)]
    assert_accurate({"dbias": bias.grad}, *decoded, dout, terms=Terms(bias=bias))


def test_codes_and_scales_that_need_a_gradient_are_refused():
    x = torch.ones(1, 2, 1, 8).to(torch.float8_e4m3fn)

    for v in x.clone().requires_grad_(), Quantized(x, torch.ones(1, requires_grad=True)):
        with pytest.raises(NotImplementedError, match=r"requires a gradient.*attention_backward"):
            fulmen.attention(x, x, v)
