"""The masked loss and preservation in the three fine-tuning recipes, on tiny real models."""

import itertools
import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from diffusers import WanPipeline
from PIL import Image
from safetensors.torch import load_file

from recipes import hunyuan_lora, wan22_moe_low_high_noise, wan_lora
from reeltune.common.errors import UserError
from reeltune.common.run import Loss, cli
from reeltune.common.run.role import Role
from tests import tiny, tiny_hunyuan

LORA = "lora/pytorch_lora_weights.safetensors"
FLAGS = "--height 32 --width 32 --frames 9 --rank 2 --lr 3e-2 --sample-every 0 --eval-every 0 --trigger blue"
RECIPES = [
    wan_lora,
    pytest.param(hunyuan_lora, marks=pytest.mark.exhaustive),
    pytest.param(wan22_moe_low_high_noise, marks=pytest.mark.exhaustive),
]


@pytest.fixture(scope="module")
def train(tmp_path_factory, wan_folders):
    """Run a recipe on one clip, with a mask if one is given. Returns its folder and its losses."""
    root, numbers = tmp_path_factory.mktemp("controls"), itertools.count()
    tiny.clip_folder(root / "data", count=1)

    def train(flags, recipe=wan_lora, mask=None):
        run, folder = root / f"run{next(numbers)}", root / "data"
        if mask is not None:
            folder = shutil.copytree(folder, run.with_suffix(".data"))
            Image.fromarray(np.broadcast_to(np.uint8(mask), (32, 32)).copy()).save(folder / "clip0.mask.png")
        if recipe is hunyuan_lora:
            model = root / "hunyuan" if (root / "hunyuan").exists() else tiny_hunyuan.hunyuan_folder(root / "hunyuan")
        else:
            model = wan_folders("t2v" if recipe is wan_lora else "moe")
        paths = f"--model {model} --data {folder} --output {run} --cache {root / 'cache'}"
        recipe.main(cli.parse(recipe.Config, f"{paths} {FLAGS} {flags}".split()))
        return run, [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]

    return train


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_mask_weighs_each_place_in_the_loss(train, recipe):
    left = np.repeat([255, 0], 16)
    plain, lefts, rights, grey = (train("--steps 1", recipe, mask)[1][0] for mask in (None, left, 255 - left, 51))
    assert lefts + rights == pytest.approx(plain, rel=1e-5) and lefts != pytest.approx(rights, rel=1e-3)
    assert grey == pytest.approx(0.2 * plain, rel=1e-5)
    assert train("--steps 1 --no-masks", recipe, left)[1] == [plain]


@pytest.mark.parametrize("recipe", RECIPES)
def test_preservation_adds_nothing_until_the_lora_has_moved(train, recipe):
    plain, once, thrice = (
        train(f"--steps 2 --preserve {weight} --class-word green", recipe)[1] for weight in (0, 100, 300)
    )
    assert once[0] == pytest.approx(plain[0], rel=1e-6) and once[1] > plain[1] * 1.001
    assert thrice[1] - plain[1] == pytest.approx(3 * (once[1] - plain[1]), rel=1e-2)


def test_the_preservation_loss_is_stock_diffusers_distance_from_the_base_model(train, tiny_wan, monkeypatch):
    start, _ = train("--steps 2")
    seen, loss = [], wan_lora.preservation_loss
    monkeypatch.setattr(wan_lora, "preservation_loss", lambda *args: seen.append((*args, loss(*args))) or seen[-1][-1])
    train(f"--steps 1 --init-lora {start / LORA} --preserve 2 --class-word green")
    _, batch, sigma, _, ours = seen[-1]

    pipeline = WanPipeline.from_pretrained(tiny_wan)
    noisy = (1 - sigma) * batch.latents + sigma * batch.normal("noise")
    with torch.no_grad():
        text, _ = pipeline.encode_prompt("green a red square moving right", None, False, max_sequence_length=512)
        base = pipeline.transformer(noisy, 1000 * sigma, text).sample
        pipeline.load_lora_weights(start, weight_name=LORA)
        wanted = 2 * F.mse_loss(pipeline.transformer(noisy, 1000 * sigma, text).sample, base)
    assert wanted > 1e-5 and ours.value.item() == pytest.approx(wanted.item(), rel=1e-3)


def test_two_terms_train_as_their_sum_does(train, monkeypatch):
    flags = "--steps 3 --grad-accum 2 --preserve 5"
    apart, apart_losses = train(flags)
    update = Role.update

    def summed(role, step, losses, terms):
        return update(role, step, (Loss(a.value + b.value) for a, b in zip(losses, losses, strict=True)))

    monkeypatch.setattr(Role, "update", summed)
    together, together_losses = train(flags)
    assert apart_losses == pytest.approx(together_losses, rel=1e-5)
    torch.testing.assert_close(load_file(apart / LORA), load_file(together / LORA), rtol=0, atol=1e-4)


def test_preservation_needs_a_lora(train):
    with pytest.raises(UserError, match="--full has no LoRA"):
        train("--preserve 1 --full")


def test_a_config_files_sources_are_recorded_as_they_were_meant(tiny_wan, clips, tmp_path, monkeypatch):
    monkeypatch.chdir(clips.parent)
    (tmp_path / "c.yaml").write_text(f"data:\n  - {clips.name}\n  - {{path: {clips.name}, frames: 1, trigger: 007}}\n")
    flags = f"--config {tmp_path}/c.yaml --model {tiny_wan} --output {tmp_path}/run --steps 1 {FLAGS}"
    wan_lora.main(cli.parse(wan_lora.Config, flags.split()))
    saved = tmp_path / "run/config.yaml"
    assert yaml.safe_load(saved.read_text())["data"] == [
        str(clips),
        {"path": str(clips), "frames": 1, "trigger": "007"},
    ]
    assert cli.parse(wan_lora.Config, ["--config", str(saved)]).triggers() == ["blue", "007"]
