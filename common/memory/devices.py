"""How much memory the GPU and the host have to give, and fitting the encoders into it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from accelerate import cpu_offload
from torch import nn

from reeltune.common import console

GIB = 2**30
USABLE = 0.92
"""Of a memory limit; the rest is for the allocator's slack, batches and libraries' workspaces."""


def avoid_fragmentation() -> None:
    """Let CUDA's allocator grow its segments, so that clips of changing size strand no memory. Call it first."""
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


def in_use() -> torch.device:
    """Where this process works: its GPU once it has touched one. A model's weights may be elsewhere."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else torch.device("cpu")


def cap(device: torch.device, gib: float | None) -> None:
    """Make the allocator refuse to reserve more than `gib`. None lifts the cap."""
    total = torch.cuda.mem_get_info(device)[1]
    if gib and gib * GIB > total:
        console.warn(f"--memory-gb {gib:g} is more than the card's {total / GIB:.1f} GiB")
    torch.cuda.set_per_process_memory_fraction(min(1.0, gib * GIB / total) if gib else 1.0, _index(device))


def limit(device: torch.device) -> int:
    """The bytes that this process can have of a GPU, those that it has included."""
    free, total = torch.cuda.mem_get_info(device)
    capped = int(total * torch.cuda.get_per_process_memory_fraction(_index(device)))
    return min(capped, free + torch.cuda.memory_reserved(device))


def crowded(device: torch.device, coming: int) -> bool:
    """Whether `coming` more bytes would take more than half of what this process can have of a GPU."""
    return device.type == "cuda" and torch.cuda.memory_allocated(device) + coming > limit(device) / 2


def host_limit() -> int:
    """This process's share of `host_free`."""
    return host_free() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def host_free() -> int:
    """The bytes of host memory that can still be taken, within the container's limit if there is one."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):
        group = Path("/sys/fs/cgroup")
        used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())["anon"]
        free = min(free, int((group / "memory.max").read_text()) - int(used))
    return free


def place_encoder(model: nn.Module, device: torch.device) -> None:
    """Have a model work on `device`. If it does not fit, its layers come from the host one at a time."""
    size = sum(parameter.nbytes for parameter in model.parameters())
    if device.type == "cuda" and size > 0.85 * (limit(device) - torch.cuda.memory_allocated(device)):
        console.say(f"{type(model).__name__} ({size / GIB:.1f} GiB) is streamed from host memory.")
        cpu_offload(model, device)
    else:
        model.to(device)


@contextmanager
def freeing(model: nn.Module) -> Iterator[None]:
    """Give a model's memory back at the end of the block, whoever still refers to it."""
    try:
        yield
    finally:
        for module in model.modules():
            vars(module).pop("_hf_hook", None)  # where a streamed model's weights are
        model.to_empty(device="meta")
        torch.cuda.empty_cache()


def _index(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index
