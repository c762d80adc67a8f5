"""Compile the sparse or the sampled kernels for a GPU that is not there, with the arguments that launchers pass.

Run as a script, because Triton decides at import whether it interprets:
`python THIS sparse|sampled HEAD_SIZE CAPABILITY...`.
"""

import json
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from reeltune.kernels import block_sparse, block_sparse_tiles, launch, sampled_backward


@contextmanager
def compiling(capability):
    """Launches inside compile their kernel and run nothing. Yields the compiled kernels by name."""
    compiled = {}

    def launcher(kernel, grid):
        return lambda *args, **options: compiled.update(
            {kernel.__name__: kernel.run(*args, grid=grid, warmup=True, **options)}
        )

    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    with (
        mock.patch.object(JITFunction, "__getitem__", launcher),
        mock.patch.object(launch, "nvidia_capability", lambda device: divmod(capability, 10)),
    ):
        yield compiled


def sparse(head_size):
    tiles = block_sparse_tiles.cut((5, 6, 7), torch.device("cpu"))
    x = torch.zeros(1, 210, 2, head_size, dtype=torch.bfloat16, requires_grad=True)
    chosen = torch.zeros(1, 2, len(tiles), 1, dtype=torch.int64)
    q, mean = block_sparse_tiles.pool(x, tiles)
    out = block_sparse_tiles.add_gated(block_sparse.attention(q, x, x, chosen, tiles), x, mean, tiles)
    out.backward(torch.zeros_like(out))


def sampled(head_size):
    x, draws = torch.zeros(1, 210, 2, head_size, dtype=torch.bfloat16), torch.zeros(1, 2, 4, dtype=torch.int32)
    sampled_backward.gradients(x, x, x, x, x[..., 0].float(), x, (5, 6, 7), draws, 0.5)


if __name__ == "__main__":
    report = {}
    for capability in map(int, sys.argv[3:]):
        with compiling(capability) as kernels:
            {"sparse": sparse, "sampled": sampled}[sys.argv[1]](int(sys.argv[2]))
        report[capability] = {
            name: {
                "shared": kernel.metadata.shared,
                "matrix": [op for op in ("wgmma", "mma.sync") if op in kernel.asm["ptx"]],
            }
            for name, kernel in kernels.items()
        }
    print(json.dumps(report))
