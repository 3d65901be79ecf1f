"""The reference and the accuracy rule are themselves right, and strict enough to catch faults."""

import math

import pytest
import torch

from harness import poisoned_allocations, random_inputs
from reference import STATISTICS, Block, Reference, band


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
