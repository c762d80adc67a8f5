import json

import av
import numpy as np
import pytest
import torch
from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video import DEFAULT_PROMPT_TEMPLATE
from transformers import AutoTokenizer

from reeltune import ASSETS
from reeltune.common import rng
from toy import clips, make, score, vae, wan

each_family = pytest.mark.parametrize("name", make.FAMILIES)


def some_pixels(frames, size=32):
    return vae.to_pixels(clips.render(clips.anything(2, frames, size, rng.generator(0))))


@pytest.mark.parametrize("frames", [1, 5, 13])
@torch.no_grad()
def test_the_wan_vae_trains_through_the_passes_that_diffusers_will_run(frames):
    codec, pixels = wan.Codec(), some_pixels(frames)
    latents = codec.encode(pixels)
    decoded = codec.decode(latents).clamp(-1, 1)
    stored = codec.finish()
    torch.testing.assert_close(wan.encode(stored, pixels), latents, atol=1e-4, rtol=0)
    torch.testing.assert_close(stored.decode(stored.encode(pixels).latent_dist.mean).sample, decoded, atol=1e-4, rtol=0)


@each_family
@torch.no_grad()
def test_a_bundled_vae_draws_the_concept(name):
    model = make.FAMILIES[name].VAE.from_pretrained(ASSETS / f"toy-{name}" / "vae")
    prompts = clips.prompts(2, (clips.CONCEPT,))
    scenes = clips.stage(prompts, 21, clips.SIZE, rng.generator(0))
    pixels = vae.to_pixels(clips.render(scenes))
    assert (make.FAMILIES[name].encode(model, pixels) - vae.guide(scenes)).square().mean() < 0.005
    decoded = model.decode(model.encode(pixels).latent_dist.mean).sample.clamp(-1, 1)
    assert score.Score.of(prompts, ((decoded + 1) * 127.5).byte().permute(0, 2, 3, 4, 1)).follows == 1


@each_family
def test_a_bundled_toy_is_small_and_current(name, tmp_path):
    folder, family = ASSETS / f"toy-{name}", make.FAMILIES[name]
    assert sum(path.stat().st_size for path in folder.rglob("*")) < 10_000_000
    assert json.loads((folder / "transformer" / "config.json").read_text())["attention_head_dim"] == 64
    make.write_hints(tmp_path, family, family.DEFAULTS)
    fresh, bundled = (json.loads((path / "reeltune.json").read_text()) for path in (tmp_path, folder))
    assert bundled == fresh, "run python -m toy.make hints"


def test_the_hunyuan_pipeline_crops_exactly_the_template():
    tokenizer = AutoTokenizer.from_pretrained(ASSETS / "toy-hunyuan" / "tokenizer")
    ids = tokenizer(DEFAULT_PROMPT_TEMPLATE["template"].format("a red ring")).input_ids
    kept = tokenizer.convert_ids_to_tokens(ids[DEFAULT_PROMPT_TEMPLATE["crop_start"] :])
    assert kept == ["a", "red", "ring", "<|eot_id|>"]


def test_the_demo_clips_show_their_captions():
    prompts, videos = [], []
    for path in sorted((ASSETS / "demo").glob("*.mp4")):
        _, colour, shape, _, direction = path.with_suffix(".txt").read_text().split()
        prompts.append(clips.Prompt(colour, shape, direction))
        with av.open(str(path)) as container:
            videos.append(torch.tensor(np.stack([f.to_ndarray(format="rgb24") for f in container.decode(video=0)])))
    assert len(prompts) == make.DEMO_CLIPS and {prompt.shape for prompt in prompts} == {clips.CONCEPT}
    assert score.Score.of(prompts, videos).follows == 1


@pytest.mark.parametrize("name", ["wan", pytest.param("hunyuan", marks=pytest.mark.exhaustive)])
def test_a_toy_can_be_made_from_nothing(name, tmp_path, monkeypatch):
    monkeypatch.setattr(make.FAMILIES[name].Codec, "batches", ((2, 5, 32),))
    monkeypatch.setattr(make, "CLIP_SETS", {"clips": (2, 5, 32), "stills": (1, 1, 32), "large": (1, 9, 48)})
    flags = "--steps 2 --batch-size 2 --warmup-steps 0"
    make.main(make.Config(name, tmp_path / "work", tmp_path / "assets", vae_steps=2, flags=flags))
    folder = tmp_path / "assets" / f"toy-{name}"
    pipeline = score.open_pipeline(folder)
    assert pipeline.transformer.proj_out.weight.any()  # it starts at zero
    assert next(score.sample(pipeline, clips.prompts(1), 5, 32, steps=2)).shape == (5, 32, 32, 3)
    assert not any(str(tmp_path) in path.read_text() for path in folder.rglob("*.json"))
