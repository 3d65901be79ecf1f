"""What each mask shows, read back from the kernels, and how masks behave as values."""

import copy
import pickle
from unittest import mock

import numpy as np
import pytest
import torch

import fulmen
from fulmen import Sequences, masks


def picture(device, mask, queries, keys, batch=1, **options):
    """With q = 0 and v the identity, the output is non-zero at the keys that a query sees."""
    q = torch.zeros(batch, queries, 1, 64, dtype=torch.float16, device=device)
    v = torch.eye(keys, 64).to(q)[None, :, None].expand(batch, -1, -1, -1)
    out = fulmen.attention(q, v, v, mask=mask, **options)[:, :, 0, :keys]
    rows = [["".join(".x"[seen] for seen in row) for row in one] for one in (out > 0).tolist()]
    return " | ".join(" ".join(one) for one in rows)


@pytest.mark.parametrize(
    ("mask", "shape", "expected"),
    [
        (masks.documents([1, 2]), (4, 4), "x... .xx. .xx. ...."),
        (masks.documents([0, 2, 0, 2]) & masks.causal(), (4, 4), "x... xx.. ..x. ..xx"),
        (masks.documents([3, 1]), (2, 4), "xxx. ...x"),
        (masks.documents([1, 1]), (3, 2), ".. x. .x"),
        (masks.documents([[1, 2], [3]]), (3, 3, 2), "x.. .xx .xx | xxx xxx xxx"),
        (masks.documents([]), (2, 2), ".. .."),
        (masks.padding([1, 3]), (2, 3, 2), "x.. x.. | xxx xxx"),
        (
            masks.padding([2, 0], side="left") & masks.causal(),
            (3, 3, 2),
            "... .x. .xx | ... ... ...",
        ),
        (masks.key_ranges([[1, 3], [2, 1], [-5, 2**40]]), (3, 4), ".xx. .... xxxx"),
        (masks.key_ranges([[[[0, 1]]], [[[1, 3]]]]), (2, 3, 2), "x.. x.. | .xx .xx"),
        (masks.key_ranges(torch.tensor([[-(2**32) + 1, 2**32 + 1]])), (1, 3), "xxx"),
        (masks.key_ranges(np.array([[1, 2**63]], np.uint64)), (1, 3), ".xx"),
        (masks.window(2, 2) & masks.window(1, 3) & masks.causal(), (3, 3), "x.. xx. .xx"),
        (masks.window(0, None, align="top_left") & masks.causal(), (2, 4), "xxx. .xxx"),
        (masks.causal(align="top_left") & masks.causal(), (2, 4), "x... xx.."),
        (masks.causal(align="top_left") & masks.causal(), (3, 2), ".. x. xx"),
        (masks.window(0, None, align="top_left") & masks.window(1, None), (2, 4), ".xxx ..xx"),
    ],
    ids=lambda value: repr(value) if isinstance(value, masks.Mask) else "",
)
def test_what_a_mask_shows(device, mask, shape, expected):
    assert picture(device, mask, *shape) == expected


def test_each_packed_sequence_has_its_own_two_diagonals(device):
    sequences = Sequences([0, 2, 5], [0, 4, 6])
    both = masks.causal(align="top_left") & masks.causal()

    shown = picture(device, both, 5, 6, sequences=sequences)

    assert shown == "x..... xx.... ...... ....x. ....xx"


def test_packed_ranges_count_from_the_start_of_their_sequence(device):
    mask = masks.key_ranges([[0, 1], [1, 9], [0, 1], [1, 9]])

    assert picture(device, mask, 4, 4, sequences=Sequences([0, 2, 4])) == "x... .x.. ..x. ...x"


@pytest.mark.parametrize("form", ["list", "numpy", "tensor"])
def test_a_mask_does_not_follow_what_it_was_made_from(device, form):
    lengths = {
        "list": [2],
        "numpy": np.array([2], np.int32),
        "tensor": torch.tensor([2], dtype=torch.int32, device=device),
    }[form]
    mask = masks.padding(lengths)

    lengths[0] = 1

    assert picture(device, mask, 1, 3) == "xx."


def test_combining_leaves_both_masks_as_they_were(device):
    first, second = masks.causal(), masks.padding([1])
    combined = first

    combined &= second

    shown = [picture(device, mask, 2, 2) for mask in (first, second, combined)]
    assert shown == ["x. xx", "x. x.", "x. x."]


def test_ranges_are_built_once_and_again_for_another_shape(device):
    mask = masks.documents([1, 2]) & masks.causal()

    with mock.patch.object(torch, "searchsorted", wraps=torch.searchsorted) as search:
        shown = [picture(device, mask, queries, 3) for queries in (3, 3, 1, 3, 1)]

    assert shown == ["x.. .x. .xx", "x.. .x. .xx", ".xx", "x.. .x. .xx", ".xx"]
    assert search.call_count == 2


def test_a_used_mask_can_be_copied_and_pickled():
    mask = masks.documents([1, 2]) & masks.window(0, None)
    shown = picture("cpu", mask, 3, 3)

    for twin in copy.deepcopy(mask), pickle.loads(pickle.dumps(mask)):
        assert picture("cpu", twin, 3, 3) == shown == "x.. .xx ..x"


def test_a_mask_prints_as_its_parts():
    mask = masks.window(7, None) & masks.causal(align="top_left") & masks.padding([1, 2])

    assert repr(mask) == "window(7, None) & causal(align='top_left') & padding(<[2]>, side='right')"


@pytest.mark.parametrize("bounds", [(-1, 0), (-1, -1), (3, -4)])
def test_a_window_that_holds_no_key_is_refused(bounds):
    with pytest.raises(ValueError, match="pass None, not -1"):
        masks.window(*bounds)
