"""Tells the core where PyTorch keeps its NVRTC, which is known to suit the installed driver."""

import importlib.util
from pathlib import Path

import torch

from foveal import _core


def prefer_pytorch_nvrtc() -> None:
    """Opens no library: the search happens when a GPU kernel is first needed."""
    wheel_folders = ["cu13", "cuda_nvrtc"]  # Where NVIDIA's wheels put CUDA 13, and CUDA 12.
    if (torch.version.cuda or "").startswith("12."):
        wheel_folders.reverse()
    nvidia = importlib.util.find_spec("nvidia")
    roots = list(nvidia.submodule_search_locations or []) if nvidia else []
    folders = [Path(torch.__file__).parent / "lib"]
    folders += [Path(root, folder, "lib") for folder in wheel_folders for root in roots]
    _core.prefer_nvrtc_folders([folder for folder in folders if folder.is_dir()])
