"""Bad input gets an error of the expected type that names the argument and the values received."""

import math

import numpy as np
import pytest
import torch

import fulmen
from fulmen import Sequences, masks

X = torch.zeros(1, 6, 4, 8)
ARRAY = X.numpy()
NESTED = torch.nested.nested_tensor([X[0], X[0, :3]], layout=torch.jagged)
JaxArray = type("ArrayImpl", (), {"__module__": "jaxlib._jax"})


def every(x):
    return {"q": x, "k": x, "v": x}


def by_message(value):
    return value if isinstance(value, str) else ""


@pytest.mark.parametrize("function", [fulmen.attention, fulmen.explain])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"mask": X > 0}, ValueError, "does not fit"),
        (every(JaxArray()), NotImplementedError, "JAX"),
        (every(torch.zeros(1, 2, 1, 1025)), NotImplementedError, "head dim 1025"),
        (every(NESTED), NotImplementedError, "nested tensors"),
        ({"v": X.to_sparse()}, TypeError, "strided.*sparse_coo"),
        ({"k": X.to("meta")}, ValueError, "k is on meta.*cpu"),
        ({"q": X.to("meta")}, ValueError, "k is on cpu.*meta"),
        ({"mask": "causal"}, TypeError, "mask.*str"),
        ({"mask": masks.causal}, TypeError, "mask.*function"),
        ({"sequences": [0, 6]}, TypeError, "sequences.*list"),
        ({"scale": torch.ones(())}, TypeError, "scale.*Tensor"),
        ({"scale": "1"}, TypeError, "scale.*str"),
        ({"scale": math.nan}, ValueError, "scale is nan"),
        ({"scale": 1e39}, ValueError, "scale is inf"),
        ({"q": [1.0]}, TypeError, "q must be.*list"),
        ({"k": ARRAY}, TypeError, "k is a ndarray"),
        ({"q": ARRAY}, TypeError, "k is a Tensor"),
        ({"v": X.half()}, TypeError, "k is float32, v is float16"),
        (every(X.double()), TypeError, "float64"),
        (every(ARRAY.astype(np.float64)), TypeError, "q is float64"),
        (every(ARRAY.astype(np.uint16)), TypeError, "q is uint16"),
        (every(ARRAY.astype(">f4")), TypeError, "q is >f4"),
        (every(np.ma.array(ARRAY)), TypeError, "MaskedArray"),
        (every(np.ndarray(X.shape, "f4", bytes(800), offset=1)), ValueError, "not aligned"),
        (every(X[0]), ValueError, r"\[6, 4, 8\]"),
        ({"k": X[:, :, :3], "v": X[:, :, :3]}, ValueError, "4 heads.*k's 3"),
        ({"k": X[..., :4]}, ValueError, "k has head dim 4"),
        ({"v": X[:, :5]}, ValueError, r"v is \[1, 5, 4, 8\]"),
        ({"mask": masks.documents([4, 3])}, ValueError, "add up to 7.*k has 6"),
        ({"mask": masks.padding([7])}, ValueError, "length of 7.*k has 6"),
        ({"mask": masks.padding([1, 2])}, ValueError, "padding.*batch of 2"),
        ({"mask": masks.key_ranges([[0, 1]] * 5)}, ValueError, "5 queries, but q has 6"),
        ({"mask": masks.padding([1]), "sequences": Sequences([0, 6])}, ValueError, "packed"),
        ({"sequences": Sequences([0, 7])}, ValueError, "q_offsets end at 7"),
        ({"sequences": Sequences([0, 6], [0, 9])}, ValueError, "k_offsets end at 9"),
        (
            every(X.expand(2, -1, -1, -1)) | {"sequences": Sequences([0, 6])},
            ValueError,
            "batch of 2",
        ),
    ],
    ids=by_message,
)
def test_bad_calls(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(**every(X) | arguments)


def test_explain_needs_a_real_device():
    with pytest.raises(ValueError, match="meta tensor"):
        fulmen.explain(**every(X.to("meta")))


def test_neutral_values_of_options_are_accepted():
    neutral = {"bias": None, "softcap": 0.0, "alibi": None, "sinks": None, "dropout": 0}

    assert torch.equal(fulmen.attention(X, X, X + 1, scale=np.float32(2), **neutral), X + 1)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 7], r"q_offsets(\[1\] is| end at) 7"),
        ([0, 4, 3], r"\[2\] is 3"),
        ([0, 2**32 + 1], "q_offsets"),
    ],
)
@pytest.mark.parametrize("function", [fulmen.attention, fulmen.explain])
def test_bad_offsets_in_a_tensor_raise_on_the_cpu(function, offsets, message):
    status = torch.zeros(1, dtype=torch.int32)

    with pytest.raises(ValueError, match=message):
        function(X, X, X, sequences=Sequences(torch.tensor(offsets), status=status))


@pytest.mark.parametrize("function", [fulmen.attention, fulmen.explain])
def test_bad_lengths_in_a_tensor_raise_on_the_cpu(function):
    with pytest.raises(ValueError, match=r"k_lengths\[1\] is 5"):
        function(X, X, X, sequences=Sequences([0, 2, 6], k_lengths=torch.tensor([2, 5])))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: masks.causal() and masks.padding([1]), TypeError, "`&`"),
        (lambda: masks.causal(align="left"), ValueError, "align.*'left'"),
        (lambda: masks.window(1, 1, align=None), ValueError, "align.*None"),
        (lambda: masks.window(1.5, 0), TypeError, "left.*1.5"),
        (lambda: masks.window(1, True), TypeError, "right.*True"),
        (lambda: masks.documents([3, -1]), ValueError, "negative.*-1"),
        (lambda: masks.documents(torch.tensor([3, -1])), ValueError, "negative.*-1"),
        (lambda: masks.documents([1.5]), TypeError, "integers.*float64"),
        (lambda: masks.documents(3), ValueError, r"documents: lengths must be"),
        (lambda: masks.documents([1, [2]]), ValueError, "rows of one length"),
        (lambda: masks.padding(torch.ones(2, 6, dtype=torch.bool)), TypeError, "torch.bool"),
        (lambda: masks.padding([[1, 1]]), ValueError, r"\[batch\], not \[1, 2\]"),
        (lambda: masks.padding([1], side="both"), ValueError, "side.*'both'"),
        (lambda: masks.key_ranges([[0, 1, 2]]), ValueError, r"not \[1, 3\]"),
        (lambda: Sequences([]), ValueError, "q_offsets is empty"),
        (lambda: Sequences([-1, 3]), ValueError, r"q_offsets\[0\] is -1"),
        (lambda: Sequences([0, 3], [5, 3]), ValueError, r"k_offsets\[1\] is 3, after 5"),
        (lambda: Sequences([0, 3], [0, 1, 2]), ValueError, "k_offsets has 3 entries"),
        (lambda: Sequences([0, 3], q_lengths=[4]), ValueError, r"q_lengths\[0\] is 4"),
        (lambda: Sequences([0, 3], k_lengths=[1, 1]), ValueError, "k_lengths has 2 entries"),
        (lambda: Sequences(torch.zeros(2)), TypeError, "q_offsets.*float32"),
        (lambda: Sequences([[0, 3]]), ValueError, "one axis"),
        (lambda: Sequences([0, 3], status=torch.zeros(1)), ValueError, "status.*float32"),
        (lambda: Sequences([0, 3], status=0), TypeError, "status.*int"),
    ],
    ids=by_message,
)
def test_bad_masks_and_sequences(make, error, message):
    with pytest.raises(error, match=message):
        make()
