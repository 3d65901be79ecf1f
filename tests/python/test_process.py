"""Imports, threads, forks and memory."""

import json
from concurrent.futures import ThreadPoolExecutor

import torch

import fulmen
from fulmen import masks
from harness import assert_accurate, differentiate, random_inputs, run_python
from reference import band


def test_numpy_alone_is_enough_and_no_gpu_library_is_loaded():
    version = run_python("""
        import sys, numpy as np, fulmen

        x = np.ones((1, 8, 1, 4), np.float32)
        mask = fulmen.masks.causal() & fulmen.masks.documents([3, 5])
        assert np.allclose(fulmen.attention(x, x, x, mask=mask), 1)
        assert fulmen.explain(x, x, x, mask=mask).backend == "cpu"
        assert not {"torch", "ml_dtypes", "transformers"} & set(sys.modules)
        loaded = open("/proc/self/maps").read()
        assert "libcuda" not in loaded and "libnvrtc" not in loaded
        print(fulmen.__version__)
    """)

    assert f"version: {version}" in fulmen._core.system_report()


def test_a_missing_openmp_library_is_explained():
    printed = run_python("""
        import sys

        class Loader:
            def find_spec(name, *_):
                if name == "fulmen._core":
                    raise ImportError("libgomp.so.1: cannot open shared object file")

        sys.meta_path.insert(0, Loader)
        try:
            import fulmen
        except ImportError as error:
            print(error)
    """)

    assert "apt install libgomp1" in printed


def test_the_command_tells_its_version():
    printed = run_python("from fulmen._cli import main; main(['--version'])")

    assert printed == f"fulmen {fulmen.__version__}\n"


def test_importing_the_package_is_enough_to_reach_its_front_ends():
    run_python("""
        import fulmen

        assert callable(fulmen.compat.sdpa.scaled_dot_product_attention)
        assert callable(fulmen.integrations.transformers.register)
    """)


def test_the_first_call_of_a_process_may_be_compiled():
    run_python("""
        import torch, fulmen

        @torch.compile(fullgraph=True, backend="eager")
        def attend(x):
            return fulmen.attention(x, x, x, mask=fulmen.masks.documents([3, 5]))

        x = torch.ones(1, 8, 1, 4)
        assert torch.allclose(attend(x), x)
        with torch.compiler.set_stance("fail_on_recompile"):
            attend(x)
    """)


def test_threads_follow_pytorch_and_a_forked_child_repeats_a_threaded_call():
    run_python("""
        import os, signal, numpy as np, torch, fulmen

        def threads_after_a_call(allowed):
            torch.set_num_threads(allowed)
            before = len(os.listdir("/proc/self/task"))
            out = fulmen.attention(x, x, x)
            return out, len(os.listdir("/proc/self/task")) - before

        x = torch.from_numpy(np.random.default_rng(0).standard_normal((1, 256, 8, 64), "float32"))
        assert threads_after_a_call(1)[1] == 0
        expected, started = threads_after_a_call(3)
        assert started == 2, started
        if os.fork() == 0:
            signal.alarm(60)
            same = np.array_equal(fulmen.attention(x, x, x).numpy(), expected.numpy())
            os._exit(0 if same else 1)
        assert os.wait()[1] == 0
    """)


def test_threads_may_run_plans_while_others_push_them_out_of_the_cache():
    inputs = random_inputs("cpu", torch.float32, queries=200, heads=2)
    q, k, v, _ = random_inputs("cpu", torch.float32, queries=1, keys=600, dim=4)
    expected = [fulmen.attention(q, k[:, :n], v[:, :n]) for n in range(600)]

    def train():
        return [differentiate(fulmen.attention, *inputs, mask=masks.causal()) for _ in range(5)]

    def decode():
        return [fulmen.attention(q, k[:, :n], v[:, :n]) for n in range(600)]

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(work) for work in (train, decode, train, decode)]

    for future in futures[0::2]:
        assert_accurate(future.result()[-1], *inputs, visible=band(200, 200, right=0))
    for future in futures[1::2]:
        assert torch.equal(torch.cat(future.result()), torch.cat(expected))


def test_extra_memory_on_the_cpu_is_linear_in_the_length(record_property):
    printed = run_python("""
        import ctypes, json, torch, fulmen
        from fulmen import masks

        # Every large block gets pages of its own, which go back to the system when it is freed.
        M_MMAP_THRESHOLD = -3
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**16)
        torch.set_num_threads(2)

        def memory(field):
            line = next(line for line in open("/proc/self/status") if line.startswith(field))
            return 1024 * int(line.split()[1])

        def extra_bytes(tokens):
            q, k, v = (torch.randn(1, tokens, 1, 64).bfloat16().requires_grad_() for _ in range(3))
            mask = masks.window(127, 0) & masks.documents([tokens // 4] * 4)
            before = memory("VmRSS")
            out = fulmen.attention(q, k, v, mask=mask)
            gradients = torch.autograd.grad(out, (q, k, v), v.detach())
            return memory("VmHWM") - before - out.nbytes - sum(x.nbytes for x in gradients)

        print(json.dumps([extra_bytes(tokens) for tokens in (1600, 16_000, 160_000)]))
    """)
    _, short, long = json.loads(printed)

    record_property("extra_bytes", {16_000: short, 160_000: long})
    # Resident memory is counted in pages, which may be huge ones.
    assert 0 < long <= 11 * max(short, 2**22), f"{short} bytes at 16k tokens, {long} at 160k"
