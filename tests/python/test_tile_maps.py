"""A mask's tile map is built once for as long as it stays true."""

from unittest import mock

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

import fulmen
from feature_problems import FeatureProblem
from fulmen import Sequences, _core, masks
from harness import assert_accurate, differentiate, int32, packed_blocks, random_inputs, squares
from problems import Variant


@pytest.fixture
def maps_given():
    """The tile map of each pass, or None where the pass built its own."""
    given, run = [], _core.run

    def spy(fields, *rest):
        given.append(fields.get("tile_map"))
        run(fields, *rest)

    with mock.patch.object(_core, "run", spy):
        yield given
    torch.compiler.reset()


def count_distinct(maps):
    return len({x.data_ptr() for x in maps})


def test_layers_and_passes_share_the_map_of_a_mask(device, maps_given):
    mask = masks.dense(squares(200))

    for dim in 64, 128, 64:
        inputs = random_inputs(device, queries=200, heads=2, dim=dim)
        results = differentiate(fulmen.attention, *inputs, mask=mask)
        assert_accurate(results, *inputs, visible=squares(200)[None])

    assert len(maps_given) == 6
    assert count_distinct(maps_given) == 1


def test_a_tensor_that_changes_between_calls_is_read_again(device, maps_given):
    inputs = random_inputs(device, queries=200)
    mask = squares(200).to(device)

    for parity in 0, 1:
        mask.copy_(squares(200, parity))
        results = differentiate(fulmen.attention, *inputs, mask=mask)
        assert_accurate(results, *inputs, visible=squares(200, parity)[None])
    fulmen.attention(*inputs[:3], mask=mask)

    assert maps_given.pop() is None
    assert [count_distinct(maps_given[:n]) for n in (2, 4)] == [1, 2]


@pytest.mark.parametrize("form", ["list", "tensor"])
def test_a_map_follows_the_sequences(device, maps_given, form):
    inputs = random_inputs(device, queries=330)
    mask, offsets = masks.dense(squares(330)), int32([0, 0, 0], device)
    changing = Sequences(offsets)

    for new in [0, 70, 330], [0, 260, 330]:
        offsets.copy_(int32(new, device))
        sequences = Sequences(new) if form == "list" else changing
        for _ in range(2):
            results = differentiate(fulmen.attention, *inputs, mask=mask, sequences=sequences)

        blocks = packed_blocks(new)
        for block in blocks:
            block.visible = squares(block.visible.shape[1])[None]
        assert_accurate(results, *inputs, visible=blocks)
    assert count_distinct(maps_given) == (2 if form == "list" else 4)


def test_a_mask_serves_other_batches_and_heads(device):
    mask = masks.hidden_queries([[[[0, 70]], [[70, 200]]]])
    seen = torch.stack([torch.arange(150) >= 70, torch.arange(150) < 70])[None, :, :, None]

    for batch, heads in (1, 2), (2, 4), (1, 6):
        inputs = random_inputs(device, batch=batch, queries=150, heads=heads)
        results = differentiate(fulmen.attention, *inputs, mask=mask)

        visible = seen.repeat_interleave(heads // 2, 1).expand(-1, -1, -1, 150)
        assert_accurate(results, *inputs, visible=visible)


def test_hooks_may_hand_the_backward_pass_a_mask_in_another_layout(device):
    inputs = random_inputs(device, batch=2, queries=200, heads=3)
    mask = squares(200).to(device).mT.expand(2, 3, -1, -1)

    with saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        results = differentiate(fulmen.attention, *inputs, mask=mask)

    assert_accurate(results, *inputs, visible=squares(200)[None])


def test_a_compiled_graph_builds_one_map_for_its_layers_and_passes(device, maps_given):
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def attend(q, k, v, mask, return_lse):
        first = fulmen.attention(k, q, v, mask=mask)
        out, lse = fulmen.attention(q, k, v, mask=mask, return_lse=return_lse)
        return out + 0 * first, lse

    for tokens, parity in (200, 0), (131, 1):
        inputs = random_inputs(device, queries=tokens)
        maps_given.clear()

        results = differentiate(attend, *inputs, mask=squares(tokens, parity).to(device))

        assert_accurate(results, *inputs, visible=squares(tokens, parity)[None])
        assert (len(maps_given), count_distinct(maps_given)) == (4, 1)


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_the_operators_map_is_large_enough_for_every_form(device, packed):
    """Its size comes from shapes alone, and a back end refuses a map that is too small."""
    for seed in range(6):
        problem = FeatureProblem(
            device, Variant("d64", torch.float16, packed, features=("mapped",)), seed
        )
        q, k, v = (x.detach().requires_grad_() for x in problem.tensors[:3])

        with mock.patch("fulmen._torch.dispatch.is_traced", return_value=True):
            by_operator = fulmen.attention(q, k, v, **problem.options)

        assert torch.equal(by_operator, fulmen.attention(q, k, v, **problem.options))
