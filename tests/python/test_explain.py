"""fulmen.explain."""

import math

import numpy as np
import pytest
import torch

import fulmen
from feature_problems import FeatureProblem
from fulmen import masks
from harness import random_inputs
from problems import LAYOUTS, Problem, Variant


def count_tiles(problem, query_tile, key_tile):
    """Return the tiles visited and their total, from the dense visibility."""
    batch, _, heads, _ = problem.tensors[0].shape
    visited = total = 0
    for block in problem.blocks:
        for visible in block.visible.expand(batch, -1, -1):
            for first in range(0, len(visible), query_tile):
                seen = visible[first : first + query_tile].any(0).nonzero()
                visited += math.ceil(int(seen[-1] - seen[0] + 1) / key_tile) if len(seen) else 0
                total += math.ceil(visible.shape[1] / key_tile)
    return heads * visited, heads * total


@pytest.mark.parametrize("ranges", [False, True], ids=["band", "ranges"])
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_tiles_are_counted_as_the_dense_mask_says(device, packed, ranges):
    for seed in range(12):
        problem = Problem(device, Variant("d64", torch.bfloat16, packed, ranges), seed)

        explanation = fulmen.explain(*problem.tensors[:3], **problem.options)

        for one in explanation.forward, explanation.backward:
            counted = one.tiles_visited, one.tiles_visited + one.tiles_skipped
            assert counted == count_tiles(problem, one.query_tile, one.key_tile), str(problem)


def count_shown_tiles(problem, query_tile, key_tile):
    """Return the tiles of a fixed grid that hold a visible score, and their total."""
    batch, _, heads, _ = problem.tensors[0].shape
    shown = total = 0
    for block in problem.blocks:
        if block.visible.numel():
            visible = block.by_head.expand(batch, heads, -1, -1).float()
            tiles = torch.nn.functional.max_pool2d(visible, (query_tile, key_tile), ceil_mode=True)
            shown, total = shown + int(tiles.sum()), total + tiles.numel()
    return shown, total


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_a_tile_is_skipped_if_one_form_hides_it(device, packed):
    for seed in range(30):
        problem = FeatureProblem(
            device, Variant("d64", torch.float16, packed, features=("mapped",)), seed
        )

        explanation = fulmen.explain(*problem.tensors[:3], **problem.options)

        for one in explanation.forward, explanation.backward:
            shown, total = count_shown_tiles(problem, one.query_tile, one.key_tile)
            assert one.tiles_visited + one.tiles_skipped == total, str(problem)
            assert one.tiles_visited >= shown, str(problem)
            assert one.tiles_visited == shown or problem.count_masks() > 1, str(problem)


def test_the_tiles_of_long_masks_are_counted_without_their_scores():
    tokens = 163_840
    q = np.broadcast_to(np.zeros((), np.float16), (1, tokens, 2, 64))
    ends = (np.arange(tokens) // 4096 + 1) * 4096

    one = fulmen.explain(q, q, q, mask=masks.flashmask(ends[:, None], causal=True)).forward

    rows = range(one.query_tile, 4096 + 1, one.query_tile)
    assert one.tiles_visited == 2 * 40 * sum(math.ceil(row / one.key_tile) for row in rows)


def test_an_explanation_prints_both_passes(device, backend):
    q, k, v, _ = random_inputs(device, queries=4096, heads=2)

    explanation = fulmen.explain(q, k, v, mask=masks.causal())

    assert explanation.backend == backend
    assert explanation.backward.workspace_bytes > 0
    for one in explanation.forward, explanation.backward:
        assert one.repacked == ()
        assert one.kernel in str(explanation)
        assert f"{one.tiles_visited:,} visited, {one.tiles_skipped:,} skipped" in str(explanation)


@pytest.mark.cuda
def test_repacking_is_named():
    q, k, v, _ = random_inputs("cuda", queries=100, heads=2)

    explanation = fulmen.explain(q, LAYOUTS["unaligned"](k), v)

    assert explanation.forward.repacked == ("k",)
    assert explanation.forward.workspace_bytes >= k.nbytes


def test_numpy_arrays_have_no_backward_pass():
    x = np.zeros((1, 0, 1, 8), np.float32)

    explanation = fulmen.explain(x, x, x)

    assert explanation.backward is None
    assert explanation.forward.tiles_visited == explanation.forward.tiles_skipped == 0
    assert "backward" not in str(explanation)
