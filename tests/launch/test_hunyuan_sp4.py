"""The shipped four-GPU HunyuanVideo config at toy width: long clips of two lengths and stills, against one process."""

import json
import shutil

import pytest
import yaml
from PIL import Image

from tests import tiny
from tests.launch import compare
from tests.launch.harness import CONFIGS, ROOT, Layout
from tests.launch.matrix import HUNYUAN, HUNYUAN_LORA, Recipe

CONFIG = ROOT / "recipes" / "configs" / "hunyuan_t2v_sp4.yaml"


def mixed_clips(path):
    """288, 297 and 9 tokens: four ranks divide only the first, and the last leaves one rank nothing but padding."""
    for frames in (125, 129):
        tiny.clip_folder(path / str(frames), count=2, frames=frames, size=48, fps=24)
    Image.radial_gradient("L").resize((48, 48)).save(path / "still.png")
    shutil.copy(path / "129" / "clip1.txt", path / "still.txt")
    return path


SETTINGS = yaml.safe_load(CONFIG.read_text())
OWN = " ".join(f"--{name} {SETTINGS[name]}" for name in ("frames", "rank", "alpha", "lr"))
RECIPE = Recipe(HUNYUAN_LORA, HUNYUAN, f"--config {CONFIG} {OWN} --eval-every 0", data=mixed_clips)
LAYOUT = Layout(CONFIGS / "fsdp2.yaml", 4, "FSDPModule", 4, 4)


@pytest.mark.exhaustive
def test_four_ranks_match_one_process(bench, tmp_path):
    assert (SETTINGS["sp_size"], SETTINGS["grad_accum"]) == (4, 4)  # as the bench passes them
    launch = bench.launch(RECIPE, tmp_path, LAYOUT, sp=4).succeed()
    buckets = json.loads((tmp_path / "data_report.json").read_text())["buckets"]
    assert buckets == {"129x48x48": 2, "125x48x48": 2, "1x48x48": 1}  # an epoch, our three steps, visits each once
    compare.assert_layout(launch.held, LAYOUT, 4, full=False)
    compare.assert_same_training(tmp_path, bench.reference(RECIPE))
    assert all(0 < line["grad_norm"] < 100 for line in compare.metrics(tmp_path))
