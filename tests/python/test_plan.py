"""Steps that are planned, compiled or captured once, and then run on changing values."""

import math

import pytest
import torch

import fulmen
from fulmen import masks
from harness import assert_accurate, capture, encode, int32, random_inputs
from reference import band
from serving_problems import Step, same_bytes


@pytest.mark.parametrize("seed", range(100, 130))
def test_every_run_of_a_plan_is_right(seed):
    step = Step(seed)
    plan = fulmen.plan(**step.arguments()[2])

    for _ in range(3):
        operands, layer, _ = step.arguments()
        results = plan.run(*operands, return_lse=True, **layer)

    step.check(*results)


class Engine:
    """Two sequences that grow by a token a step, into pages that they are given as they go."""

    STEPS = 7
    OLD = (3, 14)

    def __init__(self, device, dtype=torch.int32):
        shape = {"queries": 21, "batch": 2, "heads": 4, "kv_heads": 2}
        self.tokens = random_inputs(device, **shape)[:3]
        self.pools = [x.new_full((12, 4, 2, 64), math.nan) for x in self.tokens[1:]]
        self.order = int32([[7, 2, 9, 0, 11, 4], [5, 10, 1, 8, 3, 6]], device)
        for pool, tokens in zip(self.pools, self.tokens[1:], strict=True):
            for n, old in enumerate(self.OLD):
                slots = torch.arange(old, device=device)
                pool[self.order[n, slots // 4], slots % 4] = tokens[n, :old]
        self.lengths = torch.zeros(2, dtype=dtype, device=device)
        self.table = torch.zeros_like(self.order)
        self.status = int32([0], device)
        self.cache = fulmen.Cache(self.lengths, self.table, status=self.status)
        self.inputs = [torch.empty_like(x[:, :1]) for x in self.tokens]
        self.load(0)

    def load(self, step):
        self.lengths.copy_(torch.tensor(self.OLD) + step)
        columns = torch.arange(6, device=self.table.device)
        self.table.copy_(self.order.where(4 * columns <= self.lengths[:, None], -1))
        for buffer, tokens in zip(self.inputs, self.tokens, strict=True):
            buffer[:, 0] = tokens[[0, 1], self.lengths.long()]

    def call(self, function, **options):
        q, new_k, new_v = self.inputs
        return function(q, *self.pools, new_k=new_k, new_v=new_v, **options)

    def check(self, step, chunk=21):
        outs = []
        for n in range(self.STEPS):
            self.load(n)
            outs.append(step().clone())
        fulmen.check_status(self.status)
        for n, old in enumerate(self.OLD):
            q, k, v = (x[[n], : old + self.STEPS] for x in self.tokens)
            chunks = torch.arange(old + self.STEPS) // chunk
            visible = band(self.STEPS, len(chunks), right=0) & (chunks == chunks[old:, None])
            out = torch.cat(outs, 1)[[n]]
            assert_accurate({"out": out}, q[:, old:], k, v, 0 * out, visible=visible)


def test_a_settled_plan_translates_nothing_and_follows_its_tensors(device, monkeypatch):
    engine = Engine(device)
    plan = fulmen.plan(cache=engine.cache, mask=masks.causal())
    out = torch.empty_like(engine.inputs[0])
    for _ in range(2):
        engine.call(plan.run, out=out)
    monkeypatch.delattr("fulmen._plan.translate")

    assert engine.call(plan.run, out=out) is out
    engine.check(lambda: engine.call(plan.run, out=out))


@pytest.mark.parametrize(("dtype", "chunk"), [(torch.int64, 21), (torch.int32, 8)])
def test_a_plan_keeps_nothing_that_follows_from_the_lengths(dtype, chunk):
    engine = Engine("cpu", dtype)
    plan = fulmen.plan(cache=engine.cache, mask=masks.chunk(8) if chunk == 8 else None)

    engine.check(lambda: engine.call(plan.run), chunk)


def test_a_plan_follows_tensors_made_in_inference_mode():
    with torch.inference_mode():
        engine = Engine("cpu")
        plan = fulmen.plan(cache=engine.cache)
        outs = []
        for n in range(engine.STEPS):
            engine.load(n)
            outs.append((engine.call(plan.run), engine.call(fulmen.attention, cache=engine.cache)))

    assert all(torch.equal(*pair) for pair in outs)


@pytest.mark.parametrize("name", ["float8_e5m2", "hifloat8"])
def test_a_plan_appends_eight_bit_codes_as_they_are(name):
    codes = [encode(x, name)[0] for x in random_inputs("cpu", queries=5)[:3]]
    pools = [torch.zeros_like(x) for x in codes[1:]]

    def typed(x):
        return fulmen.Quantized(x, format=name) if name == "hifloat8" else x.view(torch.float8_e5m2)

    q, k, v = map(typed, codes)
    plan = fulmen.plan(cache=fulmen.Cache([0]))

    for _ in range(3):
        out = plan.run(q, *map(typed, pools), new_k=k, new_v=v)

    assert all(map(torch.equal, pools, codes[1:]))
    torch.testing.assert_close(out, fulmen.attention(q, k, v))


def test_a_plan_without_a_cache_fills_strided_buffers():
    q, k, v, _ = (x[0] for x in random_inputs("cpu", queries=9, heads=2))
    options = {"sequences": fulmen.Sequences([0, 4, 9]), "mask": masks.causal()}
    expected = fulmen.attention(q, k, v, return_lse=True, out_dtype=torch.float32, **options)
    plan = fulmen.plan(**options)

    for _ in range(3):
        out, lse = torch.zeros(2, 9, 64).transpose(0, 1), torch.zeros(9, 2).T
        returned = plan.run(q, k, v, out=out, lse=lse)

        assert returned[0] is out
        assert returned[1] is lse
        assert all(map(torch.equal, returned, expected))


def test_a_settled_plan_still_refuses_bad_arguments():
    engine = Engine("cpu")
    plan, (q, new_k, _), (k, v) = fulmen.plan(cache=engine.cache), engine.inputs, engine.pools
    for _ in range(3):
        plan.run(q, k, v)
    before = k.clone()

    with pytest.raises(ValueError, match=r"out is \[2, 1, 4, 8\], but must be \[2, 1, 4, 64\]"):
        engine.call(plan.run, out=q[..., :8].clone())
    with pytest.raises(NotImplementedError, match="q requires a gradient"):
        plan.run(q.clone().requires_grad_(), k, v)
    with pytest.raises(ValueError, match="new_v"):
        plan.run(q, k, v, new_k=new_k)
    with pytest.raises(TypeError, match=r"no option 'sinks'. It is an argument of run"):
        fulmen.plan(sinks=q)
    assert same_bytes(k, before)


def test_a_plan_that_settled_without_gradients_does_not_drop_that_of_its_bias():
    q, k, v, _ = random_inputs("cpu", queries=3)
    plan = fulmen.plan(bias=torch.zeros(1, 1, 3, 3, requires_grad=True))
    with torch.no_grad():
        for _ in range(3):
            plan.run(q, k, v)

    with pytest.raises(NotImplementedError, match="bias requires a gradient"):
        plan.run(q, k, v)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("planned", [False, True], ids=["call", "plan"])
def test_a_compiled_step_appends_in_place(planned, device):
    engine = Engine(device)
    plan = fulmen.plan(cache=engine.cache)

    def step(q, k, v, **new):
        if planned:
            return plan.run(q, k, v, out=torch.empty_like(q), **new)
        return fulmen.attention(q, k, v, cache=fulmen.Cache(engine.lengths, engine.table), **new)

    # Inductor takes the CPU long, as it builds C++.
    backend = "aot_eager" if device == "cpu" else "inductor"
    compiled = torch.compile(step, fullgraph=True, backend=backend)
    engine.call(compiled)

    with torch.compiler.set_stance("fail_on_recompile"):
        engine.check(lambda: engine.call(compiled))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    "kind",
    [
        {"latent": "whole", "mask": "chunk", "packed": True},
        {"latent": "parts", "mask": "recent", "packed": False, "codes": torch.float8_e4m3fn},
    ],
    ids=["whole", "parts"],
)
def test_a_compiled_step_appends_to_a_latent_cache(kind):
    common = {"codes": None, "appends": True, "rotates": True, "on_host": False, "count": 3}
    step = Step(5, **common | kind)
    operands, layer, shared = step.arguments()
    compiled = torch.compile(fulmen.attention, fullgraph=True, backend="aot_eager")

    step.check(*compiled(*operands, return_lse=True, **layer, **shared))


@pytest.mark.cuda
@pytest.mark.parametrize("way", ["call", "plan", "chunked plan"])
def test_a_captured_step_follows_lengths_and_pages_cuda(way):
    engine, chunk = Engine("cuda"), 8 if way == "chunked plan" else 21
    options = {"cache": engine.cache, "mask": masks.chunk(8) if chunk == 8 else None}
    run, given = (fulmen.attention, options) if way == "call" else (fulmen.plan(**options).run, {})
    # Two layers, so that warming up settles the plan.
    graph, (_, out) = capture(lambda: [engine.call(run, **given) for _ in range(2)])

    def replay():
        graph.replay()
        return out

    engine.check(replay, chunk)
