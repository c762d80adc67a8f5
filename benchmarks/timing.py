"""Timing a step on a GPU, and its peak memory."""

import gc
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

import psutil
import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from reeltune.common.memory import devices, offload

Built = TypeVar("Built")
Step = Callable[[], Tensor]
"""Does one step's work, and returns its loss and gradient norm."""


@dataclass(frozen=True)
class Result:
    seconds: float
    """The median step."""
    first_seconds: float
    """The warm-up step, which compiles and plans."""
    peak_gib: float
    """Reserved by the allocator since the contender was built, warm-up included."""
    host_gib: float
    """Resident in this process after the last step, mapped files aside."""
    first_outputs: list[float]


def measure(build: Callable[[], Step], repeats: int, show_profile: bool = False) -> Result:
    """Build a contender in an empty GPU, and time it."""
    return time_step(in_empty_gpu(build), repeats, show_profile)


def in_empty_gpu(build: Callable[[], Built]) -> Built:
    """Free the last contender's memory and lift its cap, then build the next."""
    gc.collect()
    offload.activation_offloader.cache_clear()
    devices.cap(torch.device("cuda"), None)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return build()


def time_step(step: Step, repeats: int, show_profile: bool = False) -> Result:
    """Take one step to warm up, then time `repeats` more."""
    times, losses = [], []
    for _ in range(1 + repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        losses.append(step().flatten().tolist())
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    host = psutil.Process().memory_info()
    peaks = torch.cuda.max_memory_reserved() / devices.GIB, (host.rss - host.shared) / devices.GIB
    assert all(map(math.isfinite, chain(*losses))), f"a step was not finite: {losses}"
    result = Result(statistics.median(times[1:]), times[0], *peaks, losses[0])
    if show_profile:
        with profile(activities=[ProfilerActivity.CUDA]) as recorded:
            step()
            torch.cuda.synchronize()
        kernels = sorted(recorded.key_averages(), key=lambda kernel: -kernel.device_time_total)
        print(f"{sum(kernel.device_time_total for kernel in kernels) / 1000:9.1f} ms in all")
        for kernel in kernels[:36]:
            print(f"{kernel.device_time_total / 1000:9.1f} ms {kernel.count:6} x  {kernel.key[:130]}")
    return result


def report(name: str, result: Result, baseline: Result | None) -> None:
    ratio = f"{baseline.seconds / result.seconds:5.2f}x stock" if baseline else ""
    print(
        f"{name:<32} {result.seconds:7.3f} s {result.peak_gib:6.1f} GiB  {ratio:<12} "
        f"(host {result.host_gib:.1f} GiB; first step {result.first_seconds:.1f} s, loss and gradient norm "
        f"{' '.join(f'{value:.5f}' for value in result.first_outputs)})",
        flush=True,
    )
