"""The shipped four-GPU DMD config at toy size, under HSDP: two generator updates, against one process."""

import pytest
import yaml

from tests.launch import compare
from tests.launch.harness import ROOT
from tests.launch.matrix import DMD, LAYOUTS, WAN, Recipe

CONFIG = ROOT / "recipes" / "configs" / "dmd_wan_1.3b_sp4.yaml"


@pytest.mark.exhaustive
def test_four_ranks_match_one_process(bench, tmp_path):
    settings = yaml.safe_load(CONFIG.read_text())
    assert (settings["sp_size"], settings["generator_every"]) == (4, 5)
    own = " ".join(f"--{name.replace('_', '-')} {settings[name]}" for name in ("rank", "lr", "grad_accum"))
    recipe = Recipe(DMD, WAN, f"--config {CONFIG} {own} --alpha {settings['rank']} --steps 10 --eval-every 0")

    launch = bench.launch(recipe, tmp_path, LAYOUTS["hsdp"], sp=4).succeed(timeout=600)
    compare.assert_layout(launch.held, LAYOUTS["hsdp"], 4, full=False)
    assert compare.updates(compare.checkpoints(tmp_path)[-1]) == {"student": 2, "critic": 10}
    compare.assert_same_training(tmp_path, bench.reference(recipe))
