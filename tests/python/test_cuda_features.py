"""Dropout's seed and masks' tile maps on streams and in graphs."""

import functools

import pytest
import torch

import fulmen
import harness
from fulmen import Dropout, Sequences, masks
from harness import (
    CYCLES_IN_50_MS,
    assert_accurate,
    capture,
    differentiate,
    int32,
    packed_blocks,
    pattern_in,
    randn,
    random_inputs,
    revealing_inputs,
)
from reference import Terms

pytestmark = pytest.mark.cuda


squares = functools.partial(harness.squares, device="cuda")


def test_each_replay_draws_a_pattern_that_its_backward_pass_follows():
    inputs = revealing_inputs("cuda", tokens=128, heads=2)
    graph, results = capture(lambda: differentiate(fulmen.attention, *inputs, dropout=0.5))

    patterns = []
    for _ in range(2):
        graph.replay()
        patterns.append(pattern_in(results["out"]))
        assert_accurate(results, *inputs, terms=Terms(dropout=0.5, keep=patterns[-1]))

    assert 0.45 < (patterns[0] == patterns[1]).float().mean() < 0.55


def test_a_graph_follows_a_seed_that_changes_in_place():
    q, k, v, _ = revealing_inputs("cuda", tokens=128)
    dropout = Dropout(0.5, seed=torch.tensor([1, 0], device="cuda"))
    graph, out = capture(lambda: fulmen.attention(q, k, v, dropout=dropout))

    dropout.seed.add_(5)
    graph.replay()

    assert torch.equal(pattern_in(out), fulmen.dropout_pattern(dropout, (1, 1, 128, 128)))


def test_inductors_graphs_draw_a_pattern_for_each_step():
    attend = torch.compile(fulmen.attention, fullgraph=True, mode="reduce-overhead")
    inputs = revealing_inputs("cuda", tokens=128, heads=2)

    patterns = set()
    for step in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        mask = squares(128, step % 2)
        results = differentiate(attend, *inputs, mask=mask, dropout=0.5)

        keep = pattern_in(results["out"])
        assert_accurate(results, *inputs, visible=mask[None], terms=Terms(dropout=0.5, keep=keep))
        patterns.add(keep.cpu().numpy().tobytes())
    torch.compiler.reset()

    assert len(patterns) == 4


def test_a_warmed_call_with_features_does_not_wait_for_the_device():
    inputs = random_inputs("cuda", queries=200, heads=2)
    terms = Terms(bias=randn(1, 2, 200, 200, device="cuda"), sinks=randn(2, device="cuda"))
    options = {"terms": terms, "dropout": 0.1, "extras": ("max_logit", "column_sums")}
    given = [squares(200), masks.dense(squares(200))]

    def step():
        for mask in given:
            results = differentiate(fulmen.attention, *inputs, mask=mask, **options)
            fulmen.merge([(results["out"], results["lse"])] * 2)

    for _ in range(2):
        step()
    torch.cuda.synchronize()
    torch.cuda._sleep(20 * CYCLES_IN_50_MS)
    slept = torch.cuda.Event()
    slept.record()
    step()

    assert not slept.query()


def test_a_stream_does_not_use_a_map_that_another_has_yet_to_build():
    inputs = random_inputs("cuda", queries=300, heads=2)
    differentiate(fulmen.attention, *inputs, mask=masks.dense(squares(300, 1)))
    mask, slow, fast = masks.dense(squares(300)), torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()

    with torch.cuda.stream(slow):
        torch.cuda._sleep(4 * CYCLES_IN_50_MS)
        late = differentiate(fulmen.attention, *inputs, mask=mask)
    with torch.cuda.stream(fast):
        early = differentiate(fulmen.attention, *inputs, mask=mask)
    torch.cuda.synchronize()

    for results in early, late:
        assert_accurate(results, *inputs, visible=squares(300)[None])


def test_a_graph_keeps_its_map_when_the_mask_meets_other_shapes():
    inputs = random_inputs("cuda", queries=300, heads=2)
    mask = masks.dense(squares(300))
    graph, results = capture(lambda: differentiate(fulmen.attention, *inputs, mask=mask))

    for batch in range(1, 20):
        fulmen.attention(*(x.expand(batch, -1, -1, -1) for x in inputs[:3]), mask=mask)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    graph.replay()

    assert_accurate(results, *inputs, visible=squares(300)[None])


def test_a_map_that_a_capture_built_is_not_used_before_its_replay():
    inputs = random_inputs("cuda", queries=300, heads=2)
    mask = masks.dense(squares(300))
    warm_then_new = iter([masks.dense(squares(300, 1)), mask])
    capture(lambda: differentiate(fulmen.attention, *inputs, mask=next(warm_then_new)))

    results = differentiate(fulmen.attention, *inputs, mask=mask)

    assert_accurate(results, *inputs, visible=squares(300)[None])


def test_a_graph_rebuilds_the_map_of_a_tensor_and_of_changed_offsets():
    inputs = random_inputs("cuda", queries=330, heads=2)
    mask, offsets = squares(330), int32([0, 70, 330], "cuda")
    options = {"mask": mask, "sequences": Sequences(offsets)}
    graph, results = capture(lambda: differentiate(fulmen.attention, *inputs, **options))

    mask.copy_(squares(330, 1))
    offsets.copy_(int32([0, 260, 330], "cuda"))
    graph.replay()

    blocks = packed_blocks([0, 260, 330])
    for block in blocks:
        block.visible = squares(block.visible.shape[1], 1)[None]
    assert_accurate(results, *inputs, visible=blocks)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_may_be_on_a_gpu_that_is_not_the_current_one():
    inputs = revealing_inputs("cuda:1", tokens=128)
    mask = squares(128).to("cuda:1")

    with torch.cuda.device(0):
        results = differentiate(fulmen.attention, *inputs, mask=masks.dense(mask), dropout=0.5)
        assert torch.cuda.current_device() == 0

    terms = Terms(dropout=0.5, keep=pattern_in(results["out"]))
    assert_accurate(results, *inputs, visible=mask[None], terms=terms)
