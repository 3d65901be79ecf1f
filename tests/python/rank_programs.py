"""What each rank runs for test_distributed.py. The reference is plain attention in fp64."""

import contextlib
import multiprocessing
import os
import re
import runpy
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import fulmen
import ranks
from fulmen import Dropout, masks
from fulmen.distributed import Sharding, _ring, attention
from fulmen.distributed._group import Group
from fulmen.distributed._options import Options
from fulmen.distributed._schedule import Piece, Round
from harness import assert_accurate, differentiate, randn, random_inputs
from reference import Terms, band

BATCH, HEADS = 2, 4


def masks_by_name(tokens):
    """Each with the visibility that it stands for."""
    i, j = torch.arange(tokens)[:, None], torch.arange(tokens)
    causal = band(tokens, tokens, right=0)
    lengths = [[tokens // 2, 7, tokens // 3], [tokens // 5, tokens - tokens // 5, 0]]
    number = torch.stack([(j >= torch.tensor(x).cumsum(0)[:, None]).sum(0) for x in lengths])
    documents = (number[:, :, None] == number[:, None]) & (number[:, None] < 3)
    h = torch.arange(HEADS)[:, None, None]
    ranges = torch.stack(torch.broadcast_tensors(i - 20 * h, i + 9 * h), -1)[None, :, :, 0]
    noise = randn(1, tokens, tokens, dtype=torch.float32, seed=9) > 1
    return {
        "none": (None, band(tokens, tokens)),
        "causal": (masks.causal(), causal),
        "window": (masks.window(21, 40), band(tokens, tokens, 21, 40)),
        "documents": (masks.causal() & masks.documents(lengths), causal & documents),
        "two ranges": (
            masks.causal() & (masks.window(30, 0) | masks.global_tokens(3)),
            causal & ((i - j <= 30) | (j < 3)),
        ),
        "ranges by head": (masks.key_ranges(ranges), ((i - 20 * h <= j) & (j < i + 9 * h))[None]),
        "predicate": (
            masks.causal() & masks.predicate(lambda b, h, i, j: (i + j + h) % 3 == 0),
            (causal & ((i + j + h) % 3 == 0))[None],
        ),
        "booleans": (noise, noise),
        "prefix": (masks.prefix(20), (j < 20).expand(1, tokens, tokens)),
        "nothing": (masks.prefix(0), torch.zeros_like(causal)),
    }


def groups_of(layout):
    if layout == "mesh":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ring", "heads"))
        return {"ring": mesh["ring"], "heads": mesh["heads"]}
    return {} if layout == "ring" else {"heads": dist.group.WORLD}


def sharded_results(sharding, q, k, v, dout, dlse, **options):
    """Of the whole sequence, on every rank."""
    shards = [sharding.shard(x) for x in (q, k, v, dout)]
    results = differentiate(
        attention, *shards, sharding.shard(dlse, 2), sharding=sharding, **options
    )
    for name, x in results.items():
        if name == "dsinks":
            dist.all_reduce(x)
        else:
            results[name] = sharding.gather(x, 2 if name == "lse" else 1)
    return results


def every_term(tokens, device):
    dropout = Dropout(0.3, seed=-5, offset=2**40)
    keep = torch.from_numpy(fulmen.dropout_pattern(dropout, (BATCH, HEADS, tokens, tokens)))
    slopes = torch.linspace(0.01, 0.1, BATCH * HEADS, device=device).view(BATCH, HEADS)
    sinks = torch.tensor([1.5, -2, -torch.inf, 4], device=device)
    terms = Terms(
        softcap=20, slopes=slopes, slopes_offset=3, sinks=sinks, dropout=0.3, keep=keep.to(device)
    )
    return {"terms": terms, "dropout": dropout}


def equal_one_device(layouts, cases, tokens, device="cpu", dtype=torch.float32):
    """A case is the name of a mask, followed by " with terms" for all the other options."""
    known, dim = masks_by_name(tokens), 16 if device == "cpu" else 64
    inputs = random_inputs(
        device, dtype, queries=tokens, batch=BATCH, heads=HEADS, kv_heads=2, dim=dim
    )
    dlse = randn(BATCH, HEADS, tokens, device=device, dtype=torch.float32, seed=5)
    terms, to_check = every_term(tokens, device), []
    for layout in layouts:
        groups = groups_of(layout)
        for case in cases:
            mask, visible = known[case.removesuffix(" with terms")]
            options = terms if case.endswith(" with terms") else {}
            sharding = Sharding(tokens, balance=mask, device=device, **groups)
            results = sharded_results(sharding, *inputs, dlse, mask=mask, **options)
            to_check.append((f"{layout}, {case}", results, visible, options.get("terms")))

    for name, results, visible, terms in to_check[dist.get_rank() :: dist.get_world_size()]:
        try:
            assert_accurate(results, *inputs, dlse, visible=visible.to(device), terms=terms)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None


def large_scores_keep_their_gradients():
    """Every score is 2^26, so an LSE in fp32 would lose the row's sum."""
    q, k, v, dout = random_inputs("cpu", torch.float32, queries=64, dim=16)
    q, k, dlse = q.fill_(2**11), k.fill_(2**11), torch.zeros(1, 1, 64)
    sharding, mask = Sharding(64, balance=masks.causal()), masks.causal()

    results = sharded_results(sharding, q, k, v, dout, dlse, mask=mask, scale=1.0)

    visible = band(64, 64, right=0)
    assert_accurate(results, q, k, v, dout, dlse, visible=visible, scale=1.0, exact_scores=True)


def uneven_shapes(layout, tokens, heads, kv_heads):
    inputs = random_inputs(
        "cpu", torch.float32, queries=tokens, heads=heads, kv_heads=kv_heads, dim=8
    )
    dlse, mask = randn(1, heads, tokens, dtype=torch.float32, seed=5), masks.causal()
    sharding = Sharding(tokens, balance=mask, **groups_of(layout))

    results = sharded_results(sharding, *inputs, dlse, mask=mask)

    assert_accurate(results, *inputs, dlse, visible=band(tokens, tokens, right=0))


def pytorchs_modes_change_no_bit():
    sharding, mask = Sharding(64, balance=masks.causal()), masks.causal()
    own = sharding.shard(randn(1, 64, 2, 8)).requires_grad_()

    def layer(x):
        return sharding.gather(attention(x, x, x, sharding, mask=mask, dropout=0.2))

    def both(function):
        torch.manual_seed(0)
        out = function(own)
        return out, *torch.autograd.grad(out.sum(), own)

    def under_autocast(x):
        with torch.autocast("cpu", torch.bfloat16):
            return layer(x.float())

    with torch.inference_mode():  # The plan that it leaves must serve autograd.
        layer(own)
    expected = both(layer)
    torch.testing.assert_close(
        both(lambda x: checkpoint(layer, x, use_reentrant=False)), expected, rtol=0, atol=0
    )
    assert torch.equal(both(under_autocast)[0], expected[0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        found = both(torch.compile(layer, backend="eager"))
    assert not [str(x.message) for x in caught if "Dynamo" in str(x.message)]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def large_predicates_become_blocks():
    tokens = 1100  # With the heads, a shard's scores are too many for booleans.
    mask = masks.window(300, 0) & masks.predicate(lambda b, h, i, j: (i - j + h) % 5 != 0)
    q, k, v, _ = random_inputs("cpu", torch.float32, queries=tokens, heads=16, dim=4)
    sharding = Sharding(tokens, balance=masks.causal())

    out = attention(*map(sharding.shard, (q, k, v)), sharding, mask=mask)

    distance = sharding.positions[:, None] - torch.arange(tokens)
    visible = (distance >= 0) & (distance <= 300)
    visible = visible & ((distance + torch.arange(16)[:, None, None]) % 5 != 0)
    q, k, v = (x[0].double().transpose(0, 1) for x in (sharding.shard(q), k, v))
    expected = (q @ k.mT / 2).where(visible, -torch.inf).softmax(-1).nan_to_num() @ v
    torch.testing.assert_close(out[0], expected.transpose(0, 1).float())


def drawn_dropout_is_the_first_ranks():
    q, k, v, _ = random_inputs("cpu", torch.float32, queries=64, heads=2, dim=16)
    sharding = Sharding(64, balance=masks.causal())
    own = [sharding.shard(x) for x in (q.requires_grad_(), k, v)]
    torch.manual_seed(0)
    expected = fulmen.attention(q, k, v, dropout=0.5)
    (gradient,) = torch.autograd.grad(expected.sum(), q)

    torch.manual_seed(dist.get_rank())
    own[0] = own[0].detach().requires_grad_()
    out = attention(*own, sharding, dropout=0.5)
    out.sum().backward()

    torch.testing.assert_close(out, sharding.shard(expected))
    torch.testing.assert_close(own[0].grad, sharding.shard(gradient))


def hidden_tokens_are_neither_sent_nor_computed():
    rank, size = dist.get_rank(), dist.get_world_size()
    sharding = Sharding(64 * size)
    q = torch.ones(1, 64, 1, 8, requires_grad=True)
    with (
        mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as transfers,
        mock.patch.object(_ring, "attention", wraps=_ring.attention) as kernels,
    ):
        attention(q, q, q, sharding, mask=masks.window(10, 0)).sum().backward()

    operations = [x for call in transfers.call_args_list for x in call.args[0]]
    sent = [(x.peer, len(x.tensor)) for x in operations if x.op is dist.isend]
    # One tile of keys in each pass, and its gradients.
    assert sent == [(rank + 1, 16)] * 2 * (rank < size - 1) + [(rank - 1, 16)] * (rank > 0)
    scores = [(call.args[0].shape[1], call.args[1].shape[1]) for call in kernels.call_args_list]
    assert scores == [(64, 64)] + [(16, 16)] * (rank > 0)


def transfers_start_before_the_kernels_beside_them():
    sharding, events = Sharding(16 * dist.get_world_size()), mock.Mock()
    q, start = torch.ones(1, 16, 1, 8, requires_grad=True), sharding._ring.start
    events.forward.side_effect = _ring.attention
    events.backward.side_effect = _ring.attention_backward

    def noted_start(*arguments):
        events.start()
        events.wait.side_effect = start(*arguments)
        return events.wait

    sharding._ring.start = noted_start
    with mock.patch.multiple(_ring, attention=events.forward, attention_backward=events.backward):
        attention(q, q, q, sharding).sum().backward()

    # One start for each round, even where keys come and gradients go.
    forward, backward = (
        ["start", kernel, "wait"] * dist.get_world_size() for kernel in ("forward", "backward")
    )
    assert [call[0] for call in events.mock_calls] == [*forward, *backward, "start", "wait"]


def gather_undoes_shard(layout):
    sharding = Sharding(203, balance=masks.causal(), **groups_of(layout))
    whole = torch.arange(3 * 203).view(3, 203)
    assert torch.equal(sharding.shard(whole)[0], sharding.positions)
    for x in whole, whole.short(), whole[0] % 3 == 0:
        assert torch.equal(sharding.gather(sharding.shard(x, -1), -1), x)

    shard = sharding.shard(whole).float().requires_grad_()
    sharding.gather(shard).backward(whole * (dist.get_rank() + 1.0))
    assert torch.equal(shard.grad, shard * sum(range(dist.get_world_size() + 1)))


@contextlib.contextmanager
def raises(kind, text):
    try:
        yield
    except kind as error:
        if not re.search(text, str(error)):
            raise AssertionError(f"{error!r} lacks {text!r}") from None
    else:
        raise AssertionError(f"nothing raised {text!r}")


def disagreements_are_named():
    """For two ranks. Each error leaves the group fit for the next call."""
    rank, sharding = dist.get_rank(), Sharding(64)
    x = torch.zeros(1, 32, 2, 8)
    for text, options in {
        r"softcap is None on rank 0, but 5\.0 on rank 1": {"softcap": 5.0},
        r"q is torch.float32 \[1, tokens, 2, 8\] on rank 0, but .*4, 8\] on rank 1": {
            "q": torch.zeros(1, 32, 4, 8)
        },
        r"mask is window.* on rank 0, but causal\(\) #\w+ on rank 1": {"mask": masks.causal()},
        r"the sharding is 64 tokens": {"sharding": Sharding(64, balance=masks.causal())},
        r"gradients is \[\] on rank 0, but \['v'\]": {"v": x.clone().requires_grad_()},
    }.items():
        with raises(ValueError, text):
            attention(**{"q": x, "k": x, "v": x, "sharding": sharding} | (options if rank else {}))
    for text, options in {
        "mask is documents": {"mask": masks.documents([30 + rank, 34 - rank])},
        "mask is predicate": {
            "mask": masks.predicate(lambda b, h, i, j: (i != 40) | (j != 20 + rank))
        },
        "sinks is #": {"sinks": torch.full((2,), float(rank))},
        "alibi is #": {"alibi": torch.full((2,), float(rank))},
        "dropout's seed is 0, 0 on rank 0": {"dropout": Dropout(0.1, seed=rank)},
    }.items():
        with raises(ValueError, text):
            attention(x, x, x, sharding, **options)
    with raises(
        ValueError, "rank 1 refused its .* holds 32" if rank == 0 else "holds 32 of the 64"
    ):
        attention(x[:, rank:], x, x, sharding)
    with raises(ValueError, "the function is gather on rank 0, but distributed.attention on"):
        attention(x, x, x, sharding) if rank else sharding.gather(x)


def bad_input_is_refused():
    world, x = dist.group.WORLD, torch.zeros(1, 32, 3, 8)
    with raises(ValueError, "3 heads, which 2 ranks cannot divide"):
        attention(x, x, x, Sharding(64, heads=world))
    with raises(ValueError, "two axes of one mesh"):
        Sharding(128, ring=world, heads=world).gather(x)
    with raises(NotImplementedError, "not keep or keep_bits"):
        attention(x, x, x, Sharding(64), dropout=Dropout(0.1, keep=torch.tensor(True)))
    with raises(ValueError, "not a multiple of"):
        attention(x, x[:, :, :2], x[:, :, :2], Sharding(64))
    with raises(ValueError, "documents add up to 65"):
        Sharding(64, balance=masks.documents([65]))
    with raises(ValueError, "2 x 1 ranks take from 17"):
        Sharding(16)
    with raises(TypeError, "ring must be a process group"):
        Sharding(64, ring=2)
    with raises(ValueError, "the sequence has 64 tokens"):
        Sharding(64).shard(x)


def on_two_ranks():
    cases = [*masks_by_name(16), "causal with terms", "predicate with terms", "nothing with terms"]
    equal_one_device(["ring", "heads"], cases, 101)
    large_scores_keep_their_gradients()
    uneven_shapes("heads", 40, heads=12, kv_heads=3)  # A KV head serves both ranks.
    pytorchs_modes_change_no_bit()
    large_predicates_become_blocks()
    drawn_dropout_is_the_first_ranks()
    disagreements_are_named()
    bad_input_is_refused()


def on_four_ranks():
    cases = [*masks_by_name(16), "documents with terms", "window with terms"]
    equal_one_device(["ring", "mesh"], cases, 203)
    cases = ["causal", "documents with terms"]
    equal_one_device(["ring", "heads", "mesh"], cases, 128, dtype=torch.bfloat16)
    uneven_shapes("mesh", 33, heads=2, kv_heads=1)  # The last rank holds no token.
    hidden_tokens_are_neither_sent_nor_computed()
    transfers_start_before_the_kernels_beside_them()
    gather_undoes_shard("ring")
    gather_undoes_shard("mesh")


def with_a_death(when):
    """Rank 1 dies in a forward round, or between the passes."""
    sharding, q = Sharding(64), torch.ones(1, 16, 1, 8, requires_grad=True)
    if dist.get_rank() == 1 and when == "forward":
        _ring.attention = lambda *_, **__: os._exit(7)
    out = attention(q, q, q, sharding)
    if dist.get_rank() == 1:
        os._exit(7)
    out.sum().backward()


def on_nccl():
    equal_one_device(["ring", "heads"], ["causal"], 515, "cuda", torch.bfloat16)
    group, sent = Group("ring", dist.group.WORLD), torch.arange(6.0, device="cuda").view(3, 2)
    inbox = group.inbox(sent, 3)
    group.start(sent, [(0, sent[:1]), (0, sent[1:])], [(0, inbox[:1]), (0, inbox[1:])])()
    assert torch.equal(inbox, sent)

    # A ring in which the rank sends itself a third of its keys in each round, and their gradients.
    inputs = random_inputs("cuda", torch.bfloat16, queries=384, heads=HEADS, kv_heads=2)
    whole, third = slice(0, 384), slice(0, 128)
    rounds = [Round(384, [], [], [])] + [
        Round(128, [(0, slice(n, n + 128))], [(0, third)], [Piece(whole, third, 0, n, None)])
        for n in (0, 128, 256)
    ]

    def in_a_ring(q, k, v, return_lse):
        return _ring.RingAttention.apply(_ring.Ring(group, rounds, Options()), q, k, v, None)

    assert_accurate(differentiate(in_a_ring, *inputs), *inputs)


def finetune(example, folder, device):
    """The folder holds the model, and gets what each rank prints."""
    run = runpy.run_path(str(example))["run"]
    with open(folder / f"out{dist.get_rank()}.txt", "w") as out, contextlib.redirect_stdout(out):
        run(str(folder), 200, 3, torch.device(device))


def lead_finetuning(example, folder, device):
    """Not a rank. It imports transformers once for the ranks, unless they need CUDA."""
    context = ranks.FRESH
    if device == "cpu":
        from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: F401

        context = multiprocessing.get_context("fork")
    ranks.run(2, folder, finetune, example, folder, device, context=context)
