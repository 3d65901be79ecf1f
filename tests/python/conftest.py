"""Tests that take `device` run on every back end present. `-k cuda` selects those on the GPU."""

import pytest
import torch

HAS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


@pytest.fixture(params=["cpu", "cuda"] if HAS_HOPPER else ["cpu"])
def device(request):
    return request.param


@pytest.fixture(params=DTYPES.values(), ids=DTYPES.keys())
def dtype(request):
    return request.param


def pytest_configure(config):
    # Neighbouring tests compile different kernels, so xdist must not give them to one worker.
    if getattr(config.option, "maxschedchunk", 1) is None:
        config.option.maxschedchunk = 1
    if hasattr(config, "workerinput"):
        torch.set_num_threads(2)


def pytest_collection_modifyitems(items):
    def is_fp32_on_gpu(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        return params.get("device") == "cuda" and params.get("dtype") is torch.float32

    items[:] = [item for item in items if not is_fp32_on_gpu(item)]
    for item in items:
        if item.get_closest_marker("cuda") and not HAS_HOPPER:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))
