"""Both passes against the reference, on seeded problems that mix every feature.

One test holds all the problems of one GPU kernel, so that one process compiles it.
"""

import itertools
import random

import pytest
import torch

from feature_problems import FEATURES, FeatureProblem
from problems import DIMS, Problem, Size, Variant

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
FLAGS = list(itertools.product([False, True], repeat=2))

# Each head dim meets every mix of packing and ranges, in alternating types.
VARIANTS = [
    Variant(dims, (BF16, FP16)[(n + packed + ranges) % 2], packed, ranges)
    for n, dims in enumerate(DIMS)
    for packed, ranges in FLAGS
]
SANITIZED = VARIANTS[0::5] + VARIANTS[3::3][:2]
VARIANTS += [Variant(dims, (FP16, BF16)[n % 2]) for n, dims in enumerate(DIMS)]
VARIANTS += [
    Variant(dims, (FP16, BF16)[n % 2], *FLAGS[n], nonpositive_scale=True)
    for n, dims in enumerate(DIMS)
]
FP32_VARIANTS = [Variant(dims, FP32, *flags) for dims in DIMS for flags in FLAGS]
FP32_VARIANTS += [Variant("d64", FP32, *flags, nonpositive_scale=True) for flags in FLAGS]
WIDE_VARIANTS = [Variant("wide", (BF16, FP32, FP32, FP16)[n], *FLAGS[n]) for n in range(4)]

# Each feature appears alone or nearly so, and with most others, dense and packed.
EVERYTHING = ("mapped", "softcap", "bias2", "table", "sinks", "weights")
FEATURE_VARIANTS = [
    Variant("d64", BF16, features=("mapped",)),
    Variant("d128", BF16, packed=True, features=("mapped", "sinks")),
    Variant("d128", BF16, features=("bias", "weights")),
    Variant("d64", FP16, ranges=True, features=("dropout",)),
    Variant("d128", BF16, packed=True, features=("alibi", "dropout", "wide")),
    Variant("d256", BF16, features=("softcap", "sinks")),
    Variant("d192", FP16, packed=True, ranges=True, features=("table", "dropout_mask")),
    Variant("d64", BF16, nonpositive_scale=True, features=("softcap", "bias_fp32", "dropout")),
    Variant("d128", FP16, features=(*EVERYTHING, "alibi", "bias", "dropout")),
    Variant(
        "d256",
        BF16,
        True,
        features=(*EVERYTHING, "alibi_sqrt", "bias_fp32", "dropout_mask", "wide"),
    ),
    Variant("d64", FP32, features=(*EVERYTHING, "alibi_sqrt", "bias", "dropout")),
    Variant("wide", BF16, packed=True, features=("mapped", "bias", "sinks", "dropout")),
]

# A persistent kernel's 132 blocks each take from one long work item to dozens of short ones.
MANY_TILES = [Size(12, (16, 4), 300), Size(96, (8, 8), 130), Size(1, (6, 2), 2100)]
MANY_PACKED_TILES = [Size(40, (16, 4), 500), Size(300, (4, 2), 70), Size(3, (6, 6), 1900)]


def check(device, variant, seeds, sizes=(None,), **options):
    reports = []
    drawn = list(zip(seeds, itertools.cycle(sizes)))
    for seed, size in drawn:
        problem = (FeatureProblem if variant.features else Problem)(device, variant, seed, size)
        problem.options |= options
        try:
            faults = problem.faults()
        except Exception as error:
            error.args = (f"{error}\nin {problem}",)
            raise
        if faults:
            reports.append("\n    ".join([str(problem), *faults]))
    if reports:
        summary = f"{len(reports)} of {len(drawn)} problems of {variant} fail. The first:"
        pytest.fail("\n".join([summary, *reports[:3]]), pytrace=False)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_16_bit_problems(device, variant):
    check(device, variant, range(30 if device == "cuda" else 5))


@pytest.mark.parametrize("variant", FP32_VARIANTS, ids=str)
def test_fp32_problems(device, variant):
    check(device, variant, range(8))


@pytest.mark.parametrize("variant", WIDE_VARIANTS, ids=str)
def test_wide_heads(device, variant):
    check(device, variant, range(12 if device == "cuda" else 3))


@pytest.mark.parametrize("variant", FEATURE_VARIANTS, ids=str)
def test_problems_with_features(device, variant):
    check(device, variant, range(20 if device == "cuda" else 2))


def drawn_variant(seed):
    rng = random.Random(seed)
    features = [rng.choice(names) for names in FEATURES if rng.random() < 0.45] or ["mapped"]
    flags = [rng.random() < chance for chance in (0.4, 0.25, 0.15)]
    return Variant("d64", rng.choice([BF16, BF16, FP16, FP32]), *flags, tuple(features))


@pytest.mark.parametrize("first", range(0, 60, 15))
def test_any_mix_of_features_on_the_cpu(first):
    for seed in range(first, first + 15):
        check("cpu", drawn_variant(seed), [seed])


@pytest.mark.cuda
@pytest.mark.parametrize("variant", FEATURE_VARIANTS[:5], ids=str)
def test_features_with_far_more_tiles_than_multiprocessors(variant):
    check("cuda", variant, [300, 301], [Size(24, (8, 2), 300), Size(2, (6, 2), 1500)])
    torch.cuda.empty_cache()


@pytest.mark.cuda
@pytest.mark.parametrize("variant", VARIANTS[:16], ids=str)
def test_far_more_tiles_than_multiprocessors(variant):
    sizes = MANY_PACKED_TILES if variant.packed else MANY_TILES
    check("cuda", variant, [300, 303, 306, 301], sizes)
    torch.cuda.empty_cache()


@pytest.mark.cuda
@pytest.mark.hopper
@pytest.mark.parametrize("variant", VARIANTS[:16], ids=str)
def test_deterministic_gradients(variant):
    check("cuda", variant, range(200, 210), deterministic=True)
    sizes = MANY_PACKED_TILES if variant.packed else MANY_TILES
    check("cuda", variant, [310, 311, 312], sizes, deterministic=True)
    torch.cuda.empty_cache()


@pytest.mark.cuda
@pytest.mark.sanitizer
@pytest.mark.parametrize("variant", FEATURE_VARIANTS[8:10], ids=str)
def test_small_sample_with_features(variant):
    check("cuda", variant, range(100, 104))
    check("cuda", variant, [104, 105], deterministic=True)


@pytest.mark.sanitizer
@pytest.mark.parametrize("variant", SANITIZED, ids=str)
def test_small_sample(device, variant):
    check(device, variant, range(100, 104))
    check(device, variant, [104], deterministic=True)
