"""Runs a function on every rank of a group of real processes, which meet through a file."""

import datetime
import multiprocessing
import os
import sys
import time
import traceback

import torch
import torch.distributed as dist

SECONDS = 200

# The server imports these once, and has started no threads when it forks.
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(
    ["fulmen.distributed", "fulmen._torch", "torch._dynamo", "torch.distributed.tensor"]
)
# For a GPU: an import that only asks about CUDA would leave it unusable after a fork.
FRESH = multiprocessing.get_context("spawn")


def _rank(function, arguments, rank, size, folder, backend):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    try:
        timeout = datetime.timedelta(seconds=2 * SECONDS)
        store = f"file://{folder}/store"
        dist.init_process_group(backend, store, timeout, world_size=size, rank=rank)
        function(*arguments)
        dist.barrier()
    except BaseException:
        (folder / f"rank{rank}.txt").write_text(traceback.format_exc())
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)


def outcomes(size, folder, function, *arguments, backend="gloo", context=SERVER):
    """Each rank's exit code, which is None if it hangs, and what it raised."""
    processes = [
        context.Process(target=_rank, args=(function, arguments, rank, size, folder, backend))
        for rank in range(size)
    ]
    for process in processes:
        process.start()
    deadline = time.monotonic() + SECONDS
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    reports = [folder / f"rank{rank}.txt" for rank in range(size)]
    return codes, [report.read_text() if report.exists() else "" for report in reports]


def run(size, folder, function, *arguments, **options):
    codes, errors = outcomes(size, folder, function, *arguments, **options)
    assert codes == [0] * size, f"exit codes {codes}\n" + "\n".join(errors)
