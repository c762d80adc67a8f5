import json

import pytest

from recipes import wan22_moe_low_high_noise as recipe
from reeltune.common.run import cli
from tests import tiny_control

FLAGS = "--height 32 --width 32 --frames 9 --rank 4 --alpha 8 --lr 1e-2 --steps 2 --sample-every 0 --eval-every 0"


@pytest.fixture(scope="session")
def train(tmp_path_factory):
    """Run a recipe in this process, and return its folder."""
    root = tmp_path_factory.mktemp("wan22")
    (root / "prompts.json").write_text(json.dumps([{"caption": "a red square", "num_inference_steps": 4}]))

    def run(model, data, flags="", output=None, recipe=recipe):
        output = output or tmp_path_factory.mktemp("run")
        paths = f"--model {model} --data {data} --output {output} --cache {root / 'cache'}"
        recipe.main(cli.parse(recipe.Config, f"{paths} --prompts {root / 'prompts.json'} {FLAGS} {flags}".split()))
        return output

    return run


@pytest.fixture(scope="session")
def fun_control(tmp_path_factory):
    return tiny_control.control_folder(tmp_path_factory.mktemp("fun"))


@pytest.fixture(scope="session")
def control_clips(tmp_path_factory):
    return tiny_control.control_clips(tmp_path_factory.mktemp("control"))
