"""recipes/examples/feature_head.py in one process. tests/launch runs it on every backend."""

import json
import runpy
from pathlib import Path

import av
import pytest
from safetensors.torch import load_file

from recipes import generate
from reeltune.common.errors import UserError
from reeltune.common.run import cli
from tests import tiny
from tests.launch import compare

SCRIPT = Path(__file__).parents[2] / "recipes" / "examples" / "feature_head.py"
FLAGS = "--height 32 --width 32 --frames 9 --rank 4 --lr 2e-2 --batch-size 2 --sample-every 0 --eval-every 12"


@pytest.fixture(scope="module")
def train(tiny_wan, clips, tmp_path_factory):
    recipe, root = runpy.run_path(str(SCRIPT)), tmp_path_factory.mktemp("feature_head")

    def train(name, flags):
        paths = f"--model {tiny_wan} --data {clips} --cache {root / 'cache'} --output {root / name}"
        recipe["main"](cli.parse(recipe["Config"], f"{paths} {FLAGS} {flags}".split()))
        return root / name

    return train


@pytest.fixture(scope="module")
def run(train):
    return train("whole", "--steps 12")


def test_both_losses_fall(run):
    before, after = json.loads((run / "metrics_step0.json").read_text()), compare.metrics(run)[-1]
    assert after["alignment_loss"] < 0.8 * before["alignment_loss"]
    assert after["train_clips_loss"] < before["train_clips_loss"]
    assert len(load_file(run / "extras" / "head.safetensors")["weight"]) == tiny.CHANNELS


def test_a_resume_is_exact(train, run):
    train("cut", "--steps 5 --eval-every 0")
    compare.assert_identical(train("cut", "--steps 12"), run)


def test_generate_samples_it(run, tmp_path):
    generate.main(generate.Config("a red square", tmp_path / "out.mp4", run, steps=2))
    with av.open(tmp_path / "out.mp4") as file:
        assert [(frame.height, frame.width) for frame in file.decode(video=0)] == [(32, 32)] * 9


@pytest.mark.parametrize(("flags", "message"), [("--block 9", "features"), ("--full", "Muon only supports 2D")])
def test_mistakes_are_named(train, flags, message):
    with pytest.raises(UserError, match=message):
        train("refused", f"{flags} --dry-run")
