"""recipes/hunyuan_lora.py from clips to a video."""

import json
from pathlib import Path

import av
import pytest
import torch
from diffusers import HunyuanVideoPipeline
from safetensors.torch import load_file

from recipes import generate, hunyuan_lora
from reeltune.common.errors import UserError
from reeltune.common.models import hunyuan
from reeltune.common.run import cli

LORA = "lora/pytorch_lora_weights.safetensors"


@pytest.fixture
def train(folder, clips, tmp_path_factory):
    cache = tmp_path_factory.getbasetemp() / "hunyuan-recipe-cache"

    def train(output, flags):
        common = "--height 32 --width 32 --frames 9 --rank 4 --alpha 8 --lr 5e-3 --batch-size 2 --sample-every 0"
        paths = ["--model", str(folder), "--data", str(clips), "--output", str(output), "--cache", str(cache)]
        hunyuan_lora.main(cli.parse(hunyuan_lora.Config, [*paths, *f"{common} {flags}".split()]))
        return output

    return train


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_it_learns_samples_and_loads_in_stock_diffusers(train, folder, tmp_path):
    (tmp_path / "prompts.json").write_text(json.dumps({"data": [{"caption": "a ball", "num_inference_steps": 2}]}))
    run = train(tmp_path / "run", f"--steps 20 --eval-every 20 --sample-every 20 --prompts {tmp_path}/prompts.json")
    before = json.loads((run / "metrics_step0.json").read_text())
    assert metrics(run)[-1]["train_clips_loss"] < 0.98 * before["train_clips_loss"]

    generate.main(generate.Config("a red square", tmp_path / "out.mp4", run, steps=2))
    for video in (tmp_path / "out.mp4", run / "samples" / "step-000020" / "00.mp4"):
        with av.open(video) as file:
            assert [(frame.height, frame.width) for frame in file.decode(video=0)] == [(32, 32)] * 9
    pipeline = HunyuanVideoPipeline.from_pretrained(folder)
    pipeline.load_lora_weights(run, weight_name=LORA)
    ups = [p for name, p in pipeline.transformer.named_parameters() if "lora_B" in name]
    assert len(ups) == 4 + 2 * 3 + 4 and all(up.any() for up in ups)


@pytest.mark.exhaustive
def test_six_steps_equal_three_and_three(train, tmp_path):
    whole = train(tmp_path / "whole", "--steps 6 --caption-dropout 0.5")
    train(tmp_path / "parts", "--steps 3 --caption-dropout 0.5")
    parts = train(tmp_path / "parts", "--steps 6 --caption-dropout 0.5")
    assert [line["loss"] for line in metrics(parts)] == [line["loss"] for line in metrics(whole)]
    torch.testing.assert_close(load_file(parts / LORA), load_file(whole / LORA), rtol=0, atol=0)


def test_the_training_guidance_reaches_the_model(train, tmp_path):
    runs = [
        train(tmp_path / str(i), f"--steps 1 {flag}")
        for i, flag in enumerate(["", "--train-guidance 1", "--train-guidance 6"])
    ]
    default, one, six = (metrics(run)[0]["loss"] for run in runs)
    assert default == one != six


@pytest.mark.parametrize("flags", ["--shift 0", "--train-guidance nan", "--frames 8", "--lora-targets ffn.net.2"])
def test_mistakes_are_refused_before_any_work(train, tmp_path, flags):
    with pytest.raises(UserError, match=flags.split()[0]):
        train(tmp_path / "run", flags)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["hunyuan_t2v", "hunyuan_t2v_sp4"])
def test_shipped_configs_are_valid(folder, name):
    path = Path(hunyuan_lora.__file__).parent / "configs" / f"{name}.yaml"
    cfg = cli.parse(hunyuan_lora.Config, ["--config", str(path)]).for_model(hunyuan.read_spec(str(folder)))
    assert (cfg.rank, cfg.height, cfg.width) == (32, 480, 832)
