"""Measuring and capping the memory of the GPU and the host, and fitting the encoders into it."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
from accelerate import cpu_offload
from accelerate.hooks import remove_hook_from_module
from torch import nn

from reeltune.common import console
from reeltune.common.memory import cgroups

GIB = 2**30
USABLE = 0.92
"""The share of a memory limit that plans may use. The rest is for fragmentation, batches and libraries' workspaces."""


def avoid_fragmentation() -> None:
    """Turn on expandable segments, so that clips of changing size do not fragment memory. Call it before using CUDA."""
    if not has_allocator_settings() and not is_wsl():  # there they can fail: pytorch/pytorch#192330
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


def has_allocator_settings() -> bool:
    """Whether the environment configures PyTorch's CUDA allocator."""
    return bool({"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys())


def is_wsl() -> bool:
    """Whether this is Linux under Windows."""
    return "microsoft" in platform.release().lower()


def in_use() -> torch.device:
    """The device that this process computes on: its GPU once it has used one. Offloaded weights are elsewhere."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else torch.device("cpu")


def cap(device: torch.device, gib: float | None) -> None:
    """Make the allocator refuse to reserve more than `gib`. None lifts the cap."""
    total = torch.cuda.mem_get_info(device)[1]
    if gib and gib * GIB > total:
        console.warn(f"--memory-gb {gib:g} is more than the GPU's {total / GIB:.1f} GiB")
    torch.cuda.set_per_process_memory_fraction(min(1.0, gib * GIB / total) if gib else 1.0, _index(device))


def limit(device: torch.device) -> int:
    """The bytes of a GPU that this process can use, counting those that it has reserved already."""
    free, total = torch.cuda.mem_get_info(device)
    capped = int(total * torch.cuda.get_per_process_memory_fraction(_index(device)))
    return min(capped, free + torch.cuda.memory_reserved(device))


def crowded(device: torch.device, coming: int) -> bool:
    """Whether allocating `coming` more bytes would take this process beyond half of its `limit`."""
    return device.type == "cuda" and torch.cuda.memory_allocated(device) + coming > limit(device) / 2


def activation_room(device: torch.device, limit_gib: float | None, coming: int) -> int:
    """The bytes of a GPU that are left for activations once `coming` more bytes are allocated."""
    total = min(limit(device), limit_gib * GIB) if limit_gib else limit(device)
    return max(0, int(USABLE * total) - torch.cuda.memory_allocated(device) - coming)


def host_limit() -> int:
    """This process's share of the free host memory, in bytes."""
    return host_free() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def host_free() -> int:
    """The bytes of host memory that can still be taken, within the limits of a container or a cluster's job."""
    return max(0, min([psutil.virtual_memory().available, *cgroups.free_bytes()]))


def place_encoder(model: nn.Module, device: torch.device) -> None:
    """Move a model to `device`. If it does not fit, stream its layers from the host one at a time."""
    size = sum(parameter.nbytes for parameter in model.parameters())
    if device.type == "cuda" and size > 0.85 * (limit(device) - torch.cuda.memory_allocated(device)):
        console.say(f"{type(model).__name__} ({size / GIB:.1f} GiB) is streamed from host memory.")
        cpu_offload(model, device)
    else:
        model.to(device)


@contextmanager
def freeing(model: nn.Module) -> Iterator[None]:
    """Free a model's weights at the end of the `with` block, even if something still refers to the model."""
    try:
        yield
    finally:
        remove_hook_from_module(model, recurse=True)  # a streamed model's hooks hold its weights
        model.to_empty(device="meta")
        torch.cuda.empty_cache()


def _index(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index
