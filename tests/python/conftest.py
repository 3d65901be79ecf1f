"""Tests that take `device` run on every back end present. `-k cuda` selects those on the GPU."""

import os

# Workers share the cores, and a thread that spins holds up the one that it waits for. OpenMP reads
# this when PyTorch loads it.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch

HAS_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
HAS_HOPPER = HAS_GPU and torch.cuda.get_device_capability() == (9, 0)
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def gpu_backend():
    return os.environ.get("FULMEN_GPU_KERNELS") or ("hopper" if HAS_HOPPER else "portable")


@pytest.fixture(params=["cpu", *["cuda"] * HAS_GPU, *["cuda-portable"] * HAS_HOPPER])
def device(request, monkeypatch):
    name, _, family = request.param.partition("-")
    if family:
        monkeypatch.setenv("FULMEN_GPU_KERNELS", family)
    return name


@pytest.fixture
def backend(device):
    """The back end that takes a 16-bit problem with narrow heads."""
    return "cpu" if device == "cpu" else gpu_backend()


@pytest.fixture(params=DTYPES.values(), ids=DTYPES.keys())
def dtype(request):
    return request.param


@pytest.fixture
def fresh_compiler():
    yield
    torch.compiler.reset()


def pytest_configure(config):
    # Neighbouring tests compile different kernels, so xdist must not give them to one worker.
    if getattr(config.option, "maxschedchunk", 1) is None:
        config.option.maxschedchunk = 1
    if hasattr(config, "workerinput"):
        torch.set_num_threads(2)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU, Ampere or later"))
        if item.get_closest_marker("hopper") and gpu_backend() != "hopper":
            item.add_marker(pytest.mark.skip(reason="needs the Hopper kernels"))
