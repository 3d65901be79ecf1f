"""What each mask shows, read back from the kernels, and how masks behave as values."""

import copy
import math
import pickle
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import fulmen
from fulmen import Sequences, masks
from fulmen.masks import _lower
from harness import assert_accurate, differentiate, random_inputs
from reference import Terms, band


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
        (masks.chunk(2), (3, 5), "..xx. ..xx. ....x"),
        (masks.causal() | masks.prefix([2, 0]), (3, 3, 2), "xx. xx. xxx | x.. xx. xxx"),
        (masks.prefix([1, 2], documents=masks.documents([2, 2])), (4, 4), "x... x... ..xx ..xx"),
        (masks.window(0, 0) | masks.global_tokens(1), (4, 4), "xxxx xx.. x.x. x..x"),
        (masks.window(0, 0) | masks.global_tokens([2]), (4, 4), "x.x. .xx. xxxx ..xx"),
        (masks.tree([-1, 0, 1, 0]), (4, 5), "xx... xxx.. xxxx. xx..x"),
        (masks.tree([-1, 0, 0, 1]), (4, 5), "xx... xxx.. xx.x. xxx.x"),
        (masks.blocks([[False, True], [True, False]], (1, 2)), (2, 3), "..x xx."),
        (masks.key_ranges([[0, 1, 2, 9]]), (1, 4), "x.xx"),
        (masks.hidden_queries([[1, 3], [0, 1]]), (3, 2), "x. .x .x"),
        (masks.flashmask([[2], [2], [3]], causal=True), (3, 3), "x.. xx. ..x"),
        (masks.predicate(lambda b, h, i, j: (i + j) % 2 == b), (2, 3, 2), "x.x .x. | .x. x.x"),
        (np.array([True, False, True]) & masks.causal(), (3, 3), "x.. x.. x.x"),
        (torch.tensor([False, False, True]) | masks.causal(), (3, 3), "x.x xxx xxx"),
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


def test_a_tensor_is_read_at_every_call_and_a_mask_copies_it(device):
    seen = torch.tensor([True, False, True], device=device)
    copies = [masks.dense(seen), masks.causal() & seen]
    before = [picture(device, mask, 1, 3) for mask in (seen, *copies)]

    seen.data[0] = False

    assert before == ["x.x"] * 3
    assert [picture(device, mask, 1, 3) for mask in (seen, *copies)] == ["..x", "x.x", "x.x"]


@pytest.mark.parametrize("compiled", [False, True], ids=["blocks", "compiled"])
def test_both_passes_of_a_union_that_fits_no_ranges(device, compiled, monkeypatch):
    monkeypatch.setattr(_lower, "MOST_DENSE_SCORES", 0)
    inputs = random_inputs(device, torch.float16, queries=300, heads=2)

    def attend(q, k, v, return_lse):
        stripes = masks.predicate(lambda b, h, i, j: (j > 255) & (i % 3 == 0))
        mask = masks.chunk(128) | masks.global_tokens(2) | stripes
        return fulmen.attention(q, k, v, mask=mask, return_lse=return_lse)

    attend = torch.compile(attend, fullgraph=True, backend="eager") if compiled else attend
    results = differentiate(attend, *inputs)

    i, j = torch.arange(300)[:, None], torch.arange(300)
    visible = (i // 128 == j // 128) | (i < 2) | (j < 2) | ((j > 255) & (i % 3 == 0))
    assert_accurate(results, *inputs, visible=visible[None])


def test_a_compiled_call_takes_the_blocks_of_an_earlier_one(device, monkeypatch):
    monkeypatch.setattr(_lower, "MOST_DENSE_SCORES", 0)
    mask = masks.predicate(lambda b, h, i, j: (i + j) % 3 == 0)
    q, k, v, _ = random_inputs(device, torch.float16, queries=20)
    expected = fulmen.attention(q, k, v, mask=mask)
    monkeypatch.delattr(_lower, "lower")

    out = torch.compile(fulmen.attention, fullgraph=True, backend="eager")(q, k, v, mask=mask)

    assert torch.equal(out, expected)


def test_a_predicate_applies_to_each_packed_sequence(device):
    mask = masks.predicate(lambda b, h, i, j: (i + j) % 2 == b)

    shown = picture(device, mask, 5, 5, sequences=Sequences([0, 2, 5]))

    assert shown == "x.... .x... ...x. ..x.x ...x."


def test_a_mask_is_lowered_once_for_sequences_that_cannot_change(device):
    mask = masks.predicate(lambda b, h, i, j: (i + j) % 2 == b)
    first, second = Sequences([0, 2, 5]), Sequences([0, 3, 5])

    with mock.patch.object(_lower, "lower", wraps=_lower.lower) as lower:
        shown = [picture(device, mask, 5, 5, sequences=x) for x in (first, second, first, second)]

    assert shown == 2 * ["x.... .x... ...x. ..x.x ...x.", "x.x.. .x... x.x.. ....x ...x."]
    assert lower.call_count == 2


def test_a_mask_is_lowered_once_for_a_query_that_is_a_parameter(device):
    q, k, v, _ = random_inputs(device, queries=6)
    q, mask = torch.nn.Parameter(q), masks.documents([2, 4])

    with mock.patch.object(_lower, "lower", wraps=_lower.lower) as lower:
        first, second = (fulmen.attention(q, k, v, mask=mask) for _ in range(2))

    assert torch.equal(first, second)
    assert lower.call_count == 1


@pytest.mark.parametrize("kind", [torch.as_tensor, np.asarray], ids=["torch", "numpy"])
def test_from_bias_hides_only_what_can_get_no_weight(kind):
    def shown(mask):
        return " ".join(row.replace(" ", "") for row in str(mask.picture()).splitlines()[:-1])

    def rows(low, dtype):
        return kind(np.array([[low, low, 0], [0, -math.inf, low], [low, low, low]], dtype))

    single, half = rows(np.finfo(np.float32).min, np.float32), rows(-65504, np.float16)

    assert shown(masks.from_bias(single)) == "..# #.. ###"
    assert shown(masks.from_bias(half)) == "### #.# ###"
    assert shown(masks.from_bias(half, max_score=32000)) == "..# #.. ###"
    # The first row's largest bias is hidden, so its lowest one has the weight.
    assert shown(masks.from_bias(single) & masks.causal()) == "#.. #.. ###"


@pytest.mark.parametrize("most_dense", [0, 1 << 22], ids=["blocks", "booleans"])
def test_from_bias_changes_no_result(device, monkeypatch, most_dense):
    monkeypatch.setattr(_lower, "MOST_DENSE_SCORES", most_dense)
    inputs = random_inputs(device, queries=200, batch=2)
    real = torch.arange(200, device=device) >= torch.tensor([[0], [150]], device=device)
    bias = torch.where(real, 0, torch.finfo(torch.bfloat16).min).bfloat16()[:, None, None]

    for other, right in (masks.causal(), 0), (masks.window(None, None), None):
        out = fulmen.attention(*inputs[:3], bias=bias, mask=other & masks.from_bias(bias))

        visible = band(200, 200, right=right)
        assert_accurate({"out": out}, *inputs, visible=visible, terms=Terms(bias=bias))


def test_a_mask_draws_itself_with_its_share_of_skipped_tiles():
    documents = masks.documents([[5], [2, 3]]) & masks.causal()
    long = masks.window(127, 0).picture(8192)

    assert str(documents).splitlines()[1:3] == ["# . . . .", "# # . . ."]
    assert repr(documents.picture(2, batch=1)).splitlines()[:2] == [". . # # .", ". . # # #"]
    assert long.skipped == 1 - (64 + 63) / 64**2
    assert repr(long).splitlines()[1].startswith("+ + . .")
    assert repr(long).endswith("8,192 queries x 8,192 keys: 97% of the 128 x 128 tiles are skipped")


def test_a_notebook_gets_an_image():
    image = ElementTree.fromstring((masks.documents([1, 2]) & masks.causal())._repr_svg_())

    seen, partly = (path.get("d") for path in image.iterfind(".//{*}path"))
    assert (seen, partly) == ("M0 0h1v1h-1zM1 1h1v1h-1zM1 2h2v1h-2z", "")
    assert "0% of the 128 x 128 tiles" in image.find("{*}text").text


def use(mask, **options):
    x = torch.zeros(1, 6, 4, 8)
    return fulmen.attention(x, x, x, mask=mask, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: masks.chunk(0), ValueError, "size must be at least 1"),
        (lambda: masks.prefix(-1), ValueError, "negative"),
        (lambda: masks.prefix(1, documents=[3]), TypeError, r"masks.documents\(\)"),
        (lambda: masks.prefix([1], documents=masks.documents([1, 2])), ValueError, "each document"),
        (lambda: masks.global_tokens(1.5), TypeError, "integer"),
        (lambda: masks.tree([-1, 1]), ValueError, "node 1 has the parent 1"),
        (lambda: masks.flashmask([[1, 2, 3, 4]], causal=True), ValueError, "n is 1 or 2"),
        (lambda: masks.dense(torch.zeros(2, 2)), TypeError, "torch.float32.*from_bias"),
        (lambda: masks.from_bias(torch.zeros(2) > 0), TypeError, "floating-point"),
        (lambda: masks.from_bias(torch.zeros(2)) | masks.causal(), ValueError, "`&` only"),
        (lambda: masks.causal() | 3, TypeError, "not a int"),
        (lambda: masks.padding([1, 2]).picture(batch=2), ValueError, "from 0 to 1"),
        (lambda: use(masks.tree([-1] * 7)), ValueError, "7 nodes, but k has 6"),
        (lambda: use(masks.blocks([[True]], 4)), ValueError, r"in blocks: \[1, 4, 2, 2\]"),
        (lambda: use(masks.key_ranges(np.zeros((1, 2, 6, 2), int))), ValueError, "2 heads"),
        (lambda: use(masks.hidden_queries(np.zeros((1, 3, 6, 2), int))), ValueError, "3 heads"),
        (lambda: use(masks.hidden_queries([[0, 1]] * 5)), ValueError, "5 keys, but k has 6"),
        (lambda: use(masks.predicate(lambda b, h, i, j: i - j)), TypeError, "booleans"),
        (lambda: use(masks.predicate(lambda b, h, i, j: j[0] > 0)), ValueError, "element by"),
        (lambda: use(masks.tree([-1]), sequences=Sequences([0, 6])), ValueError, "packed"),
        (lambda: use(torch.ones(6, 6, device="meta") > 0), ValueError, "mask is on meta"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_masks_are_refused_by_name(call, error, message):
    with pytest.raises(error, match=message):
        call()
