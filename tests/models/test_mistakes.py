"""A mistake about the model gets a short error with the way out, before any weights load."""

import pytest
import torch

from recipes import wan_lora
from reeltune.common.errors import UserError
from reeltune.common.models.transformer import Transformer
from reeltune.common.run import cli
from reeltune.common.weights import hub
from tests import tiny_hunyuan


@pytest.fixture(scope="module")
def hunyuan(tmp_path_factory):
    return tiny_hunyuan.hunyuan_folder(tmp_path_factory.mktemp("hunyuan"))


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--model {tmp}/missing", "--model .*missing: no such folder"),
        ("--model someone/no-such-model", "the Hub did not supply it"),
        ("--model {tmp}", "no model_index.json"),
        ("--model {hunyuan}", "not a Wan .*hunyuan_lora.py"),
        ("--model {moe}", "two experts.*wan22_moe_low_high_noise.py"),
        ("--data {tmp}/missing", "--data .*missing"),
        ("--height 40", "--height.* 16"),
        ("--frames 10", "--frames.* 9"),
        ("--rank 0", "--rank"),
        ("--lora-targets to_q to_x", "no linear layer's name ends in to_x. There are: .*attn1.to_q"),
        ("--start-image", "takes no start image"),
        pytest.param(
            "--attention cudnn",
            "needs a CUDA GPU. Use --attention auto",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="it can run here"),
        ),
    ],
)
def test_it_is_named_before_weights_load(tiny_wan, wan_folders, hunyuan, clips, tmp_path, monkeypatch, flags, message):
    monkeypatch.setattr(Transformer, "load_weights", lambda *_: pytest.fail("loaded the transformer"))
    monkeypatch.setattr(hub, "load_component", lambda *_: pytest.fail("loaded an encoder"))
    usual = f"--model {tiny_wan} --data {clips} --output {tmp_path}/run --cache {tmp_path}/cache --height 32 --width 32"
    flags = flags.format(tmp=tmp_path, hunyuan=hunyuan, moe=wan_folders("moe"))
    with pytest.raises(UserError, match=message):
        wan_lora.main(cli.parse(wan_lora.Config, f"{usual} --frames 9 {flags}".split()))
