"""Checks of the machine before the long work: that its GPU can run PyTorch's kernels and ours, and in which dtype."""

import os
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from accelerate.utils import parse_flag_from_env

from reeltune.common import console
from reeltune.common.errors import UserError
from reeltune.common.memory import devices
from reeltune.kernels import launch
from reeltune.kernels.gate_residual import gate_residual

PCI_DEVICES = Path("/sys/bus/pci/devices")
DRIVER_FILES = (Path("/dev/nvidia0"), Path("/usr/lib/wsl/lib/libcuda.so.1"), Path("C:/Windows/System32/nvcuda.dll"))
"""Signs of an NVIDIA GPU where the PCI bus cannot be read: in a sandbox, under WSL2, and on Windows."""

_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"
_USE_CPU = "To use the CPU anyway, set CUDA_VISIBLE_DEVICES to an empty value."
_MATCHING_BUILD = "install a torch that was built for it (pytorch.org/get-started)"


def best_device() -> torch.device:
    """The GPU, after `check_gpu`, or else the CPU."""
    refuse_unusable_gpu()
    if not torch.cuda.is_available():
        return torch.device("cpu")
    check_gpu(torch.device("cuda"))
    return torch.device("cuda")


def default_dtype(device: torch.device) -> torch.dtype:
    """bf16 on a GPU that has it, and otherwise fp32. fp16 would overflow in these models."""
    if has_bf16(device):
        return torch.bfloat16
    if device.type == "cuda":
        console.warn(
            f"{torch.cuda.get_device_name(device)} has no bf16, so it computes in fp32, with twice the memory."
        )
    return torch.float32


def has_bf16(device: torch.device) -> bool:
    """Whether `device` is a GPU that computes in bf16 without emulation."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def refuse_unusable_gpu() -> None:
    """Stop if there is an NVIDIA GPU that torch cannot use, unless the user has asked for the CPU."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")  # the last is Slurm's
    if hidden or parse_flag_from_env("ACCELERATE_USE_CPU"):
        return
    with warnings.catch_warnings(action="ignore"):  # the error below has the same text
        if torch.cuda.is_available() or not _has_nvidia_gpu():
            return
    problem = f"This machine has an NVIDIA GPU, but torch {torch.__version__}"
    if torch.version.cuda is None:
        raise UserError(f"{problem} was built without CUDA. To use the GPU, {_MATCHING_BUILD}. {_USE_CPU}")
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise UserError(
            f"{problem}, built for CUDA {torch.version.cuda}, cannot use it: {_first_sentence(error)}. `nvidia-smi` "
            f"shows the newest CUDA that the driver runs. Update the driver and reboot, or {_MATCHING_BUILD}. In a "
            f"container or a cluster's job, ask for a GPU. {_USE_CPU}"
        ) from None


@cache
def check_gpu(device: torch.device) -> None:
    """Run a kernel of PyTorch's and one of Triton's. If Triton fails, the kernels' PyTorch references take over."""
    try:
        x = torch.ones(1, 16, 64, device=device)
    except torch.AcceleratorError as error:
        capability = ".".join(map(str, torch.cuda.get_device_capability(device)))
        raise UserError(
            f"torch {torch.__version__} cannot run on {torch.cuda.get_device_name(device)} (compute capability "
            f"{capability}): {_first_sentence(error)}. Free the GPU if it is busy, or {_MATCHING_BUILD}. {_USE_CPU}"
        ) from None
    if devices.is_wsl() and not devices.has_allocator_settings():
        console.warn(
            "Under WSL2 the allocator's expandable segments can fail, so they are off, and memory may fragment. "
            "PYTORCH_ALLOC_CONF=expandable_segments:True turns them on."
        )
    slower = "Plain PyTorch runs in place of the fused kernels, which takes more time and memory."
    if not launch.uses_triton(x):
        console.warn(f"Triton is not installed. {slower}")
        return
    try:
        gate_residual(x, x, x[:, :1])
    except Exception as error:  # from a missing compiler, a failing one, missing headers, ptxas or the driver
        launch.disable_triton()
        console.warn(
            f"Triton cannot build kernels here ({_first_sentence(error)}). {slower} It needs a C compiler and "
            "Python's headers: on Ubuntu, `apt install build-essential python3-dev`."
        )


def _has_nvidia_gpu() -> bool:
    with suppress(OSError):
        for device in PCI_DEVICES.iterdir():
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            if vendor == _NVIDIA and kind.startswith(_DISPLAY_CONTROLLER):
                return True
    return any(path.exists() for path in DRIVER_FILES)


def _first_sentence(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")[:200] or type(error).__name__
