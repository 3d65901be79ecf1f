"""What a call with a cache refuses or reports, and that it then leaves the cache alone."""

import numpy as np
import pytest
import torch

import fulmen
from fulmen import Cache, Rotary, Sequences, masks
from harness import int32, randn

TABLE = torch.ones(40, 8, dtype=torch.bfloat16)


def operands(device="cpu"):
    """Two sequences of one query, and four pages of 16 tokens."""
    shapes = (2, 1, 4, 64), (4, 16, 2, 64), (4, 16, 2, 64), (2, 1, 2, 64)
    return [randn(*shape, device=device, seed=seed) for seed, shape in enumerate(shapes)]


PAGES = [[0, 1], [2, 3]]
LISTED = {"pages": [0, 1, 2, 3], "page_offsets": [0, 2, 4]}
# What is wrong with the second sequence, the message, and that of the status word.
BAD_VALUES = {
    "past the table": ({"lengths": [5, 32], "pages": PAGES}, r"lengths\[1\] is 32", "do not fit"),
    "past the row": ({"lengths": [5, 16]}, r"lengths\[1\] is 16", "do not fit"),
    "negative": ({"lengths": [5, -1]}, r"lengths\[1\] is -1", "do not fit"),
    "late start": ({"lengths": [5, 5], "starts": [0, 6]}, r"lengths\[1\] is 5", "do not fit"),
    "page": ({"lengths": [5, 20], "pages": [[0, -1], [2, 4]]}, "page 1 of sequence 1 is 4", "page"),
    "listed page": (
        {"lengths": [5, 20], **LISTED, "pages": [0, 9, 2, -3]},
        "page 1 of sequence 1 is -3",
        "page that is not",
    ),
    "past the list": ({"lengths": [5, 32], **LISTED}, r"lengths\[1\] is 32", "do not fit"),
    "offsets": ({"lengths": [5, 5], **LISTED, "page_offsets": [0, 2, 5]}, "5", "do not fit"),
    "position": ({"lengths": [5, 5], "positions": [0, 40]}, "from 40 to 40", "rotary position"),
}


def call_with(values, convert, tensors, function=fulmen.attention, status=None):
    q, k, v, new = tensors
    given = {name: convert(x) for name, x in values.items()}
    rotary = None
    if "positions" in given:
        table = TABLE.to(q.device)
        rotary = Rotary(table, table, positions=given.pop("positions"))
    cache = Cache(**given, status=status)
    return function(q, k, v, cache=cache, new_k=new, new_v=new, rotary=rotary)


@pytest.mark.parametrize("case", BAD_VALUES)
def test_bad_values_on_the_host_raise_before_anything_runs(case, device, monkeypatch):
    values, message, _ = BAD_VALUES[case]
    monkeypatch.delattr(fulmen._core, "run")

    with pytest.raises(ValueError, match=message):
        call_with(values, np.array, operands(device))


@pytest.mark.parametrize("function", [fulmen.attention, fulmen.explain])
@pytest.mark.parametrize("case", BAD_VALUES)
def test_bad_values_in_cpu_tensors_raise_and_append_nothing(case, function):
    values, message, _ = BAD_VALUES[case]
    tensors = operands()

    with pytest.raises(ValueError, match=message):
        call_with(values, torch.tensor, tensors, function)

    assert all(map(torch.equal, tensors, operands()))


@pytest.mark.cuda
@pytest.mark.sanitizer
@pytest.mark.parametrize("case", BAD_VALUES)
def test_bad_values_on_a_gpu_are_reported_and_spare_the_other_sequence_cuda(case):
    values, _, message = BAD_VALUES[case]
    status, (q, k, v, new) = int32([0], "cuda"), operands("cuda")
    expected = v.clone()
    expected[0, 5] = new[0, 0]

    out = call_with(values, lambda x: int32(x, "cuda"), (q, k, v, new), status=status)

    with pytest.raises(ValueError, match=message):
        fulmen.check_status(status)
    assert status.item() == 0
    assert torch.equal(v, expected)
    assert out[0].isfinite().all()


def test_a_length_past_the_table_is_reported_without_new_tokens(device):
    q, k, v, _ = operands(device)
    status = int32([0], device)
    cache = Cache(int32([5, 33], device), int32(PAGES, device), status=status)

    def call():
        fulmen.attention(q, k, v, cache=cache)
        fulmen.check_status(status)

    with pytest.raises(ValueError, match="not fit"):
        call()


def test_check_status_names_every_cause_and_clears_the_word():
    status = int32([8 | 16], "cpu")

    with pytest.raises(ValueError, match=r"page that is not in the cache; a rotary position"):
        fulmen.check_status(status)

    assert status.item() == 0
    fulmen.check_status(status)


def with_gradient(x):
    return x.clone().requires_grad_()


Q, K, V, NEW = operands()
CACHE = Cache([3, 4])
REFUSALS = [
    ({"cache": [3, 4]}, TypeError, "must be a fulmen.Cache"),
    ({"cache": None, "new_k": NEW}, ValueError, "need a cache"),
    ({"cache": Cache([3, 4, 5])}, ValueError, "lengths has 3 entries, but needs 2"),
    ({"cache": Cache(3, [[0], [1], [2]])}, ValueError, "pages has 3 entries"),
    ({"cache": Cache(3, new_offsets=[0, 1, 2])}, ValueError, "new_k is None"),
    ({"cache": Cache(torch.zeros(2, dtype=torch.int32, device="meta"))}, ValueError, "on meta"),
    ({"k": K[0]}, ValueError, r"k is \[16, 2, 64\], but a cache must be"),
    ({"k": K.half()}, TypeError, "k is float16"),
    ({"k": K.to(torch.float8_e5m2)}, TypeError, "v is bfloat16"),
    ({"new_k": NEW}, ValueError, "new_v"),
    ({"new_v": NEW}, ValueError, "new_k"),
    ({"new_k": NEW[:1], "new_v": NEW}, ValueError, r"new_k is \[1, 1, 2, 64\], but must be \[2,"),
    ({"new_k": NEW.float(), "new_v": NEW}, TypeError, "new_k is float32"),
    ({"v": K[..., :32], "new_k": NEW, "new_v": NEW[..., :32]}, ValueError, "part of new_k"),
    ({"rotary": (TABLE, TABLE)}, TypeError, "must be a fulmen.Rotary"),
    ({"rotary": Rotary(TABLE[:4], TABLE[:4])}, ValueError, "positions from 4 to 4"),
    ({"rotary": Rotary(TABLE, TABLE, column=56)}, ValueError, "rotated columns"),
    ({"rotary": Rotary(*[TABLE.repeat(1, 8)] * 2)}, ValueError, "64 pairs.*first halves"),
    (
        {"q": Q[:, 0], "sequences": Sequences([0, 1, 2]), "new_k": K[0, :5], "new_v": V[0, :5]},
        ValueError,
        "new_k has 5 tokens and q has 2",
    ),
    ({"q": Q[:, 0], "sequences": Sequences([0, 1, 2], [0, 3, 7])}, ValueError, "only q"),
    ({"q": with_gradient(Q)}, NotImplementedError, "q requires a gradient.*through a cache"),
    ({"new_k": with_gradient(NEW), "new_v": NEW}, NotImplementedError, "new_k requires a grad"),
    ({"mask": masks.padding([2, 2])}, NotImplementedError, "padding.*starts of the Cache"),
    ({"mask": masks.documents([2, 2])}, NotImplementedError, "documents.*with a cache"),
    ({"mask": masks.predicate(lambda b, h, i, j: j > 0)}, NotImplementedError, "predicate"),
    ({"mask": masks.global_tokens([1])}, NotImplementedError, "global_tokens"),
    ({"mask": torch.ones(1, 3, dtype=torch.bool) ^ torch.eye(1, 3).bool()}, ValueError, "3 keys"),
    ({"free_multiprocessors": 4}, ValueError, "0 on the CPU"),
]


@pytest.mark.parametrize(("changes", "kind", "message"), REFUSALS, ids=[x[2] for x in REFUSALS])
def test_refusals_name_their_cause(changes, kind, message):
    with pytest.raises(kind, match=message):
        fulmen.attention(**{"q": Q, "k": K, "v": V, "cache": CACHE} | changes)

    assert all(map(torch.equal, (Q, K, V), operands()))


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"lengths": -1}, ValueError, "lengths is -1"),
        ({"lengths": [1.5]}, TypeError, "must hold integers"),
        ({"lengths": [[1]]}, ValueError, "one axis"),
        ({"lengths": 1, "counts": "new"}, ValueError, "counts must be one of"),
        ({"lengths": 1, "counts": "last_page"}, ValueError, "needs page_offsets"),
        ({"lengths": 1, "page_offsets": [0, 1]}, ValueError, "pages is None"),
        ({"lengths": 1, "status": torch.zeros(1)}, ValueError, "one int32"),
    ],
)
def test_a_malformed_cache_is_refused(arguments, kind, message):
    with pytest.raises(kind, match=message):
        Cache(**arguments)


def test_the_backward_pass_reads_free_multiprocessors_too():
    out, lse = fulmen.attention(Q, Q, Q, return_lse=True)

    with pytest.raises(ValueError, match="free_multiprocessors is 4"):
        fulmen.attention_backward(out, Q, Q, Q, out, lse=lse, free_multiprocessors=4)


def test_a_read_only_array_is_not_appended_to():
    q, k, v, new = (x.float().numpy() for x in operands())
    v.flags.writeable = False

    with pytest.raises(ValueError, match="v is to be written, but is read-only"):
        fulmen.attention(q, k, v, cache=CACHE, new_k=new, new_v=new)
