"""Autograd must learn of each write to a caller's tensor, or it would use the new contents."""

import pytest
import torch

import fulmen
from fulmen.compat import flash_attn
from harness import random_inputs


def assert_overwrites(call, written, read):
    """`call` makes the gradients that depend on `written` stale, and not those on `read`."""
    weight = torch.ones((), requires_grad=True)
    stale, sound = ([(weight * x).sum() for x in tensors] for tensors in (written, read))

    call()

    for loss in stale:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    for loss, x in zip(sound, read, strict=True):
        torch.testing.assert_close(torch.autograd.grad(loss, weight)[0], x.sum())


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("way", ["call", "plan", "compiled", "flash_attn"])
def test_appending_overwrites_the_cache(way):
    q, new_k, new_v, _ = random_inputs("cpu", torch.float32, queries=1)
    _, k, v, _ = random_inputs("cpu", torch.float32, queries=8)
    cache = fulmen.Cache(torch.tensor([3], dtype=torch.int32))
    plan, new = fulmen.plan(cache=cache), {"new_k": new_k, "new_v": new_v}

    def attend(q, k, v, **new):
        return fulmen.attention(q, k, v, cache=cache, **new)

    def with_kvcache(q, k, v, new_k=None, new_v=None):
        return flash_attn.flash_attn_with_kvcache(q, k, v, new_k, new_v, cache_seqlens=3)

    compiled = torch.compile(attend, fullgraph=True, backend="eager")
    step = {"call": attend, "plan": plan.run, "compiled": compiled, "flash_attn": with_kvcache}[way]

    for _ in range(3):  # A plan's third run takes a shorter way.
        assert_overwrites(lambda: step(q, k, v), [], [q, k, v])
        assert_overwrites(lambda: step(q, k, v, **new), [k, v], [q, new_k, new_v])


def test_appending_overwrites_both_parts_of_the_keys():
    q, new_k, new_v, new_tail = random_inputs("cpu", torch.float32, queries=1)
    _, k, v, tail = random_inputs("cpu", torch.float32, queries=8)
    step = {"cache": fulmen.Cache(3), "new_k": (new_k, new_tail), "new_v": new_v}

    assert_overwrites(lambda: fulmen.attention((q, q), (k, tail), v, **step), [k, tail, v], [q])


def test_a_plan_overwrites_its_buffers():
    q, k, v, out = random_inputs("cpu", torch.float32, queries=5)
    lse, plan = torch.zeros(1, 1, 5), fulmen.plan()

    for _ in range(3):
        assert_overwrites(lambda: plan.run(q, k, v, out=out), [out], [q, k, v, lse])
        assert_overwrites(lambda: plan.run(q, k, v, lse=lse), [lse], [q, k, v, out])


@pytest.mark.parametrize("name", ["dq", "dk", "dv"])
def test_the_backward_pass_overwrites_its_buffers(name):
    q, k, v, dout = random_inputs("cpu", torch.float32, queries=5)
    out, lse = fulmen.attention(q, k, v, return_lse=True)
    given, buffer = (dout, q, k, v, out), torch.zeros_like(q)

    assert_overwrites(
        lambda: fulmen.attention_backward(*given, lse=lse, **{name: buffer}), [buffer], given
    )
