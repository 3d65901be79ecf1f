"""The reference and the accuracy rule are themselves right, and strict enough to catch faults."""

import math
from dataclasses import replace

import pytest
import torch

from harness import poisoned_allocations, randn, random_inputs
from reference import STATISTICS, Block, Reference, Terms, band


def reference_of(inputs, visible):
    return Reference(*inputs, None, [Block(visible)])


def rounded_results(reference, dtype):
    return {
        name: x[..., 0].mT.float() if name in STATISTICS else x.to(dtype)
        for name, x in reference.exact.items()
    }


def test_the_reference_agrees_with_pytorch_in_fp64():
    inputs = random_inputs("cpu", queries=20, keys=33, batch=2, heads=4, kv_heads=2)
    visible = band(20, 33, 5, 2)
    q, k, v, dout = (x.double().transpose(1, 2).requires_grad_() for x in inputs)

    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)

    exact = reference_of(inputs, visible).exact
    results = (out, *torch.autograd.grad(out, (q, k, v), dout))
    for name, result in zip(("out", "dq", "dk", "dv"), results, strict=True):
        torch.testing.assert_close(exact[name], result.transpose(1, 2), rtol=0, atol=1e-13)


def test_one_key_too_many_in_600_breaks_the_rule_in_every_result(dtype):
    inputs = random_inputs("cpu", dtype, queries=100, keys=700)
    reference = reference_of(inputs, band(100, 700, right=0))
    off_by_one = reference_of(inputs, band(100, 700, right=1))

    assert reference.faults(rounded_results(reference, dtype)) == []
    faults = reference.faults(rounded_results(off_by_one, dtype))
    assert {fault.partition(":")[0] for fault in faults} >= {"out", "lse", "dq", "dk", "dv"}


def every_term():
    shapes = {"bias": (1, 2, 40, 60), "bias2": (1, 1, 1, 60), "table": (1, 2, 21), "sinks": (2,)}
    tensors = {name: randn(*shape, dtype=torch.float32, seed=9) for name, shape in shapes.items()}
    keep = randn(1, 2, 40, 60, seed=8) > -0.7
    slopes = torch.tensor([[0.125, 0.0625]])
    return Terms(
        softcap=3, slopes=slopes, bias2_scale=0.5, center=10, dropout=0.25, keep=keep, **tensors
    )


def test_the_terms_agree_with_a_row_worked_out_score_by_score():
    inputs, terms = random_inputs("cpu", queries=40, keys=60, heads=2), every_term()
    q, k, v = (x[0, :, 1].double() for x in inputs[:3])
    i, p = 7, 27

    scores = torch.tensor([
        3 * math.tanh(float(q[i] @ k[j]) / 8 / 3) - 0.0625 * abs(p - j)
        + float(terms.bias[0, 1, i, j]) + 0.5 * float(terms.bias2[0, 0, 0, j])
        + float(terms.table[0, 1, min(max(10 + p - j, 0), 20)])
        for j in range(60)
    ], dtype=torch.float64)  # fmt: skip
    total = scores.exp().sum() + terms.sinks[1].double().exp()

    exact = Reference(*inputs, None, [Block(band(40, 60))], terms=terms).exact
    expected = (scores.exp() / total * terms.keep[0, 1, i] / 0.75) @ v
    torch.testing.assert_close(exact["out"][0, i, 1], expected, rtol=0, atol=1e-13)
    assert exact["lse"][0, i, 1].item() == pytest.approx(total.log().item(), abs=1e-13)


@pytest.mark.parametrize(
    "change", [{"center": 11}, {"softcap": 1}, {"bias2_scale": 0.6}, {"slopes_offset": 2}], ids=str
)
def test_a_small_change_to_one_term_breaks_the_rule_in_every_result(dtype, change):
    inputs, terms = random_inputs("cpu", dtype, queries=40, keys=60, heads=2), every_term()
    reference, changed = (
        Reference(*inputs, None, [Block(band(40, 60))], terms=x, with_weights=True)
        for x in (terms, replace(terms, **change))
    )

    assert reference.faults(rounded_results(reference, dtype)) == []
    faults = reference.faults(rounded_results(changed, dtype))
    assert {fault.partition(":")[0] for fault in faults} == set(reference.exact)


def test_a_nan_is_a_fault_that_says_where_it_is():
    reference = reference_of(random_inputs("cpu", queries=9), band(9, 9))
    dk = rounded_results(reference, torch.bfloat16)["dk"]
    dk[0, 4:6, 0, 7] = math.nan

    (fault,) = reference.faults({"dk": dk})

    assert "dk: 2 of 576 wrong (2 NaN" in fault
    assert "token 4-5 of 9, head 0 of 1, dim 7 of 64" in fault


def test_the_harness_poisons_memory_and_sees_a_write_past_its_end():
    def overrun():
        with poisoned_allocations():
            x = torch.ones(1).new_empty(5)
            assert x.isnan().all()
            x.as_strided([6], [1]).zero_()

    with pytest.raises(AssertionError, match="a write after allocation 0, of 20 bytes"):
        overrun()
