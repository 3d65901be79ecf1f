"""Bad input gets an error of the expected type that names the argument and the values received."""

import math

import numpy as np
import pytest
import torch

import fulmen
from fulmen import Alibi, Bias, Dropout, Quantized, RelativeBias, Sequences, masks

X = torch.zeros(1, 6, 4, 8)
ARRAY = X.numpy()
NESTED = torch.nested.nested_tensor([X[0], X[0, :3]], layout=torch.jagged)
CODES = X.to(torch.float8_e4m3fn)
SLOPES, SEEN = torch.ones(4), torch.ones(6, 6, dtype=torch.bool)


def every(x):
    return {"q": x, "k": x, "v": x}


def by_message(value):
    return value if isinstance(value, str) else ""


@pytest.mark.parametrize("function", [fulmen.attention, fulmen.explain])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"mask": X > 0}, ValueError, "does not fit"),
        (every(torch.zeros(1, 2, 1, 1025)), NotImplementedError, "head dim 1025"),
        (every(NESTED), NotImplementedError, "nested tensors"),
        ({"v": X.to_sparse()}, TypeError, "strided.*sparse_coo"),
        ({"k": X.to("meta")}, ValueError, "k is on meta.*cpu"),
        ({"q": X.to("meta")}, ValueError, "k is on cpu.*meta"),
        ({"bias": X}, ValueError, r"bias has shape \[1, 6, 4, 8\]"),
        ({"bias": X[None]}, ValueError, r"bias is \[1, 1, 6, 4, 8\]"),
        ({"bias": SEEN}, TypeError, "bias is bool.*`mask`"),
        ({"bias": SEEN.double()}, TypeError, "bias is float64"),
        ({"bias": 1.0}, TypeError, "bias is a float"),
        ({"bias": ARRAY}, TypeError, "bias is a ndarray"),
        ({"bias": X.to("meta")}, ValueError, "bias is on meta"),
        ({"bias": [SEEN.float()] * 3}, NotImplementedError, "at most two"),
        ({"bias": Bias(SEEN.float(), 1e-60)}, ValueError, "scale is 1e-60"),
        ({"bias": Bias(SEEN.float(), math.inf)}, ValueError, "scale is inf"),
        ({"bias": RelativeBias(SLOPES[0])}, ValueError, r"table is \[\]"),
        ({"bias": RelativeBias(SLOPES, 1.5)}, TypeError, "center.*float"),
        ({"bias": RelativeBias(SLOPES, 2**70)}, ValueError, "center is 1180"),
        (
            {"bias": RelativeBias(SLOPES, align="top_left"), "alibi": SLOPES},
            NotImplementedError,
            "one `align`",
        ),
        ({"softcap": -1}, ValueError, "softcap is -1"),
        ({"softcap": 1e-60}, ValueError, "softcap is 1e-60"),
        ({"softcap": SLOPES}, TypeError, "softcap.*Tensor"),
        ({"alibi": SLOPES[:3]}, ValueError, r"alibi_slopes has shape \[1, 3\]"),
        ({"alibi": True}, TypeError, "alibi is a bool"),
        ({"alibi": Alibi(SLOPES, align="left")}, ValueError, "align.*'left'"),
        ({"alibi": Alibi(SLOPES, offset=[1])}, TypeError, "offset.*list"),
        ({"alibi": Alibi(SLOPES, offset=SLOPES)}, TypeError, "offset is float32"),
        ({"alibi": Alibi(SLOPES, offset=SLOPES.int())}, ValueError, r"offsets.*\[4\]"),
        ({"sinks": SLOPES[:1]}, ValueError, r"sinks.*\[1\]"),
        ({"dropout": 1.5}, ValueError, "dropout is 1.5"),
        ({"dropout": math.nan}, ValueError, "dropout is nan"),
        ({"dropout": True}, TypeError, "dropout.*bool"),
        ({"dropout": Dropout(0.5, seed=2**64)}, ValueError, "seed.*64 bits"),
        ({"dropout": Dropout(0.5, seed=1.0)}, TypeError, "seed.*float"),
        ({"dropout": Dropout(0.5, seed=SLOPES.long())}, ValueError, r"seed.*\[4\]"),
        ({"dropout": Dropout(0.5, offset=1)}, ValueError, "needs an integer seed"),
        ({"dropout": Dropout(0.5, seed=1, keep=SEEN)}, ValueError, "only one of"),
        ({"dropout": Dropout(0, keep=SEEN)}, ValueError, "dropout is 0"),
        ({"dropout": Dropout(0.5, keep=SEEN.byte())}, TypeError, "keep is uint8"),
        ({"dropout": Dropout(0.5, keep_bits=SEEN.byte())}, ValueError, "6 keys take 1"),
        ({"q": (X, X)}, ValueError, "both be pairs"),
        ({"v": (X, X)}, TypeError, "only q and k"),
        ({"q": (X, X), "k": (X, X.half())}, TypeError, "k_tail is float16"),
        ({"q": (X, X), "k": (X, X[..., :2])}, ValueError, "k_tail has shape"),
        ({"k": CODES}, TypeError, "k is float8_e4m3fn"),
        (every(X.to(torch.float8_e4m3fnuz)), TypeError, "q is float8_e4m3fnuz"),
        (every(X.byte()), TypeError, "q is uint8"),
        (every(Quantized(X.byte())), TypeError, "q is uint8"),
        (every(Quantized(X, 2.0)), TypeError, "q is float32"),
        (every(Quantized(X.byte(), format="int8")), ValueError, "format.*'int8'"),
        (every(Quantized(CODES, block=2)), ValueError, "no scales"),
        (every(Quantized(CODES, SLOPES, block=0)), ValueError, "block is 0"),
        (every(Quantized(CODES, SLOPES, block=2)), ValueError, "q_scales.*need 3"),
        (every(Quantized(CODES, X[0])), ValueError, "with no block"),
        ({"out_dtype": torch.float16}, TypeError, "out_dtype.*float16"),
        ({"out_dtype": "float32"}, TypeError, "out_dtype is 'float32'"),
        ({"extras": "probabilities"}, ValueError, "weights.*'probabilities'"),
        ({"extras": True}, TypeError, "extras.*bool"),
        (
            {"extras": "weights", "sequences": Sequences(torch.tensor([0, 6]))},
            ValueError,
            "max_q_length",
        ),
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


LSE = torch.zeros(1, 4, 6)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"lse": None}, ValueError, "either lse"),
        ({"row_max": LSE, "row_sum": LSE}, ValueError, "either lse"),
        ({"lse": LSE.half()}, TypeError, "lse is float16"),
        ({"lse": LSE.mT}, ValueError, r"lse has shape \[1, 6, 4\]"),
        ({"dout": X[:, :5]}, ValueError, r"dout has shape \[1, 5, 4, 8\]"),
        ({"dout": CODES}, ValueError, "dout is float8_e4m3"),
        ({"dropout": 0.5}, ValueError, "forward pass's pattern"),
        ({"extras": "bias"}, ValueError, "bias is None"),
    ],
    ids=by_message,
)
def test_bad_backward_passes(arguments, error, message):
    with pytest.raises(error, match=message):
        fulmen.attention_backward(**every(X) | {"dout": X, "out": X, "lse": LSE} | arguments)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fulmen.merge([]), ValueError, "one or more pairs"),
        (lambda: fulmen.merge([X, LSE]), ValueError, "pairs of out and lse"),
        (lambda: fulmen.merge([(X, LSE.mT)]), ValueError, r"lse \[1, 6, 4\]"),
        (lambda: fulmen.merge([(X, LSE), (X[..., :1], LSE)]), ValueError, "part 1 has out"),
        (lambda: fulmen.merge([(X, LSE.half())]), TypeError, "lse of part 0 is float16"),
        (lambda: fulmen.merge([(X, LSE), (ARRAY, LSE)]), TypeError, "part 1 is a ndarray"),
        (lambda: fulmen.merge([(X, LSE)], out_dtype=torch.int32), TypeError, "out_dtype"),
        (lambda: fulmen.dropout_pattern(0.5, X.shape), TypeError, "Dropout, not float"),
        (lambda: fulmen.dropout_pattern(Dropout(0.5), X.shape), ValueError, "no seed"),
        (lambda: fulmen.dropout_pattern(Dropout(0.5, seed=1), (6, 6)), ValueError, r"\[6, 6\]"),
        (lambda: fulmen.dropout_pattern(Dropout(0.5, seed=X), X.shape), ValueError, "two int64"),
    ],
    ids=by_message,
)
def test_bad_merges_and_patterns(call, error, message):
    with pytest.raises(error, match=message):
        call()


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
        (lambda: Sequences([0, 3], max_q_length=2), ValueError, "is 2, but must be at least 3"),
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
