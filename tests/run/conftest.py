import runpy
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState

from reeltune.common.run import cli
from tests.flags import override

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def exact_unless_marked(request, monkeypatch):
    """Runs are exact on a CPU, so only tests marked `gpu` see a GPU. accelerate must forget its device in between."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="session")
def wan_lora():
    return runpy.run_path(str(ROOT / "recipes" / "wan_lora.py"))


@pytest.fixture
def flags(tiny_wan, clips, tmp_path, tmp_path_factory):
    """A small run in `tmp_path / "run"`, on a cache that all tests share. Later flags override these."""
    cache = tmp_path_factory.getbasetemp() / "run-cache"
    common = f"--model {tiny_wan} --data {clips} --output {tmp_path / 'run'} --height 32 --width 32 --frames 9"
    return f"{common} --cache {cache} --rank 4 --lr 1e-2 --steps 2 --sample-every 0 --eval-every 0"


@pytest.fixture
def train(wan_lora, flags, tmp_path):
    """Run a recipe in this process with further flags, and return its folder."""

    def run(more="", recipe=wan_lora):
        cfg = cli.parse(recipe["Config"], override(flags, more))
        recipe["main"](cfg)
        return cfg.output

    return run
