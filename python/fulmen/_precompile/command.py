"""The options of `fulmen precompile`, and the run that they ask for.

PyTorch is imported only once a run starts, so that the rest of the command works without it.
"""

import argparse
import importlib.util
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

from fulmen import _kernel_cache

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_CACHE_DTYPES = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}


def _capability(text: str) -> int:
    found = re.fullmatch(r"(?:sm_?)?([1-9]\d?)\.?(\d)a?", text)
    if found is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a compute capability, such as 90 or 9.0")
    return int(found[1] + found[2])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Compiles the GPU kernels that a Hugging Face model needs into the kernel cache. It needs "
        "the NVRTC that the server will use, but no GPU, driver or weights."
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("model", help="a model's id on the Hub, its folder, or its config.json")
    add("--arch", type=_capability, help="as 80, 9.0 or sm_90 (default: this machine's GPU)")
    add("--dtype", choices=_DTYPES, help="default: the config's if it has 16 bits, or else bf16")
    add("--cache-dtype", choices=_CACHE_DTYPES, help="also for a KV cache of this 8-bit type")
    add("--training", action="store_true", help="also for the backward pass")
    add("--jobs", type=int, help="how many kernels to compile at once (default: one per core)")


def run(options: argparse.Namespace) -> int:
    try:
        _precompile(options)
    except (OSError, RuntimeError, ValueError) as error:
        print(f"fulmen precompile: {error}", file=sys.stderr)
        return 1
    return 0


def _precompile(options: argparse.Namespace) -> None:
    if missing := [x for x in ("torch", "transformers") if importlib.util.find_spec(x) is None]:
        raise RuntimeError(f"needs {' and '.join(missing)}: pip install {' '.join(missing)}")
    jobs = len(os.sched_getaffinity(0)) if options.jobs is None else options.jobs
    if jobs < 1:
        raise ValueError(f"--jobs must be at least 1, not {jobs}")
    if options.model.startswith(("/", ".")) and not os.path.exists(options.model):
        raise FileNotFoundError(f"there is no file or folder {options.model}")
    capability = _own_capability() if options.arch is None else options.arch

    from fulmen._precompile import model, problems

    kinds = model.read(options.model, _DTYPES.get(options.dtype))
    stored = _CACHE_DTYPES.get(options.cache_dtype)
    wanted = [x for kind in kinds for x in problems.of(kind, stored, options.training)]
    # Threads that need one kernel wait for each other, so different kernels go first.
    distinct = {problem.kernel(capability): problem for problem in wanted}
    before = {entry.name for entry in _kernel_cache.entries()}
    for kind in kinds:
        print(f"{kind}, on sm_{capability}", flush=True)
    pool = ThreadPoolExecutor(jobs)
    try:
        compiled = pool.map(lambda x: x.compile(capability), [*distinct.values(), *wanted])
        for kernel, _ in zip(distinct, compiled, strict=False):
            print(f"  {kernel}", flush=True)
        list(compiled)
    finally:
        pool.shutdown(cancel_futures=True)
    added = [entry for entry in _kernel_cache.entries() if entry.name not in before]
    print(f"Added {_kernel_cache.summary(added)} to {_kernel_cache.folder()}")


def _own_capability() -> int:
    import torch

    if not torch.cuda.is_available():
        raise ValueError("this machine has no GPU, so name the server's with --arch, as --arch 90")
    major, minor = torch.cuda.get_device_capability()
    return 10 * major + minor
