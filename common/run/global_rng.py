"""Seeding torch's global generators, for a recipe's code that takes no generator, such as `nn.Linear` and `nn.Dropout`.

The library's own random numbers come from `rng.generator`.
"""

import zlib
from contextlib import AbstractContextManager

import torch

_default_seeds = {torch.initial_seed()}
"""The seed that the process began with, and those of `seed_default`. Any other is a recipe's own."""


def fork(device: torch.device) -> AbstractContextManager[None]:
    """A context that restores the generators when it ends."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def seed(device: torch.device, *key: int | str) -> None:
    """Seed the generators of the CPU and of `device` from `key`."""
    value = zlib.crc32(repr(key).encode())
    torch.default_generator.manual_seed(value)
    if device.type == "cuda":
        torch.cuda.manual_seed(value)


def seed_default(device: torch.device, *key: int | str, force: bool = False) -> None:
    """As `seed`, but without `force` it yields to a recipe that has called `torch.manual_seed`."""
    if force or not seeded_by_recipe():
        seed(device, *key)
        _default_seeds.add(torch.initial_seed())


def seeded_by_recipe() -> bool:
    """Whether the generators' current seed is a recipe's own."""
    return torch.initial_seed() not in _default_seeds
