"""Run by test_flash_shims.py: two ranks of ring-flash-attn, over gloo.

ring_ranks.py FOLDER reads inputs.pt there, and writes each rank's results beside it.
"""

import importlib
import multiprocessing
import os
import sys
import types
from pathlib import Path

import torch
import torch.distributed as dist

# Its adapter, which it always imports, is for transformers 4. Its Triton helpers are optional.
adapters = sys.modules["ring_flash_attn.adapters"] = types.ModuleType("adapters")
adapters.substitute_hf_flash_attn = adapters.update_ring_flash_attn_params = None
sys.modules["ring_flash_attn.triton_utils"] = None
torch.jit.script = lambda function: function  # PyTorch no longer has it.
ring = importlib.import_module("ring_flash_attn")


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    results = {}
    for name, (tensors, offsets) in torch.load(folder / "inputs.pt")[rank].items():
        *leaves, dout = tensors
        leaves = [x.requires_grad_() for x in leaves]
        where, options = (), {}
        if name.startswith("llama3"):
            *where, keys = ring.llama3_flash_attn_prepare_cu_seqlens(offsets, True, rank, 2)
            options = {"heads_k_stride": 1, "local_k_slice": keys}
        elif offsets is not None:
            where = offsets // 2, int(offsets.diff().max()) // 2
        out = getattr(ring, name)(*leaves, *where, causal=True, **options)
        results[name] = out.detach(), *torch.autograd.grad((out * dout).sum(), leaves)
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run, args=(n, Path(sys.argv[1])), daemon=True) for n in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(60)
    sys.exit(any(process.exitcode != 0 for process in ranks))
