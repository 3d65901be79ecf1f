"""Streams, graphs, threads, and values that only the device can read."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fulmen
from fulmen import Sequences, masks
from harness import (
    CYCLES_IN_50_MS,
    assert_accurate,
    capture,
    differentiate,
    int32,
    packed_blocks,
    randn,
    random_inputs,
    run,
    run_python,
)
from reference import band, within

pytestmark = pytest.mark.cuda


def refill(inputs, seed):
    for n, x in enumerate(inputs):
        x.copy_(randn(*x.shape, device="cuda", seed=10 * seed + n))


@pytest.mark.parametrize("dim", [64, 46], ids=["direct", "repacked"])
def test_every_kernel_runs_on_the_current_stream(dim):
    inputs = random_inputs("cuda", queries=200, heads=2, dim=dim)
    late = [torch.zeros_like(x) for x in inputs]
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())

    with torch.cuda.stream(stream):
        differentiate(fulmen.attention, *late)
        torch.cuda._sleep(CYCLES_IN_50_MS)
        for x, value in zip(late, inputs, strict=True):
            x.copy_(value)
        results = differentiate(fulmen.attention, *late)
    stream.synchronize()

    assert_accurate(results, *inputs)


def test_a_warmed_call_does_not_wait_for_the_device():
    inputs = random_inputs("cuda", queries=200, heads=2)
    calls = [
        {"mask": masks.causal() & masks.documents([50, 150])},
        {"sequences": Sequences([0, 50, 200])},
    ]
    for options in calls * 2:
        differentiate(fulmen.attention, *inputs, **options)
    torch.cuda.synchronize()

    torch.cuda._sleep(20 * CYCLES_IN_50_MS)
    slept = torch.cuda.Event()
    slept.record()
    for options in calls:
        differentiate(fulmen.attention, *inputs, **options)

    assert not slept.query()


@pytest.mark.parametrize("dim", [64, 46], ids=["direct", "repacked"])
def test_a_graph_replays_both_passes_on_new_data(dim):
    inputs = random_inputs("cuda", batch=8, queries=400, heads=8, kv_heads=2, dim=dim)
    graph, results = capture(lambda: differentiate(fulmen.attention, *inputs, mask=masks.causal()))

    for seed in range(1, 4):
        refill(inputs, seed)
        graph.replay()
        assert_accurate(results, *inputs, visible=band(400, 400, right=0))


def test_a_graph_follows_changed_offsets():
    inputs = random_inputs("cuda", queries=900, heads=4)
    offsets, status = int32([0, 300, 600, 900], "cuda"), int32([0], "cuda")
    options = {"mask": masks.causal(), "sequences": Sequences(offsets, status=status)}
    graph, results = capture(lambda: differentiate(fulmen.attention, *inputs, **options))

    for new in [0, 1, 2, 900], [0, 890, 890, 895], [7, 7, 7, 7], [0, 129, 500, 900]:
        offsets.copy_(int32(new, "cuda"))
        graph.replay()
        assert_accurate(results, *inputs, visible=packed_blocks(new, right=0))
    assert status.item() == 0

    offsets[3] = 901
    graph.replay()
    assert status.item() == Sequences.BAD_QUERIES | Sequences.BAD_KEYS


def test_a_graph_follows_the_lengths_of_a_mask_made_inside_it():
    inputs = random_inputs("cuda", batch=2, queries=200)
    lengths = int32([200, 200], "cuda")
    outside = masks.padding([150, 190], side="left")
    graph, results = capture(
        lambda: differentiate(fulmen.attention, *inputs, mask=masks.padding(lengths) & outside)
    )

    lengths.copy_(int32([131, 5], "cuda"))
    graph.replay()

    ranges = torch.tensor([[[50, 131]], [[10, 5]]])
    assert_accurate(results, *inputs, visible=within(ranges, 200).expand(2, 200, 200))


def test_a_graph_keeps_its_ranges_when_the_mask_meets_other_shapes():
    inputs = random_inputs("cuda", queries=200)
    mask = masks.padding([70], side="left")
    graph, results = capture(lambda: differentiate(fulmen.attention, *inputs, mask=mask))

    for keys in range(100, 130):
        fulmen.attention(*(x[:, :keys] for x in inputs[:3]), mask=mask)
    graph.replay()

    visible = within(torch.tensor([[[130, 200]]]), 200).expand(1, 200, 200)
    assert_accurate(results, *inputs, visible=visible)


def test_two_graphs_may_replay_at_once():
    problems = [random_inputs("cuda", batch=6, queries=n, heads=8) for n in (300, 390)]
    graphs = [capture(lambda x=x: differentiate(fulmen.attention, *x)) for x in problems]
    streams = [torch.cuda.Stream() for _ in graphs]
    torch.cuda.synchronize()

    for _ in range(20):
        for (graph, _), stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()

    for (_, results), inputs in zip(graphs, problems, strict=True):
        assert_accurate(results, *inputs)


@pytest.mark.sanitizer
@pytest.mark.parametrize("side", ["q", "k"])
@pytest.mark.parametrize(
    ("bad", "clamped"),
    [
        (([0, 50, 2**31 - 1], [50, 150]), ([0, 50, 200], [50, 150])),
        (([-(2**31), 50, 200], [50, 150]), ([0, 50, 200], [50, 150])),
        (([0, 50, 200], [51, 2**31 - 1]), ([0, 50, 200], [50, 150])),
        (([0, 50, 200], [-1, 150]), ([0, 50, 200], [0, 150])),
        (([0, 150, 60], [150, 0]), ([0, 150, 150], [150, 0])),
    ],
    ids=["past_the_end", "negative", "too_long", "negative_length", "decreasing"],
)
def test_bad_offsets_are_clamped_and_reported(side, bad, clamped):
    inputs = random_inputs("cuda", queries=200, heads=2)
    good = {"q_offsets": [0, 80, 200], "k_offsets": [0, 80, 200]}
    names = f"{side}_offsets", f"{side}_lengths"
    given = {
        name: int32(x, "cuda") for name, x in (good | dict(zip(names, bad, strict=True))).items()
    }
    status = int32([64], "cuda")

    results = run(*inputs, sequences=Sequences(**given, status=status))

    assert status.item() == 64 | (Sequences.BAD_QUERIES if side == "q" else Sequences.BAD_KEYS)
    # Where offsets decrease, the sequences may overlap, and the results there are not defined.
    if bad[0] == sorted(bad[0]):
        blocks = packed_blocks(**good | dict(zip(names, clamped, strict=True)))
        assert_accurate(results, *inputs, visible=blocks)


@pytest.mark.sanitizer
@pytest.mark.parametrize("deterministic", [False, True])
def test_offsets_that_claim_every_token_many_times_stay_inside_the_buffers(deterministic):
    inputs = random_inputs("cuda", queries=700, heads=2)
    status = int32([0], "cuda")

    sequences = Sequences(int32([0, 700] * 20, "cuda"), status=status)
    run(*inputs, sequences=sequences, deterministic=deterministic)

    assert status.item() == Sequences.BAD_QUERIES | Sequences.BAD_KEYS
    assert_accurate(run(*inputs, sequences=Sequences([0, 700])), *inputs)


def test_the_status_word_is_set_under_torch_compile():
    q, k, v, _ = random_inputs("cuda", queries=200)
    status = int32([64], "cuda")

    @torch.compile(fullgraph=True, backend="aot_eager")
    def attend(offsets):
        return fulmen.attention(q, k, v, sequences=Sequences(offsets, status=status))

    attend(int32([0, 50, 200], "cuda"))
    assert status.item() == 64
    attend(int32([0, 50, 201], "cuda"))
    assert status.item() == 64 | Sequences.BAD_QUERIES | Sequences.BAD_KEYS


def test_many_threads_each_on_its_own_stream():
    problems = [random_inputs("cuda", batch=4, queries=250 + 17 * n, heads=8) for n in range(8)]
    mask = masks.causal() & masks.padding([200, 250, 1, 130])
    start = threading.Barrier(len(problems))
    torch.cuda.synchronize()

    def work(inputs):
        with torch.cuda.stream(torch.cuda.Stream()):
            start.wait(timeout=60)
            return [differentiate(fulmen.attention, *inputs, mask=mask) for _ in range(10)]

    with ThreadPoolExecutor(len(problems)) as pool:
        outcomes = list(pool.map(work, problems))
    torch.cuda.synchronize()

    real = torch.tensor([[[0, 200]], [[0, 250]], [[0, 1]], [[0, 130]]])
    for inputs, repeats in zip(problems, outcomes, strict=True):
        tokens = inputs[0].shape[1]
        assert_accurate(
            repeats[-1], *inputs, visible=band(tokens, tokens, right=0) & within(real, tokens)
        )
        assert all(torch.equal(results["out"], repeats[0]["out"]) for results in repeats)


def test_a_thread_that_has_never_used_the_gpu():
    q, k, v, _ = random_inputs("cuda", queries=100)
    expected = fulmen.attention(q, k, v)

    with ThreadPoolExecutor(1) as pool:
        out = pool.submit(fulmen.attention, q, k, v).result()

    assert torch.equal(out, expected)


def test_a_child_forked_after_a_cpu_call_can_use_the_gpu():
    run_python("""
        import os, torch, fulmen

        x = torch.ones(1, 8, 1, 64, dtype=torch.bfloat16)
        fulmen.attention(x, x, x, mask=fulmen.masks.documents([3, 5]))
        assert not torch.cuda.is_initialized()
        if os.fork() == 0:
            y = x.cuda()
            os._exit(0 if torch.equal(fulmen.attention(y, y, y).cpu(), x) else 1)
        assert os.wait()[1] == 0
    """)


def test_the_choice_of_kernels_is_read_again_for_a_problem_already_planned(monkeypatch):
    q, k, v, _ = random_inputs("cuda", queries=8)
    fulmen.attention(q, k, v)

    monkeypatch.setenv("FULMEN_GPU_KERNELS", "portable")
    assert fulmen.explain(q, k, v).backend == "portable"
    monkeypatch.setenv("FULMEN_GPU_KERNELS", "fastest")
    with pytest.raises(ValueError, match='FULMEN_GPU_KERNELS is "fastest"'):
        fulmen.attention(q, k, v)


def test_tensors_on_another_device_are_refused_by_name():
    q, k, v, _ = random_inputs("cuda", queries=8)

    with pytest.raises(ValueError, match="v is on cpu, but q is on cuda:0"):
        fulmen.attention(q, k, v.cpu())
    with pytest.raises(ValueError, match="q_offsets is on cpu, but q is on cuda:0"):
        fulmen.attention(q, k, v, sequences=Sequences(int32([0, 8], "cpu")))


@pytest.mark.parametrize("warn_only", [False, True])
def test_the_backward_pass_follows_use_deterministic_algorithms(warn_only):
    inputs = random_inputs("cuda", queries=1500, heads=4)
    expected = differentiate(fulmen.attention, *inputs, deterministic=True)

    try:
        torch.use_deterministic_algorithms(True, warn_only=warn_only)
        results = differentiate(fulmen.attention, *inputs)
    finally:
        torch.use_deterministic_algorithms(False)

    assert torch.equal(results["dq"], expected["dq"])
    assert_accurate(results, *inputs)


def test_extra_memory_is_linear_in_the_length(record_property):
    def extra_bytes(tokens):
        q, k, v, dout = random_inputs("cuda", queries=tokens, heads=2, dim=128)
        mask = masks.causal() & masks.documents([tokens // 4, tokens - tokens // 4])
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        results = differentiate(fulmen.attention, q, k, v, dout, mask=mask)
        peak = torch.cuda.max_memory_allocated()

        # The last queries see only the second document, which makes a small problem of them.
        last, second = slice(-64, None), slice(tokens // 4, None)
        part = {name: results[name][:, last] for name in ("out", "dq")}
        visible = band(64, tokens - tokens // 4, right=0)
        assert_accurate(
            part, q[:, last], k[:, second], v[:, second], dout[:, last], visible=visible
        )
        return peak - before - sum(x.nbytes for x in results.values())

    short, long = extra_bytes(16_000), extra_bytes(160_000)

    record_property("extra_bytes", {16_000: short, 160_000: long})
    assert 0 < long <= 11 * short, f"{short} bytes at 16k tokens, {long} at 160k"
    torch.cuda.empty_cache()
