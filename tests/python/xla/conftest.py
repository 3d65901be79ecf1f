"""Tests that take `device` run on the CPU and the GPU. Under `emulate`, the GPU is the emulator."""

import ctypes
import importlib.util
import os
import subprocess
from pathlib import Path

import pytest
import torch

from fulmen import _core

HERE = Path(__file__).parent
EMULATOR = os.environ.get("FULMEN_EMULATOR_COMMAND")
EMULATED_ORDINAL = 1  # Not 0, which a handler that never asks would take too.
HAS_GPU = not EMULATOR and torch.cuda.is_available()

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
if not HAS_GPU:
    os.environ.setdefault(
        "JAX_DISABLE_MOST_OPTIMIZATIONS", "true"
    )  # Compiling is most of the time.
torch.set_num_threads(1)


def pytest_sessionfinish(session, exitstatus):
    if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and not importlib.util.find_spec("jax"):
        session.exitstatus = pytest.ExitCode.OK  # JAX has no release for Python 3.10.


def emulate_gpu(folder):
    """From now on, programs for the CPU are lowered as for a GPU and run by emulator_bridge.cpp."""
    import jax
    from jax.interpreters import mlir

    from fulmen._jax import primitive

    root, library = HERE.parents[2], folder / "bridge.so"
    includes = jax.ffi.include_dir(), root / "src", root / "kernels", root / "tests/cpp"
    driver = Path(EMULATOR).parent / "lib/libcuda.so.1"
    command = ["c++", "-std=c++20", "-shared", "-fPIC", *[f"-I{x}" for x in includes]]
    subprocess.run([*command, HERE / "emulator_bridge.cpp", driver, "-o", library], check=True)
    bridge = ctypes.CDLL(str(library))
    address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    ctypes.c_void_p.in_dll(bridge, "gpu_handler").value = address_in(_core.xla_handler(True), None)
    ctypes.c_int32.in_dll(bridge, "ordinal").value = EMULATED_ORDINAL
    primitive.TARGET = "emulated_attention"
    primitive._gpu_ordinals = lambda: [EMULATED_ORDINAL]
    jax.ffi.register_ffi_target(primitive.TARGET, jax.ffi.pycapsule(bridge.bridge))
    mlir.register_lowering(primitive.attention, primitive._lower_for_gpu, platform="cpu")


@pytest.fixture(scope="session")
def emulated_gpu(tmp_path_factory):
    emulate_gpu(tmp_path_factory.mktemp("bridge"))


@pytest.fixture(params=["emulated"] if EMULATOR else ["cpu", *["cuda"] * HAS_GPU])
def device(request):
    import jax

    if request.param == "emulated":
        request.getfixturevalue("emulated_gpu")
    elif request.param == "cuda" and not importlib.util.find_spec("jax_plugins"):
        pytest.skip("needs JAX for GPUs")
    chosen = jax.devices("cuda" if request.param == "cuda" else "cpu")[0]
    with jax.default_device(chosen):
        yield chosen


@pytest.fixture
def cpu():
    import jax

    if EMULATOR:
        pytest.skip("runs on the CPU's own kernels")
    with jax.default_device(jax.devices("cpu")[0]):
        yield
