"""Tells the library where pip puts NVRTC. Nothing is loaded until a GPU is used."""

import importlib.util
import os

from fulmen import _core

_WHEEL_FOLDERS = ("cu13", "cuda_nvrtc")  # Of CUDA 13 and CUDA 12.


def add_wheel_folders() -> None:
    spec = importlib.util.find_spec("nvidia")
    if spec is None:
        return
    for root in spec.submodule_search_locations or ():
        for name in _WHEEL_FOLDERS:
            folder = os.path.abspath(os.path.join(root, name, "lib"))
            if os.path.isdir(folder):
                _core.add_nvrtc_folder(os.fsencode(folder))
