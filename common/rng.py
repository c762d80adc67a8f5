"""Random numbers named by a key such as (seed, step, slot, "noise"), never taken from a global generator.

The same key gives the same numbers on every rank and after a resume, so no random state is ever saved.
"""

import hashlib

import torch


def generator(*key: int | str) -> torch.Generator:
    """A CPU generator whose stream depends on `key` alone."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest, "little") >> 1)
