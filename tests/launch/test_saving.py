"""Skipping, stopping and exporting where several ranks must agree."""

import signal
from functools import partial

import pytest
import torch

from reeltune.common.models import pipeline
from reeltune.common.run.finished import read_run
from reeltune.common.weights import export
from tests.launch import compare, faults
from tests.launch.matrix import LAYOUTS, RECIPES

pytestmark = pytest.mark.exhaustive
LORA, FULL = RECIPES["wan_lora"], RECIPES["wan_full"]
BARE = "--sample-every 0 --eval-every 0 --lr-schedule constant"


def small_weight_files(rank):
    export._SHARD_ELEMENTS = 4000
    faults.before(export.tensor_files, "save", lambda path, *rest: print(f"rank {rank} writes {path.name}", flush=True))


def test_the_ranks_share_the_files_of_a_whole_model(bench, tmp_path):
    flags = f"{BARE} --steps 1 --ema-decay 0"
    said = bench.launch(FULL, tmp_path, LAYOUTS["fsdp2"], flags=flags, hook=small_weight_files).succeed().output
    count = len(list(read_run(tmp_path).weights.glob("transformer/*.safetensors")))
    assert count > 3 and [said.count(f"rank {rank} writes diffusion") for rank in (0, 1)] == [
        -(-count // 2),
        count // 2,
    ]
    exported = sorted((name, values) for (_, name), values in compare.exported(tmp_path).items())
    live = compare.state(compare.checkpoints(tmp_path)[-1])["transformer", "weight"]
    assert torch.equal(torch.cat([values.flatten() for _, values in exported]), live)


def stop_in_the_last_samples(folder, rank):
    def maybe_stop():
        if rank == 1 and (folder / "metrics.jsonl").read_text():
            signal.raise_signal(signal.SIGTERM)

    faults.before(pipeline, "step_done", maybe_stop)


def test_a_stop_on_one_rank_inside_a_sample_saves_and_another_layout_finishes_it(bench, tmp_path):
    flags = f"{BARE} --steps 1 --sample-every 1 --sample-steps 3"
    launch = bench.launch(
        LORA, tmp_path, LAYOUTS["fsdp2"], flags=flags, hook=partial(stop_in_the_last_samples, tmp_path)
    )
    assert launch.wait() == [143, 143] and not any(tmp_path.glob("samples/step-000001/*.mp4")), launch.output
    bench.launch(LORA, tmp_path, LAYOUTS["ddp"], flags=flags).succeed()
    made = [sorted(path.name for path in folder.iterdir()) for folder in sorted(tmp_path.glob("samples/*"))]
    assert made[0] == made[1] and "00.mp4" in made[1] and len(compare.metrics(tmp_path)) == 1
