"""GPU memory per rank of a full fine-tune at 81x480x832, with two ranks sharing one GPU over NCCL.

    python -m benchmarks.full_pipelines wan-1.3b /some/model --text-layers 1
    python -m tests.launch.measure_memory /some/model fsdp2 fsdp2:2 zero3    # layout[:sp size]

All that can be is recomputed, and nothing offloaded. Times mean nothing here.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.launch import faults
from tests.launch.harness import Launch
from tests.launch.matrix import LAYOUTS, WAN_LORA

GIB = 2**30
SHAPE = (16, 21, 60, 104)


def measure(rank):
    """Report after the first step, and leave without saving."""
    from reeltune.common.run import Role

    faults.without_probe(pytest.MonkeyPatch())
    update = Role.update

    def measuring(role, step, losses, **options):
        figures = {"loss": update(role, step, losses, **options)["loss"]}
        figures["between_steps_gib"] = round(torch.cuda.memory_allocated() / GIB, 2)
        figures["peak_allocated_gib"] = round(torch.cuda.max_memory_allocated() / GIB, 2)
        figures["peak_reserved_gib"] = round(torch.cuda.max_memory_reserved() / GIB, 2)
        print(f"Measured on rank {rank}: {json.dumps(figures)}", flush=True)
        role.backend.world.barrier("measured")
        os._exit(0)

    Role.update = measuring


def main(model, cases, shape=SHAPE, gpu=True):
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        latents = np.random.default_rng(0).standard_normal((2, *shape), dtype=np.float32)
        row = {"caption": "a clip", "latents_shape": list(shape), "latents_dtype": "float32"}
        pq.write_table(
            pa.Table.from_pylist([row | {"latents_bytes": x.tobytes()} for x in latents]), root / "x.parquet"
        )
        for index, case in enumerate(cases):
            layout, _, sp = case.partition(":")
            argv = [WAN_LORA, "--model", model, "--data", root / "x.parquet", "--cache", root / "cache", "--full"]
            argv += ["--output", root / f"run{index}", "--sp-size", sp or 1, "--eval-every", 0, "--sample-every", 0]
            launch = Launch(LAYOUTS[layout], [*argv, "--memory-plan", "recompute"], measure, gpu=gpu)
            try:
                output = launch.succeed(timeout=120).output
                lines = [line for line in output.splitlines() if line.startswith(("Measured", "Memory"))]
            except AssertionError as error:
                lines = [f"failed: {str(error)[-4000:]}"]
            print(case, *lines, sep="\n  ", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
